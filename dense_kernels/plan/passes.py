"""A stage's passes as functions of flat lists of tensors, on the stage's backend."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.protocol import Kernels
from ..kernels.queue import Tensors
from ..schedule.backward import backward as scheduled_backward
from ..schedule.buffers import Saved
from ..schedule.forward import forward as scheduled_forward
from ..schedule.stage import Options, Outline, Signature, Stage
from . import cache
from .constants import Constants

Run = Callable[[Options, Hashable, list[Any], cache.Work], Any]


def _run(*args: Any) -> Any:
    if not torch_internals.profiler_is_on():
        return cache.run(*args)
    with torch.profiler.record_function("dense_kernels::pass"):
        return cache.run(*args)


def forward(
    outline: Outline, x: Tensor, tensors: Sequence[Tensor], save: bool, run: Run = _run
) -> tuple[Tensor, Saved]:
    """The output, and what `backward` takes. Without `save`, that has only the moments."""

    def work(kernels: Kernels, given: list[Any]) -> Tensors:
        y, saved = scheduled_forward(outline.filled(given[1:]), given[0], kernels, save=save)
        return [y, *(saved if save else Saved(saved.moments, None, None, None, [])).flat()]

    y, *saved = run(outline.options, (outline, save), [x, *tensors], work)
    return y, Saved.of(saved)


def backward(
    outline: Outline, signature: Signature, dy: Tensor, tensors: Sequence[Tensor], saved: Saved,
    needed: Sequence[bool], run: Run = _run,
) -> Tensors:  # fmt: skip
    """The gradients of the input and of each of `tensors`, where `needed` asks for them."""

    def work(kernels: Kernels, given: list[Any]) -> Tensors:
        own, kept = given[1 : len(needed)], Saved.of(given[len(needed) :])
        wanted = set(map(id, itertools.compress(own, needed[1:])))
        stage = outline.filled(own)
        dx, found = scheduled_backward(stage, signature, kernels, kept, given[0], needed[0], wanted)
        return [dx, *[found.get(id(each)) if id(each) in wanted else None for each in own]]

    kept = [t if t is None or t.dim() > 2 else t.contiguous() for t in saved.flat()]
    key = outline, signature, bytes(needed)
    gradients: Tensors = run(outline.options, key, [dy, *tensors, *kept], work)
    return gradients


def infer(
    stages: Sequence[Outline], x: Tensor, tensors: Sequence[Tensor], channels_last: bool
) -> Tensor:
    """Runs consecutive stages that save nothing, as one pass."""
    *inner, last = stages
    outlines = (*[each.laid_out(True) for each in inner], last.laid_out(channels_last))

    def work(kernels: Kernels, given: list[Any]) -> Tensors:
        y, rest = given[0], iter(given[1:])
        for outline in outlines:
            y, _ = scheduled_forward(outline.mapped(lambda _: next(rest)), y, kernels, save=False)
        return [y]

    y: Tensor = _run(last.options, outlines, [x, *tensors], work)[0]
    return y


def infer_frozen(
    stages: Sequence[Stage], constants: Constants, x: Tensor, channels_last: bool
) -> Tensor:
    """As `infer`, for stages whose tensors never change."""

    def work(kernels: Any, given: list[Any]) -> Tensors:
        (y,) = given
        for stage in stages:
            own = stage.mapped(kernels.queue.bind).laid_out(
                channels_last or stage is not stages[-1]
            )
            y, _ = scheduled_forward(own, y, kernels, save=False)
        return [y]

    key = channels_last, *[(id(stage.layers), id(stage.tail), stage.window) for stage in stages]
    y: Tensor = _run(stages[-1].options, key, [x], work, constants)[0]
    return y


def append(options: Options, features: Tensor, out: Tensor) -> None:
    """Copies features into a matrix."""

    def work(kernels: Kernels, given: list[Any]) -> Tensors:
        kernels.append(given[0], given[1], None)
        return []

    _run(options, "append", [features, out], work)
