"""A stage as a pair of functional operators, which is how `torch.compile` sees it."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import passes
from .kernels.protocol import Grid, Window, as_matrix
from .kernels.tape import Tensors
from .stage import Options, Outline, Signature, Stage

_PLAN = "SymInt[] plan, float[] numbers, str backend, ScalarType dtype"
torch.library.define(
    "dense_kernels::stage",
    f"(Tensor x, Tensor[] tensors, bool save, {_PLAN}) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
torch.library.define(
    "dense_kernels::stage_backward",
    "(Tensor dy, Tensor[] saved, Tensor[] tensors, SymInt[] shape, bool channels_last, "
    f"bool[] needed, {_PLAN}) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(values: Iterable[Any], flags: Iterable[object], absent: object = None) -> list[Any]:
    """`values` in the places where `flags` are true."""
    given = iter(values)
    return [next(given) if flag else absent for flag in flags]


def _encoded(window: Window | None) -> list[int]:
    if window is None:
        return [0]
    return [len(window.size), int(window.maximum), *window.size, *window.stride, *window.padding]


def _take(plan: Iterator[int], count: int) -> tuple[int, ...]:
    return tuple(itertools.islice(plan, count))


def _take_window(plan: Iterator[int]) -> Window | None:
    if not (axes := next(plan)):
        return None
    return Window(bool(next(plan)), _take(plan, axes), _take(plan, axes), _take(plan, axes))


def call(outline: Outline, slots: Tensors, x: Tensor) -> tuple[Tensor, Tensor]:
    """The stage's output and its moments."""
    lengths, numbers, window, options, entry = outline
    plan = [int(options.prepend), int(options.recompute), int(options.channels_last), len(lengths)]
    plan += [*lengths, *_encoded(window), *_encoded(entry)]
    plan += [int(slot is not None) for slot in slots]
    tensors = _present(slots)
    save = torch.is_grad_enabled() and any([t.requires_grad for t in (x, *tensors)])  # noqa: C419
    y, moments, *_ = torch.ops.dense_kernels.stage(
        x, tensors, save, plan, list(numbers), options.backend, options.dtype
    )
    return y, moments


def _decode(
    plan: list[int], numbers: list[float], backend: str, dtype: torch.dtype
) -> tuple[Outline, Sequence[int]]:
    """The outline, and which of its slots hold a tensor."""
    rest = iter(plan)
    prepend, recompute, channels_last, chains = _take(rest, 4)
    lengths, window, entry = _take(rest, chains), _take_window(rest), _take_window(rest)
    options = Options(
        backend, dtype, bool(prepend), bool(recompute), bool(channels_last), zero_padding=True
    )
    return Outline(lengths, tuple(numbers), window, options, entry), list(rest)


def _kept(stage: Stage) -> list[bool]:
    """Which of the moments, the buffer, the argmax and the image the stage saves."""
    maximum = stage.window is not None and stage.window.maximum
    return [True, not stage.recomputes_buffer, maximum, stage.entry is not None]


def _forward(
    backend: str | None, x: Tensor, tensors: list[Tensor], save: bool, *plan: Any
) -> list[Tensor]:
    outline, filled = _decode(*plan)
    slots = _spread(tensors, filled)
    results = list(passes.forward(outline, x, slots, save, backend))
    if save:  # an operator may not return its input
        results[4] = None
        if outline.filled(slots).reads_in_place(Signature.of(x)):
            results[2] = None
    return _present(results)


def _backward(
    backend: str | None,
    dy: Tensor,
    saved: list[Any],
    tensors: list[Tensor],
    shape: list[int],
    channels_last: bool,
    needed: list[bool],
    *plan: Any,
) -> list[Tensor]:
    outline, filled = _decode(*plan)
    slots = _spread(tensors, filled)
    kept = _kept(outline.filled(slots))
    signature = Signature(Grid(shape[0], tuple(shape[2:])), shape[1], saved[1].dtype, channels_last)
    saved = [*_spread(saved, kept), *saved[sum(kept) :]]
    flags = _spread(needed, [True, *filled], False)
    return _present(passes.backward(outline, signature, dy, slots, saved, flags, backend))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, _, *ctx.plan = inputs
    ctx.shape, ctx.channels_last, ctx.count = x.shape, Signature.of(x).channels_last, len(tensors)
    ctx.needed = [tensor.requires_grad for tensor in (x, *tensors)]
    _, moments, *rest = output
    outline, filled = _decode(*ctx.plan)
    stage = outline.filled(_spread(tensors, filled))
    if stage.reads_in_place(Signature.of(x)):
        rest.insert(0, as_matrix(x))
    if stage.entry is not None:
        rest.insert(sum(_kept(stage)[1:3]), x)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, moments, *rest)


def _differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    kept = list(ctx.saved_tensors)
    found = torch.ops.dense_kernels.stage_backward(
        output_gradients[0],
        kept[ctx.count :],
        kept[: ctx.count],
        ctx.shape,
        ctx.channels_last,
        ctx.needed,
        *ctx.plan,
    )
    dx, *gradients = _spread(found, ctx.needed)
    return dx, gradients, None, *[None] * len(ctx.plan)


for _name, _function in (
    ("dense_kernels::stage", _forward),
    ("dense_kernels::stage_backward", _backward),
):
    torch.library.impl(_name, "default", functools.partial(_function, None))
    torch.library.register_fake(_name, functools.partial(_function, "shapes"))
torch.library.register_autograd(
    "dense_kernels::stage", _differentiate, setup_context=_setup_context
)
