"""The classes that converted modules take on: subclasses of their own, made on demand."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from ..dispatch import checkpointing, dispatcher, obstacles
from ..dispatch.descriptions import Composite, Dense, Described, Ineligible, Layers, Step
from .conversion import ATTRIBUTE, Conversion
from .recipes import Recipe


class Converted(Described):
    if TYPE_CHECKING:  # TorchScript would try to resolve these
        _original: ClassVar[type[nn.Module]]
        _kind: ClassVar[type["Converted"]]
        _conversion: Conversion
    else:
        _conversion = Conversion()  # an instance that was built from this class has none yet

    def _fused(self, x: Tensor) -> Tensor | None:
        raise NotImplementedError

    def _follow(self, memory_efficient: bool) -> None:
        vars(self)[ATTRIBUTE] = Conversion.of(self, isinstance(self, Dense), memory_efficient)

    def _resolve(self) -> tuple[Recipe, list[list[Step]], bool]:
        if not self._conversion.holds(self):
            if torch.compiler.is_compiling():
                raise Ineligible("it was edited after conversion, and has not been called since")
            self._follow(self._conversion.memory_efficient)
        if (recipe := self._conversion.recipe) is None:
            raise Ineligible(self._conversion.refusal)
        chains, checkpointed = recipe.resolve(self)
        return recipe, chains, checkpointed or self._conversion.memory_efficient

    def _surroundings_hold(self) -> bool:
        return self._conversion.surroundings_hold()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore, (self._kind, self._original), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        stored = vars(self).pop("_recipe", None) or self._conversion  # 0.1 stored a recipe
        vars(self)[ATTRIBUTE] = Conversion(stored.memory_efficient)
        # Now, because torch.compile cannot. In a cycle, some descendant is still to be filled.
        if _is_filled(self):
            self._follow(stored.memory_efficient)


def _is_filled(module: nn.Module | None) -> bool:
    return module is None or (
        "_modules" in vars(module) and all(map(_is_filled, module._modules.values()))
    )


def is_sequential(cls: type[nn.Module]) -> bool:
    return cls.forward is nn.Sequential.forward and cls.__iter__ is nn.Sequential.__iter__  # type: ignore[attr-defined]


class ConvertedComposite(Converted, Composite):
    def _steps(self) -> list[Step]:
        if is_sequential(self._original):  # whose children may come and go under torch.compile
            obstacles.require_unpatched(nn.Sequential)
            return list(self._modules.values())  # type: ignore[arg-type]
        return self._resolve()[1][0]

    def _follow(self, memory_efficient: bool) -> None:
        if not is_sequential(self._original):
            super()._follow(memory_efficient)

    def _surroundings_hold(self) -> bool:
        return is_sequential(self._original) or super()._surroundings_hold()

    def _fused(self, x: Tensor) -> Tensor | None:
        return dispatcher.run_composite(self, x)


class ConvertedBlock(Converted, Dense):
    def _layers(self) -> Layers:
        obstacles.require_unpatched(Dense)
        recipe, chains, memory_efficient = self._resolve()
        layers = [obstacles.inline(chain) for chain in chains]
        closing = layers.pop() if recipe.closed else ()
        return Layers(
            layers, recipe.prepend, memory_efficient, recipe.only_new, closing, recipe.residual
        )

    def _fused(self, x: Tensor) -> Tensor | None:
        y = dispatcher.run_block(self, x)
        if y is None and self._conversion.memory_efficient and checkpointing.can_recompute(self, x):
            return checkpointing.recomputed(
                self, functools.partial(self._original.forward, self), x
            )
        return y


def _offering_to_fuse(original: Any) -> Callable[..., Any]:
    def forward(self: Converted, *args: Any, **kwargs: Any) -> Any:
        if args and not args[1:] and not kwargs:
            fused = self._fused(args[0])
            if fused is not None:
                return fused
        return original.forward(self, *args, **kwargs)

    # TorchScript compiles the source of `__wrapped__`, but looks its names up in these globals.
    rehomed = types.FunctionType(
        forward.__code__, original.forward.__globals__, closure=forward.__closure__
    )
    return functools.wraps(original.forward)(rehomed)


@functools.cache
def converted_class(kind: Any, original: Any) -> type[Converted]:
    namespace = {"forward": _offering_to_fuse(original), "_original": original, "_kind": kind}
    return types.new_class(
        original.__name__,
        (kind, original),
        {"describes_forward": True},
        lambda body: body.update(namespace, __module__=__name__),
    )


def restore(kind: Any, original: Any) -> Converted:
    """Pickles name this function, these kinds and, those of 0.1, `Recipe`: none may move."""
    return object.__new__(converted_class(kind, original))
