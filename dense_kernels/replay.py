"""A stage in differentiable PyTorch operators, for derivatives beyond the first."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .kernels.protocol import Window
from .stage import Chain, Stage, Unit


def _activate(x: Tensor, unit: Unit) -> Tensor:
    batch_statistics = unit.mean is None
    return functional.batch_norm(
        x, unit.mean, unit.var, unit.gamma, unit.beta, batch_statistics, 0.0, unit.eps
    ).relu()


def _conv(x: Tensor) -> Any:
    return getattr(functional, f"conv{x.dim() - 2}d")


def _convolve(x: Tensor, unit: Unit, dtype: torch.dtype) -> Tensor:
    if unit.weight is None:
        return x
    bias = None if unit.bias is None else unit.bias.to(dtype)
    padding = [side // 2 for side in unit.weight.shape[2:]]
    y: Tensor = _conv(x)(x.to(dtype), unit.weight.to(dtype), bias, padding=padding)
    if unit.keep is not None:
        y = (y.flatten(2) * unit.keep.mT * unit.keep_scale).reshape(y.shape)
    return y


def _pool(x: Tensor, window: Window) -> Tensor:
    pool = getattr(functional, f"{'max' if window.maximum else 'avg'}_pool{x.dim() - 2}d")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # CPUs lack 16-bit 3-D pooling
    pooled: Tensor = pool(wide, window.size, window.stride, window.padding)
    return pooled.to(x.dtype)


def _chain(x: Tensor, chain: Chain, window: Window | None, dtype: torch.dtype) -> Tensor:
    for unit in chain:
        x = _activate(x, unit)
        x = _convolve(x if window is None else _pool(x, window), unit, dtype)
    return x


def replay(stage: Stage, x: Tensor) -> Tensor:
    """The stage's output, with the forward pass's flags and dropout masks. It updates nothing."""
    dtype = stage.options.dtype
    with torch.autocast(x.device.type, enabled=False):
        if stage.entry is not None:
            weight, (_, _, stride, padding) = stage.entry
            x = _conv(x)(x.to(dtype), weight.to(dtype), None, stride, padding)
        for chain in stage.layers:
            new = _chain(x, chain, None, dtype)
            x = torch.cat([new, x] if stage.options.prepend else [x, new], 1)
        return _chain(x, stage.tail, stage.window, dtype)
