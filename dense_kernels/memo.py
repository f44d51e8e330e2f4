"""Remembers how a block's modules were last read, for as long as nothing about them has changed.

Reading a DenseNet's modules takes milliseconds. Seeing that every attribute is still the same
object, that no hook has appeared and that no tensor has changed its form runs in C.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from .structure import Step

Result = TypeVar("Result")
ATTRIBUTE = "_last_reading"

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_FORM = operator.attrgetter("shape", "dtype", "device")


class _Reading(NamedTuple):
    context: Hashable
    modules: list[nn.Module]
    stores: list[dict[str, Any]]
    hooks: list[dict[int, Any]]
    tensors: list[Tensor]
    objects: list[object]
    forms: list[object]
    result: Any


class _Memo:
    """Copies and pickles of a module start without one."""

    reading: _Reading | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _state(
    block: nn.Module, following: Sequence[Step], reading: Any
) -> tuple[list[object], list[object]]:
    """What must stay the same object, and what must stay equal."""
    stores = itertools.chain.from_iterable(map(dict.values, reading.stores))
    own = [value for name, value in block.__dict__.items() if name != ATTRIBUTE]
    objects = [type(block), *own, *following, *map(type, reading.modules), *stores]
    tensors = reading.tensors
    return objects, [
        *map(_FORM, tensors),
        *map(Tensor.is_contiguous, tensors),
        *map(len, reading.hooks),
    ]


def remembered(
    block: nn.Module, following: Sequence[Step], context: Hashable, read: Callable[[], Result]
) -> Result:
    """`read()`, which may depend on `context`, on `block` and on the steps that follow it."""
    memo = block.__dict__.get(ATTRIBUTE)
    if memo is not None and (last := memo.reading) is not None and last.context == context:
        objects, forms = _state(block, following, last)
        if (
            len(objects) == len(last.objects)
            and all(map(operator.is_, objects, last.objects))
            and forms == last.forms
        ):
            return last.result
    block.__dict__.pop(ATTRIBUTE, None)
    result = read()

    # The block itself stays out of what it holds: a cycle would keep its weights alive.
    roots = [*block.children(), *[step for step in following if isinstance(step, nn.Module)]]
    modules = [module for root in roots for module in root.modules()]
    stores = [
        block._modules,
        *[d for m in modules for d in (m.__dict__, m._modules, m._parameters, m._buffers)],
    ]
    hooks = [module.__dict__[name] for module in modules for name in _HOOKS]
    values = [value for store in stores for value in store.values()]
    if _is_stable(modules, [*values, *block.__dict__.values()]):
        reading = _Reading(
            context,
            modules,
            stores,
            hooks,
            [v for v in values if isinstance(v, Tensor)],
            [],
            [],
            result,
        )
        objects, forms = _state(block, following, reading)
        memo = block.__dict__[ATTRIBUTE] = _Memo()
        memo.reading = reading._replace(objects=objects, forms=forms)
    return result


def _is_stable(modules: list[nn.Module], values: list[object]) -> bool:
    """A list changes unseen, and so does a process group. A computed weight would hold its graph."""
    return not any(isinstance(module, nn.SyncBatchNorm) for module in modules) and not any(
        type(value) is list or (isinstance(value, Tensor) and value.grad_fn is not None)
        for value in values
    )
