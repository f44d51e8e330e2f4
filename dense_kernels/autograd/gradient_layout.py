"""Gives a parameter's gradient its layout, where stock operators compute it."""

import torch
from torch import Tensor


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient with its axes in the parameter's order. This is differentiable, and batches."""
    order = sorted(range(parameter.dim()), key=lambda axis: -parameter.stride()[axis])
    return (
        gradient.permute(order)
        .contiguous()
        .permute([order.index(axis) for axis in range(len(order))])
    )


def keeping_layout(parameter: Tensor) -> Tensor:
    """An alias of the parameter, through which any gradient comes in its layout."""
    alias: Tensor = torch.ops.aten.alias(parameter)  # a view would change the strides of axes of 1
    if alias.requires_grad and alias.dim() > 1:
        alias.register_hook(
            lambda gradient: None if gradient is None else _like(parameter, gradient)
        )
    return alias
