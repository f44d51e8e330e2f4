"""What a forward kernel does with a tile of finished sums."""

import triton
import triton.language as tl

from .primitives import Block, load_norm, narrowed, normalise, row_starts, whole


@triton.jit
def store_outputs(
    sums: Block, rows: Block, owned: Block, columns: Block, then: Block, out: Block,
    out_stride: Block, outputs: Block, ALIGN: tl.constexpr,
) -> Block:  # fmt: skip
    """Stores the `owned` rows, after `then`'s BN and ReLU if it has a mean. Returns them as stored."""
    has_column = columns < whole(outputs, ALIGN)
    if then[0] is not None:
        shift, scale, bias = load_norm(*then, columns, has_column)
        sums = normalise(sums, shift, scale, bias)
    stored = narrowed(sums, out.dtype.element_ty, then[0] is not None)
    to = out + row_starts(rows, out_stride, ALIGN)[:, None] + columns[None, :]
    tl.store(to, stored, owned[:, None] & has_column[None, :])
    return stored.to(tl.float32)


@triton.jit
def tally(
    values: Block, owned: Block, is_first: Block, pivot: Block, total: Block, squares: Block
) -> Block:
    """Adds the `owned` rows' deviations from the first tile's mean, and their squares.

    Plain squares would drown a small spread in a large mean.
    """
    if is_first:
        pivot = tl.sum(tl.where(owned[:, None], values, 0), 0) / tl.sum(owned.to(tl.float32))
    deviations = tl.where(owned[:, None], values - pivot[None, :], 0)
    return pivot, total + tl.sum(deviations, 0), squares + tl.sum(deviations * deviations, 0)
