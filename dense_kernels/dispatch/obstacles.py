"""What keeps a call, or one of its modules, from being fused.

A stage bypasses its modules' `forward`. Whenever that could be noticed, `Ineligible` says why.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .. import torch_internals
from ..torch_internals import is_plain
from . import patches, stock_modules, sync_batch_norm
from .descriptions import Composite, Dense, Described, FunctionalDropout, Ineligible, Step

_INSTANCE_METHODS = ("_call_impl", *patches.METHODS[1:-1])


class Obstacle(NamedTuple):
    """Why nothing in this call can be fused."""

    reason: str
    expected: bool = True  # nobody hopes for fused kernels here, so it deserves no warning


def obstacle(x: object) -> Obstacle | None:
    """What rules out the fused path whatever the modules are."""
    if (found := tensor_obstacle(x)) is None and torch_internals.has_global_hook():
        return Obstacle("a global module hook is registered", expected=False)
    return found


def tensor_obstacle(x: object) -> Obstacle | None:
    """What keeps a kernel from reading `x` as plain memory."""
    if not isinstance(x, Tensor):
        return Obstacle("the input is not a tensor, as under FX tracing")
    if torch_internals.BLOCKER:
        return Obstacle(torch_internals.BLOCKER)
    if torch_internals.is_exporting():
        return Obstacle("the model is being exported")
    if torch_internals.functorch_is_active():
        return Obstacle("a torch.func transform is active", expected=False)
    if torch_internals.forward_ad_is_active():
        return Obstacle("forward-mode differentiation is active", expected=False)
    if not torch.compiler.is_compiling():
        if torch.jit.is_tracing():
            return Obstacle("the model is being traced")
        if torch_internals.dispatch_modes() or torch_internals.function_mode_is_active():
            return Obstacle("a mode that intercepts operators is active")
    if not is_plain(x):
        return Obstacle(f"the input is {stock_modules.describe(x)}", expected=False)
    if x.is_meta:
        return Obstacle("the input is on the meta device")
    return None


def patch_of(cls: type) -> str:
    return patches.patch_now(cls) if torch.compiler.is_compiling() else patches.patch_of(cls)


def require_unpatched(cls: type) -> None:
    if patch := patch_of(cls):
        raise Ineligible(f"{patch} is patched")


def observer(step: Step) -> str:
    """What calling `step` would do besides running its class's own `forward`, or nothing."""
    if isinstance(step, FunctionalDropout):
        patch = patch_of(nn.Dropout)
    elif torch_internals.BLOCKER or torch_internals.has_hook(step):
        return "is lazy" if isinstance(step, LazyModuleMixin) else "has a hook"
    else:
        state, cls = step.__dict__, type(step)
        if "forward" in state and not isinstance(state["forward"], sync_batch_norm.StandIn):
            return "has a patched forward"
        for name in _INSTANCE_METHODS:
            if name in state:
                return f"has a patched {name}"
        if stock_modules.is_stock(step):
            patch = patch_of(cls)
        elif cls.__call__ is not nn.Module.__call__ or cls._call_impl is not nn.Module._call_impl:
            patch = f"{cls.__name__}.__call__"
        else:
            patch = patch_of(Dense if isinstance(step, Dense) else nn.Module)
    return patch and f"passes through a patched {patch}"


def is_observed(step: Step) -> bool:
    return observer(step) != ""


def require_unobserved(step: Step) -> None:
    if found := observer(step):
        raise Ineligible(f"a {type(step).__name__} inside {found}")


def keeps_its_forward(module: Described) -> bool:
    return type(module).forward is type(module)._described_forward


def inline(steps: Sequence[Step]) -> list[Step]:
    """`steps`, with each container that nothing observes replaced by its own steps."""
    flat: list[Step] = []
    for step in steps:
        inner: Sequence[Step] | None = None
        if type(step) in (nn.Sequential, nn.Identity) and not is_observed(step):
            inner = list(step._modules.values())  # type: ignore[arg-type,union-attr]
        elif isinstance(step, Composite) and keeps_its_forward(step) and not is_observed(step):
            try:
                inner = step._steps()
            except Ineligible:
                inner = None
        flat += [step] if inner is None else inline(inner)
    return flat


def is_open_block(step: Step) -> bool:
    """Whether `step` is a dense block that may be run without calling it."""
    return isinstance(step, Dense) and keeps_its_forward(step) and not is_observed(step)
