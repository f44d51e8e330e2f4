"""Remembers how steps were last read, for as long as nothing about them has changed.

Reading a DenseNet's modules takes milliseconds. Seeing that every attribute is still the same
object, that no hook has appeared and that no tensor has changed its form runs in C. Dictionary
versions would be quicker still, but Python 3.13.0 does not advance them when an attribute is set.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from .kernels.forms import same_forms
from .leaves import is_plain
from .structure import Step

Result = TypeVar("Result")
ATTRIBUTE = "_last_reading"

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STORES = ("_modules", "_parameters", "_buffers", *_HOOKS)


class _Watched(NamedTuple):
    """What lies inside some steps. They stay out: a cycle would keep a lone block's weights alive."""

    modules: list[nn.Module]
    filled: list[dict[Any, Any]]
    empty: list[dict[Any, Any]]
    tensors: list[Tensor]

    def objects(self, steps: Sequence[Step]) -> list[object]:
        """What must stay the same objects."""
        found: list[object] = [any(self.empty), *map(type, self.modules), *map(type, steps)]
        for step in steps:
            if isinstance(step, nn.Module):
                found += [value for name, value in vars(step).items() if name != ATTRIBUTE]
            else:
                found += step
        found += itertools.chain.from_iterable(map(dict.values, self.filled))
        return found


class _Reading(NamedTuple):
    context: Hashable
    watched: _Watched
    objects: list[object]
    same_forms: Callable[..., bool]
    result: Any

    def holds_for(self, steps: Sequence[Step]) -> bool:
        objects = self.watched.objects(steps)
        return (
            len(objects) == len(self.objects)
            and all(map(operator.is_, objects, self.objects))
            and self.same_forms(*self.watched.tensors)
        )


class _Memo(dict[int, _Reading]):
    """Copies and pickles of a module start without one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def remembered(
    owner: nn.Module, at: int, steps: Sequence[Step], context: Hashable, read: Callable[[], Result]
) -> Result:
    """`read()`, which may depend on `context` and on `steps`. `owner` keeps one for each `at`."""
    if (memo := vars(owner).get(ATTRIBUTE)) is None:
        memo = vars(owner)[ATTRIBUTE] = _Memo()
    last = memo.get(at)
    if last is not None and last.context == context and last.holds_for(steps):
        return last.result
    memo.pop(at, None)
    result = read()
    if (watched := _watch([step for step in steps if isinstance(step, nn.Module)])) is not None:
        forms = same_forms(watched.tensors)
        memo[at] = _Reading(context, watched, watched.objects(steps), forms, result)
    return result


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)


def _watch(roots: list[nn.Module]) -> _Watched | None:
    """None if they hold something that could change unseen, or that must not be kept."""
    inside = [module for root in roots for child in root.children() for module in child.modules()]
    modules = [*roots, *inside]
    values = [
        value
        for module in modules
        for store in (vars(module), module._parameters, module._buffers)
        for value in store.values()
    ]
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}
    if (
        any(isinstance(module, nn.SyncBatchNorm) for module in modules)  # a group comes and goes
        or list in map(type, values)
        or any(t.grad_fn is not None or not is_plain(t) for t in tensors.values())
    ):
        return None
    stores = [vars(module)[name] for module in modules for name in _STORES]
    filled, empty = [*map(vars, inside), *filter(None, stores)], [s for s in stores if not s]
    return _Watched(inside, filled, empty, list(tensors.values()))
