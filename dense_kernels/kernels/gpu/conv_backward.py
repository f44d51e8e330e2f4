"""The fused BN-ReLU-Conv backward kernels.

The activations' gradient is `D @ W`, where row p of D holds the neighbours of `dy[p]` side by
side, and the weights' gradient is `D.T @ activations`. A *term* is a column of D: a tap and an
output, with outputs padded to a multiple of 8. Tiles are held transposed, channels by rows, so
that a channel's constants and sums stay in one thread's registers.
"""

import triton
import triton.language as tl

from .binaries import Kernel, Pointer, Unaligned
from .primitives import (
    Block,
    activated,
    affine,
    landed,
    load_norm,
    load_vector,
    operand,
    rectified_backward,
    row_starts,
    settled,
    tap_rows,
    whole,
    window_rows,
)
from .reductions import finish_sums


@triton.jit
def _matrix(
    first: Block, stride: Block, rows: Block, columns: Block, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr,
) -> Block:  # fmt: skip
    """What `_load` and `_store` take. With TMA, the copy engine finds addresses and edges."""
    if TMA:
        shape = [rows, columns]
        return tl.make_tensor_descriptor(first, shape, [whole(stride, ALIGN), 1], [ROWS, COLUMNS])
    else:
        lanes, spots = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
        offsets = lanes[:, None] * whole(stride, ALIGN) + spots[None, :]
        return first, offsets, whole(stride, ALIGN), rows - lanes, whole(columns, ALIGN), spots


@triton.jit
def _pointers(matrix: Block, top: Block, left: Block) -> Block:
    first, offsets, stride, rows_left, columns, spots = matrix
    mask = (top < rows_left)[:, None] & (left + spots < columns)[None, :]
    return first + (top.to(tl.int64) * stride + left) + offsets, mask


@triton.jit
def _load(matrix: Block, top: Block, left: Block, TMA: tl.constexpr) -> Block:
    if TMA:
        return matrix.load([top, left])
    else:
        pointers, mask = _pointers(matrix, top, left)
        return tl.load(pointers, mask, 0)


@triton.jit
def _store(matrix: Block, top: Block, left: Block, values: Block, TMA: tl.constexpr) -> None:
    if TMA:
        matrix.store([top, left], values)
    else:
        pointers, mask = _pointers(matrix, top, left)
        tl.store(pointers, values, mask)


