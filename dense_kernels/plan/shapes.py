"""Runs a pass on a compiler's fake tensors, for the layouts of its results alone."""

from collections.abc import Hashable
from typing import Any

from ..kernels.queue import Queue, Tensors
from ..schedule.stage import Options
from .cache import Work


class _Idle(Queue):
    """A queue that only allocates, and kernels that do nothing."""

    activates_outputs, cache_bytes = False, None

    def __getattr__(self, name: str) -> Any:
        return self if name == "queue" else lambda *args: args[0] if args else None

    def compute(self, *args: object) -> None:
        pass


def run(options: Options, key: Hashable, tensors: list[Any], work: Work) -> Tensors:
    """See `cache.run`. Each tensor gets an identity of its own, as a symbol has."""
    kernels: Any = _Idle(tensors[0].device)
    return work(kernels, [tensor if tensor is None else tensor.detach() for tensor in tensors])
