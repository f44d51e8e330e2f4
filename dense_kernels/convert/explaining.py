"""Which path each dense block of a model takes, and why."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..dispatch import reports
from ..dispatch.descriptions import Dense, Ineligible
from ..dispatch.preserving import preserved
from .freezing import Frozen
from .fusing import as_block, looks_dense


class BlockPath(NamedTuple):
    name: str
    fused: bool
    backend: str | None
    reason: str  # why it is not fused, or why not all of its convolutions are our own

    def __str__(self) -> str:
        path = (
            f"fused, on the {self.backend} backend" + f" ({self.reason})" * bool(self.reason)
            if self.fused
            else f"module by module: {self.reason}"
        )
        return f"{self.name or 'the model'}: {path}"


class Explanation(list[BlockPath]):
    """A `BlockPath` for each dense block. It prints as a line for each."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no dense block was found"


def explain(model: nn.Module, example_input: Any) -> Explanation:
    """Runs `model` once on a tensor or a tuple of arguments, and leaves it as it was."""
    model = model._model if isinstance(model, Frozen) else model
    with preserved(model), reports.recording() as decisions:
        model(*example_input) if isinstance(example_input, tuple) else model(example_input)
    # A block that ran more than once is reported by its slowest path.
    decided = {d.block: d for d in sorted(decisions, key=lambda d: d.backend is None)}
    return Explanation(_blocks(model, "", decided))


def _blocks(
    module: nn.Module, name: str, decided: dict[nn.Module, reports.Decision]
) -> Iterator[BlockPath]:
    if module in decided:
        _, backend, reason = decided[module]
        yield BlockPath(name, backend is not None, backend, reason)
    elif isinstance(module, Dense):
        yield BlockPath(name, False, None, "its fused forward was not called")
    elif module._modules:
        try:
            as_block(module)
            yield BlockPath(name, False, None, "it is not converted; call fuse()")
        except Ineligible as ineligible:
            if looks_dense(module):
                yield BlockPath(name, False, None, f"fuse() leaves it alone, because {ineligible}")
            else:
                for child_name, child in module.named_children():
                    yield from _blocks(
                        child, f"{name}.{child_name}" if name else child_name, decided
                    )
