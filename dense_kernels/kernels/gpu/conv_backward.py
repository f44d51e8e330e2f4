"""The fused BN-ReLU-Conv backward kernel, and the reduction that finishes every backward kernel.

The activations' gradient is `D @ W`, where row p of D holds the neighbours of `dy[p]` side by
side, and the weights' gradient is `D.T @ activations`. A *term* is a column of D: a tap and an
output, with outputs padded to a multiple of 8. Tiles are held transposed, channels by rows, so
that a channel's constants and sums stay in one thread's registers.
"""

import triton
import triton.language as tl

from .steps import (
    Block,
    Loose,
    Pointer,
    coordinates,
    kernel,
    load_norm,
    load_vector,
    normalise,
    operand,
    relu,
    row_starts,
    settled,
    sides,
    whole,
)


@triton.jit
def _load_weights(
    weight: Block, columns: Block, inputs: Block, terms: Block, count: Block
) -> Block:
    stride = whole(inputs, 8)
    mask = (columns < stride)[:, None] & (terms < count)[None, :]
    return tl.load(weight + terms[None, :] * stride + columns[:, None], mask, 0)


@triton.jit
def _load_spread(
    gradient: Block, shape: Block, start: Block, owned: Block, edges: Block, terms: Block,
    dtype: tl.constexpr, ALIGN: tl.constexpr, OUTPUTS_ALIGN: tl.constexpr, TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Block:  # fmt: skip
    """A tile of D, settled if the gradient has a correction."""
    dy, values, stride, offset, slope, mean = gradient
    outputs, side_depth, side_height, side_width, height, width = shape
    output, mask = terms, owned[:, None]
    offsets = (tl.arange(0, owned.shape[0]) * whole(stride, ALIGN))[:, None]
    if TAPS:
        padded = whole(outputs, 8)
        tap, output = terms // padded, terms % padded
        # A tap that read dx to the right sends its gradient dx to the left.
        dx = side_width // 2 - tap % side_width
        dh = side_height // 2 - tap // side_width % side_height
        dz = side_depth // 2 - tap // (side_width * side_height)
        outside = sides(dx < 0, dx > 0) | sides(dh < 0, dh > 0) << 2 | sides(dz < 0, dz > 0) << 4
        outside |= tl.where(tap < side_depth * side_height * side_width, 0, 64)
        mask &= ((edges | 64)[:, None] & outside[None, :]) == 0
        offsets += (((dz * height + dh) * width + dx) * whole(stride, ALIGN))[None, :]
    offsets += output[None, :]
    mask &= (output < whole(outputs, ALIGN))[None, :]
    has_output = output < whole(outputs, OUTPUTS_ALIGN)
    top = row_starts(start, stride, ALIGN)
    d = tl.load(dy + top + offsets, mask, 0)
    if values is not None:
        d = settled(
            d,
            tl.load(values + top + offsets, mask, 0),
            load_vector(offset, output, has_output)[None, :],
            load_vector(slope, output, has_output)[None, :],
            load_vector(mean, output, has_output)[None, :],
        )
        d = tl.where(mask, d, 0)
    if OUTPUTS_ALIGN < ALIGN:  # the wide loads took in a neighbour's columns
        d = tl.where(has_output[None, :], d, 0)
    return operand(d, dtype, PRECISION)


@triton.jit
def _store_weights(
    to: Block, dweight: Block, columns: Block, inputs: Block, terms: Block, count: Block
) -> None:
    stride = whole(inputs, 8)
    mask = (columns < stride)[:, None] & (terms < count)[None, :]
    tl.store(to + terms[None, :] * stride + columns[:, None], dweight, mask)


@kernel
def conv_backward(
    x: Pointer, x_stride: tl.int32, inputs: tl.int32,
    mean: Loose, var: Loose, gamma: Loose, beta: Loose, eps: tl.float32,
    weight: Pointer, side_depth: tl.int32, side_height: tl.int32, side_width: tl.int32,
    pixels: tl.int32, depth: tl.int32, height: tl.int32, width: tl.int32,
    by_depth: tl.int64, by_height: tl.int64, by_width: tl.int64,
    dy: Pointer, dy_values: Pointer, dy_stride: tl.int32, outputs: tl.int32,
    dy_offset: Loose, dy_slope: Loose, dy_mean: Loose,
    partial: Pointer, partial_stride: tl.int32, sums: Pointer, dweights: Pointer, run: tl.int32,
    X_ALIGN: tl.constexpr, DY_ALIGN: tl.constexpr, OUTPUTS_ALIGN: tl.constexpr,
    TAPS: tl.constexpr, ACCUMULATE: tl.constexpr, RESIDENT: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, MORE_TERMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """For `run` rows and COLUMNS channels of `x` [pixels, inputs], with `g` the masked `D @ W`:

        partial (+)= s * g
        sums[program] = sum(g), sum(g * (x - mean))       [programs, 2, inputs]
        dweights[program] = D.T @ relu(bn(x))             [programs, terms, inputs padded to 8]

    RESIDENT says that TERMS + MORE_TERMS hold all terms, and then one launch does all three.
    Otherwise one launch, without `dweights`, loops over the terms; and another, without
    `partial`, has a program for every TERMS terms.
    """
    dtype: tl.constexpr = weight.dtype.element_ty
    count = side_depth * side_height * side_width * whole(outputs, 8)
    program = tl.program_id(0)
    terms = tl.arange(0, TERMS)
    if partial is None:
        terms += program % tl.cdiv(count, TERMS) * TERMS
        program //= tl.cdiv(count, TERMS)
    across = tl.cdiv(inputs, COLUMNS)
    group = program // across
    columns = program % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < inputs
    in_row = (columns < whole(inputs, X_ALIGN))[:, None]
    gradient = (dy, dy_values, dy_stride, dy_offset, dy_slope, dy_mean)
    shape = (outputs, side_depth, side_height, side_width, height, width)
    if mean is not None:
        shift, scale, bias = load_norm(mean, var, gamma, beta, eps, columns, has_column)

    dweight = tl.zeros([COLUMNS, TERMS], tl.float32)
    if RESIDENT:
        w = _load_weights(weight, columns, inputs, terms, count)
    if MORE_TERMS > 0:
        more_terms = TERMS + tl.arange(0, MORE_TERMS)
        more_w = _load_weights(weight, columns, inputs, more_terms, count)
        more_dweight = tl.zeros([COLUMNS, MORE_TERMS], tl.float32)
    dbeta = tl.zeros([COLUMNS], tl.float32)
    moment = tl.zeros([COLUMNS], tl.float32)

    lanes = tl.arange(0, ROWS)
    x_offsets = lanes[None, :] * whole(x_stride, X_ALIGN) + columns[:, None]
    partial_offsets = lanes[None, :] * whole(partial_stride, X_ALIGN) + columns[:, None]
    first = group * run
    last = tl.minimum(first + run, pixels)
    for start in tl.range(first, last, ROWS, num_stages=STAGES):
        rows = start + lanes
        owned = rows < last
        _, z, y, at = coordinates(rows, depth, height, width, by_depth, by_height, by_width)
        edges = sides(at == 0, at == width - 1) | sides(y == 0, y == height - 1) << 2
        edges |= sides(z == 0, z == depth - 1) << 4
        mask = in_row & owned[None, :]
        values = tl.load(x + row_starts(start, x_stride, X_ALIGN) + x_offsets, mask, 0)
        a = values
        if mean is not None:
            before_relu = normalise(values, shift[:, None], scale[:, None], bias[:, None])
            a = relu(before_relu)
        a = operand(a, dtype, PRECISION)

        g = tl.zeros([COLUMNS, ROWS], tl.float32)
        if RESIDENT or partial is None:
            d = _load_spread(
                gradient,
                shape,
                start,
                owned,
                edges,
                terms,
                dtype,
                DY_ALIGN,
                OUTPUTS_ALIGN,
                TAPS,
                PRECISION,
            )
            if RESIDENT:
                g = tl.dot(w, tl.trans(d), g, input_precision=PRECISION)
            if dweights is not None:
                dweight = tl.dot(a, d, dweight, input_precision=PRECISION)
            if MORE_TERMS > 0:
                more_d = _load_spread(
                    gradient,
                    shape,
                    start,
                    owned,
                    edges,
                    more_terms,
                    dtype,
                    DY_ALIGN,
                    OUTPUTS_ALIGN,
                    TAPS,
                    PRECISION,
                )
                g = tl.dot(more_w, tl.trans(more_d), g, input_precision=PRECISION)
                if dweights is not None:
                    more_dweight = tl.dot(a, more_d, more_dweight, input_precision=PRECISION)
        else:
            for term in range(0, count, TERMS):
                d = _load_spread(
                    gradient,
                    shape,
                    start,
                    owned,
                    edges,
                    term + terms,
                    dtype,
                    DY_ALIGN,
                    OUTPUTS_ALIGN,
                    TAPS,
                    PRECISION,
                )
                w = _load_weights(weight, columns, inputs, term + terms, count)
                g = tl.dot(w, tl.trans(d), g, input_precision=PRECISION)

        if partial is not None:
            if mean is not None:
                g = tl.where(before_relu <= 0, 0, g)
                dbeta += tl.sum(g, 1)
                moment += tl.sum(g * (values.to(tl.float32) - shift[:, None]), 1)
                g *= scale[:, None]
            to = partial + row_starts(start, partial_stride, X_ALIGN) + partial_offsets
            if ACCUMULATE:  # a neighbour's columns within the wide stores keep their values
                g = tl.where(has_column[:, None], g, 0) + tl.load(to, mask, 0).to(tl.float32)
            tl.store(to, g, mask)

    if sums is not None:
        tl.store(sums + 2 * group * inputs + columns, dbeta, has_column)
        tl.store(sums + (2 * group + 1) * inputs + columns, moment, has_column)
    if dweights is not None:
        own = dweights + group.to(tl.int64) * count * whole(inputs, 8)
        _store_weights(own, dweight, columns, inputs, terms, count)
        if MORE_TERMS > 0:
            _store_weights(own, more_dweight, columns, inputs, more_terms, count)


@triton.jit
def _total(
    first: Block,
    stride: Block,
    count: Block,
    mask: Block,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
    total = tl.zeros([GROUPS, COLUMNS], tl.float32)
    for start in range(0, count, GROUPS):
        groups = start + tl.arange(0, GROUPS)
        pointers = first[None, :] + groups.to(tl.int64)[:, None] * stride
        total += tl.load(pointers, (groups < count)[:, None] & mask[None, :], 0).to(tl.float32)
    return tl.sum(total, 0)


@kernel
def finish_backward(
    dweights: Pointer, weight_groups: tl.int32, dweight: Loose, inputs: tl.int32, outputs: tl.int32,
    taps: tl.int32, input_stride: tl.int32, tap_stride: tl.int32,
    sums: Pointer, sum_groups: tl.int32, var: Loose, gamma: Loose, eps: tl.float32,
    dgamma: Loose, dbeta: Loose, offset: Loose, slope: Loose, per_pixel: tl.float32,
    GROUPS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up partial sums in a fixed order, into the gradients and the correction of a `Sink`.

    There are programs for each COLUMNS inputs of each tap and output, and then for the BN.
    """
    across = tl.cdiv(inputs, COLUMNS)
    term = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < inputs
    if dweights is not None:  # noqa: SIM102
        if term < taps * outputs:
            tap, output = term // outputs, term % outputs
            stride, padded = whole(inputs, 8), whole(outputs, 8)
            first = dweights + (tap * padded + output) * stride + columns
            total = _total(
                first, taps * padded * stride, weight_groups, columns < stride, GROUPS, COLUMNS
            )
            to = dweight + output * inputs * taps + tap * tap_stride + columns * input_stride
            tl.store(to, total, has_column)
    if sums is not None:  # noqa: SIM102
        if term == taps * outputs:
            rstd = tl.rsqrt(load_vector(var, columns, has_column) + eps)
            beta_sum = _total(sums + columns, 2 * inputs, sum_groups, has_column, GROUPS, COLUMNS)
            moment = _total(
                sums + inputs + columns, 2 * inputs, sum_groups, has_column, GROUPS, COLUMNS
            )
            tl.store(dbeta + columns, beta_sum, has_column)
            tl.store(dgamma + columns, moment * rstd, has_column)
            if offset is not None:
                share = load_vector(gamma, columns, has_column) * rstd * per_pixel
                tl.store(
                    offset + columns,
                    load_vector(offset, columns, has_column) + share * beta_sum,
                    has_column,
                )
                owed = share * rstd * (moment * rstd)
                tl.store(
                    slope + columns, load_vector(slope, columns, has_column) + owed, has_column
                )
