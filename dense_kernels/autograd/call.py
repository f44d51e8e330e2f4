"""A matched stage in the flat form that runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.protocol import Grid
from ..schedule.stage import Outline, Signature, Stage, outputs_of
from . import custom_ops, function, running_stats
from .running_stats import Running, Updates


class Call(NamedTuple):
    """It is valid for inputs of one shape."""

    outline: Outline
    tensors: Sequence[Tensor]
    updates: Updates
    masks: list[tuple[tuple[int, int, int], float]]  # the shape and rate of each, to be drawn anew

    @staticmethod
    def of(stage: Stage, x: Signature, buffers: Sequence[Running | None]) -> "Call":
        grid, channels, _, _ = stage.first_columns(x)
        reads = stage.columns(channels).reads
        tracked = [(reads[at], entry) for at, entry in enumerate(buffers) if entry is not None]
        call = Call(stage.outline(), stage.tensors(), Updates.of(tracked), [])
        return call.resized(stage, grid)

    def resized(self, stage: Stage, grid: Grid) -> "Call":
        """For a buffer of that grid. `stage` is its own, but for a global pool's window."""
        batch, pixels = grid.batch, math.prod(grid.sizes)
        masks = [
            ((batch, 1 if drop.by_channel else pixels, outputs_of(chain[:length])), drop.rate)
            for chain in stage.chains
            for length, (_, _, _, drop, _) in enumerate(chain, 1)
            if drop is not None
        ]
        updates = self.updates._replace(pixels=grid.pixels if stage.options.group is None else None)
        return Call(self.outline._replace(window=stage.window), self.tensors, updates, masks)

    @property
    def is_pure(self) -> bool:
        """Whether it draws, updates and exchanges nothing."""
        return not (self.masks or self.updates.spans or self.outline.options.group)

    def mapped(self, function: Callable[[Any], Any]) -> "Call":
        outline, tensors, updates, masks = self
        return Call(outline, function(tensors), updates.mapped(function), masks)

    def run(self, x: Tensor, channels_last: bool) -> Tensor:
        """Runs the stage, and updates the running statistics of its units."""
        outline, tensors = self.outline.laid_out(channels_last), [*self.tensors]
        for shape, rate in self.masks:
            tensors.append(torch.rand(shape, dtype=torch.float32, device=x.device) >= rate)
        if torch.compiler.is_compiling():
            y, moments = custom_ops.call(outline, tensors, x)
            running_stats.update(self.updates, moments)
            return y
        update = functools.partial(running_stats.update, self.updates)
        return function.apply(outline, x, tensors, update)
