"""What a frozen model keeps between calls. Its modules are its own, so it checks none of them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..autograd.call import Call
from ..plan import passes
from ..plan.constants import Constants
from ..schedule.folding import folded
from ..schedule.stage import Stage
from .descriptions import Described

_MOST_RUNS = 1024
_local = threading.local()


class Store:
    def __init__(self, model: nn.Module) -> None:
        self._owners = {module for module in model.modules() if isinstance(module, Described)}
        self._runs: dict[Hashable, Any] = {}
        self._stages: dict[Hashable, Stage] = {}
        self._constants = functools.cache(Constants)
        self.narrowed = functools.cache(lambda tensor, dtype: tensor.to(dtype))

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Within this context, this thread's calls of the model's modules use the store."""
        if not all(owner._surroundings_hold() for owner in self._owners):
            self._runs.clear()
        before, _local.store = getattr(_local, "store", None), self
        try:
            yield
        finally:
            _local.store = before

    def remembered(self, key: Hashable, read: Callable[[], Any]) -> Any:
        if (run := self._runs.get(key)) is None:
            if len(self._runs) >= _MOST_RUNS:
                self._runs.clear()
            run = self._runs[key] = read()
        return run

    def pass_of(self, calls: Sequence[Call]) -> Callable[[Tensor, bool], Tensor] | None:
        """Consecutive stages as one pass over packed weights, if they can be."""
        stages = []
        for call in calls:
            key = call.outline.layers, call.outline.tail, call.outline.entry, *map(id, call.tensors)
            if (stage := self._stages.get(key)) is None:
                stage = call.outline.filled(call.tensors)
                if not call.is_pure or any(unit.takes_statistics for unit in stage.units):
                    return None
                if not torch.stack([tensor.isfinite().all() for tensor in call.tensors]).all():
                    return None
                stage = self._stages.setdefault(key, folded(stage))
            stages.append(stage._replace(window=call.outline.window, options=call.outline.options))
        constants = self._constants(calls[0].tensors[0].device)
        return functools.partial(passes.infer_frozen, stages, constants)


def store_of(owner: nn.Module) -> Store | None:
    if torch.compiler.is_compiling():
        return None
    store: Store | None = getattr(_local, "store", None)
    return store if store and owner in store._owners else None
