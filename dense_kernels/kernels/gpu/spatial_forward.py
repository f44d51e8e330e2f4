"""The fused BN-ReLU-Conv forward kernels for 3x3s, in one to three dimensions.

A line's three taps share one activated tile, and their products are shifted by a row instead. So a
tile of ROWS rows yields ROWS - 2. With a dilation of DX the shift is DX rows, and it yields ROWS - 2 DX.
"""

import triton
import triton.language as tl

from .binaries import Kernel, Pointer, Unaligned
from .outputs import store_outputs, tally
from .primitives import (
    Block,
    activated,
    coordinates,
    landed,
    load_norm,
    normalise,
    operand,
    plus,
    product,
    row_starts,
    whole,
)
from .reductions import finish_moments


@triton.jit
def _joined(
    left: Block, centre: Block, right: Block, at: Block, width: Block, DX: tl.constexpr
) -> Block:
    """The sums of whole lines, from those of each tap. `at` is each row's place in its line."""
    lanes = tl.arange(0, centre.shape[0])
    before = tl.broadcast_to(((lanes - DX) & (centre.shape[0] - 1))[:, None], centre.shape)
    after = tl.broadcast_to(((lanes + DX) & (centre.shape[0] - 1))[:, None], centre.shape)
    centre += tl.where((at >= DX)[:, None], tl.gather(left, before, 0), 0)
    return centre + tl.where((at < width - DX)[:, None], tl.gather(right, after, 0), 0)


@triton.jit
def _sides(low: Block, high: Block) -> Block:
    """Two bits for an axis. A pixel's edges and a tap's direction share one if the tap is outside."""
    return low.to(tl.int32) | high.to(tl.int32) << 1


