"""How a module tells the fused path what its `forward` computes."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.nn import functional


class Ineligible(Exception):  # noqa: N818
    """The fused path cannot do this, or could be told from stock. `args[0]` says why."""


class Dropout(NamedTuple):
    """A call of `functional.dropout` in a `forward`."""

    p: float
    training: bool

    def __call__(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.p, self.training)


Step = nn.Module | Dropout


class Layers(NamedTuple):
    """A dense block: each layer's steps, and how their results join."""

    steps: list[list[Step]]
    prepend: bool
    memory_efficient: bool


class Described(nn.Module):
    """A module whose `forward` is known, until a subclass overrides it."""

    _described_forward: ClassVar[Callable[..., Any] | None] = None

    def __init_subclass__(cls, describes_forward: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if describes_forward:
            cls._described_forward = cls.forward


class Composite(Described):
    """Computes its steps one after the other."""

    def _steps(self) -> list[Step]:
        """May raise `Ineligible`."""
        raise NotImplementedError


class Dense(Described):
    """Computes a dense block."""

    def _layers(self) -> Layers:
        """May raise `Ineligible`."""
        raise NotImplementedError
