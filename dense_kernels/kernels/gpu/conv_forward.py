"""The fused BN-ReLU-Conv forward kernel."""

import triton
import triton.language as tl

from .steps import (
    Block,
    Loose,
    Pointer,
    coordinates,
    kernel,
    load_norm,
    normalise,
    operand,
    relu,
    row_starts,
    sides,
    store_moments,
    whole,
)


@triton.jit
def _product(
    a: Block, b: Block, sums: Block, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr
) -> Block:
    if TRANSPOSED:
        a, b = tl.trans(b), tl.trans(a)
    if a.dtype == tl.float32 and PRECISION == "ieee":  # short sums round less than one long one
        return tl.fma(
            tl.dot(a, b, input_precision=PRECISION), tl.full(sums.shape, 1, tl.float32), sums
        )
    return tl.dot(a, b, sums, input_precision=PRECISION)


@kernel
def conv_forward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32,
    mean: Pointer, var: Pointer, gamma: Pointer, beta: Pointer, eps: tl.float32,
    weight: Pointer, side_depth: tl.int32, side_height: tl.int32,
    pixels: tl.int32, depth: tl.int32, height: tl.int32, width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    then_mean: Loose, then_var: Loose, then_gamma: Loose, then_beta: Loose, then_eps: tl.float32,
    out: Loose, out_stride: tl.int32, outputs: tl.int32, partials: Pointer, run: tl.int32,
    X_ALIGN: tl.constexpr, INPUTS_ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr,
    LINES: tl.constexpr, SHIFT: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """`out[p, o] = sum(relu(bn(x))[p + tap, c] * weight[tap, o, c])`, and out's partial moments.

    `x` is [pixels, inputs], `out` [pixels, outputs], and `weight` packed. A program computes `run`
    rows of COLUMNS outputs, and writes their mean and squared deviations to
    `partials[program, 2, outputs]`. With `then_*`, it stores the next BN and ReLU of the result.

    LINES says that the kernel has several lines (taps along depth or height), each a pass over x.
    SHIFT says that a line has three taps. They share one activated tile, and their products are
    shifted by a row instead, so a tile yields ROWS - 2 rows.
    """
    across = tl.cdiv(outputs, COLUMNS)
    group = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < whole(outputs, OUT_ALIGN)
    weight_stride = whole(inputs, 8)
    tap_stride = whole(outputs, 8) * weight_stride
    blocks = tl.cdiv(inputs, TERMS)
    lines = side_depth * side_height if LINES else 1
    lanes = tl.arange(0, ROWS)
    first = group * run
    last = tl.minimum(first + run, pixels)

    # Offsets within a tile are 32-bit and never change; each step only moves a scalar base.
    x_offsets = lanes[:, None] * whole(x_stride, X_ALIGN) + tl.arange(0, TERMS)[None, :]
    weight_offsets = columns[None, :] * weight_stride + tl.arange(0, TERMS)[:, None]
    # With outputs down the product's rows, a channel's sums stay within a thread.
    TRANSPOSED: tl.constexpr = COLUMNS >= 64

    pivot = tl.zeros([COLUMNS], tl.float32)
    total = tl.zeros([COLUMNS], tl.float32)
    squares = tl.zeros([COLUMNS], tl.float32)
    for start in range(first, last, ROWS - 2 * SHIFT):
        rows = start - SHIFT + lanes
        exists = (rows >= 0) & (rows < pixels)
        _, z, y, at = coordinates(rows, depth, height, width, by_depth, by_height, by_width)
        edges = sides(y == 0, y == height - 1) | sides(z == 0, z == depth - 1) << 2
        edges = tl.where(exists, edges, 16)
        sums = tl.zeros([COLUMNS, ROWS] if TRANSPOSED else [ROWS, COLUMNS], tl.float32)
        left, right = sums, sums
        for step in range(lines * blocks):
            line, block, readable, top = 0, step, exists, start - SHIFT
            if LINES:
                block = tl.where(lines == 3, step // 3, step // 9)
                line = step - block * lines
                dz = tl.where(side_height == 3, line // 3, line) - side_depth // 2
                dy = tl.where(side_height == 3, line % 3 - 1, 0)
                readable = (edges & (sides(dy < 0, dy > 0) | sides(dz < 0, dz > 0) << 2 | 16)) == 0
                top += (dz * height + dy) * width
            terms = block * TERMS + tl.arange(0, TERMS)
            has_term = terms < whole(inputs, INPUTS_ALIGN)
            in_row = (terms < whole(inputs, X_ALIGN))[None, :]
            corner = x + (row_starts(top, x_stride, X_ALIGN) + block * TERMS)
            a = tl.load(corner + x_offsets, readable[:, None] & in_row, 0)
            if mean is not None:
                shift, scale, bias = load_norm(mean, var, gamma, beta, eps, terms, has_term)
                a = relu(normalise(a, shift[None, :], scale[None, :], bias[None, :]))
                if LINES:  # padding is zero after the activation
                    a = tl.where(readable[:, None], a, 0)
            if INPUTS_ALIGN < X_ALIGN:  # the wide loads took in a neighbour's columns
                a = tl.where(has_term[None, :], a, 0)
            a = operand(a, weight.dtype.element_ty, PRECISION)

            tap = weight + (line * (1 + 2 * SHIFT) * tap_stride + block * TERMS)
            has_weight = (terms < weight_stride)[:, None] & has_column[None, :]
            b = tl.load(tap + SHIFT * tap_stride + weight_offsets, has_weight, 0)
            sums = _product(a, b, sums, TRANSPOSED, PRECISION)
            if SHIFT:
                left = _product(
                    a, tl.load(tap + weight_offsets, has_weight, 0), left, TRANSPOSED, PRECISION
                )
                b = tl.load(tap + 2 * tap_stride + weight_offsets, has_weight, 0)
                right = _product(a, b, right, TRANSPOSED, PRECISION)
        if TRANSPOSED:
            sums, left, right = tl.trans(sums), tl.trans(left), tl.trans(right)

        owned = rows < last
        if SHIFT:
            owned &= (lanes > 0) & (lanes < ROWS - 1)
            before = tl.broadcast_to(((lanes - 1) & (ROWS - 1))[:, None], [ROWS, COLUMNS])
            after = tl.broadcast_to(((lanes + 1) & (ROWS - 1))[:, None], [ROWS, COLUMNS])
            sums += tl.where((at > 0)[:, None], tl.gather(left, before, 0), 0)
            sums += tl.where((at < width - 1)[:, None], tl.gather(right, after, 0), 0)
        if then_mean is not None:
            then_shift, then_scale, then_bias = load_norm(
                then_mean, then_var, then_gamma, then_beta, then_eps, columns, has_column
            )
            sums = relu(
                normalise(sums, then_shift[None, :], then_scale[None, :], then_bias[None, :])
            )
        stored = sums.to(out.dtype.element_ty)
        to = out + row_starts(rows, out_stride, OUT_ALIGN)[:, None] + columns[None, :]
        if OUT_ALIGN > 1:
            to = tl.multiple_of(to, [1, 16])
        tl.store(to, stored, owned[:, None] & has_column[None, :])

        if partials is not None:
            # Deviations from a rough mean: plain squares would drown a small spread in a large mean.
            values = stored.to(tl.float32)
            if start == first:
                pivot = tl.sum(tl.where(owned[:, None], values, 0), 0) / tl.minimum(
                    ROWS - 2 * SHIFT, last - first
                )
            deviations = tl.where(owned[:, None], values - pivot[None, :], 0)
            total += tl.sum(deviations, 0)
            squares += tl.sum(deviations * deviations, 0)
    if partials is not None:
        store_moments(
            partials, group, outputs, columns, has_column, last - first, pivot, total, squares
        )
