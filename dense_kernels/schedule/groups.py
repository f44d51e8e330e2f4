"""Group norm's statistics, from those of each channel. Vectors may have a row for each image."""

import torch
from torch import Tensor

from ..kernels.protocol import Correction, Moments, Norm, Sink


def _grouped(vector: Tensor, groups: int) -> Tensor:
    return vector.unflatten(-1, (groups, -1))


def merge_moments(channels: Moments, groups: int, out: Moments) -> None:
    """Gives each channel its group's moments."""
    spread, mean = torch.var_mean(_grouped(channels.mean, groups), -1, correction=0, keepdim=True)
    _grouped(out.mean, groups).copy_(mean)
    _grouped(out.var, groups).copy_(spread + _grouped(channels.var, groups).mean(-1, True))


def add_correction(norm: Norm, sink: Sink, owed: Correction, groups: int, pixels: int) -> None:
    """As a `Sink` does for one channel. `owed` is centred on the channel's mean, not the group's."""
    assert sink.dbeta is not None and sink.dgamma is not None
    rstd = _grouped((norm.var + norm.eps).rsqrt(), groups)
    sums = _grouped(torch.stack([sink.dbeta, sink.dgamma]) * norm.gamma, groups)
    offset, slope = (sums.mean(-1, True) * (rstd / pixels)).unbind()
    _grouped(owed.slope, groups).add_(slope.mul_(rstd))
    shift = _grouped(owed.mean - norm.mean, groups)
    _grouped(owed.offset, groups).add_(offset.addcmul_(slope, shift))
