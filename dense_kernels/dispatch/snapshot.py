"""Tells, in C++, whether many dictionaries are still as they were."""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from ..kernels import native


@functools.cache
def _comparison() -> Callable[..., int]:
    handle = native.library("cpu").handle
    assert handle is not None
    pointer = ctypes.c_void_p
    with_the_gil = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int64, pointer)
    return functools.partial(with_the_gil(("dk_same_items", handle)), ctypes.pythonapi.PyDict_Next)


class Snapshot:
    """The keys and values of some dictionaries. It needs the cpu library.

    It keeps them alive, so that no other object takes an address, but for values of `weak` types.
    """

    def __init__(self, dictionaries: Sequence[dict[Any, Any]], weak: tuple[type, ...]) -> None:
        items: list[object] = []
        for each in dictionaries:
            if each:
                items += itertools.chain.from_iterable(dict.items(each))
            items.append(each)
        self._kept = [item for item in items if not isinstance(item, weak)]
        self._dictionaries = array("Q", list(map(id, dictionaries)))
        self._items = array("Q", list(map(id, items)))

    def holds(self) -> bool:
        """Whether each has the same objects in the same order."""
        return bool(_comparison()(*self._dictionaries.buffer_info(), self._items.buffer_info()[0]))
