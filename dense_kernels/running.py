"""The update of BatchNorm's running statistics from a stage's moments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import exchange
from .kernels.protocol import Grid
from .stage import Stage


class Running(NamedTuple):
    """The buffers of one BN that updates them."""

    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None  # None takes the cumulative average


def update(stage: Stage, x: Tensor, moments: Tensor, running: Sequence[Running | None]) -> None:
    """Updates the buffers in `running`, which has an entry for each unit, without a host sync."""
    tracked = [(index, entry) for index, entry in enumerate(running) if entry is not None]
    if not tracked:
        return
    pixels = Grid(x.shape[0], x.shape[2:]).pixels
    group = stage.options.group
    count = pixels if group is None else exchange.total_pixels(pixels, moments, group)
    mean, var = moments.detach().unbind()
    var = var * (count / (count - 1))
    if counters := [entry.batches for _, entry in tracked if entry.batches is not None]:
        torch._foreach_add_(counters, 1)

    reads = stage.columns(x.shape[1]).reads
    compiling = torch.compiler.is_compiling()
    old: list[Tensor] = []
    new: list[Tensor] = []
    rates: list[float] = []
    for index, entry in tracked:
        for buffer, table in ((entry.mean, mean), (entry.var, var)):
            # Stock BN leaves the version alone, and earlier graphs that saved the buffer need that.
            target = buffer if compiling else buffer.data
            value = reads[index].of(table)
            if entry.momentum is not None and target.dtype == value.dtype:
                old.append(target)
                new.append(value)
                rates.append(entry.momentum)
            else:
                assert entry.momentum is not None or entry.batches is not None
                rate = entry.momentum if entry.momentum is not None else 1 / entry.batches.to(value.dtype)  # type: ignore[union-attr]
                target.copy_(target.to(value.dtype).lerp(value, rate))
    if old:
        torch._foreach_lerp_(old, new, rates)
