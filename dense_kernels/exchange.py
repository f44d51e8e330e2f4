"""Batch statistics shared between processes, for `SyncBatchNorm`.

A channel is exchanged once in forward and once in backward, however many BNs read it.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from .kernels.protocol import Correction, Moments


def total_pixels(pixels: int, like: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The number of values per channel over all ranks, which may hold unequal batches."""
    total = like.new_full((), pixels, dtype=torch.float64)
    dist.all_reduce(total, group=group)
    return total


def merge_moments(moments: Moments, pixels: int, group: dist.ProcessGroup) -> None:
    """Replaces this rank's moments by those of all ranks' values."""
    local = torch.stack([*moments, torch.full_like(moments.mean, pixels)])
    if not pixels:
        local.zero_()
    ranks = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(ranks, local, group=group)
    means, variances, counts = torch.stack(ranks, 1).double()
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    moments.var.copy_((shares * (variances + (means - mean).square())).sum(0))
    moments.mean.copy_(mean)


def merge_correction(correction: Correction, pixels: int, group: dist.ProcessGroup) -> None:
    """Replaces this rank's correction, a mean over its own rows, by the mean over all ranks'."""
    sums = torch.stack([correction.offset, correction.slope, torch.ones_like(correction.offset)])
    dist.all_reduce(sums.mul_(pixels), group=group)
    correction.offset.copy_(sums[0] / sums[2])
    correction.slope.copy_(sums[1] / sums[2])
