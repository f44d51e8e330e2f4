"""A stage as a pair of functional operators, which is how `torch.compile` sees it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import passes
from .kernels.protocol import Grid, Window, as_matrix
from .schedule import Signature, reads_in_place
from .stage import UNIT_TENSORS, Options, Outline, Stage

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


def call(stage: Stage, x: Tensor) -> tuple[Tensor, Tensor]:
    """The stage's output and its moments."""
    lengths, numbers, window, options = stage.outline()
    slots = stage.tensors()
    plan = [int(options.prepend), int(options.recompute), int(options.channels_last), len(lengths)]
    plan += [*lengths, *[int(slot is not None) for slot in slots]]
    if window is not None:
        plan += [int(window.maximum), *window.size, *window.stride, *window.padding]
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
    prepend, recompute, channels_last, chains, *rest = plan
    lengths, rest = rest[:chains], rest[chains:]
    filled, pooling = rest[: sum(lengths) * UNIT_TENSORS], rest[sum(lengths) * UNIT_TENSORS :]
    window = None
    if pooling:
        axes = len(pooling) // 3
        size, stride, padding = (tuple(pooling[at : at + axes]) for at in range(1, 3 * axes, axes))
        window = Window(bool(pooling[0]), size, stride, padding)
    options = Options(
        backend, dtype, bool(prepend), bool(recompute), bool(channels_last), zero_padding=True
    )
    return Outline(tuple(lengths), tuple(numbers), window, options), filled


def _reads_in_place(outline: Outline, x: Tensor) -> bool:
    return reads_in_place(len(outline.lengths) - 1, Signature.of(x))


def _forward(
    backend: str | None, x: Tensor, tensors: list[Tensor], save: bool, *plan: Any
) -> list[Tensor]:
    outline, filled = _decode(*plan)
    results = _present(passes.forward(outline, x, _spread(tensors, filled), save, backend))
    if save and _reads_in_place(outline, x):
        del results[2]  # an operator may not return its input
    return results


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
    if outline.window is None or not outline.window.maximum:
        saved = [*saved[:2], None, *saved[2:]]
    signature = Signature(Grid(shape[0], tuple(shape[2:])), shape[1], saved[1].dtype, channels_last)
    flags = _spread(needed, [True, *filled], False)
    return _present(
        passes.backward(outline, signature, dy, _spread(tensors, filled), saved, flags, backend)
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, _, *ctx.plan = inputs
    ctx.shape, ctx.channels_last, ctx.count = x.shape, Signature.of(x).channels_last, len(tensors)
    ctx.needed = [tensor.requires_grad for tensor in (x, *tensors)]
    _, moments, *rest = output
    if _reads_in_place(_decode(*ctx.plan)[0], x):
        rest.insert(0, as_matrix(x))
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
