"""Batch statistics shared between processes, for `SyncBatchNorm`.

Each BN makes the very collectives that the stock module would. So ranks agree however each runs
it: fused, or as a module because something is hooked there.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_internals
from ..kernels.protocol import Correction, Moments, Norm, Sink


def merged_moments(
    local: Moments, pixels: int, eps: float, group: dist.ProcessGroup
) -> tuple[Moments, Tensor]:
    """The moments of all ranks' values, and how many there are. Ranks may hold unequal batches."""
    mean, var = local
    own = torch.cat([mean, (var + eps).rsqrt(), mean.new_full((1,), pixels)])
    if not pixels:
        own.zero_()
    ranks = own.new_empty(dist.get_world_size(group), len(own))
    if torch_internals.backend_name(group) == "gloo":
        dist.all_gather(list(ranks), own, group=group)
    else:
        dist.all_gather_into_tensor(ranks, own, group=group)
    means, rstds, counts = ranks.double().split([len(mean), len(mean), 1], 1)
    shares = counts / counts.sum()
    variances = (rstds**-2 - eps).clamp(min=0).where(counts > 0, 0)
    merged = (shares * means).sum(0)
    spread = (shares * (variances + (means - merged).square())).sum(0)
    return Moments(merged.to(mean.dtype), spread.to(mean.dtype)), counts.sum().to(mean.dtype)


def merged_sums(total: Tensor, moment: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    """`sum(g)` and `sum(g * (x - mean))` over all ranks."""
    sums = torch.cat([total, moment])
    dist.all_reduce(sums, group=group)
    return sums.chunk(2)


def share_moments(
    table: Tensor, local: Tensor, merged: Tensor, count: Tensor, pixels: int, eps: float,
    group: dist.ProcessGroup,
) -> None:  # fmt: skip
    """One BN's exchange, on its columns of the tables. A column keeps what its first reader got."""
    local.copy_(local.where(merged, table))
    shared, total = merged_moments(Moments(*local), pixels, eps, group)
    table.copy_(table.where(merged, torch.stack(shared)))
    merged.fill_(True)
    count.copy_(total)


def share_sums(
    norm: Norm, sink: Sink, owed: Correction, count: Tensor, group: dist.ProcessGroup
) -> None:
    """Adds one BN's correction, from all ranks' sums."""
    assert sink.dbeta is not None and sink.dgamma is not None
    rstd = (norm.var + norm.eps).rsqrt()
    total, moment = merged_sums(sink.dbeta, sink.dgamma / rstd, group)
    share = norm.gamma * rstd / count
    owed.offset.add_(share * total)
    owed.slope.add_(share * rstd * rstd * moment)
