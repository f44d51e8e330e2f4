"""The update of BatchNorm's running statistics from a stage's moments."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import exchange
from .stage import Span


class Running(NamedTuple):
    """The buffers of one BN that updates them."""

    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None  # None takes the cumulative average


class Updates(NamedTuple):
    """A stage's BNs that update their buffers, each with its columns in the moments."""

    tracked: list[tuple[Span, Running]]
    pixels: int
    group: "torch.distributed.ProcessGroup | None"


def update(updates: Updates, moments: Tensor) -> None:
    """Updates the buffers, without a host sync."""
    tracked, pixels, group = updates
    if not tracked:
        return
    count = pixels if group is None else exchange.total_pixels(pixels, moments, group)
    mean, var = moments.detach().unbind()
    var = var + var / (count - 1)
    if counters := [entry.batches for _, entry in tracked if entry.batches is not None]:
        torch._foreach_add_(counters, 1)

    compiling = torch.compiler.is_compiling()
    tables = {mean.dtype: (mean, var)}
    old: list[Tensor] = []
    new: list[Tensor] = []
    rates: list[float] = []
    for (start, width), (running_mean, running_var, batches, momentum) in tracked:
        # Stock BN leaves the version alone, and earlier graphs that saved the buffer need that.
        targets = (
            (running_mean, running_var) if compiling else (running_mean.data, running_var.data)
        )
        dtype = running_mean.dtype
        if momentum is None or dtype == torch.float16:  # in which the batch's variance may overflow
            rate = (
                momentum if batches is None or momentum is not None else 1 / batches.to(mean.dtype)
            )
            for target, table in zip(targets, (mean, var), strict=True):
                target.copy_(target.to(table.dtype).lerp(table.narrow(0, start, width), rate))  # type: ignore[arg-type]
            continue
        if dtype not in tables:
            tables[dtype] = (mean.to(dtype), var.to(dtype))
        old += targets
        new += (tables[dtype][0].narrow(0, start, width), tables[dtype][1].narrow(0, start, width))
        rates += (momentum, momentum)
    if old:
        torch._foreach_lerp_(old, new, rates)
