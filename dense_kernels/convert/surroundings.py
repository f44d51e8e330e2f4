"""State outside a module's own attributes that its `forward` has read, as it was then."""

import types
from array import array
from collections.abc import Callable
from typing import Any

from ..torch_internals import constant_when_compiled

ABSENT = "<absent>"
_CLASS_CACHES = ("__slotnames__", "__annotations__")  # Python adds these when it first needs them


class Surroundings:
    """`torch.compile` follows `hold`, and so guards its graph with the same comparisons."""

    def __init__(self) -> None:
        self.entries: list[tuple[dict[str, Any], str, object]] = []
        self.attributes: list[tuple[object, str, object]] = []
        self._variables: list[tuple[Callable[[], object], object]] = []
        self._collections: list[tuple[Any, list[object]]] = []
        self._classes: list[tuple[type, bytes]] = []
        self._members: list[object] = []  # alive, so that no other object takes an address

    def add_variable(self, cell: types.CellType) -> object:
        """torch.compile can read a closure's cell only from a function that closes over it."""
        value: object = None

        def read() -> object:
            try:
                return value
            except NameError:
                return ABSENT

        reader = types.FunctionType(read.__code__, globals(), closure=(cell,))
        self._variables.append((reader, found := reader()))
        return found

    def add_collection(self, collection: Any) -> list[object]:
        self._collections.append((collection, items := _items(collection)))
        return items

    def add_class(self, cls: type) -> None:
        self._classes.append((cls, _addresses(cls)))
        self._members += vars(cls).values()

    def hold(self) -> bool:
        for namespace, name, value in self.entries:
            if not same(namespace.get(name, ABSENT), value):
                return False
        for owner, name, value in self.attributes:
            if not same(getattr(owner, name, ABSENT), value):
                return False
        for read, value in self._variables:
            if not same(read(), value):
                return False
        for cls, addresses in self._classes:
            if _addresses(cls) != addresses:
                return False
        return all([all_same(_items(each), items) for each, items in self._collections])  # noqa: C419

    def undo(self) -> bool:
        """Puts back and stops watching the collections that have changed. False if none has."""
        changed = [each for each in self._collections if not all_same(_items(each[0]), each[1])]
        for collection, items in changed:
            self._collections = [each for each in self._collections if each[0] is not collection]
            collection.clear()
            if isinstance(collection, list):
                collection += items
            else:
                half = len(items) // 2
                pairs = zip(items[:half], items[half:], strict=False)
                collection.update(pairs if isinstance(collection, dict) else items)
        return bool(changed)


def same(found: object, value: object) -> bool:
    if type(value) in (int, float, str) and value == value:  # a NaN is only ever itself
        return type(found) is type(value) and found == value
    if type(value) is tuple and type(found) is tuple:  # torch.compile knows them by value
        return all_same([*found], [*value])
    return found is value


def all_same(found: list[object], values: list[object]) -> bool:
    if len(found) != len(values):
        return False
    return all([same(a, b) for a, b in zip(found, values, strict=True)])  # noqa: C419


def _items(collection: Any) -> list[object]:
    return [*collection, *collection.values()] if isinstance(collection, dict) else [*collection]


@constant_when_compiled
def _addresses(cls: type) -> bytes:
    """As bytes, which every version of `torch.compile` can compare."""
    members = [member for name, member in vars(cls).items() if name not in _CLASS_CACHES]
    return array("Q", map(id, members)).tobytes()
