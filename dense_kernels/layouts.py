"""The layout that stock modules would give a result, so that ours has the same strides."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.protocol import Grid, Window, is_channels_last
from .stage import Chain, Signature, Stage


class Layout(NamedTuple):
    """Whether features count as channels-last. PyTorch's operators do not all ask alike."""

    suggested: bool  # for a convolution, a pool or a concatenation
    normalised: bool  # for a BN

    @staticmethod
    def of(x: Tensor) -> "Layout":
        suggested = suggests_channels_last(x)
        if x.dim() not in (4, 5) or x.device.type != "cpu":
            return Layout(suggested, suggested)
        return Layout(suggested, not x.is_contiguous() and (suggested or is_channels_last(x)))

    @staticmethod
    def dense(last: bool, channels: int, pixels: int, on_cpu: bool) -> "Layout":
        """Of a new tensor in one of the two layouts, whose images have that many pixels."""
        last = last and channels * pixels > 1
        return Layout(last, last and not (on_cpu and 1 in (channels, pixels)))


def suggests_channels_last(x: Tensor) -> bool:
    """PyTorch's `suggest_memory_format`: the strides grow from the channels' to the batch's."""
    if x.dim() not in (4, 5) or x.stride(1) == 0:
        return False
    least = x.stride(1)
    for axis in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.shape[axis] == 0 or x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return False
        least = x.stride(axis) * x.shape[axis]
    return True


def _convolution_keeps_last(
    weight: Tensor, grid: Grid, dtype: torch.dtype, window: Window | None = None
) -> bool:
    """Whether the library that stock would choose for this convolution can work channels-last."""
    axes = len(grid.sizes)
    if torch.compiler.is_compiling() or axes == 1:
        return axes > 1
    one, ones = weight.new_empty((), dtype=dtype), [1] * axes
    stride, padding = (
        (window.stride, window.padding)
        if window
        else (ones, [side // 2 for side in weight.shape[2:]])
    )
    x = one.expand(grid.batch, weight.shape[1], *grid.sizes)
    backend = torch._C._select_conv_backend(
        x, one.expand(weight.shape), None, stride, padding, ones, False, [0] * axes, 1
    )
    last = one.new_empty([2] * weight.dim()).movedim(-1, 1)
    return bool(
        torch._C._conv_determine_backend_memory_format(last, last, backend)
        != torch.contiguous_format
    )


def after(stage: Stage, x: Signature, layout: Layout, on_cpu: bool) -> tuple[bool, Layout]:
    """Whether the stage's output would be channels-last, and how that would count in turn."""
    grid, channels, _, _ = stage.first_columns(x)
    pixels = math.prod(grid.sizes)

    def through(chain: Chain, layout: Layout, channels: int) -> bool:
        last = False
        for unit in chain:
            last = layout.normalised and channels * pixels > 1
            if unit.weight is not None:
                last, channels = last or suggests_channels_last(unit.weight), unit.outputs
                last = last and _convolution_keeps_last(unit.weight, grid, stage.options.dtype)
            layout = Layout.dense(last, channels, pixels, on_cpu)
        return last and (channels * pixels > 1 or stage.window is None)

    last = layout.suggested
    if stage.entry is not None:
        weight, window = stage.entry
        last = last or suggests_channels_last(weight)
        last = last and _convolution_keeps_last(weight, x.grid, stage.options.dtype, window)
        layout = Layout.dense(last, channels, pixels, on_cpu)
    for chain in stage.layers:
        layout = Layout.dense(layout.suggested, channels, pixels, on_cpu)
        new = Layout.dense(through(chain, layout, channels), chain[-1].outputs, pixels, on_cpu)
        last, channels = layout.suggested and new.suggested, channels + chain[-1].outputs
        layout = Layout.dense(last, channels, pixels, on_cpu)
    if stage.tail:
        last = through(stage.tail, layout, channels)
    if stage.window is not None and not stage.window.maximum and len(grid.sizes) == 3:
        last = False  # avg_pool3d has no channels-last form
    grid, channels, _, _ = stage.output(x)
    return last, Layout.dense(last, channels, math.prod(grid.sizes), on_cpu)


def like(parameter: Tensor, gradient: Tensor) -> Tensor:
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
            lambda gradient: None if gradient is None else like(parameter, gradient)
        )
    return alias
