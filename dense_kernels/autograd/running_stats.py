"""The update of BatchNorm's running statistics from a stage's moments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..schedule.stage import Span
from ..torch_internals import foreach


class Running(NamedTuple):
    """The buffers of one BN that updates them."""

    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None  # None takes the cumulative average


class Updates(NamedTuple):
    """A stage's BNs that update their buffers. Each sequence has an item for each."""

    spans: Sequence[Span]  # its columns in the moments
    momenta: Sequence[float | None]
    means: Sequence[Tensor]
    variances: Sequence[Tensor]
    counters: Sequence[Tensor | None]
    pixels: int | None  # None if other processes' count too; the moments then end with the total
    together: bool  # they have one momentum and one dtype, and share no buffer

    @staticmethod
    def of(tracked: Sequence[tuple[Span, Running]]) -> "Updates":
        entries = [entry for _, entry in tracked]
        means, variances = [e.mean for e in entries], [e.var for e in entries]
        counters, momenta = [e.batches for e in entries], [e.momentum for e in entries]
        together = False
        if tracked and not torch.compiler.is_compiling():  # a compiler joins them by itself
            buffers = [each for each in (*means, *variances, *counters) if each is not None]
            together = (
                len({*momenta}) == len({each.dtype for each in means + variances}) == 1
                and momenta[0] is not None
                and all(foreach.values())
                and len(set(map(id, buffers))) == len(buffers)
            )
        return Updates(
            [span for span, _ in tracked], momenta, means, variances, counters, None, together
        )

    def mapped(self, function: Callable[[Any], Any]) -> "Updates":
        spans, momenta, *buffers, pixels, together = self
        return Updates._make([spans, momenta, *map(function, buffers), pixels, together])


def update(updates: Updates, moments: Tensor) -> None:
    """Updates the buffers, without a host sync."""
    spans, momenta, means, variances, counters, pixels, together = updates
    if not spans:
        return
    mean, var = moments.detach().unbind()
    if pixels is None:
        var, unbias = var + var / (mean[-1] - 1), 1.0
    else:
        unbias = pixels / (pixels - 1)
    if not torch.compiler.is_compiling():
        # Stock BN leaves the version alone, and earlier graphs that saved the buffer need that.
        means, variances = [each.data for each in means], [each.data for each in variances]
    news = [[table[start : start + width] for start, width in spans] for table in (mean, var)]
    # Both forms weigh the old and the new as stock does. A lerp would turn infinity into NaN.
    if together:
        _update_together([*means, *variances], news, counters, momenta[0] or 0.0, unbias)
        return
    for momentum, counter, *pairs in zip(momenta, counters, means, variances, *news, strict=True):
        if counter is not None:
            counter.add_(1)
        rate = 1 / counter.to(mean.dtype) if momentum is None else momentum
        for old, new, factor in zip(pairs[:2], pairs[2:], (1.0, unbias), strict=True):
            old.copy_(old.to(new.dtype) * (1 - rate) + new * (rate * factor))


def _update_together(
    buffers: list[Tensor],
    news: list[list[Tensor]],
    counters: Sequence[Tensor | None],
    momentum: float,
    unbias: float,
) -> None:
    if present := [counter for counter in counters if counter is not None]:
        foreach["add"](present, 1)
    (means, variances), wide = news, buffers
    if buffers[0].dtype != means[0].dtype:  # so that they round once, and the batch's may be larger
        wide = list(means[0].new_empty(sum(sizes := list(map(len, buffers)))).split(sizes))
        foreach["copy"](wide, buffers)
    kept: Any = 1 - momentum  # a CPU would make a tensor of a number for each buffer
    foreach["mul"](wide, wide[0].new_tensor(kept) if wide[0].is_cpu else kept)
    foreach["add"](wide[: len(means)], means, alpha=momentum)
    foreach["add"](wide[len(means) :], variances, alpha=momentum * unbias)
    if wide is not buffers:
        foreach["copy"](buffers, wide)
