"""A stage as one node of the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import layouts, leaves, operators, passes, running
from .errors import InputError
from .kernels.protocol import Grid, as_features
from .kernels.tape import Tensors
from .replay import replay
from .running import Running, Updates
from .stage import Outline, Signature, Stage


class Call(NamedTuple):
    """A validated stage in the flat form that runs, for inputs of one shape."""

    outline: Outline
    tensors: Tensors
    updates: Updates

    @staticmethod
    def of(stage: Stage, grid: Grid, channels: int, buffers: Sequence[Running | None]) -> "Call":
        """`grid` and `channels` are those of the buffer's first columns."""
        reads = stage.columns(channels).reads
        tracked = [(reads[at], entry) for at, entry in enumerate(buffers) if entry is not None]
        updates = Updates.of(tracked, grid.pixels if stage.options.group is None else None)
        return Call(stage.outline(), stage.tensors(), updates)

    def mapped(self, function: Callable[[Any], Any]) -> "Call":
        outline, tensors, (spans, momenta, means, variances, counters, pixels, together) = self
        buffers = function(means), function(variances), function(counters)
        return Call(outline, function(tensors), Updates(spans, momenta, *buffers, pixels, together))


def is_differentiated(x: Tensor, tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *tensors))


def run_stage(call: Call, x: Tensor) -> Tensor:
    """Runs a stage, and updates the running statistics of its units."""
    outline, tensors, updates = call
    if torch.compiler.is_compiling():
        y, moments = operators.call(outline, tensors, x)
        running.update(updates, moments)
        return y
    if is_differentiated(x, tensors):
        anchor = _Anchor.apply(x) if x.requires_grad else None
        return _StageFunction.apply(outline, updates, anchor, x, *tensors)
    return _forward(call, x, save=False)[0]


def _forward(call: Call, x: Tensor, save: bool) -> Any:
    results: Any = passes.forward(call.outline, x, call.tensors, save)
    running.update(call.updates, results[1])
    return results


class _Anchor(torch.autograd.Function):
    """A tensor that takes no memory and stands for `x` in the graph.

    A second derivative needs the input's values, which the buffer holds, and its place in the
    graph. Saving the input for that alone would keep a second copy of it alive.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Graft(torch.autograd.Function):
    """`values`, whose gradient goes to `anchor`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor | None) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _describe(tensors: Sequence[Tensor | None]) -> list[object]:
    return [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]


class _StageFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        outline: Outline,
        updates: Updates,
        anchor: Tensor | None,
        x: Tensor,
        *tensors: Tensor | None,
    ) -> Tensor:
        y, *saved = _forward(Call(outline, tensors, updates), x, save=True)
        ctx.outline, ctx.signature, ctx.anchor = outline, Signature.of(x), anchor
        ctx.count = len(tensors)
        kept = (*tensors, *saved)
        ctx.description = _describe(kept)
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        if type(dy) is not Tensor and type(dy).__torch_dispatch__ is Tensor.__torch_dispatch__:
            with torch._C.DisableTorchFunctionSubclass():  # as stock's backward, in C++, ignores it
                dy = dy.as_subclass(Tensor)
        if _describe(kept) != ctx.description:
            raise InputError(
                "a parameter or a saved tensor changed its shape, dtype or device between forward "
                "and backward"
            )
        if torch.is_grad_enabled() or not _are_ordinary(dy, kept):
            return (
                None,
                None,
                None,
                *_replayed_gradients(ctx, kept[: ctx.count], kept[ctx.count :], dy),
            )
        dy, *kept = _resolved([dy, *kept])
        tensors, saved = kept[: ctx.count], kept[ctx.count :]
        needed = ctx.needs_input_grad[3:]
        return (
            None,
            None,
            None,
            *passes.backward(ctx.outline, ctx.signature, dy, tensors, saved, needed),
        )


def _resolved(tensors: list[Any]) -> list[Any]:
    """The tensors, with a copy of each that is only lazily negated or zero."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not (any(map(Tensor.is_neg, present)) or any(map(Tensor._is_zerotensor, present))):
        return tensors
    return [
        t
        if t is None or leaves.is_plain(t)
        else torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t)
        for t in tensors
    ]


def _are_ordinary(dy: Tensor, kept: Sequence[Tensor | None]) -> bool:
    """Whether they are memory, rather than of a subclass, batched, dual or being traced."""
    return (
        {type(dy), *map(type, kept)} <= {Tensor, torch.nn.Parameter, type(None)}
        and torch._C._has_storage(dy)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def _replayed_gradients(
    ctx: Any, tensors: Sequence[Tensor | None], saved: Sequence[Any], dy: Tensor
) -> list[Tensor | None]:
    if ctx.outline.options.group is not None:
        raise RuntimeError("SyncBatchNorm has no second derivative")
    create_graph = torch.is_grad_enabled()
    needed = ctx.needs_input_grad[3:]
    _, buffer, _, values, *_ = saved
    if values is None:
        span = ctx.outline.filled(tensors).columns(ctx.signature.channels).input
        values = as_features(span.of(buffer.detach()), ctx.signature.grid)
    with torch.enable_grad():
        # Aliases stop the search for gradients here, even if a parameter is also used upstream.
        aliases = [t if t is None else layouts.keeping_layout(t) for t in tensors]
        inputs: list[Any] = [_Graft.apply(values, ctx.anchor), *aliases]
        y = replay(ctx.outline.filled(aliases), inputs[0])
        wanted = [t for t, flag in zip(inputs, needed, strict=True) if flag]
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(found) if flag else None for flag in needed]
