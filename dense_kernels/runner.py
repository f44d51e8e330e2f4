"""Runs a module's steps, as fused stages wherever they are eligible and one by one elsewhere."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import eligibility, kernels, leaves, memo, paths, validation
from .autograd import run_stage
from .eligibility import Match, Reader
from .stage import Stage
from .structure import Composite, Dense, Ineligible, Step

_LONGEST_TAIL = 5  # BN, ReLU, convolution, dropout, pool
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def run_composite(module: Composite, x: Tensor) -> Tensor | None:
    """The module's output, or None if its stock `forward` must run."""
    if _carries_metadata(x):
        return _rewrapped(lambda plain: run_composite(module, plain), x)
    if eligibility.obstacle(x) is not None:
        return None
    try:
        steps = eligibility.inline(module._steps())
    except Ineligible:
        return None
    return _run_steps(steps, x)


def run_block(block: Dense, x: Tensor) -> Tensor | None:
    """The block's output, or None if its stock `forward` must run."""
    if _carries_metadata(x):
        return _rewrapped(lambda plain: run_block(block, plain), x)
    if (obstacle := eligibility.obstacle(x)) is not None:
        paths.report(block, None, obstacle.reason, warn=not obstacle.expected)
        return None
    try:
        match, _ = _read_blocks([block], x)
    except Ineligible as ineligible:
        paths.report(block, None, ineligible.args[0], warn=x.numel() > 0)
        return None
    paths.report(block, match.stage.options.backend)
    return _execute(match, x, looks_channels_last(x))


def looks_channels_last(x: Tensor) -> bool:
    """Whether stock modules would give a channels-last result for `x`."""
    return (
        x.dim() in _CHANNELS_LAST
        and x.stride(1) == 1
        and x.stride(-1) >= x.shape[1] > 0
        and (x.shape[1] > 1 or math.prod(x.shape[2:]) > 1)
    )


def _carries_metadata(x: object) -> bool:
    """MONAI's MetaTensor computes as a plain tensor does, and passes its metadata on."""
    return type(x).__name__ == "MetaTensor" and type(x).__module__ == "monai.data.meta_tensor"


def _rewrapped(run: Callable[[Tensor], Tensor | None], x: Tensor) -> Tensor | None:
    y = run(x.as_subclass(Tensor))
    if y is None:
        return None

    def fused(_: Tensor) -> Tensor:
        return y

    wrapped: Tensor = torch.overrides.handle_torch_function(fused, (x,), x)
    return wrapped


def _run_steps(steps: Sequence[Step], x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        validation.check_steps(_until_opaque(steps), x)
    # Between stages features are channels-last. Anyone else gets the layout that stock would give.
    public_last, private = looks_channels_last(x), False
    at = 0
    while at < len(steps):
        step = steps[at]
        match = _match(steps[at:], x)
        if match is not None:
            at += match.length
            private = not public_last and _may_fuse(steps[at:])
            x = _execute(match, x, public_last or private)
            continue
        at += 1
        if (
            type(step) in leaves.CONVS
            and not eligibility.is_observed(step)
            and _feeds_stage(steps[at:], x)
        ):
            public_last = public_last or _weight_is_channels_last(step.weight)  # type: ignore[union-attr,arg-type]
            x, private = step(_to_channels_last(x)), not public_last
            continue
        x = step(x.contiguous() if private else x)
        public_last, private = isinstance(x, Tensor) and looks_channels_last(x), False
    return x.contiguous() if private else x


def _until_opaque(steps: Sequence[Step]) -> Sequence[Step]:
    for at, step in enumerate(steps):
        if eligibility.is_observed(step) or (
            isinstance(step, Dense) and not eligibility.is_open_block(step)
        ):
            return steps[:at]
    return steps


def _may_fuse(steps: Sequence[Step]) -> bool:
    if not steps or eligibility.is_observed(steps[0]):
        return False
    return eligibility.is_open_block(steps[0]) or (
        len(steps) > 1 and leaves.norm_kind(steps[0]) is not None
    )


def _feeds_stage(steps: Sequence[Step], x: Tensor) -> bool:
    return _may_fuse(steps) and eligibility.obstacle(x) is None and x.dim() in _CHANNELS_LAST


def _weight_is_channels_last(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and math.prod(weight.shape[2:]) > 1


def _to_channels_last(x: Tensor) -> Tensor:
    if looks_channels_last(x):
        return x
    converted = x.to(validation.compute_dtype(x), memory_format=_CHANNELS_LAST[x.dim()])
    if converted.requires_grad and converted is not x and not torch.compiler.is_compiling():
        converted.register_hook(_contiguous)
    return converted


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def _match(steps: Sequence[Step], x: Tensor) -> Match | None:
    if not _may_fuse(steps) or eligibility.obstacle(x) is not None:
        return None
    first = steps[0]
    try:
        if not isinstance(first, Dense):
            return Reader(x).tail(steps)
        match, blocks = _read_blocks(steps, x)
    except Ineligible:
        return None
    for block in steps[:blocks]:
        paths.report(block, match.stage.options.backend)  # type: ignore[arg-type]
    return match._replace(length=match.length + blocks)


def _read_blocks(steps: Sequence[Any], x: Tensor) -> tuple[Match, int]:
    """The stage that starts with the block `steps[0]`, and how many blocks it covers.

    Consecutive blocks are one block: some models list layers that each return `cat([x, new])`.
    """
    blocks = end = 1
    while blocks < len(steps) and eligibility.is_open_block(steps[blocks]):
        blocks = end = blocks + 1
    while end < min(len(steps), blocks + _LONGEST_TAIL) and not isinstance(steps[end], Dense):
        end += 1

    def read() -> tuple[Match, int]:
        layers = steps[0]._layers()
        for count in range(1, blocks):
            more = steps[count]._layers()
            if more[1:] != layers[1:]:
                return reader.block(layers, []), count
            layers = layers._replace(steps=layers.steps + more.steps)
        return reader.block(layers, steps[blocks:end]), blocks

    reader = Reader(x)
    if torch.compiler.is_compiling():
        return read()
    context = (x.shape, x.dtype, x.device, reader.dtype, kernels.choose(x.device, reader.dtype))
    return memo.remembered(steps[0], steps[1:end], context, read)


def _execute(match: Match, x: Tensor, channels_last: bool) -> Tensor:
    stage = match.stage._replace(options=match.stage.options._replace(channels_last=channels_last))
    if any([dropout is not None for dropout in match.dropouts]):  # noqa: C419
        stage = _with_masks(stage, match.dropouts, x)
    return run_stage(stage, x, match.running)


def _with_masks(stage: Stage, dropouts: Sequence[tuple[float, bool] | None], x: Tensor) -> Stage:
    units = stage.units
    for index, dropout in enumerate(dropouts):
        if dropout is not None:
            rate, by_channel = dropout
            shape = (x.shape[0], 1 if by_channel else math.prod(x.shape[2:]), units[index].outputs)
            keep = torch.rand(shape, dtype=torch.float32, device=x.device) >= rate
            scale = 1 / (1 - rate) if rate < 1 else 0.0
            units[index] = units[index]._replace(keep=keep, keep_scale=scale)
    return stage.with_units(units)
