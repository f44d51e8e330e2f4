"""The kernels that multiply nothing. Each takes tiles of ROWS pixels by COLUMNS channels."""

import triton.language as tl

from .binaries import Kernel, Pointer, Unaligned
from .primitives import (
    coordinates,
    divide,
    load_norm,
    load_vector,
    normalise,
    operand,
    rectified,
    rectified_backward,
    row_starts,
    settled,
    whole,
)
from .reductions import finish_moments, finish_sums


@Kernel
def take_moments(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    out: Pointer, out_stride: tl.int32,
    out_mean: Unaligned, out_var: Unaligned, partials: Pointer, tickets: Pointer, run: tl.int32,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The moments of `x`, `run` rows for each program. With `out`, those of a copy made there."""
    across = tl.cdiv(inputs, COLUMNS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = (columns < whole(inputs, ALIGN))[None, :]
    first = tl.program_id(0) // across * run
    last = tl.minimum(first + run, pixels)
    dtype: tl.constexpr = (x if out is None else out).dtype.element_ty
    # Deviations from a rough mean: plain squares would drown a small spread in a large mean.
    rows = first + tl.arange(0, ROWS)
    starts = row_starts(rows, x_stride, ALIGN)[:, None]
    values = tl.load(x + starts + columns[None, :], (rows < last)[:, None] & has_column, 0)
    pivot = tl.sum(values.to(dtype).to(tl.float32), 0) / tl.minimum(ROWS, last - first)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = (rows < last)[:, None] & has_column
        starts = row_starts(rows, x_stride, ALIGN)[:, None]
        stored = tl.load(x + starts + columns[None, :], mask, 0).to(dtype)
        if out is not None:
            starts = row_starts(rows, out_stride, ALIGN)[:, None]
            tl.store(out + starts + columns[None, :], stored, mask)
        deviations = tl.where(mask, stored.to(tl.float32) - pivot[None, :], 0)
        total += deviations
        squares += deviations * deviations
    finish_moments(
        last - first, pivot, tl.sum(total, 0), tl.sum(squares, 0), (out_mean, out_var),
        partials, tickets, inputs, pixels,
    )  # fmt: skip


@Kernel
def activate(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Unaligned, var: Unaligned, gamma: Unaligned, beta: Unaligned, eps: tl.float32,
    out: Pointer, out_stride: tl.int32,
    SLOPE: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out = relu(bn(x))`, or a copy of `x`. A tile for each program."""
    across = tl.cdiv(inputs, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < whole(inputs, ALIGN)
    mask = (rows < pixels)[:, None] & has_column[None, :]
    a = tl.load(x + row_starts(rows, x_stride, ALIGN)[:, None] + columns[None, :], mask, 0)
    if mean is not None:
        shift, scale, bias = load_norm(mean, var, gamma, beta, eps, columns, has_column)
        a = normalise(a, shift, scale, bias)
        a = rectified(a, SLOPE)
    tl.store(out + row_starts(rows, out_stride, ALIGN)[:, None] + columns[None, :], a, mask)


@Kernel
def activate_backward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Unaligned, var: Unaligned, gamma: Unaligned, beta: Unaligned, eps: tl.float32,
    gradient: Pointer, gradient_stride: tl.int32,
    partial: Pointer, partial_stride: tl.int32, dgamma: Unaligned, dbeta: Unaligned,
    offset: Unaligned, slope: Unaligned, partials: Pointer, tickets: Pointer, run: tl.int32,
    SLOPE: tl.constexpr, ACCUMULATE: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes `run` rows of `gradient` into a `Sink`, and leaves `relu(bn(x))` in their place."""
    across = tl.cdiv(inputs, COLUMNS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < whole(inputs, ALIGN)
    if mean is not None:
        shift, scale, bias = load_norm(mean, var, gamma, beta, eps, columns, has_column)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    moment = tl.zeros([ROWS, COLUMNS], tl.float32)
    first = tl.program_id(0) // across * run
    last = tl.minimum(first + run, pixels)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = (rows < last)[:, None] & has_column[None, :]
        own = gradient + row_starts(rows, gradient_stride, ALIGN)[:, None] + columns[None, :]
        to = partial + row_starts(rows, partial_stride, ALIGN)[:, None] + columns[None, :]
        a = tl.load(x + row_starts(rows, x_stride, ALIGN)[:, None] + columns[None, :], mask, 0)
        g = tl.load(own, mask, 0).to(tl.float32)
        if mean is not None:
            before_relu = normalise(a, shift, scale, bias)
            g = rectified_backward(g, before_relu, SLOPE)
            total += g
            moment += g * (a.to(tl.float32) - shift[None, :])
            g *= scale[None, :]
            a = rectified(before_relu, SLOPE)
        if ACCUMULATE:
            g += tl.load(to, mask, 0).to(tl.float32)
        tl.store(to, g, mask)
        tl.store(own, a, mask)
    if mean is not None:
        sums = (tl.sum(total, 0), tl.sum(moment, 0), var, gamma, eps, dgamma, dbeta)
        finish_sums((sums,), offset, slope, partials, tickets, inputs, pixels)


@Kernel
def settle(
    dy: Pointer, dy_values: Pointer, dy_stride: tl.int32, outputs: tl.int32,
    dy_offset: Unaligned, dy_slope: Unaligned, dy_mean: Unaligned,
    out: Pointer, out_stride: tl.int32, out_rows: tl.int32, margin: tl.int32,
    depth: tl.int32, height: tl.int32, width: tl.int32,
    out_depth: tl.int32, out_height: tl.int32, out_width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    BORDERED: tl.constexpr, PRECISION: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out = dy - offset - (values - mean) * slope`, a tile for each program.

    A BORDERED `out` holds `margin` rows and then larger images, in whose first corner the
    gradient's lie. Those rows, the rest of the images and the rest of each row become zero.
    """
    across = tl.cdiv(outputs, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < whole(outputs, ALIGN)
    source, exists, written = rows, rows < out_rows, has_column
    if BORDERED:
        image, z, y, at = coordinates(
            tl.maximum(rows - margin, 0), out_depth, out_height, out_width,
            by_depth, by_height, by_width,
        )  # fmt: skip
        exists &= (rows >= margin) & (z < depth) & (y < height) & (at < width)
        source, written = (
            ((image * depth + z) * height + y) * width + at,
            columns < whole(outputs, 8),
        )
    mask = exists[:, None] & has_column[None, :]
    offsets = row_starts(source, dy_stride, ALIGN)[:, None] + columns[None, :]
    g = tl.load(dy + offsets, mask, 0)
    if dy_values is not None:
        g = settled(
            g,
            tl.load(dy_values + offsets, mask, 0),
            load_vector(dy_offset, columns, has_column)[None, :],
            load_vector(dy_slope, columns, has_column)[None, :],
            load_vector(dy_mean, columns, has_column)[None, :],
        )
        g = tl.where(mask, g, 0)
    to = out + row_starts(rows, out_stride, ALIGN)[:, None] + columns[None, :]
    g = operand(g, out.dtype.element_ty, PRECISION)
    tl.store(to, g, (rows < out_rows)[:, None] & written[None, :])


@Kernel
def unfold(
    image: Unaligned, image_stride: tl.int64, channel_stride: tl.int64, z_stride: tl.int64,
    y_stride: tl.int64, x_stride: tl.int64, channels: tl.int32, by_channels: tl.int64,
    depth: tl.int32, height: tl.int32, width: tl.int32, size_x: tl.int32, step_x: tl.int32,
    pad_z: tl.int32, pad_y: tl.int32, pad_x: tl.int32,
    out: Pointer, out_stride: tl.int32, out_rows: tl.int32,
    out_depth: tl.int32, out_height: tl.int32, out_width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Gives each line of each of a convolution's windows a row of `out`, padded with zeros.

    `out`'s images have the padded depth and height of `image`'s, and the width of the convolution's.
    """
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    number, z, y, at = coordinates(
        rows, out_depth, out_height, out_width, by_depth, by_height, by_width
    )
    z, y, at, dx = z - pad_z, y - pad_y, at * step_x - pad_x, divide(columns, by_channels)
    exists = (rows < out_rows) & (z >= 0) & (z < depth) & (y >= 0) & (y < height)
    # Unsigned, one comparison checks both ends.
    inside = (at[:, None] + dx[None, :]).to(tl.uint32) < tl.where(dx < size_x, width, 0).to(
        tl.uint32
    )[None, :]
    corners = image + (number * image_stride + z * z_stride + y * y_stride + at * x_stride)
    within = dx * x_stride + (columns - dx * channels) * channel_stride
    values = tl.load(corners[:, None] + within[None, :], exists[:, None] & inside, 0)
    to = out + row_starts(rows, out_stride, 8)[:, None] + columns[None, :]
    tl.store(to, values, (rows < out_rows)[:, None] & (columns < whole(out_stride, 8))[None, :])
