"""Runs a module's steps, as fused stages wherever they are eligible and one by one elsewhere."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import eligibility, kernels, leaves, memo, paths, validation
from .autograd import Call, run_stage
from .eligibility import Match, Reader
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
    return _run_steps(module, steps, x)


def run_block(block: Dense, x: Tensor) -> Tensor | None:
    """The block's output, or None if its stock `forward` must run."""
    if _carries_metadata(x):
        return _rewrapped(lambda plain: run_block(block, plain), x)
    if (obstacle := eligibility.obstacle(x)) is not None:
        paths.report(block, None, obstacle.reason, warn=not obstacle.expected)
        return None
    try:
        match, _ = _read(block, [block], 0, x)
    except Ineligible as ineligible:
        paths.report(block, None, ineligible.args[0], warn=x.numel() > 0)
        return None
    paths.report(block, match.call.outline.options.backend)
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


def _run_steps(owner: nn.Module, steps: Sequence[Step], x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        validation.check_steps(_until_opaque(steps), x)
    # Between stages features are channels-last. Anyone else gets the layout that stock would give.
    public_last, private = looks_channels_last(x), False
    at = 0
    while at < len(steps):
        step = steps[at]
        convolves = type(step) in leaves.CONVS and not eligibility.is_observed(step)
        if convolves:
            public_last = public_last or _weight_is_channels_last(step.weight)  # type: ignore[union-attr,arg-type]
        match = _match(owner, steps, at, x)
        if match is not None:
            at += match.length
            private = not public_last and _may_fuse(steps[at:])
            x = _execute(match, x, public_last or private)
            continue
        at += 1
        if convolves and _feeds_stage(steps[at:], x):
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


def _match(owner: nn.Module, steps: Sequence[Step], at: int, x: Tensor) -> Match | None:
    """The stage that starts at `steps[at]`, with the number of steps that it covers."""
    start = at + (type(steps[at]) in leaves.CONVS)
    if not _may_fuse(steps[start:]) or eligibility.obstacle(x) is not None:
        return None
    try:
        match, blocks = _read(owner, steps, at, x)
    except Ineligible:
        return None
    for block in steps[start : start + blocks]:
        paths.report(block, match.call.outline.options.backend)  # type: ignore[arg-type]
    return match._replace(length=start - at + blocks + match.length)


def _read(owner: nn.Module, steps: Sequence[Any], at: int, x: Tensor) -> tuple[Match, int]:
    """The stage that starts at `steps[at]`, and how many blocks it covers.

    Consecutive blocks are one block: some models list layers that each return `cat([x, new])`.
    """
    dtype = validation.compute_dtype(x)
    backend = kernels.choose(x.device, dtype)
    first_conv = steps[at] if type(steps[at]) in leaves.CONVS else None
    if first_conv is not None and not kernels.enters(backend):
        raise Ineligible("this backend leaves the first convolution to PyTorch")
    start = at if first_conv is None else at + 1
    tail = start + 1 if isinstance(steps[start], Dense) else start
    while start < tail < len(steps) and eligibility.is_open_block(steps[tail]):
        tail += 1
    end = tail
    while end < min(len(steps), tail + _LONGEST_TAIL) and not isinstance(steps[end], Dense):
        end += 1

    def read() -> tuple[Match, int]:
        reader = Reader(x, first_conv)
        if tail == start:
            return reader.tail(steps[tail:end]), 0
        layers = steps[start]._layers()
        for count in range(1, tail - start):
            more = steps[start + count]._layers()
            if more[1:] != layers[1:]:
                return reader.block(layers, []), count
            layers = layers._replace(steps=layers.steps + more.steps)
        return reader.block(layers, steps[tail:end]), tail - start

    if torch.compiler.is_compiling():
        return read()
    differentiated = first_conv is not None and x.requires_grad and torch.is_grad_enabled()
    context = (x.shape, x.dtype, x.device, dtype, backend, differentiated)
    return memo.remembered(owner, at, steps[at:end], context, read)


def _execute(match: Match, x: Tensor, channels_last: bool) -> Tensor:
    outline, tensors, updates = match.call
    outline = outline._replace(options=outline.options._replace(channels_last=channels_last))
    if outline.entry is not None:  # as stock does: under autocast, backward reads a copy
        x = x.to(outline.options.dtype)
    if match.masks:
        tensors = list(tensors)
        for slot, shape, rate in match.masks:
            tensors[slot] = torch.rand(shape, dtype=torch.float32, device=x.device) >= rate
    return run_stage(Call(outline, tensors, updates), x)