@triton.jit
def _weight_offsets(columns: Block, terms: Block, shape: Block, stride: Block) -> Block:
    """Where a packed weight has a tile of channels by terms, and whether it does."""
    inputs, outputs, taps = shape
    padded = whole(outputs, 8)
    rows = (terms % padded * taps + terms // padded) * whole(stride, 8)
    mask = (columns < whole(inputs, 8))[:, None] & (terms < taps * padded)[None, :]
    return rows[None, :] + columns[:, None], mask


@triton.jit
def _load_weights(
    weight: Block, stride: Block, columns: Block, terms: Block, shape: Block
) -> Block:
    offsets, mask = _weight_offsets(columns, terms, shape, stride)
    return tl.load(weight + offsets, mask, 0)


@triton.jit
def _store_share(
    shares: Block, group: Block, dweight: Block, columns: Block, terms: Block, shape: Block
) -> None:
    inputs, outputs, taps = shape
    offsets, mask = _weight_offsets(columns, terms, shape, inputs)
    own = shares + group.to(tl.int64) * (taps * whole(outputs, 8)) * whole(inputs, 8)
    tl.store(own + offsets, dweight, mask)


@triton.jit
def _through_norm(g: Block, values: Block, norm: Block, sums: Block, SLOPE: tl.constexpr) -> Block:
    """The ReLU's input, `s * g` after its mask, and the BN's two sums with this tile's added."""
    shift, scale, bias = norm
    centred = values.to(tl.float32) - shift[:, None]
    before_relu = affine(centred, scale[:, None], bias[:, None])
    g = rectified_backward(g, before_relu, SLOPE)
    sums = (sums[0] + tl.sum(g, 1), sums[1] + tl.sum(g * centred, 1))
    return before_relu, g * scale[:, None], sums


@triton.jit
def _activations(
    before_relu: Block, owned: Block, beside: Block, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    TMA: tl.constexpr, SLOPE: tl.constexpr,
) -> Block:  # fmt: skip
    # Rows past the end load as 0, and could activate to infinity.
    if DTYPE == tl.float16:  # noqa: SIM300
        before_relu = tl.where(owned[None, :], before_relu, 0)
    return activated(before_relu, DTYPE, PRECISION, SLOPE, beside, not TMA)


@triton.jit
def _settled(
    d: Block, values: Block, correction: Block, terms: Block, has_term: Block, owned: Block
) -> Block:
    offset = load_vector(correction[0], terms, has_term)[None, :]
    slope = load_vector(correction[1], terms, has_term)[None, :]
    mean = load_vector(correction[2], terms, has_term)[None, :]
    return tl.where(owned[:, None], settled(d, values, offset, slope, mean), 0)


@triton.jit
def _load_terms(
    gradient: Block, place: Block, terms: Block, DTYPE: tl.constexpr, ALIGN: tl.constexpr,
    TAPS: tl.constexpr, PRECISION: tl.constexpr,
) -> Block:  # fmt: skip
    """A tile of D. A 1x1's is the gradient itself, which this settles if it has a correction."""
    dy, values, stride, outputs, offset, slope, mean, taps, sides, steps = gradient
    start, corners, owned = place
    if TAPS:
        padded = whole(outputs, 8)
        rows = tap_rows(taps - 1 - terms // padded, sides, steps)  # gradients flow against a tap
        offsets = corners[:, None] * padded + (rows * padded + terms % padded)[None, :]
        d = tl.load(dy + offsets, owned[:, None] & (terms < taps * padded)[None, :], 0)
    else:
        offsets = tl.arange(0, owned.shape[0])[:, None] * whole(stride, ALIGN) + terms[None, :]
        top, has_term = row_starts(start, stride, ALIGN), terms < whole(outputs, ALIGN)
        mask = owned[:, None] & has_term[None, :]
        d = tl.load(dy + top + offsets, mask, 0)
        if values is not None:
            stored = tl.load(values + top + offsets, mask, 0)
            d = _settled(d, stored, (offset, slope, mean), terms, has_term, owned)
        d = operand(d, DTYPE, PRECISION)
    return d


@Kernel
def conv_backward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Unaligned, var: Unaligned, gamma: Unaligned, beta: Unaligned, eps: tl.float32,
    weight: Pointer, weight_stride: tl.int32, taps: tl.int32,
    depth: tl.int32, height: tl.int32, width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    image_step: tl.int32, z_step: tl.int32, y_step: tl.int32,
    side_height: tl.int32, side_width: tl.int32, plane_rows: tl.int32, line_rows: tl.int32,
    dy: Pointer, dy_values: Pointer, dy_stride: tl.int32, outputs: tl.int32,
    dy_offset: Pointer, dy_slope: Pointer, dy_mean: Pointer,
    partial: Pointer, partial_stride: tl.int32, dgamma: Unaligned, dbeta: Unaligned,
    offset: Unaligned, slope: Unaligned, partials: Pointer, tickets: Pointer, shares: Pointer,
    settled_dy: Pointer, settled_stride: tl.int32, run: tl.int32,
    DTYPE: tl.constexpr, X_ALIGN: tl.constexpr, DY_ALIGN: tl.constexpr,
    UNFOLDED: tl.constexpr, TAPS: tl.constexpr, ACCUMULATE: tl.constexpr, RESIDENT: tl.constexpr,
    PRECISION: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TERMS: tl.constexpr, MORE_TERMS: tl.constexpr, STAGES: tl.constexpr, SLOPE: tl.constexpr,
    DX: tl.constexpr,
) -> None:  # fmt: skip
    """For `run` rows and COLUMNS channels of `x` [pixels, inputs], with `g` the masked `D @ W`:

        partial (+)= s * g, and the rest of a `Sink`
        shares[group of rows] = D.T @ relu(bn(x)), laid out as a packed weight
        settled_dy = D, for a 1x1 of at most COLUMNS inputs and TERMS outputs

    RESIDENT says that TERMS + MORE_TERMS hold all terms, and then one launch can do both. Otherwise
    one launch, without `shares`, loops over the terms; and another, without `partial`, has a
    program for every TERMS terms. With TAPS, `dy` is as `settle` leaves it with a border. UNFOLDED
    is as in `pointwise_forward`.
    """
    program, term, count = tl.program_id(0), 0, taps * whole(outputs, 8)
    if partial is None:
        term = program % tl.cdiv(count, TERMS) * TERMS
        program //= tl.cdiv(count, TERMS)
    across = tl.cdiv(inputs, COLUMNS)
    group, left = program // across, program % across * COLUMNS
    columns, terms, lanes = (
        left + tl.arange(0, COLUMNS),
        term + tl.arange(0, TERMS),
        tl.arange(0, ROWS),
    )
    first = group * run
    last = tl.minimum(first + run, pixels)
    shape, sides, tap_steps = (
        (inputs, outputs, taps),
        (side_height, side_width),
        (plane_rows, line_rows, DX),
    )
    gradient = (
        dy,
        dy_values,
        dy_stride,
        outputs,
        dy_offset,
        dy_slope,
        dy_mean,
        taps,
        sides,
        tap_steps,
    )
    grid, steps = (
        (depth, height, width, by_depth, by_height, by_width),
        (image_step, z_step, y_step),
    )
    if not UNFOLDED:
        xs = _matrix(x, x_stride, last, inputs, X_ALIGN, ROWS, COLUMNS, TMA)
    if partial is not None:
        sink = _matrix(partial, partial_stride, last, inputs, X_ALIGN, ROWS, COLUMNS, TMA)
    if mean is not None:
        norm = load_norm(mean, var, gamma, beta, eps, columns, columns < inputs)
    if settled_dy is not None:
        kept = _matrix(settled_dy, settled_stride, last, outputs, DY_ALIGN, ROWS, TERMS, TMA)
    if RESIDENT:
        w = _load_weights(weight, weight_stride, columns, terms, shape)
    if MORE_TERMS > 0:
        more_terms = TERMS + tl.arange(0, MORE_TERMS)
        more_w = _load_weights(weight, weight_stride, columns, more_terms, shape)
        more_dweight = tl.zeros([COLUMNS, MORE_TERMS], tl.float32)
    dweight = tl.zeros([COLUMNS, TERMS], tl.float32)
    sums = (tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32))

    for start in tl.range(first, last, ROWS, num_stages=STAGES):
        owned = lanes < last - start
        corners = window_rows(start + lanes, grid, steps)
        place = (start, corners, owned)
        if UNFOLDED:
            stride = whole(x_stride, X_ALIGN)
            lines = tap_rows(columns // stride, sides, tap_steps) * stride + columns % stride
            mask = owned[:, None] & (columns < whole(inputs, X_ALIGN))[None, :]
            values = tl.trans(tl.load(x + (corners[:, None] * stride + lines[None, :]), mask, 0))
        else:
            values = tl.trans(_load(xs, start, left, TMA))
        g = tl.zeros([COLUMNS, ROWS], tl.float32)
        if RESIDENT or partial is None:
            d = _load_terms(gradient, place, terms, DTYPE, DY_ALIGN, TAPS, PRECISION)
            if RESIDENT:
                g = tl.dot(w, tl.trans(d), g, input_precision=PRECISION)
            if MORE_TERMS > 0:
                more_d = _load_terms(gradient, place, more_terms, DTYPE, DY_ALIGN, TAPS, PRECISION)
                g = tl.dot(more_w, tl.trans(more_d), g, input_precision=PRECISION)
        else:
            for later in range(0, count, TERMS):
                d = _load_terms(gradient, place, later + terms, DTYPE, DY_ALIGN, TAPS, PRECISION)
                w = _load_weights(weight, weight_stride, columns, later + terms, shape)
                g = tl.dot(w, tl.trans(d), g, input_precision=PRECISION)

        if settled_dy is not None:
            _store(kept, start, 0, d, TMA)

        if mean is not None:
            before_relu, g, sums = _through_norm(g, values, norm, sums, SLOPE)
        if partial is not None:
            if ACCUMULATE:
                g += tl.trans(_load(sink, start, left, TMA)).to(tl.float32)
            _store(sink, start, left, tl.trans(g.to(partial.dtype.element_ty)), TMA)
        if shares is not None:
            if mean is not None:
                beside = None if partial is None else g
                a = _activations(before_relu, owned, beside, DTYPE, PRECISION, TMA, SLOPE)
            else:
                a = operand(values, DTYPE, PRECISION)
            dweight = tl.dot(a, d, dweight, input_precision=PRECISION)
            if MORE_TERMS > 0:
                more_dweight = landed(tl.dot(a, more_d, more_dweight, input_precision=PRECISION))
            dweight = landed(dweight)

    if shares is not None:
        _store_share(shares, group, dweight, columns, terms, shape)
        if MORE_TERMS > 0:
            _store_share(shares, group, more_dweight, columns, more_terms, shape)
    if partials is not None:
        own = (sums[0], sums[1], var, gamma, eps, dgamma, dbeta)
        finish_sums((own,), offset, slope, partials, tickets, inputs, pixels)


@Kernel
def pair_backward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32, pixels: tl.int32,
    mean: Unaligned, var: Unaligned, gamma: Unaligned, beta: Unaligned, eps: tl.float32,
    weight: Pointer, weight_stride: tl.int32,
    dy: Pointer, dy_values: Pointer, dy_stride: tl.int32, outputs: tl.int32,
    dy_offset: Pointer, dy_slope: Pointer, dy_mean: Pointer,
    dgamma: Unaligned, dbeta: Unaligned, shares: Pointer,
    other_mean: Unaligned, other_var: Unaligned, other_gamma: Unaligned, other_beta: Unaligned,
    other_eps: tl.float32, other_weight: Pointer, other_weight_stride: tl.int32,
    other_dy: Pointer, other_dy_stride: tl.int32,
    other_dgamma: Unaligned, other_dbeta: Unaligned, other_shares: Pointer,
    partial: Pointer, partial_stride: tl.int32, offset: Unaligned, slope: Unaligned,
    partials: Pointer, tickets: Pointer, run: tl.int32,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, SLOPE: tl.constexpr,
) -> None:  # fmt: skip
    """`conv_backward` for two 1x1s of one shape, in one pass over the `x` and `partial` of both.

    `other_dy` is settled. TERMS hold all outputs, and every row is a multiple of 16
    bytes.
    """
    ALIGN: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    across = tl.cdiv(inputs, COLUMNS)
    group, left = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    columns, terms = left + tl.arange(0, COLUMNS), tl.arange(0, TERMS)
    first, shape, has_column = group * run, (inputs, outputs, 1), columns < inputs
    last = tl.minimum(first + run, pixels)
    ds = _matrix(dy, dy_stride, last, outputs, ALIGN, ROWS, TERMS, TMA)
    if dy_values is not None:
        zs = _matrix(dy_values, dy_stride, last, outputs, ALIGN, ROWS, TERMS, TMA)
        correction = (dy_offset, dy_slope, dy_mean)
    xs = _matrix(x, x_stride, last, inputs, ALIGN, ROWS, COLUMNS, TMA)
    sink = _matrix(partial, partial_stride, last, inputs, ALIGN, ROWS, COLUMNS, TMA)
    other_ds = _matrix(other_dy, other_dy_stride, last, outputs, ALIGN, ROWS, TERMS, TMA)
    norm = load_norm(mean, var, gamma, beta, eps, columns, has_column)
    other_norm = load_norm(
        other_mean, other_var, other_gamma, other_beta, other_eps, columns, has_column
    )
    w = _load_weights(weight, weight_stride, columns, terms, shape)
    other_w = _load_weights(other_weight, other_weight_stride, columns, terms, shape)
    dweight = tl.zeros([COLUMNS, TERMS], tl.float32)
    sums = (tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32))
    other_dweight, other_sums = dweight, sums

    for start in range(first, last, ROWS):
        owned = tl.arange(0, ROWS) < last - start
        values = tl.trans(_load(xs, start, left, TMA))
        d = _load(ds, start, 0, TMA)
        if dy_values is not None:
            d = _settled(
                d, _load(zs, start, 0, TMA), correction, terms, terms < whole(outputs, ALIGN), owned
            )
        d = operand(d, DTYPE, PRECISION)
        g = tl.dot(w, tl.trans(d), input_precision=PRECISION)
        before_relu, both, sums = _through_norm(g, values, norm, sums, SLOPE)
        if shares is not None:
            a = _activations(before_relu, owned, both, DTYPE, PRECISION, TMA, SLOPE)
            dweight = landed(tl.dot(a, d, dweight, input_precision=PRECISION))

        d = _load(other_ds, start, 0, TMA)
        g = tl.dot(other_w, tl.trans(d), input_precision=PRECISION)
        before_relu, g, other_sums = _through_norm(g, values, other_norm, other_sums, SLOPE)
        both += g + tl.trans(_load(sink, start, left, TMA)).to(tl.float32)
        _store(sink, start, left, tl.trans(both.to(DTYPE)), TMA)
        if shares is not None:
            a = _activations(before_relu, owned, both, DTYPE, PRECISION, TMA, SLOPE)
            other_dweight = landed(tl.dot(a, d, other_dweight, input_precision=PRECISION))

    if shares is not None:
        _store_share(shares, group, dweight, columns, terms, shape)
        _store_share(other_shares, group, other_dweight, columns, terms, shape)
    own = (sums[0], sums[1], var, gamma, eps, dgamma, dbeta)
    other = (
        other_sums[0], other_sums[1], other_var, other_gamma, other_eps, other_dgamma, other_dbeta
    )  # fmt: skip
    finish_sums((other, own), offset, slope, partials, tickets, inputs, pixels)
