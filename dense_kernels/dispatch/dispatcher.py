"""Runs a module's steps, as fused stages wherever they are eligible and one by one elsewhere."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import kernels
from ..autograd.call import Call
from ..autograd.function import is_differentiated
from ..autograd.gradient_layout import keeping_layout
from ..plan import passes
from ..schedule.stage import Signature
from ..torch_internals import is_plain
from . import (
    frozen,
    layouts,
    match_cache,
    obstacles,
    patches,
    reports,
    stock_modules,
    sync_batch_norm,
    validation,
)
from .descriptions import Composite, Dense, Described, Ineligible, Step
from .layouts import Layout
from .matcher import MAX_PIXELS, Match, Matcher, why_not_per_image

_LONGEST_TAIL = 5  # BN, ReLU, convolution, dropout, pool
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Run(NamedTuple):
    """Consecutive stages, which hand each other channels-last features."""

    calls: list[Call]
    blocks: list[int]  # which steps are dense blocks
    channels_last: bool  # stock's output is
    layout: Layout  # how that counts for the next step
    given: tuple[Signature, Layout]  # the input that it is fitted to
    ends: list[int]  # how many steps are covered after each stage
    validated: bool = False  # the input is known to pass through all later steps too
    frozen: Callable[[Tensor, bool], Tensor] | None = None  # runs all the calls

    def mapped(self, function: Callable[[Any], Any]) -> "_Run":
        return self._replace(calls=[call.mapped(function) for call in self.calls])

    @property
    def backend(self) -> str:
        return self.calls[0].outline.options.backend

    def reason(self, backends: str) -> str:
        """For `explain`: what keeps it from our fused kernels, given the backend's reason."""
        units = (
            [unit for call in self.calls for unit in call.outline.units]
            if reports.is_recording()
            else []
        )
        reasons = [backends] * bool(backends)
        if any([unit.conv and not unit.conv.window.is_fusable for unit in units]):  # noqa: C419
            reasons.append("the library's convolutions serve groups, and sides of more than 3")
        if any([unit.groups or unit.activation.slope is None for unit in units]):  # noqa: C419
            reasons.append("its norms or activations run apart from its convolutions")
        return "; ".join(reasons)


def run_composite(module: Composite, x: Tensor) -> Tensor | None:
    """The module's output, or None if its stock `forward` must run."""
    if (y := _prepared(module, x)) is not None:
        return y
    if _carries_metadata(x):
        return _rewrapped(lambda plain: run_composite(module, plain), x)
    if obstacles.obstacle(x) is not None:
        return None
    try:
        steps = obstacles.inline(module._steps())
    except Ineligible:
        return None
    return _run_steps(module, steps, x)


def run_block(block: Dense, x: Tensor) -> Tensor | None:
    """The block's output, or None if its stock `forward` must run."""
    if (y := _prepared(block, x)) is not None:
        return y
    if _carries_metadata(x):
        return _rewrapped(lambda plain: run_block(block, plain), x)
    if (obstacle := obstacles.obstacle(x)) is not None:
        reports.report(block, None, obstacle.reason, warn=not obstacle.expected)
        return None
    backend, reason = _choice(x)
    try:
        if backend == "stock" and not block._layers().memory_efficient:
            raise Ineligible(reason)
        run = _read(block, [block], 0, x, Layout.of(x))
    except Ineligible as ineligible:
        reports.report(block, None, ineligible.args[0], warn=x.numel() > 0 and backend != "stock")
        return None
    reports.report(block, run.backend, run.reason(reason))
    return _execute(run, x, run.channels_last)


def _prepared(module: Described, x: Tensor) -> Tensor | None:
    """Starts a call. If some BNs need a stand-in, it makes the call again with those."""
    patches.refresh()
    if not (norms := sync_batch_norm.lacking(module, x)):
        return None
    with sync_batch_norm.standing_in(norms):
        y: Tensor = type(module)._described_forward(module, x)  # type: ignore[misc]
    return y


def _choice(x: Tensor) -> tuple[str, str]:
    return kernels.choose(x.device, validation.compute_dtype(x))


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
    owed: Layout | None = None  # that layout, while x does not have it
    at = 0
    while at < len(steps):
        step = steps[at]
        run = _match(owner, steps, at, x, owed)
        if at == 0 and not torch.compiler.is_compiling() and not (run and run.validated):
            _validate(steps, x)
        if run is not None:
            at += run.ends[-1]
            kept = _may_fuse(steps[at:]) or _pools(steps[at:])
            owed = run.layout if kept and not run.channels_last else None
            x = _execute(run, x, run.channels_last or owed is not None)
            continue
        at += 1
        if owed is not None and _pools([step]):
            x = step(x)
        elif owed is None and _feeds_stage(step, steps[at:], x):
            x, owed = _convolve_channels_last(step, x)
        else:
            x = x if owed is None else x.to(memory_format=torch.contiguous_format)
            x, owed = _call(owner, step, x), None
    return x if owed is None else x.to(memory_format=torch.contiguous_format)


