"""The kernels that multiply nothing: moments, settling a gradient, and packing weights."""

import triton.language as tl

from .steps import (
    Loose,
    Pointer,
    kernel,
    load_vector,
    operand,
    row_starts,
    settled,
    store_moments,
    whole,
)


@kernel
def partial_moments(
    x: Pointer, x_stride: tl.int32, channels: tl.int32, pixels: tl.int32, partials: Pointer,
    run: tl.int32, X_ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`partials[program]` = the mean and the squared deviations of `run` rows of `x`."""
    across = tl.cdiv(channels, COLUMNS)
    group = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < channels
    in_row = (columns < whole(channels, X_ALIGN))[None, :]
    first = group * run
    last = tl.minimum(first + run, pixels)
    # Deviations from a rough mean: plain squares would drown a small spread in a large mean.
    pivot = tl.zeros([COLUMNS], tl.float32)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS)
        owned = (rows < last)[:, None]
        values = tl.load(
            x + row_starts(rows, x_stride, X_ALIGN)[:, None] + columns[None, :], owned & in_row, 0
        )
        if start == first:
            pivot = tl.sum(values.to(tl.float32), 0) / tl.minimum(ROWS, last - first)
        deviations = tl.where(owned, values.to(tl.float32) - pivot[None, :], 0)
        total += deviations
        squares += deviations * deviations
    store_moments(
        partials,
        group,
        channels,
        columns,
        has_column,
        last - first,
        pivot,
        tl.sum(total, 0),
        tl.sum(squares, 0),
    )


@kernel
def merge_moments(
    partials: Pointer, channels: tl.int32, pixels: tl.int32, run: tl.int32, mean: Loose, var: Loose,
    GROUPS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges `partials` [groups, 2, channels], each of `run` rows, in a fixed order."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < channels
    count = tl.cdiv(pixels, run)
    pivot = load_vector(partials, columns, has_column)
    total = tl.zeros([GROUPS, COLUMNS], tl.float32)
    squares = tl.zeros([GROUPS, COLUMNS], tl.float32)
    for start in range(0, count, GROUPS):
        groups = start + tl.arange(0, GROUPS)
        mask = (groups < count)[:, None] & has_column[None, :]
        rows = tl.where(groups < count, tl.minimum(run, pixels - groups * run), 0).to(tl.float32)[
            :, None
        ]
        own = partials + 2 * groups[:, None] * channels + columns[None, :]
        delta = tl.load(own, mask, 0) - pivot[None, :]
        total += rows * delta
        squares += tl.load(own + channels, mask, 0) + rows * delta * delta
    shift = tl.div_rn(tl.sum(total, 0), pixels * 1.0)
    variance = tl.div_rn(tl.sum(squares, 0), pixels * 1.0) - shift * shift
    tl.store(mean + columns, pivot + shift, has_column)
    tl.store(var + columns, tl.where(variance < 0, 0, variance), has_column)


@kernel
def settle(
    partial: Pointer, values: Pointer, stride: tl.int32, channels: tl.int32, pixels: tl.int32,
    offset: Loose, slope: Loose, mean: Loose, out: Pointer, out_stride: tl.int32,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out = partial - offset - (values - mean) * slope`, a tile for each program."""
    across = tl.cdiv(channels, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < whole(channels, ALIGN)
    mask = (rows < pixels)[:, None] & has_column[None, :]
    offsets = row_starts(rows, stride, ALIGN)[:, None] + columns[None, :]
    g = tl.load(partial + offsets, mask, 0)
    if values is not None:
        g = settled(
            g,
            tl.load(values + offsets, mask, 0),
            load_vector(offset, columns, has_column)[None, :],
            load_vector(slope, columns, has_column)[None, :],
            load_vector(mean, columns, has_column)[None, :],
        )
    tl.store(out + row_starts(rows, out_stride, ALIGN)[:, None] + columns[None, :], g, mask)


def pack_field(value: int) -> int:
    """Triton specialises on a tuple's items. Large odd ones all look alike to it."""
    return 1 << 62 | value << 1 | 1


def pack_shape(outputs: int, inputs: int, taps: int, channels_last: bool) -> int:
    return outputs << 32 | inputs << 8 | taps << 1 | channels_last


@kernel
def pack_weights(
    like: Loose, addresses: tl.tuple, shapes: tl.tuple, offsets: tl.tuple,
    packed: Pointer, PRECISION: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Packs up to SLOTS weights of `like`'s dtype in one launch; axis 1 of the grid picks one.

    A packed weight is [taps, outputs, inputs] with the last two padded with zeros to a multiple
    of 8, in the dtype of `packed`. The tuples hold `pack_field`s.
    """
    address, shape, offset = addresses[0], shapes[0], offsets[0]
    for slot in tl.static_range(1, SLOTS):
        own = tl.program_id(1) == slot
        address = tl.where(own, addresses[slot], address)
        shape = tl.where(own, shapes[slot], shape)
        offset = tl.where(own, offsets[slot], offset)
    weight = (address << 2 >> 3).to(like.dtype)
    shape, offset = shape << 2 >> 3, offset << 2 >> 3
    outputs, inputs = (shape >> 32).to(tl.int32), (shape >> 8 & 0xFFFFFF).to(tl.int32)
    taps, channels_last = (shape >> 1 & 0x7F).to(tl.int32), (shape & 1) == 1
    stride, padded = whole(inputs, 8), whole(outputs, 8)
    size = taps * padded * stride
    for start in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        column, output, tap = at % stride, at // stride % padded, at // stride // padded
        within = tl.where(channels_last, tap * inputs + column, column * taps + tap)
        mask = (at < size) & (column < inputs) & (output < outputs)
        values = tl.load(weight + output * inputs * taps + within, mask, 0).to(tl.float32)
        tl.store(
            packed + offset + at, operand(values, packed.dtype.element_ty, PRECISION), at < size
        )
