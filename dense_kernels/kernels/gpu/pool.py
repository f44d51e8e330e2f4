"""The fused BN-ReLU-Pool kernels."""

import triton.language as tl

from .binaries import Kernel, Pointer, Unaligned
from .primitives import (
    coordinates,
    divide,
    load_norm,
    normalise,
    rectified,
    rectified_backward,
    row_starts,
    whole,
)
from .reductions import finish_sums


@Kernel
def pool_forward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32,
    mean: Unaligned, var: Unaligned, gamma: Unaligned, beta: Unaligned, eps: tl.float32,
    depth: tl.int32, height: tl.int32, width: tl.int32,
    size_z: tl.int32, size_y: tl.int32, size_x: tl.int32,
    step_z: tl.int32, step_y: tl.int32, step_x: tl.int32,
    pad_z: tl.int32, pad_y: tl.int32, pad_x: tl.int32,
    out_pixels: tl.int32, out_depth: tl.int32, out_height: tl.int32, out_width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    out: Pointer, out_stride: tl.int32, argmax: Pointer,
    X_ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr, MAXIMUM: tl.constexpr, SLOPE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out = pool(relu(bn(x)))`, a tile of `out` [out_pixels, inputs] for each program."""
    across = tl.cdiv(inputs, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    owned = rows < out_pixels
    in_row = (columns < whole(inputs, X_ALIGN))[None, :]
    shift, scale, bias = load_norm(mean, var, gamma, beta, eps, columns, columns < inputs)
    image, z, y, at = coordinates(
        rows, out_depth, out_height, out_width, by_depth, by_height, by_width
    )
    z, y, at = z * step_z - pad_z, y * step_y - pad_y, at * step_x - pad_x
    corner = ((image * depth + z) * height + y) * width + at

    result = tl.full([ROWS, COLUMNS], -float("inf") if MAXIMUM else 0, tl.float32)
    best = tl.zeros([ROWS, COLUMNS], tl.int32)
    for dz in range(size_z):
        for dy in range(size_y):
            in_image = owned & (z + dz >= 0) & (z + dz < depth) & (y + dy >= 0) & (y + dy < height)
            for dx in range(size_x):
                readable = (in_image & (at + dx >= 0) & (at + dx < width))[:, None]
                starts = row_starts(corner + (dz * height + dy) * width + dx, x_stride, X_ALIGN)
                values = tl.load(x + starts[:, None] + columns[None, :], readable & in_row, 0)
                a = rectified(normalise(values, shift, scale, bias), SLOPE)
                if MAXIMUM:
                    better = readable & ((a > result) | (a != a))
                    result = tl.where(better, a, result)
                    best = tl.where(better, (dz * size_y + dy) * size_x + dx, best)
                else:
                    result += a
    if not MAXIMUM:
        result = tl.div_rn(result, size_z * size_y * size_x * 1.0)
    mask = owned[:, None] & (columns < whole(inputs, OUT_ALIGN))[None, :]
    tl.store(
        out + row_starts(rows, out_stride, OUT_ALIGN)[:, None] + columns[None, :], result, mask
    )
    if argmax is not None:
        tl.store(
            argmax + row_starts(rows, inputs, OUT_ALIGN)[:, None] + columns[None, :], best, mask
        )


@Kernel
def pool_backward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32,
    mean: Unaligned, var: Unaligned, gamma: Unaligned, beta: Unaligned, eps: tl.float32,
    out_depth: tl.int32, out_height: tl.int32, out_width: tl.int32,
    size_z: tl.int32, size_y: tl.int32, size_x: tl.int32,
    step_z: tl.int32, step_y: tl.int32, step_x: tl.int32,
    pad_z: tl.int32, pad_y: tl.int32, pad_x: tl.int32,
    by_step_z: tl.int64, by_step_y: tl.int64, by_step_x: tl.int64,
    pixels: tl.int32, depth: tl.int32, height: tl.int32, width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    dy: Pointer, dy_stride: tl.int32, argmax: Pointer,
    partial: Pointer, partial_stride: tl.int32, dgamma: Unaligned, dbeta: Unaligned,
    offset: Unaligned, slope: Unaligned, partials: Pointer, tickets: Pointer, run: tl.int32,
    X_ALIGN: tl.constexpr, DY_ALIGN: tl.constexpr, SLOPE: tl.constexpr,
    REACH_Z: tl.constexpr, REACH_Y: tl.constexpr, REACH_X: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills a `Sink`, for `run` rows of COLUMNS channels.

    Each pixel gathers from the windows that hold it: at most REACH along each axis.
    """
    across = tl.cdiv(inputs, COLUMNS)
    group = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < inputs
    in_row = (columns < whole(inputs, X_ALIGN))[None, :]
    in_dy = (columns < whole(inputs, DY_ALIGN))[None, :]
    shift, scale, bias = load_norm(mean, var, gamma, beta, eps, columns, has_column)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    moment = tl.zeros([ROWS, COLUMNS], tl.float32)

    first = group * run
    last = tl.minimum(first + run, pixels)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS)
        owned = rows < last
        mask = owned[:, None] & in_row
        values = tl.load(
            x + row_starts(rows, x_stride, X_ALIGN)[:, None] + columns[None, :], mask, 0
        )
        image, z, y, at = coordinates(rows, depth, height, width, by_depth, by_height, by_width)
        z, y, at = z + pad_z, y + pad_y, at + pad_x
        last_z, last_y, last_x = divide(z, by_step_z), divide(y, by_step_y), divide(at, by_step_x)
        g = tl.zeros([ROWS, COLUMNS], tl.float32)
        for back in tl.static_range(REACH_Z * REACH_Y * REACH_X):
            window_z = last_z - back // (REACH_Y * REACH_X)
            window_y = last_y - back // REACH_X % REACH_Y
            window_x = last_x - back % REACH_X
            place_z, place_y, place_x = (
                z - window_z * step_z,
                y - window_y * step_y,
                at - window_x * step_x,
            )
            holds = owned & (window_z >= 0) & (window_z < out_depth) & (place_z < size_z)
            holds &= (window_y >= 0) & (window_y < out_height) & (place_y < size_y)
            holds &= (window_x >= 0) & (window_x < out_width) & (place_x < size_x)
            window = ((image * out_depth + window_z) * out_height + window_y) * out_width + window_x
            readable = holds[:, None] & in_dy
            starts = row_starts(window, dy_stride, DY_ALIGN)
            upstream = tl.load(dy + starts[:, None] + columns[None, :], readable, 0).to(tl.float32)
            if argmax is not None:
                starts = row_starts(window, inputs, DY_ALIGN)
                best = tl.load(argmax + starts[:, None] + columns[None, :], readable, 0)
                place = (place_z * size_y + place_y) * size_x + place_x
                g += tl.where(best.to(tl.int32) == place[:, None], upstream, 0)
            else:
                g = upstream * tl.div_rn(1.0, size_z * size_y * size_x * 1.0)
        g = rectified_backward(g, normalise(values, shift, scale, bias), SLOPE)
        total += g
        moment += g * (values.to(tl.float32) - shift[None, :])
        to = partial + row_starts(rows, partial_stride, X_ALIGN)[:, None] + columns[None, :]
        tl.store(to, g * scale[None, :], mask)
    sums = (tl.sum(total, 0), tl.sum(moment, 0), var, gamma, eps, dgamma, dbeta)
    finish_sums((sums,), offset, slope, partials, tickets, inputs, pixels)
