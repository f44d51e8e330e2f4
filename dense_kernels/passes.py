"""A stage's two passes as functions of flat lists of tensors, on the stage's backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels, schedule
from .kernels.protocol import Kernels
from .kernels.tape import Tensors
from .schedule import Saved
from .stage import UNIT_PARAMETERS, UNIT_TENSORS, Outline, Signature


def forward(
    outline: Outline, x: Tensor, tensors: Tensors, save: bool, backend: str | None = None
) -> Tensors:
    """The output and the moments; and with `save`, the rest of what `backward` takes as `saved`."""

    def work(chosen: Kernels) -> Tensors:
        y, (moments, *kept, inner) = schedule.forward(outline.filled(tensors), x, chosen, save=save)
        return [y, moments, *kept, *inner] if save else [y, moments]

    return _run(outline, backend, ("forward", save), [x, *tensors], work)


class Inference(NamedTuple):
    """Consecutive stages that save nothing."""

    outlines: list[Outline]
    tensors: Tensors  # of each stage in turn


def infer(inference: Inference, x: Tensor, channels_last: bool) -> Tensor:
    """Runs the stages as one pass."""
    (*inner, last), tensors = inference
    outlines = (*inner, last.laid_out(channels_last))

    def work(chosen: Kernels) -> Tensors:
        y, rest = x, iter(tensors)
        for outline in outlines:
            y = schedule.forward(outline.filled(rest), y, chosen, save=False)[0]
        return [y]

    (y,) = _run(outlines[0], None, outlines[1:], [x, *tensors], work)
    assert y is not None
    return y


def backward(
    outline: Outline,
    signature: Signature,
    dy: Tensor,
    tensors: Tensors,
    saved: Tensors,
    needed: Sequence[bool],
    backend: str | None = None,
) -> Tensors:
    """The gradients of the input and of each of `tensors`, where `needed` asks for them."""
    kept: list[Any] = [t if t is None or t.dim() > 2 else t.contiguous() for t in saved]
    moments, buffer, argmax, image, *inner = kept

    def work(chosen: Kernels) -> Tensors:
        slots = [slot for slot in range(len(tensors)) if slot % UNIT_TENSORS < UNIT_PARAMETERS]
        dx, found = schedule.backward(
            outline.filled(tensors),
            signature,
            chosen,
            Saved(moments, buffer, argmax, image, inner),
            dy,
            needed[0],
            [needed[1 + slot] for slot in slots],
        )
        gradients = dict(zip(slots, found, strict=True))
        return [dx, *map(gradients.get, range(len(tensors)))]

    return _run(outline, backend, (signature, bytes(needed)), [dy, *tensors, *kept], work)


def _run(
    outline: Outline,
    backend: str | None,
    details: object,
    tensors: Tensors,
    work: Callable[[Kernels], Tensors],
) -> Tensors:
    options = outline.options
    assert tensors[0] is not None
    # Exchanges with other processes cannot be recorded.
    plan = (outline, details) if options.group is None and backend is None else None
    profiled = torch.autograd._profiler_enabled() and backend is None
    with (
        torch.profiler.record_function("dense_kernels::pass")
        if profiled
        else contextlib.nullcontext()
    ):
        return kernels.run(
            backend or options.backend, tensors[0].device, options.dtype, work, plan, tensors
        )
