"""The classes that converted modules take on: subclasses of their own, made on demand."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from .. import checkpointing, eligibility, runner
from ..structure import Composite, Dense, Described, Ineligible, Layers, Step
from .recipes import Recipe


class Converted(Described):
    if TYPE_CHECKING:  # TorchScript would try to resolve these
        _original: ClassVar[type[nn.Module]]
        _kind: ClassVar[type["Converted"]]
        _recipe: Recipe | None
    else:
        _recipe = None  # as in an nn.Sequential, whose steps are its children

    def _fused(self, x: Tensor) -> Tensor | None:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore, (self._kind, self._original), self.__getstate__()


class ConvertedComposite(Converted, Composite):
    def _steps(self) -> list[Step]:
        if self._recipe is None:
            return list(self._modules.values())  # type: ignore[arg-type]
        return self._recipe.resolve(self)[0][0]

    def _fused(self, x: Tensor) -> Tensor | None:
        return runner.run_composite(self, x)


class ConvertedBlock(Converted, Dense):
    def _layers(self) -> Layers:
        if self._recipe is None:
            raise Ineligible("it is a slice of a converted block; call fuse() on it")
        chains, memory_efficient = self._recipe.resolve(self)
        return Layers(
            [eligibility.inline(chain) for chain in chains], self._recipe.prepend, memory_efficient
        )

    def _fused(self, x: Tensor) -> Tensor | None:
        y = runner.run_block(self, x)
        if (
            y is None
            and self._recipe is not None
            and self._recipe.memory_efficient
            and checkpointing.can_recompute(x)
        ):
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
        return original(self, *args, **kwargs)

    # TorchScript compiles the source of `__wrapped__`, but looks its names up in these globals.
    rehomed = types.FunctionType(
        forward.__code__, original.__globals__, closure=forward.__closure__
    )
    return functools.wraps(original)(rehomed)


@functools.cache
def converted_class(kind: Any, original: Any) -> type[Converted]:
    namespace = {
        "forward": _offering_to_fuse(original.forward),
        "_original": original,
        "_kind": kind,
    }
    return types.new_class(
        original.__name__,
        (kind, original),
        {"describes_forward": True},
        lambda body: body.update(namespace, __module__=__name__),
    )


def restore(kind: Any, original: Any) -> Converted:
    """Pickles name this function, these kinds and `Recipe`: none may move or change its fields."""
    return object.__new__(converted_class(kind, original))
