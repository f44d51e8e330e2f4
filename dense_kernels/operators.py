"""A stage as a pair of functional operators, which is how `torch.compile` sees it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import kernels, schedule
from .kernels.protocol import Grid, Kernels, Window, as_matrix
from .kernels.shapes import ShapeKernels
from .schedule import Saved, Signature
from .stage import UNIT_PARAMETERS, UNIT_TENSORS, Options, Outline, Stage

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


def encode(stage: Stage) -> tuple[list[Tensor], list[int], list[float], str, torch.dtype]:
    """The stage in the types that an operator's schema allows."""
    lengths, numbers, window, options = stage.outline()
    slots = stage.tensors()
    plan = [int(options.prepend), int(options.recompute), int(options.channels_last), len(lengths)]
    plan += lengths + [int(slot is not None) for slot in slots]
    if window is not None:
        plan += [int(window.maximum), *window.size, *window.stride, *window.padding]
    return [slot for slot in slots if slot is not None], plan, numbers, options.backend, options.dtype


def _decode(
    tensors: Sequence[Tensor], plan: list[int], numbers: list[float], backend: str, dtype: torch.dtype
) -> Stage:
    prepend, recompute, channels_last, chains, *rest = plan
    lengths, rest = rest[:chains], rest[chains:]
    present, pooling = rest[: sum(lengths) * UNIT_TENSORS], rest[sum(lengths) * UNIT_TENSORS :]
    window = None
    if pooling:
        axes = len(pooling) // 3
        size, stride, padding = (tuple(pooling[at : at + axes]) for at in range(1, 3 * axes, axes))
        window = Window(bool(pooling[0]), size, stride, padding)
    options = Options(backend, dtype, bool(prepend), bool(recompute), bool(channels_last))
    given = iter(tensors)
    slots = [next(given) if flag else None for flag in present]
    return Outline(lengths, numbers, window, options).filled(slots)


def call(stage: Stage, x: Tensor) -> tuple[Tensor, Tensor]:
    """The stage's output and its moments."""
    tensors, *plan = encode(stage)
    save = torch.is_grad_enabled() and any([t.requires_grad for t in (x, *tensors)])  # noqa: C419
    y, moments, *_ = torch.ops.dense_kernels.stage(x, tensors, save, *plan)
    return y, moments


def _forward(stage: Stage, x: Tensor, save: bool, backend: Kernels) -> list[Tensor]:
    y, (moments, buffer, argmax, inner) = schedule.forward(stage, x, backend, save=save)
    if not save:
        return [y, moments]
    own_buffer = [] if schedule.reads_in_place(stage, Signature.of(x)) else [buffer]
    return [y, moments, *own_buffer, *([] if argmax is None else [argmax]), *inner]


def _backward(
    stage: Stage, dy: Tensor, saved: list[Tensor], shape: list[int], channels_last: bool,
    needed: list[bool], backend: Kernels,
) -> list[Tensor]:
    moments, buffer, *inner = (tensor.contiguous() for tensor in saved)
    argmax = inner.pop() if stage.window is not None and stage.window.maximum else None
    grid = Grid(shape[0], tuple(shape[2:]))
    signature = Signature(grid, shape[1], buffer.dtype, channels_last)
    given = iter(needed[1:])
    flags = [slot is not None and next(given) for slot in stage.tensors()]
    dx, gradients = schedule.backward(
        stage, signature, backend, Saved(moments, buffer, argmax, inner), dy, needed[0],
        [flag for at, flag in enumerate(flags) if at % UNIT_TENSORS < UNIT_PARAMETERS],
    )
    return [gradient for gradient in (dx, *gradients) if gradient is not None]


@torch.library.impl("dense_kernels::stage", "default")
def _stage(x: Tensor, tensors: list[Tensor], save: bool, *plan: Any) -> list[Tensor]:
    stage = _decode(tensors, *plan)
    work = functools.partial(_forward, stage, x, save)
    return kernels.run(stage.options.backend, x.device, stage.options.dtype, work)


@torch.library.register_fake("dense_kernels::stage")
def _stage_shapes(x: Tensor, tensors: list[Tensor], save: bool, *plan: Any) -> list[Tensor]:
    return _forward(_decode(tensors, *plan), x, save, ShapeKernels(x.device, plan[-1]))


@torch.library.impl("dense_kernels::stage_backward", "default")
def _stage_backward(
    dy: Tensor, saved: list[Tensor], tensors: list[Tensor], shape: list[int], channels_last: bool,
    needed: list[bool], *plan: Any,
) -> list[Tensor]:
    stage = _decode(tensors, *plan)
    work = functools.partial(_backward, stage, dy, saved, shape, channels_last, needed)
    return kernels.run(stage.options.backend, dy.device, stage.options.dtype, work)


@torch.library.register_fake("dense_kernels::stage_backward")
def _stage_backward_shapes(
    dy: Tensor, saved: list[Tensor], tensors: list[Tensor], shape: list[int], channels_last: bool,
    needed: list[bool], *plan: Any,
) -> list[Tensor]:
    backend = ShapeKernels(dy.device, plan[-1])
    return _backward(_decode(tensors, *plan), dy, saved, shape, channels_last, needed, backend)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, _, *ctx.plan = inputs
    signature = Signature.of(x)
    ctx.shape, ctx.channels_last, ctx.count = x.shape, signature.channels_last, len(tensors)
    ctx.needed = [tensor.requires_grad for tensor in (x, *tensors)]
    _, moments, *rest = output
    if schedule.reads_in_place(_decode(tensors, *ctx.plan), signature):
        rest.insert(0, as_matrix(x))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, moments, *rest)


def _differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    kept = list(ctx.saved_tensors)
    found = iter(
        torch.ops.dense_kernels.stage_backward(
            output_gradients[0], kept[ctx.count :], kept[: ctx.count], ctx.shape,
            ctx.channels_last, ctx.needed, *ctx.plan,
        )
    )
    dx, *gradients = (next(found) if flag else None for flag in ctx.needed)
    return dx, gradients, None, *[None] * len(ctx.plan)


torch.library.register_autograd("dense_kernels::stage", _differentiate, setup_context=_setup_context)
