"""The layout that stock modules would give a result, so that ours has the same strides."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.protocol import Grid, is_channels_last
from ..kernels.reference import conv_geometry
from ..schedule.stage import Chain, Convolution, Signature, Stage, Unit, outputs_of
from ..torch_internals import conv_keeps_channels_last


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


def _keeps_last(conv: Convolution, grid: Grid, dtype: torch.dtype) -> bool:
    weight, _, window = conv
    if torch.compiler.is_compiling() or len(grid.sizes) == 1:
        return len(grid.sizes) > 1
    one = weight.new_empty((), dtype=dtype)
    x = one.expand(grid.batch, weight.shape[1] * window.groups, *grid.sizes)
    return conv_keeps_channels_last(x, one.expand(weight.shape), conv_geometry(window))


def _after_norm(unit: Unit, layout: Layout, channels: int, on_cpu: bool) -> bool:
    if unit.norm is None:
        return layout.suggested
    if not unit.groups:
        return layout.normalised
    return layout.suggested and on_cpu and unit.groups < channels


def after(stage: Stage, x: Signature, layout: Layout, on_cpu: bool) -> tuple[bool, Layout]:
    """Whether the stage's output would be channels-last, and how that would count in turn."""
    grid, channels, _, _ = stage.first_columns(x)
    pixels = math.prod(grid.sizes)

    def through(chain: Chain, layout: Layout, channels: int) -> bool:
        last = False
        for unit in chain:
            last = _after_norm(unit, layout, channels, on_cpu) and channels * pixels > 1
            if unit.conv is not None:
                last = last or suggests_channels_last(unit.conv.weight)
                last = last and _keeps_last(unit.conv, grid, stage.options.dtype)
                channels = unit.conv.weight.shape[0]
            layout = Layout.dense(last, channels, pixels, on_cpu)
        return last and (channels * pixels > 1 or stage.window is None)

    last = layout.suggested
    if stage.entry is not None:
        last = last or suggests_channels_last(stage.entry.weight)
        last = last and _keeps_last(stage.entry, x.grid, stage.options.dtype)
        layout = Layout.dense(last, channels, pixels, on_cpu)
    input_last, all_new_last = last, True
    for chain in stage.layers:
        layout, growth = Layout.dense(layout.suggested, channels, pixels, on_cpu), outputs_of(chain)
        new = Layout.dense(through(chain, layout, channels), growth, pixels, on_cpu)
        last, channels = layout.suggested and new.suggested, channels + growth
        layout, all_new_last = (
            Layout.dense(last, channels, pixels, on_cpu),
            all_new_last and new.suggested,
        )
    if stage.tail:
        last = through(stage.tail, layout, channels)
    if stage.options.only_new:
        last = all_new_last
    if stage.options.residual is not None and stage.options.residual.input_first:
        last = input_last
    if stage.window is not None and not stage.window.maximum and len(grid.sizes) == 3:
        last = False  # avg_pool3d has no channels-last form
    grid, channels, _, _ = stage.output(x)
    return last, Layout.dense(last, channels, math.prod(grid.sizes), on_cpu)
