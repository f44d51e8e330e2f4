"""Runs a module's steps, as fused stages wherever they are eligible and one by one elsewhere."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import eligibility, kernels, leaves, memo, passes, paths, validation
from .autograd import Call, is_differentiated, run_stage
from .eligibility import Match, Reader
from .stage import Signature
from .structure import Composite, Dense, Ineligible, Step

_LONGEST_TAIL = 5  # BN, ReLU, convolution, dropout, pool
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Run(NamedTuple):
    """Consecutive stages, which hand each other channels-last features."""

    matches: list[Match]
    length: int  # how many steps they cover
    blocks: list[int]  # which of those are dense blocks
    inference: passes.Inference | None  # unless a stage drops out or updates statistics
    validated: bool = False  # the input is known to pass through all later steps too

    @property
    def backend(self) -> str:
        return self.matches[0].call.outline.options.backend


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
    backend, reason = _choice(x)
    try:
        if backend == "stock" and not block._layers().memory_efficient:
            raise Ineligible(reason)
        run = _read(block, [block], 0, x)
    except Ineligible as ineligible:
        paths.report(block, None, ineligible.args[0], warn=x.numel() > 0 and backend != "stock")
        return None
    paths.report(block, run.backend, reason)
    return _execute(run, x, looks_channels_last(x))


def _choice(x: Tensor) -> tuple[str, str]:
    return kernels.choose(x.device, validation.compute_dtype(x))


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
    # Between stages features are channels-last. Anyone else gets the layout that stock would give.
    public_last, private = looks_channels_last(x), False
    at = 0
    while at < len(steps):
        step = steps[at]
        convolves = type(step) in leaves.CONVS and not eligibility.is_observed(step)
        if convolves:
            public_last = public_last or _weight_is_channels_last(step.weight)  # type: ignore[union-attr,arg-type]
        run = _match(owner, steps, at, x)
        if at == 0 and not torch.compiler.is_compiling() and not (run and run.validated):
            _validate(steps, x)
        if run is not None:
            at += run.length
            private = not public_last and _may_fuse(steps[at:])
            x = _execute(run, x, public_last or private)
            continue
        at += 1
        if convolves and _feeds_stage(steps[at:], x):
            x, private = step(_to_channels_last(x)), not public_last
            continue
        x = step(x.contiguous() if private else x)
        public_last, private = isinstance(x, Tensor) and looks_channels_last(x), False
    return x.contiguous() if private else x


def _validate(steps: Sequence[Step], x: Tensor) -> int:
    """Raises if `x` cannot pass through the steps, and returns how many it has looked at."""
    for at, step in enumerate(steps):
        if eligibility.is_observed(step) or (
            isinstance(step, Dense) and not eligibility.is_open_block(step)
        ):
            steps = steps[:at]
            break
    return validation.check_steps(steps, x) + 1


def _may_fuse(steps: Sequence[Step]) -> bool:
    if not steps or eligibility.is_observed(steps[0]):
        return False
    return eligibility.is_open_block(steps[0]) or (
        len(steps) > 1 and leaves.norm_kind(steps[0]) is not None
    )


def _feeds_stage(steps: Sequence[Step], x: Tensor) -> bool:
    return _may_fuse(steps) and _has_kernels(x) and x.dim() in _CHANNELS_LAST


def _has_kernels(x: Tensor) -> bool:
    return eligibility.obstacle(x) is None and _choice(x)[0] != "stock"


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


def _match(owner: nn.Module, steps: Sequence[Step], at: int, x: Tensor) -> _Run | None:
    start = at + (type(steps[at]) in leaves.CONVS)
    if not _may_fuse(steps[start:]) or not _has_kernels(x):
        return None
    try:
        run = _read(owner, steps, at, x)
    except Ineligible:
        return None
    for block in run.blocks:
        paths.report(steps[at + block], run.backend, _choice(x)[1])  # type: ignore[arg-type]
    return run


def _read(owner: nn.Module, steps: Sequence[Step], at: int, x: Tensor) -> _Run:
    """The stages that start at `steps[at]`."""
    dtype = validation.compute_dtype(x)
    backend, _ = _choice(x)
    steps = steps[at:]
    enters = type(steps[0]) in leaves.CONVS
    if torch.compiler.is_compiling():
        match, blocks, _ = _read_stage(steps, x)
        return _Run([match], match.length, blocks, None)
    differentiated = enters and x.requires_grad and torch.is_grad_enabled()
    context = (x.shape, x.dtype, x.device, dtype, backend, differentiated, len(steps))
    first = at == 0 and steps[0] is not owner
    return memo.remembered(owner, at, steps, context, lambda: _read_run(steps, x, first))


def _read_run(steps: Sequence[Step], x: Tensor, first: bool) -> tuple[_Run, int]:
    """Also how many steps it has looked at. A model's `first` run has the caller's own input."""
    checked = _validate(steps, x) if first else 0
    match, blocks, reach = _read_stage(steps, x)
    matches, length = [match], match.length
    # A run keeps its input alive, and a stem's is the largest tensor of all.
    while (first or blocks) and _may_fuse(steps[length:]):
        stage = match.call.outline.filled(match.call.tensors)
        grid, channels, dtype, _ = stage.output(Signature.of(x))
        x = x.new_empty((), dtype=dtype).expand(grid.batch, channels, *grid.sizes)
        try:
            match, more, seen = _read_stage(steps[length:], x)
        except Ineligible:
            break
        matches.append(match)
        blocks += [length + block for block in more]
        reach, length = max(reach, length + seen), length + match.length
    inference = None
    calls = [match.call for match in matches]
    if not any(m.masks or m.call.updates.tracked or m.call.updates.group for m in matches):
        outlines = [call.outline.laid_out(channels_last=True) for call in calls]
        tensors = [tensor for call in calls for tensor in call.tensors]
        inference = passes.Inference(outlines, tensors)
    return _Run(matches, length, blocks, inference, first and checked <= reach), reach


def _read_stage(steps: Sequence[Any], x: Tensor) -> tuple[Match, list[int], int]:
    """The stage that `steps` start with, which of them are its blocks, and how many it looked at.

    Consecutive blocks are one block: some models list layers that each return `cat([x, new])`.
    """
    start = int(type(steps[0]) in leaves.CONVS)
    tail = start + 1 if isinstance(steps[start], Dense) else start
    while start < tail < len(steps) and eligibility.is_open_block(steps[tail]):
        tail += 1
    end = tail
    while end < min(len(steps), tail + _LONGEST_TAIL) and not isinstance(steps[end], Dense):
        end += 1
    reader, following = Reader(x, steps[0] if start else None), steps[tail:end]
    if tail == start:
        match = reader.tail(following)
    else:
        layers = steps[start]._layers()
        for index in range(start + 1, tail):
            more = steps[index]._layers()
            if more[1:] != layers[1:]:
                tail, following = index, []
                break
            layers = layers._replace(steps=layers.steps + more.steps)
        match = reader.block(layers, following)
    return match._replace(length=tail + match.length), list(range(start, tail)), end


def _execute(run: _Run, x: Tensor, channels_last: bool) -> Tensor:
    first = run.matches[0].call.outline
    if first.entry is not None:  # as stock does: under autocast, backward reads a copy
        x = x.to(first.options.dtype)
    if run.inference is not None and not is_differentiated(x, run.inference.tensors):
        return passes.infer(run.inference, x, channels_last)
    for index, ((outline, tensors, updates), masks, _) in enumerate(run.matches, 1):
        if masks:
            tensors = list(tensors)
            for slot, shape, rate in masks:
                tensors[slot] = torch.rand(shape, dtype=torch.float32, device=x.device) >= rate
        outline = outline.laid_out(channels_last or index < len(run.matches))
        x = run_stage(Call(outline, tensors, updates), x)
    return x
