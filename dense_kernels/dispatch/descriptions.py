"""How a module tells the fused path what its `forward` computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from ..schedule.stage import Residual


class Ineligible(Exception):
    """The fused path cannot do this, or could be told from stock. `args[0]` says why."""


class FunctionalDropout(NamedTuple):
    """A call of `functional.dropout` in a `forward`."""

    p: float
    training: bool

    def __call__(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.p, self.training)


Step = nn.Module | FunctionalDropout


class Layers(NamedTuple):
    """A dense block: each layer's steps, and how their results join."""

    steps: list[list[Step]]
    prepend: bool
    memory_efficient: bool
    only_new: bool = False  # it does not return its input
    closing: Sequence[Step] = ()  # these read all the channels, and it returns their result
    residual: Residual | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it returns all its channels, so that what follows can read them in the buffer."""
        return not (self.only_new or self.closing)


class Described(nn.Module):
    """A module whose `forward` is known, until a subclass overrides it."""

    # Not annotated, because TorchScript would try to resolve the annotations.
    _described_forward = None
    __jit_ignored_attributes__ = ("_conversion", "_last_reading")

    def __init_subclass__(cls, describes_forward: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if describes_forward:
            cls._described_forward = cls.forward

    def _surroundings_hold(self) -> bool:
        """Whether all that its description rests on, outside its modules' attributes, is as it was."""
        return True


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
