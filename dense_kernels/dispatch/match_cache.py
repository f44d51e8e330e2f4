"""Remembers how steps were last read, for as long as nothing about them has changed.

Reading a DenseNet's modules takes milliseconds. Seeing that every attribute is still the same
object, that no hook has appeared and that no tensor has changed its form runs in C. Dictionary
versions would be quicker still, but Python 3.13.0 does not advance them when an attribute is set.

A reading keeps no module or tensor alive: it knows each tensor by where its module holds it.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from torch import Tensor, nn

from ..kernels import native
from ..torch_internals import HOOKS, is_plain, same_forms
from .descriptions import Described, Step
from .snapshot import Snapshot

ATTRIBUTE = "_last_reading"

_STORES = ("_modules", "_parameters", "_buffers", *HOOKS)
_CALL = ("__call__", "_call_impl", "forward")


class Mappable(Protocol):
    def mapped(self, function: Callable[[Any], Any]) -> Self:
        """A copy in which `function` has replaced each sequence of tensors."""


Result = TypeVar("Result", bound=Mappable)


class _Watch:
    """What a reading of some steps rests on."""

    def __init__(self, memo: "_Memo", steps: Sequence[Step], modules: list[nn.Module]) -> None:
        self.reach = len(steps)
        stores = [vars(module)[name] for module in modules for name in _STORES]
        stores += [vars(module) for module in modules]
        self.is_sound = not any(type(value) is list for store in stores for value in store.values())
        places = {
            id(v): (store, name)
            for store in stores
            for name, v in store.items()
            if isinstance(v, Tensor)
        }
        self._stores, self._names = [p[0] for p in places.values()], [p[1] for p in places.values()]
        tensors = self._tensors()
        self.is_sound &= all(is_plain(tensor) and tensor.grad_fn is None for tensor in tensors)
        self._same_forms = same_forms(tensors if self.is_sound else [])
        self._snapshot = Snapshot(stores, weak=(Tensor, nn.Module, _Memo))
        forget = _forgetting(weakref.ref(memo))
        self._modules = [weakref.ref(module, forget) for module in modules]
        self._described = [ref for ref in self._modules if isinstance(ref(), Described)]
        self._classes = list({type(module): None for module in modules})
        self._objects = self._current(steps)

    def _tensors(self) -> list[Any]:
        return list(map(operator.getitem, self._stores, self._names))

    def _current(self, steps: Sequence[Step]) -> list[object]:
        return [
            *[step if isinstance(step, tuple) else id(step) for step in steps[: self.reach]],
            *map(type, map(operator.call, self._modules)),
            *[getattr(cls, name) for cls in self._classes for name in _CALL],
        ]

    def tensors(self, steps: Sequence[Step]) -> list[Any] | None:
        """The steps' tensors and then None, unless anything has changed."""
        if not (self._snapshot.holds() and self._current(steps) == self._objects):
            return None
        if not all(ref()._surroundings_hold() for ref in self._described):  # type: ignore[union-attr,operator]
            return None
        tensors = self._tensors()
        return [*tensors, None] if self._same_forms(*tensors) else None


def _forgetting(memo: "weakref.ref[_Memo]") -> Callable[[object], None]:
    """A watch holds its modules' dictionaries, and must let go of them when a module dies."""

    def forget(_: object) -> None:
        if readings := memo():
            readings.clear()

    return forget


class _Reading(NamedTuple):
    context: Hashable
    watch: _Watch
    result: Any  # with a getter in place of each sequence of tensors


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
    refit: Callable[[Result], Result | None],
) -> Result:
    """The result of `read`, which may depend on `context` and on as many of `steps` as it says.

    `owner` keeps one for each `at`. `refit` adapts that to the input's size, if it can.
    """
    if native.library("cpu").handle is None:
        return read()[0]
    if (memo := vars(owner).get(ATTRIBUTE)) is None:
        memo = vars(owner)[ATTRIBUTE] = _Memo()
    last, result = memo.get(at), None
    watch = last and last.watch
    tensors: Any = watch and watch.tensors(steps)
    if last and tensors is not None and last.context == context:
        found: Result = last.result.mapped(lambda getter: getter(tensors)[:-2])
        if (result := refit(found)) is found:
            return found
    if result is None:
        memo.pop(at, None)
        result, reach = read()
        if not (watch and tensors is not None and watch.reach == reach):
            watch = _watch(memo, steps[:reach])
            tensors = watch and watch.tensors(steps)
    if watch and tensors is not None:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}

        def getter(some: Sequence[Tensor | None]) -> Any:  # it takes two items to be given a tuple
            return operator.itemgetter(*[numbers[id(tensor)] for tensor in some], 0, 0)

        memo[at] = _Reading(context, watch, result.mapped(getter))
    return result


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)


def _watch(memo: _Memo, steps: Sequence[Step]) -> _Watch | None:
    """None if the steps hold something that could change unseen."""
    modules = [module for step in steps if isinstance(step, nn.Module) for module in step.modules()]
    if any(isinstance(module, nn.SyncBatchNorm) for module in modules):  # a group comes and goes
        return None
    watch = _Watch(memo, steps, modules)
    return watch if watch.is_sound else None