@Kernel
def spatial_forward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Pointer, var: Pointer, gamma: Pointer, beta: Pointer, eps: tl.float32,
    weight: Pointer, side_depth: tl.int32, side_height: tl.int32,
    depth: tl.int32, height: tl.int32, width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    out: Pointer, out_stride: tl.int32, outputs: tl.int32,
    out_mean: Unaligned, out_var: Unaligned, partials: Pointer, tickets: Pointer, run: tl.int32,
    X_ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
    ONE_BLOCK: tl.constexpr, SLOPE: tl.constexpr, DZ: tl.constexpr, DY: tl.constexpr, DX: tl.constexpr,
) -> None:  # fmt: skip
    """`out[p, o] = sum(relu(bn(x))[p + tap, c] * weight[o, tap, c])`, and out's moments.

    `x` is [pixels, inputs], `out` [pixels, outputs], and `weight` packed. A program computes `run`
    rows of COLUMNS outputs. Each line of the window is a pass over x, in blocks of TERMS inputs.
    """
    dtype: tl.constexpr = weight.dtype.element_ty
    across = tl.cdiv(outputs, COLUMNS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(0) // across * run
    last = tl.minimum(first + run, pixels)
    lines, tap_stride, lanes = side_depth * side_height, whole(inputs, 8), tl.arange(0, ROWS)
    x_offsets = lanes[:, None] * whole(x_stride, X_ALIGN) + tl.arange(0, TERMS)[None, :]
    weight_offsets = columns[None, :] * (3 * lines * tap_stride) + tl.arange(0, TERMS)[:, None]
    if mean is not None and ONE_BLOCK:
        every = tl.arange(0, TERMS)
        norm = load_norm(mean, var, gamma, beta, eps, every, every < whole(inputs, X_ALIGN))

    pivot = tl.zeros([COLUMNS], tl.float32)
    total, squares = pivot, pivot
    for start in range(first, last, ROWS - 2 * DX):
        rows = start - DX + lanes
        _, z, y, at = coordinates(rows, depth, height, width, by_depth, by_height, by_width)
        edges = _sides(y < DY, y >= height - DY) | _sides(z < DZ, z >= depth - DZ) << 2
        edges = tl.where((rows >= 0) & (rows < pixels), edges, 16)
        centre = tl.zeros([ROWS, COLUMNS], tl.float32)
        left, right = centre, centre
        for step in range(lines * tl.cdiv(inputs, TERMS)):
            block = tl.where(lines == 3, step // 3, tl.where(lines == 9, step // 9, step))
            block = 0 if ONE_BLOCK else block
            line = step - block * lines
            dz = tl.where(side_height == 3, line // 3, line) - side_depth // 2
            dy = tl.where(side_height == 3, line % 3 - 1, 0)
            readable = (edges & (_sides(dy < 0, dy > 0) | _sides(dz < 0, dz > 0) << 2 | 16)) == 0
            terms = block * TERMS + tl.arange(0, TERMS)
            has_term = terms < whole(inputs, X_ALIGN)
            top = row_starts(start - DX + (dz * DZ * height + dy * DY) * width, x_stride, X_ALIGN)
            mask = readable[:, None] & has_term[None, :]
            a = tl.load(x + (top + block * TERMS) + x_offsets, mask, 0)
            if mean is not None:  # padding is zero after the activation
                if not ONE_BLOCK:
                    norm = load_norm(mean, var, gamma, beta, eps, terms, has_term)
                a = tl.where(readable[:, None], normalise(a, *norm), 0)
                a = activated(a, dtype, PRECISION, SLOPE)
            else:
                a = operand(a, dtype, PRECISION)
            taps = weight + (3 * line * tap_stride + block * TERMS) + weight_offsets
            mask = (terms < tap_stride)[:, None] & (columns < outputs)[None, :]
            left = product(a, tl.load(taps, mask, 0), left, False, PRECISION)
            centre = product(a, tl.load(taps + tap_stride, mask, 0), centre, False, PRECISION)
            right = product(a, tl.load(taps + 2 * tap_stride, mask, 0), right, False, PRECISION)

        owned = (rows < last) & (lanes >= DX) & (lanes < ROWS - DX)
        values = store_outputs(
            _joined(left, centre, right, at, width, DX), rows, owned, columns, (None,), out, out_stride,
            outputs, OUT_ALIGN,
        )  # fmt: skip
        if partials is not None:
            pivot, total, squares = tally(values, owned, start == first, pivot, total, squares)
    if partials is not None:
        finish_moments(
            last - first,
            pivot,
            total,
            squares,
            (out_mean, out_var),
            partials,
            tickets,
            outputs,
            pixels,
        )


@triton.jit
def _load_taps(
    source: Block, TAPS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
    PARTS: tl.constexpr,
) -> Block:  # fmt: skip
    """For each part of the inputs: the weights of one or two taps, side by side."""
    weight, inputs, outputs, left = source
    slots, stride = tl.arange(0, len(TAPS) * COLUMNS), whole(inputs, 8)
    output, tap = left + slots % COLUMNS, tl.where(slots < COLUMNS, TAPS[0], TAPS[len(TAPS) - 1])
    found: Block = ()
    for part in tl.static_range(PARTS):
        terms = part * TERMS + tl.arange(0, TERMS)
        mask = (terms < stride)[:, None] & (output < outputs)[None, :]
        found += (tl.load(weight + (output * 9 + tap)[None, :] * stride + terms[:, None], mask, 0),)
    return found


@triton.jit
def _times(line: Block, taps: Block, sums: Block = None) -> Block:
    for index in tl.static_range(len(line)):
        sums = tl.dot(line[index], taps[index], sums)
    return sums


@triton.jit
def _halves(sums: Block) -> Block:
    return tl.split(tl.permute(tl.reshape(sums, [sums.shape[0], 2, sums.shape[1] // 2]), [0, 2, 1]))


@Kernel
def walk_forward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Pointer, var: Pointer, gamma: Pointer, beta: Pointer, eps: tl.float32,
    weight: Pointer, height: tl.int32, width: tl.int32,
    out: Pointer, out_stride: tl.int32, outputs: tl.int32,
    out_mean: Unaligned, out_var: Unaligned, partials: Pointer, tickets: Pointer, run: tl.int32,
    X_ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TERMS: tl.constexpr, PARTS: tl.constexpr, SLOPE: tl.constexpr,
) -> None:  # fmt: skip
    """`spatial_forward` in 2D and 16 bits, undilated, for at most PARTS x TERMS inputs.

    With the batch's images side by side, a program takes a strip ROWS wide, and walks down `run`
    lines of it for COLUMNS outputs. Each line is activated once and meets all nine taps, which are
    loaded once; the sums for the lines below roll along. Taps are multiplied in pairs, as wider
    products are faster.
    """
    lanes, runs, across = tl.arange(0, ROWS), tl.cdiv(height, run), tl.cdiv(outputs, COLUMNS)
    group, first_column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    first = group % runs * run
    last = tl.minimum(first + run, height)
    edge, span = group // runs * (ROWS - 2), pixels // height
    owned = (edge - 1 + lanes < span) & (lanes > 0) & (lanes < ROWS - 1)
    place = tl.minimum(tl.maximum(edge - 1 + lanes, 0), span - 1)  # the others read a neighbour
    at, top = place % width, edge // width * height * width
    rows = (place - at) * height + at - top
    terms, columns = tl.arange(0, TERMS), first_column + tl.arange(0, COLUMNS)
    x_offsets = rows[:, None] * whole(x_stride, X_ALIGN) + terms[None, :]
    out_offsets = rows[:, None] * whole(out_stride, OUT_ALIGN) + columns[None, :]
    written = owned[:, None] & (columns < whole(outputs, OUT_ALIGN))[None, :]
    if mean is not None and PARTS == 1:
        norm = load_norm(mean, var, gamma, beta, eps, terms, terms < whole(inputs, X_ALIGN))
    source = (weight, inputs, outputs, first_column)
    upper_sides = _load_taps(source, (0, 2), COLUMNS, TERMS, PARTS)
    middle_sides = _load_taps(source, (3, 5), COLUMNS, TERMS, PARTS)
    lower_sides = _load_taps(source, (6, 8), COLUMNS, TERMS, PARTS)
    centres = _load_taps(source, (1, 4), COLUMNS, TERMS, PARTS)
    lower_centre = _load_taps(source, (7,), COLUMNS, TERMS, PARTS)

    # As line y arrives, these hold the sums so far for lines y - 1 and y.
    centre, sides = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
    next_centre, next_sides = centre, sides
    for y in range(tl.maximum(first - 1, 0), last + 1):
        start = x + row_starts(top + y * width, x_stride, X_ALIGN)
        line: Block = ()
        for part in tl.static_range(PARTS):
            has_term = part * TERMS + terms < whole(inputs, X_ALIGN)
            a = tl.load(start + part * TERMS + x_offsets, (has_term & (y < height))[None, :], 0)
            if mean is not None:  # below the image, a zero scale and bias make the padding
                if PARTS > 1:  # the registers cannot hold them all
                    norm = load_norm(mean, var, gamma, beta, eps, part * TERMS + terms, has_term)
                inside = (y < height).to(tl.float32)
                a = normalise(a, norm[0], norm[1] * inside, norm[2] * inside)
                a = activated(a, weight.dtype.element_ty, "ieee", SLOPE)
            line += (a,)
        centre = landed(_times(line, lower_centre, centre))
        left, right = _halves(_times(line, lower_sides, sides))
        sums = _joined(left, centre, right, at, width, 1)
        to = out + row_starts(top + (y - 1) * width, out_stride, OUT_ALIGN)
        tl.store(to + out_offsets, sums, written & (y > first))
        # Rotating the products' own accumulators would make ptxas serialise them.
        sides, next_sides = (
            plus(_times(line, middle_sides), next_sides),
            landed(_times(line, upper_sides)),
        )
        upper, middle = _halves(_times(line, centres))
        centre, next_centre = middle + next_centre, upper

    if partials is not None:  # from its own output, read again: the walk has no registers to spare
        tl.debug_barrier()
        own = out + row_starts(top, out_stride, OUT_ALIGN) + out_offsets
        step = row_starts(width, out_stride, OUT_ALIGN)
        count = tl.minimum(ROWS - 2, span - edge)
        pivot = tl.sum(tl.load(own + first * step, written, 0).to(tl.float32), 0) / count
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        squares = total
        for y in tl.range(first, last, num_stages=5):
            values = tl.load(own + y * step, written, 0).to(tl.float32)
            deviations = tl.where(written, values - pivot[None, :], 0)
            total += deviations
            squares += deviations * deviations
        finish_moments(
            count * (last - first), pivot, tl.sum(total, 0), tl.sum(squares, 0), (out_mean, out_var),
            partials, tickets, outputs, pixels,
        )  # fmt: skip
