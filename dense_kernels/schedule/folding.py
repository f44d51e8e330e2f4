"""Rewrites a stage for inference, so that no call has to prepare anything from its weights."""

import torch
from torch import Tensor

from ..kernels.activations import IDENTITY, RELU
from ..kernels.protocol import channels_last, statistics_dtype
from .stage import Chain, Convolution, Normalisation, Stage, Unit


def folded(stage: Stage) -> Stage:
    """It needs running statistics, no dropout and finite weights."""
    *layers, tail = [_chain(chain) for chain in (*stage.layers, stage.tail)]
    entry = stage.entry and stage.entry._replace(weight=channels_last(stage.entry.weight))
    return stage._replace(layers=tuple(layers), tail=tail, entry=entry)


def _chain(chain: Chain) -> Chain:
    units = tuple(map(_complete, chain))
    if len(units) != 2:
        return units
    first, second = units
    if not (first.conv and second.conv and second.norm and first.then == IDENTITY):
        return units
    gamma, beta, mean, var = [_given(vector) for vector in second.norm[:4]]
    if (bias := first.conv.bias) is not None:
        mean = mean.to(statistics_dtype(mean.dtype)) - bias
    # A channel with no scale and no positive shift never opens. One stays, to pass on any NaN.
    kept = (gamma != 0) | (beta > 0) | (var < 0)
    kept |= not (first.is_fusable and second.is_fusable and second.activation == RELU)
    kept[0] |= ~kept.any()
    norm = Normalisation(gamma[kept], beta[kept], mean[kept], var[kept], second.norm.eps)
    narrow, wide = first.conv.weight, second.conv.weight
    if not kept.all():
        narrow, wide = narrow[kept], wide[:, kept].contiguous()
    return (
        first._replace(conv=Convolution(narrow, None, first.conv.window)),
        second._replace(norm=norm, conv=second.conv._replace(weight=wide)),
    )


def _complete(unit: Unit) -> Unit:
    """With a scale and a shift, and a contiguous weight."""
    norm, conv = unit.norm, unit.conv
    if norm is not None:
        gamma = torch.ones_like(_given(norm.mean)) if norm.gamma is None else norm.gamma
        beta = torch.zeros_like(gamma) if norm.beta is None else norm.beta
        norm = norm._replace(gamma=gamma, beta=beta)
    conv = conv and conv._replace(weight=conv.weight.contiguous())
    return unit._replace(norm=norm, conv=conv)


def _given(vector: Tensor | None) -> Tensor:
    assert vector is not None
    return vector
