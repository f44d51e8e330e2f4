"""The fused BN-ReLU-Conv forward kernel for 1x1s, and for a first convolution's unfolded image."""

import triton.language as tl

from .binaries import Kernel, Pointer, Unaligned
from .outputs import store_outputs, tally
from .primitives import (
    activated,
    divide,
    load_norm,
    normalise,
    operand,
    product,
    row_starts,
    whole,
    window_rows,
)
from .reductions import finish_moments


@Kernel
def pointwise_forward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Pointer, var: Pointer, gamma: Pointer, beta: Pointer, eps: tl.float32, weight: Pointer,
    depth: tl.int32, height: tl.int32, width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    image_step: tl.int32, z_step: tl.int32, y_step: tl.int32,
    side_height: tl.int32, plane_rows: tl.int32, line_rows: tl.int32,
    by_stride: tl.int64, by_side_height: tl.int64,
    then_mean: Unaligned, then_var: Unaligned, then_gamma: Unaligned, then_beta: Unaligned,
    then_eps: tl.float32, out: Pointer, out_stride: tl.int32, outputs: tl.int32,
    out_mean: Unaligned, out_var: Unaligned, partials: Pointer, tickets: Pointer, run: tl.int32,
    UNFOLDED: tl.constexpr, X_ALIGN: tl.constexpr, SLOPE: tl.constexpr,
    OUT_ALIGN: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """`out[p, o] = then(sum(relu(bn(x))[p, c] * weight[o, c]))`, and out's moments.

    `x` is [pixels, inputs], `out` [pixels, outputs], and `weight` packed. A program computes `run`
    rows of COLUMNS outputs. If `x` is UNFOLDED, a pixel's inputs are several of its rows side by
    side: one for each line of the window.

    One loop runs over all tiles and their terms, so that loads stay in flight from tile to tile.
    With TRANSPOSED sums, a channel's moments stay within a thread.
    """
    dtype: tl.constexpr = weight.dtype.element_ty
    across = tl.cdiv(outputs, COLUMNS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(0) // across * run
    last = tl.minimum(first + run, pixels)
    blocks, stride, lanes = tl.cdiv(inputs, TERMS), whole(x_stride, X_ALIGN), tl.arange(0, ROWS)
    # Offsets within a tile are 32-bit and never change; each step only moves a scalar base.
    x_offsets = lanes[:, None] * stride + tl.arange(0, TERMS)[None, :]
    weight_offsets = columns[None, :] * whole(inputs, 8) + tl.arange(0, TERMS)[:, None]
    has_weights = (columns < outputs)[None, :]

    pivot = tl.zeros([COLUMNS], tl.float32)
    total, squares = pivot, pivot
    zeros = tl.zeros([COLUMNS, ROWS] if TRANSPOSED else [ROWS, COLUMNS], tl.float32)
    sums, block, start, finished = zeros, -1, first - ROWS, first
    for _ in range(tl.cdiv(last - first, ROWS) * blocks):
        block = tl.where(block == blocks - 1, 0, block + 1)
        start = tl.where(block == 0, start + ROWS, start)
        terms = block * TERMS + tl.arange(0, TERMS)
        has_term = terms < whole(inputs, X_ALIGN)
        if UNFOLDED:
            grid = (depth, height, width, by_depth, by_height, by_width)
            corners = window_rows(start + lanes, grid, (image_step, z_step, y_step))
            # Worked out for each eight terms, which lie side by side.
            line = divide(terms // 8 * 8, by_stride)
            plane = divide(line, by_side_height)
            skipped = plane * (plane_rows - side_height * line_rows) + line * (line_rows - 1)
            offsets = tl.max_constancy(skipped, 8) * stride + terms
            pointers = x + (corners[:, None] * stride + offsets[None, :])
        else:
            pointers = x + (row_starts(start, x_stride, X_ALIGN) + block * TERMS) + x_offsets
        a = tl.load(pointers, (lanes < last - start)[:, None] & has_term[None, :], 0)
        if mean is not None:
            shift, scale, bias = load_norm(mean, var, gamma, beta, eps, terms, has_term)
            a = activated(normalise(a, shift, scale, bias), dtype, PRECISION, SLOPE)
        else:
            a = operand(a, dtype, PRECISION)
        mask = (terms < whole(inputs, 8))[:, None] & has_weights
        b = tl.load(weight + block * TERMS + weight_offsets, mask, 0)
        sums = product(a, b, sums, TRANSPOSED, PRECISION)

        if block == blocks - 1:
            owned = lanes < last - finished
            values = store_outputs(
                tl.trans(sums) if TRANSPOSED else sums, finished + lanes, owned, columns,
                (then_mean, then_var, then_gamma, then_beta, then_eps), out, out_stride, outputs,
                OUT_ALIGN,
            )  # fmt: skip
            if partials is not None:
                pivot, total, squares = tally(
                    values, owned, finished == first, pivot, total, squares
                )
            sums, finished = zeros, finished + ROWS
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
