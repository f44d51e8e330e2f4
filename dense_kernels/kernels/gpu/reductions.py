"""Sums over all rows, which the programs of one launch finish among themselves.

Programs are numbered by their group of rows, and within it by their block of columns. Each stores
its share and takes a ticket. The last of a block adds the shares up in a fixed order, so the
result does not depend on which that is.
"""

import triton
import triton.language as tl

from .primitives import Block, load_vector

_SHARES = tl.constexpr(4096)  # that the last program reads at once


@triton.jit
def _place(channels: Block, COLUMNS: tl.constexpr) -> Block:
    """This program's group, block and columns, and the number of groups."""
    across = tl.cdiv(channels, COLUMNS)
    block = tl.program_id(0) % across
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0) // across, block, columns, tl.num_programs(0) // across


@triton.jit
def _is_last(ticket: Block, groups: Block) -> Block:
    """Whether every other group's stores can now be read. The ticket is then zero again."""
    tl.debug_barrier()
    last = tl.atomic_add(ticket, 1, sem="acq_rel") == groups - 1
    tl.store(ticket, 0, last)
    return last


@triton.jit
def _shares(first: Block, groups: Block, count: Block, stride: Block) -> Block:
    pointers = first[None, :] + groups[:, None] * stride
    return tl.load(pointers, (groups < count)[:, None], 0, cache_modifier=".cg")


@triton.jit
def finish_moments(
    rows: Block, pivot: Block, total: Block, squares: Block, moments: Block, partials: Block,
    tickets: Block, channels: Block, pixels: Block,
) -> None:  # fmt: skip
    """Takes the sums of `rows` deviations from `pivot`, and of their squares, into `moments`.

    `partials` is [programs, 2, COLUMNS] and then [programs].
    """
    COLUMNS: tl.constexpr = pivot.shape[0]
    GROUPS: tl.constexpr = _SHARES // COLUMNS
    group, block, columns, count = _place(channels, COLUMNS)
    means = partials + block * count * 2 * COLUMNS + tl.arange(0, COLUMNS)
    counts = partials + tl.num_programs(0) * 2 * COLUMNS + block * count
    shift = total / rows
    tl.store(means + group * 2 * COLUMNS, pivot + shift)
    tl.store(means + (group * 2 + 1) * COLUMNS, squares - total * shift)
    tl.store(counts + group, rows.to(tl.float32))
    if _is_last(tickets + block, count):
        first = tl.load(means, cache_modifier=".cg")
        moved = tl.zeros([GROUPS, COLUMNS], tl.float32)
        spread = tl.zeros([GROUPS, COLUMNS], tl.float32)
        for start in range(0, count, GROUPS):
            groups = start + tl.arange(0, GROUPS)
            weights = tl.load(counts + groups, groups < count, 0, cache_modifier=".cg")[:, None]
            delta = _shares(means, groups, count, 2 * COLUMNS) - first[None, :]
            moved += weights * delta
            spread += _shares(means + COLUMNS, groups, count, 2 * COLUMNS) + weights * delta * delta
        offset = tl.div_rn(tl.sum(moved, 0), pixels * 1.0)
        variance = tl.div_rn(tl.sum(spread, 0), pixels * 1.0) - offset * offset
        mean, var = moments
        tl.store(mean + columns, first + offset, columns < channels)
        tl.store(var + columns, tl.where(variance < 0, 0, variance), columns < channels)


@triton.jit
def _leave_sums(shares: Block, group: Block, sums: Block, columns: Block, mask: Block) -> Block:
    """Stores this program's share of one BN's sums, and returns that BN's `rstd` and `s`."""
    total, moment, var, gamma, eps, _, _ = sums
    tl.store(shares + group * 2 * total.shape[0], total)
    tl.store(shares + (group * 2 + 1) * total.shape[0], moment)
    rstd = tl.rsqrt(load_vector(var, columns, mask) + eps)
    return rstd, load_vector(gamma, columns, mask) * rstd


@triton.jit
def finish_sums(
    norms: Block, offset: Block, slope: Block, partials: Block, tickets: Block, channels: Block,
    pixels: Block,
) -> None:  # fmt: skip
    """Fills the vectors of one `Sink`, or of several that share a correction.

    Each of `norms` is `sum(g)`, `sum(g * (x - mean))`, var, gamma, eps, dgamma and dbeta.
    `partials` is [norms, programs, 2, COLUMNS].
    """
    COLUMNS: tl.constexpr = norms[0][0].shape[0]
    GROUPS: tl.constexpr = _SHARES // COLUMNS
    group, block, columns, count = _place(channels, COLUMNS)
    first = partials + block * count * 2 * COLUMNS + tl.arange(0, COLUMNS)
    mask, step = columns < channels, tl.num_programs(0) * 2 * COLUMNS
    scales: Block = ()
    for index in tl.static_range(len(norms)):
        scales += (_leave_sums(first + index * step, group, norms[index], columns, mask),)
    if offset is not None:
        owed, owed_slope = load_vector(offset, columns, mask), load_vector(slope, columns, mask)
    if _is_last(tickets + block, count):
        for index in tl.static_range(len(norms)):
            totals = tl.zeros([GROUPS, COLUMNS], tl.float32)
            moments = tl.zeros([GROUPS, COLUMNS], tl.float32)
            for start in range(0, count, GROUPS):
                shares, groups = first + index * step, start + tl.arange(0, GROUPS)
                totals += _shares(shares, groups, count, 2 * COLUMNS)
                moments += _shares(shares + COLUMNS, groups, count, 2 * COLUMNS)
            rstd, scale = scales[index]
            beta_sum, gamma_sum = tl.sum(totals, 0), tl.sum(moments, 0) * rstd
            tl.store(norms[index][5] + columns, gamma_sum, mask)
            tl.store(norms[index][6] + columns, beta_sum, mask)
            if offset is not None:
                share = tl.div_rn(scale, pixels * 1.0)
                owed += share * beta_sum
                owed_slope += share * rstd * gamma_sum
        if offset is not None:
            tl.store(offset + columns, owed, mask)
            tl.store(slope + columns, owed_slope, mask)
