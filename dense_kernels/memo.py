"""Remembers how steps were last read, for as long as nothing about them has changed.

Reading a DenseNet's modules takes milliseconds. Seeing that every attribute is still the same
object, that no hook has appeared and that no tensor has changed its form runs in C. Dictionary
versions would be quicker still, but Python 3.13.0 does not advance them when an attribute is set.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from .kernels import native
from .kernels.forms import Snapshot, same_forms
from .leaves import is_plain
from .structure import Step

Result = TypeVar("Result")
ATTRIBUTE = "_last_reading"

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STORES = ("_modules", "_parameters", "_buffers", *_HOOKS)


class _Reading(NamedTuple):
    context: Hashable
    reach: int  # how many steps it depends on
    modules: list[nn.Module]
    dictionaries: Snapshot
    tensors: list[Tensor]
    objects: list[object]
    same_forms: Callable[..., bool]
    result: Any

    def holds_for(self, owner: nn.Module, steps: Sequence[Step]) -> bool:
        objects = _objects(owner, steps[: self.reach], self.modules)
        return (
            len(objects) == len(self.objects)
            and all(map(operator.is_, objects, self.objects))
            and self.dictionaries.holds()
            and self.same_forms(*self.tensors)
        )


def _objects(owner: nn.Module, steps: Sequence[Step], modules: list[nn.Module]) -> list[object]:
    """What must stay the same objects. The owner stays out: a cycle would keep its weights alive."""
    found: list[object] = list(map(type, modules))
    for step in steps:
        if step is owner:
            found += [type(owner), *[v for name, v in vars(owner).items() if name != ATTRIBUTE]]
        else:
            found += step if isinstance(step, tuple) else [step]
    return found


class _Memo(dict[int, _Reading]):
    """Copies and pickles of a module start without one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def remembered(
    owner: nn.Module,
    at: int,
    steps: Sequence[Step],
    context: Hashable,
    read: Callable[[], tuple[Result, int]],
) -> Result:
    """The result of `read`, which may depend on `context` and on as many of `steps` as it says.

    `owner` keeps one for each `at`.
    """
    if native.library("cpu").handle is None:
        return read()[0]
    if (memo := vars(owner).get(ATTRIBUTE)) is None:
        memo = vars(owner)[ATTRIBUTE] = _Memo()
    last = memo.get(at)
    if last is not None and not last.holds_for(owner, steps):
        last = None
    if last is not None and last.context == context:
        return last.result
    memo.pop(at, None)
    result, reach = read()
    if last is not None and last.reach == reach:  # as for images of a new size in each call
        memo[at] = last._replace(context=context, result=result)
    elif (reading := _watch(owner, steps[:reach], context, result)) is not None:
        memo[at] = reading
    return result


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)


def _watch(
    owner: nn.Module, steps: Sequence[Step], context: Hashable, result: object
) -> _Reading | None:
    """None if the steps hold something that could change unseen, or that must not be kept."""
    roots = [step for step in steps if isinstance(step, nn.Module)]
    modules = [module for root in roots for module in root.modules()]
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
    inside, watched = [module for module in modules if module is not owner], [*tensors.values()]
    snapshot, objects = Snapshot([*map(vars, inside), *stores]), _objects(owner, steps, inside)
    return _Reading(
        context, len(steps), inside, snapshot, watched, objects, same_forms(watched), result
    )
