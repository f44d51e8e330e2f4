"""A stage in differentiable PyTorch operators, for derivatives beyond the first."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.protocol import Window, as_features
from ..schedule.buffers import Saved
from ..schedule.stage import Chain, Convolution, Normalisation, Outline, Signature, Stage
from .gradient_layout import keeping_layout


class Anchor(torch.autograd.Function):
    """A tensor that takes no memory and stands for `x` in the graph.

    A second derivative needs the input's values, which the buffer holds, and its place in the
    graph. Saving the input for that alone would keep a second copy of it alive.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Graft(torch.autograd.Function):
    """`values`, whose gradient goes to `anchor`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor | None) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def gradients(
    anchor: Tensor | None, outline: Outline, signature: Signature, dy: Tensor,
    tensors: Sequence[Tensor], saved: Saved, needed: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    """As `passes.backward`, but differentiable, and for any kind of tensor."""
    if outline.options.group is not None:
        raise RuntimeError("SyncBatchNorm has no second derivative")
    create_graph, values = torch.is_grad_enabled(), saved.image
    if values is None:
        assert saved.buffer is not None
        span = outline.filled(tensors).columns(signature.channels).input
        values = as_features(span.of(saved.buffer.detach()), signature.grid)
    with torch.enable_grad():
        # Aliases stop the search for gradients here, even if a parameter is also used upstream.
        x, aliases = _Graft.apply(values, anchor), list(map(keeping_layout, tensors))
        y = _output(outline.filled(aliases), x)
        wanted = [t for t, flag in zip([x, *aliases], needed, strict=True) if flag]
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(found) if flag else None for flag in needed]


def _convolve(x: Tensor, conv: Convolution, dtype: torch.dtype) -> Tensor:
    weight, bias, window = conv
    geometry = window.stride, window.padding, window.dilation or 1, window.groups
    operands = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    y: Tensor = getattr(functional, f"conv{x.dim() - 2}d")(*operands, *geometry)
    return y


def _normalise(x: Tensor, norm: Normalisation) -> Tensor:
    gamma, beta, mean, var, eps, groups = norm
    if groups:
        return functional.group_norm(x.contiguous(), groups, gamma, beta, eps)
    return functional.batch_norm(x, mean, var, gamma, beta, mean is None, 0.0, eps)


def _pool(x: Tensor, window: Window) -> Tensor:
    pool = getattr(functional, f"{'max' if window.maximum else 'avg'}_pool{x.dim() - 2}d")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # CPUs lack 16-bit 3-D pooling
    pooled: Tensor = pool(wide, window.size, window.stride, window.padding)
    return pooled.to(x.dtype)


def _chain(
    x: Tensor, chain: Chain, window: Window | None, dtype: torch.dtype, masks: Iterator[Tensor]
) -> Tensor:
    for norm, activation, conv, dropout, then in chain:
        x = activation.forward(x if norm is None else _normalise(x, norm))
        x = x if window is None else _pool(x, window)
        x = x if conv is None else then.forward(_convolve(x, conv, dtype))
        if dropout is not None:
            x = (x.flatten(2) * next(masks).mT * dropout.scale).reshape(x.shape)
    return x


def _output(stage: Stage, x: Tensor) -> Tensor:
    """With the forward pass's flags and dropout masks. It updates nothing."""
    dtype, masks = stage.options.dtype, iter(stage.masks)
    with torch.autocast(x.device.type, enabled=False):
        x = first = x if stage.entry is None else _convolve(x, stage.entry, dtype)
        for chain in stage.layers:
            new = _chain(x, chain, None, dtype, masks)
            x = torch.cat([new, x] if stage.options.prepend else [x, new], 1)
        if stage.options.only_new:
            return x.narrow(1, *stage.columns(first.shape[1]).output).to(dtype)
        y, residual = _chain(x, stage.tail, stage.window, dtype, masks), stage.options.residual
        return y if residual is None else y * residual.scale + first