def _call(owner: nn.Module, step: Step, x: Tensor) -> Tensor:
    """Calls a step. Autocast would narrow a frozen classifier's weights anew each time."""
    store = frozen.store_of(owner) if type(step) is nn.Linear else None
    if (
        store is None
        or obstacles.is_observed(step)
        or obstacles.patch_of(nn.Linear)
        or obstacles.obstacle(x)
    ):
        return step(x)
    assert isinstance(step, nn.Linear)
    weight = store.narrowed(step.weight, validation.compute_dtype(step.weight))
    return functional.linear(x, weight, step.bias)


def _validate(steps: Sequence[Step], x: Tensor) -> int:
    """Raises if `x` cannot pass through the steps, and returns how many it has looked at."""
    for at, step in enumerate(steps):
        if obstacles.is_observed(step) or (
            isinstance(step, Dense) and not obstacles.is_open_block(step)
        ):
            steps = steps[:at]
            break
    return validation.check_steps(steps, x) + 1


def _may_fuse(steps: Sequence[Step]) -> bool:
    if not steps or obstacles.is_observed(steps[0]):
        return False
    return obstacles.is_open_block(steps[0]) or (
        len(steps) > 1 and stock_modules.norm_kind(steps[0]) is not None
    )


def _pools(steps: Sequence[Step]) -> bool:
    """Whether they start with a pool that is several times faster channels-last."""
    return (
        len(steps) > 0
        and type(steps[0]) in (nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool2d)
        and not getattr(steps[0], "return_indices", False)
        and not obstacles.is_observed(steps[0])
    )


def _feeds_stage(conv: Any, following: Sequence[Step], x: Tensor) -> bool:
    """Whether a convolution that is not ours would hand a stage planar features."""
    return (
        type(conv) in stock_modules.CONVS[1:]
        and not obstacles.is_observed(conv)
        and _may_fuse(following)
        and _has_kernels(x)
        and is_plain(conv.weight)
        and x.dim() == conv.weight.dim()
    )


def _has_kernels(x: Tensor) -> bool:
    return obstacles.obstacle(x) is None and _choice(x)[0] != "stock"


def _convolve_channels_last(conv: Any, x: Tensor) -> tuple[Tensor, Layout | None]:
    """Also the layout that its result is owed."""
    weight, eager = conv.weight, not torch.compiler.is_compiling()
    last = layouts.suggests_channels_last(x)
    if not last:
        given, x = x, x.to(validation.compute_dtype(x), memory_format=_CHANNELS_LAST[x.dim()])
        if x.requires_grad and x is not given and eager:
            x.register_hook(_contiguous)
    y = conv._conv_forward(x, keeping_layout(weight) if eager else weight, conv.bias)
    return y, None if last or layouts.suggests_channels_last(weight) else Layout(False, False)


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def _match(
    owner: nn.Module, steps: Sequence[Step], at: int, x: Tensor, owed: Layout | None
) -> _Run | None:
    start = at + (type(steps[at]) in stock_modules.CONVS)
    if not _may_fuse(steps[start:]) or not _has_kernels(x):
        if reports.is_recording() and (found := obstacles.observer(steps[at])):
            _report_norms(steps[at : at + 1], None, f"its norm {found}")
        return None
    try:
        run = _read(owner, steps, at, x, owed or Layout.of(x))
    except Ineligible as ineligible:
        _report_norms(steps[at : at + 1], None, ineligible.args[0])
        return None
    if reports.is_recording():
        _report_norms(steps[at : at + run.ends[-1]], run.backend)
        for block in run.blocks:
            reports.report(steps[at + block], run.backend, run.reason(_choice(x)[1]))  # type: ignore[arg-type]
    return run


def _report_norms(steps: Sequence[Any], backend: str | None, reason: str = "") -> None:
    for step in filter(stock_modules.norm_kind, steps if reports.is_recording() else ()):
        reports.report(step, backend, reason)


def _read(owner: nn.Module, steps: Sequence[Step], at: int, x: Tensor, layout: Layout) -> _Run:
    """The stages that start at `steps[at]`."""
    dtype = validation.compute_dtype(x)
    backend, _ = _choice(x)
    steps = steps[at:]
    enters = type(steps[0]) in stock_modules.CONVS
    if torch.compiler.is_compiling():
        match, blocks, _ = _read_stage(steps, x)
        last, after = layouts.after(match.stage, Signature.of(x), layout, x.is_cpu)
        return _Run([match.call], blocks, last, after, (Signature.of(x), layout), [match.length])
    differentiated = enters and x.requires_grad and torch.is_grad_enabled()
    form = x.dim(), x.shape[1:2], x.dtype, x.device
    context = form, dtype, backend, differentiated, len(steps), patches.generation
    read = functools.partial(_read_run, steps, x, layout, at == 0 and steps[0] is not owner)
    refit = functools.partial(_refitted, steps, x, layout)
    remembered = functools.partial(match_cache.remembered, owner, at, steps, context, read, refit)
    if (store := frozen.store_of(owner)) is None:
        return remembered()

    def freeze() -> _Run:
        run = remembered()
        return run._replace(frozen=store.pass_of(run.calls))

    run: _Run = store.remembered((owner, at, context, Signature.of(x), layout), freeze)
    return run


