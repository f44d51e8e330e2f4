"""What is known of a converted module's `forward`, and whether that still holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch import patches, stock_modules
from ..dispatch.descriptions import Ineligible
from .dependencies import MODULE_STATE, Dependencies
from .recipes import Recipe, block_recipe, composite_recipe, module_at
from .surroundings import Surroundings, all_same
from .tracing import Modes, Path, Tracer, checkpoint_flags, is_leaf

ATTRIBUTE = "_conversion"
COMPILES_ATTRIBUTE_LOOPS = torch.__version__ >= "2.14"  # over a module's `__dict__`


class _Settings(NamedTuple):
    """What a `forward` may have read from one module."""

    path: Path
    ignored: tuple[str, ...]
    values: list[object]


class Conversion:
    """A recipe or a refusal. It never changes: a module that has changed is given another."""

    def __init__(self, memory_efficient: bool = False) -> None:
        self.memory_efficient = memory_efficient
        self.recipe: Recipe | None = None
        self.refusal = ""
        self._surroundings: Surroundings | None = None

    @staticmethod
    def of(module: nn.Module, block: bool, memory_efficient: bool) -> "Conversion":
        conversion, tracer = Conversion(memory_efficient), Tracer(module, deep=block)
        try:
            conversion.recipe = (block_recipe if block else composite_recipe)(tracer)
        except Ineligible as ineligible:
            conversion.refusal = ineligible.args[0]
        conversion._watch(tracer, tracer.dependencies)
        return conversion

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class. A copy is followed anew, in its own surroundings."""
        return Conversion, (self.memory_efficient,)

    def _watch(self, tracer: Tracer, found: Dependencies) -> None:
        self._surroundings, self._generation = found.surroundings, patches.generation
        self._names = None if found.reflects else tuple(sorted(found.names - MODULE_STATE))
        self._tests_types = found.tests_types or found.reflects or self.recipe is None
        self._settings: list[_Settings] = []
        for path, module in tracer.modules.items():
            ignored = checkpoint_flags(module) if tracer.is_followed(path) else ()
            values = self._values(module, ignored)
            stock_leaf = is_leaf(module) and stock_modules.is_stock(module) and not found.reflects
            if not stock_leaf or any(self._attributes(module, ignored)):
                self._settings.append(_Settings(path, ignored, [_class_of(module), *values]))
        self._paths = tuple(tracer.modules) if "training" in found.names or found.reflects else ()
        self._modes: list[Modes] = tracer.modes

    def _attributes(
        self, module: nn.Module, ignored: tuple[str, ...]
    ) -> Iterator[tuple[str, object]]:
        for store in (module.__dict__, module._parameters, module._buffers):
            for name in store if self._names is None else self._names:
                if name in store and name not in MODULE_STATE and name not in ignored:
                    yield name, Tensor if isinstance(store[name], Tensor) else store[name]

    def _values(self, module: nn.Module, ignored: tuple[str, ...]) -> list[object]:
        values: list[object] = []
        for name, child in module._modules.items():
            values += [name, _class_of(child) if self._tests_types else child is None]
        for name, value in self._attributes(module, ignored):
            values += [name, value]
        return values

    def surroundings_hold(self) -> bool:
        if self._surroundings is None:
            return False
        # torch.compile asks `patches` itself, which does not keep count then.
        return (
            torch.compiler.is_compiling() or self._generation == patches.generation
        ) and self._surroundings.hold()

    def holds(self, root: nn.Module) -> bool:
        if not self.surroundings_hold():
            return False
        if self._names is None and torch.compiler.is_compiling() and not COMPILES_ATTRIBUTE_LOOPS:
            return False
        for path, ignored, values in self._settings:  # a parent before its children
            module = module_at(root, path)
            if not all_same([_class_of(module), *self._values(module, ignored)], values):
                return False
        return (
            not self._paths
            or tuple([module_at(root, path).training for path in self._paths]) in self._modes
        )


def _class_of(module: nn.Module | None) -> object:
    return getattr(type(module), "_original", type(module))
