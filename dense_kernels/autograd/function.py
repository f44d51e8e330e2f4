"""A stage as one node of the autograd graph, with or without `torch.compile`."""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..errors import InputError
from ..kernels.queue import Tensors
from ..plan import passes
from ..schedule.buffers import Saved
from ..schedule.stage import Outline, Signature
from . import double_backward

_FORM = operator.attrgetter("shape", "dtype", "device")
_local = threading.local()


def is_differentiated(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in (x, *tensors))


def apply(
    outline: Outline, x: Tensor, tensors: Sequence[Tensor], take_moments: Callable[[Tensor], object],
    runner: Any = passes,
) -> Tensor:  # fmt: skip
    """The stage's output. `runner` has the `forward` and `backward` of `passes`."""
    if not is_differentiated(x, tensors):
        y, saved = runner.forward(outline, x, tensors, False)
        take_moments(saved.moments)
        return y
    anchor = double_backward.Anchor.apply(x) if x.requires_grad and runner is passes else None
    _local.tensors = tensors
    try:
        return _StageFunction.apply((outline, take_moments, runner, anchor), x, *tensors)
    finally:
        _local.tensors = ()


def tensors_being_saved() -> Sequence[Tensor]:
    """For a saved-tensor hook: the parameters and buffers of the stage that calls it, if one does."""
    return getattr(_local, "tensors", ())


def _describe(tensors: Tensors) -> list[object]:
    return list(map(_FORM, [tensor for tensor in tensors if tensor is not None]))


class _StageFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[Any, ...], x: Tensor, *tensors: Tensor) -> Tensor:
        ctx.outline, take_moments, ctx.runner, ctx.anchor = context
        y, saved = ctx.runner.forward(ctx.outline, x, tensors, True)
        take_moments(saved.moments)
        kept = (*tensors, *saved.flat())
        ctx.signature, ctx.description = Signature.of(x), _describe(kept)
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, needed, replayed = ctx.saved_tensors, ctx.needs_input_grad[1:], False
        if ctx.runner is passes:  # a compiler's tensors are its own affair
            if type(dy) is not Tensor and type(dy).__torch_dispatch__ is Tensor.__torch_dispatch__:
                with torch_internals.without_subclasses():  # stock's backward, in C++, ignores it
                    dy = dy.as_subclass(Tensor)
            if _describe(kept) != ctx.description:
                raise InputError(
                    "a parameter or a saved tensor changed its shape, dtype or device between "
                    "forward and backward"
                )
            replayed = torch.is_grad_enabled() or not _are_ordinary(dy, kept)
            if not replayed:
                dy, *kept = _resolved([dy, *kept])
        tensors, saved = kept[: len(needed) - 1], Saved.of(kept[len(needed) - 1 :])
        arguments = ctx.outline, ctx.signature, dy, tensors, saved, needed
        if replayed:
            return None, *double_backward.gradients(ctx.anchor, *arguments)
        return None, *ctx.runner.backward(*arguments)


def _resolved(tensors: list[Any]) -> list[Any]:
    """The tensors, with a copy of each that is only lazily negated or zero."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not (any(map(Tensor.is_neg, present)) or any(map(torch_internals.is_zero_tensor, present))):
        return tensors
    return [
        t
        if t is None or torch_internals.is_plain(t)
        else torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t)
        for t in tensors
    ]


def _are_ordinary(dy: Tensor, kept: Tensors) -> bool:
    """Whether they are memory, rather than of a subclass, batched, dual or being traced."""
    return (
        {type(dy), *map(type, kept)} <= {Tensor, torch.nn.Parameter, type(None)}
        and torch_internals.has_storage(dy)
        and not torch_internals.functorch_is_active()
        and not torch_internals.forward_ad_is_active()
    )