def _refitted(steps: Sequence[Step], features: Tensor, layout: Layout, run: _Run) -> _Run | None:
    """The same stages for another batch or image size, unless that is an extreme one."""
    x, calls = Signature.of(features), []
    if (given := (x, layout)) == run.given:
        return run
    if run.validated:
        _validate(steps, features)
    for call, end in zip(run.calls, run.ends, strict=True):
        stage = call.outline.filled(call.tensors)
        grid = stage.first_columns(x).grid
        if stage.window is not None:
            stage = stage._replace(window=stock_modules.window_of(steps[end - 1], grid.sizes))
        least = 1 + any(unit.takes_statistics for unit in stage.units)
        if (
            min(*grid.sizes, *stage.output(x).grid.sizes) < 1
            or not least <= grid.pixels < MAX_PIXELS
            or why_not_per_image(stage, x, features.is_cpu)
        ):
            return None
        calls.append(call.resized(stage, grid))
        (last, layout), x = layouts.after(stage, x, layout, features.is_cpu), stage.output(x)
    return _Run(calls, run.blocks, last, layout, given, run.ends, run.validated)


def _read_run(steps: Sequence[Step], x: Tensor, layout: Layout, first: bool) -> tuple[_Run, int]:
    """Also how many steps it has looked at. A model's `first` run has the caller's own input."""
    checked = _validate(steps, x) if first else 0
    match, blocks, reach = _read_stage(steps, x)
    calls, ends, given = [match.call], [length := match.length], (Signature.of(x), layout)
    # A run keeps its input alive, and a stem's is the largest tensor of all.
    while True:
        last, layout = layouts.after(match.stage, Signature.of(x), layout, x.is_cpu)
        if not ((first or blocks) and _may_fuse(steps[length:])):
            break
        grid, channels, dtype, _ = match.stage.output(Signature.of(x))
        x = x.new_empty((), dtype=dtype).expand(grid.batch, channels, *grid.sizes)
        try:
            match, more, seen = _read_stage(steps[length:], x)
        except Ineligible:
            break
        calls.append(match.call)
        blocks += [length + block for block in more]
        reach, length = max(reach, length + seen), length + match.length
        ends.append(length)
    return _Run(calls, blocks, last, layout, given, ends, first and checked <= reach), reach


def _read_stage(steps: Sequence[Any], x: Tensor) -> tuple[Match, list[int], int]:
    """The stage that `steps` start with, which of them are its blocks, and how many it looked at.

    Consecutive blocks are one block: some models list layers that each return `cat([x, new])`.
    """
    start = int(type(steps[0]) in stock_modules.CONVS)
    tail = start + 1 if isinstance(steps[start], Dense) else start
    while start < tail < len(steps) and obstacles.is_open_block(steps[tail]):
        tail += 1
    end = tail
    while end < min(len(steps), tail + _LONGEST_TAIL) and not isinstance(steps[end], Dense):
        end += 1
    matcher, following = Matcher(x, steps[0] if start else None), steps[tail:end]
    if tail == start:
        block = steps[end] if start and end < len(steps) else None
        match, end = matcher.tail(following, _saves_memory(block)), end + (block is not None)
    else:
        layers = steps[start]._layers()
        for index in range(start + 1, tail):
            more = steps[index]._layers()
            if more[1:] != layers[1:] or not layers.is_whole:
                tail, following = index, []
                break
            layers = layers._replace(steps=layers.steps + more.steps)
        match = matcher.block(layers, following if layers.is_whole else [])
    return match._replace(length=tail + match.length), list(range(start, tail)), end


def _saves_memory(block: Any) -> bool:
    try:
        return obstacles.is_open_block(block) and bool(block._layers().memory_efficient)
    except Ineligible:
        return False


def _execute(run: _Run, x: Tensor, channels_last: bool) -> Tensor:
    first = run.calls[0].outline
    if first.entry is not None:  # as stock does: under autocast, backward reads a copy
        x = x.to(first.options.dtype)
    if run.frozen is not None and not x.requires_grad:
        return run.frozen(x, channels_last)
    if all([call.is_pure for call in run.calls]) and not torch.compiler.is_compiling():  # noqa: C419
        flat = list(itertools.chain(*[call.tensors for call in run.calls]))
        if not is_differentiated(x, flat):
            return passes.infer([call.outline for call in run.calls], x, flat, channels_last)
    for index, call in enumerate(run.calls, 1):
        x = call.run(x, channels_last or index < len(run.calls))
    return x
