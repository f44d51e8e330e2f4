"""Which path each dense block of a model takes, and why."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..dispatch import reports, stock_modules
from ..dispatch.descriptions import Dense, Described, Ineligible
from ..dispatch.preserving import preserved
from .freezing import Frozen
from .survey import as_block, as_chain, is_list, looks_dense, refused_blocks

_Decisions = dict[nn.Module, reports.Decision]
_UNCONVERTED = "it is not converted; call fuse()"
_NOT_CALLED = "its fused forward was not called"
_MOST_NORMS = 3  # in a stem, a transition or a head


class BlockPath(NamedTuple):
    name: str
    fused: bool
    backend: str | None
    reason: str  # why it is not fused, or what keeps it from our fused kernels

    def __str__(self) -> str:
        path = (
            f"fused, on the {self.backend} backend" + f" ({self.reason})" * bool(self.reason)
            if self.fused
            else f"module by module: {self.reason}"
        )
        return f"{self.name or 'the model'}: {path}"


class Explanation(list[BlockPath]):
    """A `BlockPath` for each dense block. It prints as a line for each, and for each of `others`:
    the stems, transitions and heads that are not fused, although a block beside them is."""

    def __init__(self, blocks: Iterable[BlockPath] = (), others: Iterable[BlockPath] = ()) -> None:
        super().__init__(blocks)
        self.others = list(others)

    def __repr__(self) -> str:
        return "\n".join(map(str, [*self, *self.others])) or "no dense block was found"


def explain(model: nn.Module, example_input: Any) -> Explanation:
    """Runs `model` once on a tensor or a tuple of arguments, and leaves it as it was."""
    model = model._model if isinstance(model, Frozen) else model
    arguments = example_input if isinstance(example_input, tuple) else (example_input,)
    if any(isinstance(module, LazyModuleMixin) for module in model.modules()):
        model = _initialised_copy(model, arguments)
    with preserved(model), reports.recording() as decisions:
        model(*arguments)
    # A block that ran more than once is reported by its slowest path.
    decided = {d.module: d for d in sorted(decisions, key=lambda d: d.backend is None)}
    blocks = _blocks(model, "", decided, dict(refused_blocks(model)))
    names = {module: name for name, module in model.named_modules()}
    others = [BlockPath(names[part], False, None, why) for part, why in _others(model, decided)]
    return Explanation(blocks, others)


def _initialised_copy(model: nn.Module, arguments: tuple[Any, ...]) -> nn.Module:
    blanks: dict[int, Any] = {  # which deepcopy refuses
        id(buffer): nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    model = copy.deepcopy(model, blanks)
    cards = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(cards), torch.no_grad():
        model(*arguments)
    return model


def _blocks(
    module: nn.Module, name: str, decided: _Decisions, refused: dict[str, Callable[[], str]]
) -> Iterator[BlockPath]:
    if isinstance(module, Dense):
        _, backend, reason = decided.get(module, (module, None, _NOT_CALLED))
        yield BlockPath(name, backend is not None, backend, reason)
        return
    if not module._modules:
        return
    if name in refused:
        obstacle = refused[name]()
        reason = f"fuse() leaves it alone, because {obstacle}" if obstacle else _UNCONVERTED
        yield BlockPath(name, False, None, reason)
        if not obstacle or looks_dense(module):
            return
    else:
        try:
            as_block(module)
        except Ineligible:
            pass
        else:
            yield BlockPath(name, False, None, _UNCONVERTED)
            return
    for child_name, child in module.named_children():
        yield from _blocks(child, f"{name}.{child_name}" if name else child_name, decided, refused)


def _called_by(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _called_by(child) if is_list(child) else [child]


def _others(holder: nn.Module, decided: _Decisions) -> Iterator[tuple[nn.Module, str]]:
    parts = list(_called_by(holder))
    beside = any(isinstance(p, Dense) and p in decided and decided[p].backend for p in parts)
    for part in parts:
        inside = list(part.modules())
        if isinstance(part, Dense) or looks_dense(part):
            continue
        if any(isinstance(each, Dense) for each in inside):
            yield from _others(part, decided)
            continue
        norms = [each for each in inside if stock_modules.norm_kind(each)]
        unfused = [each for each in norms if each not in decided or not decided[each].backend]
        if beside and unfused and len(norms) <= _MOST_NORMS:
            caller = holder if part in norms else part
            yield part, decided[unfused[0]].reason if unfused[0] in decided else _unreached(caller)


def _unreached(caller: nn.Module) -> str:
    """Why no fused forward has seen the norm that `caller` calls."""
    if isinstance(caller, Described):
        return _NOT_CALLED
    try:
        as_chain(caller)
    except Ineligible as ineligible:
        return f"fuse() leaves the {type(caller).__name__} alone, because {ineligible}"
    return "it is not a norm, an activation, and then a convolution or a pool"
