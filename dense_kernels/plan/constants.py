"""What the plans of one frozen model share: its packed weights, and its programs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import devices, locks
from ..kernels.queue import Queue

_MOST_SLAB_BYTES = 16 << 20


class Constants(Queue):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.programs: OrderedDict[Hashable, Any] = OrderedDict()
        self._made: dict[Hashable, Tensor] = {}
        self._room, self._slab = torch.empty(0, device=device), 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Any = None) -> Tensor:
        """Bytes come from slabs, which get huge pages and lie in the order of their use."""
        if dtype != torch.uint8:
            return super().empty(shape, dtype, strides)
        (size,) = shape
        if len(self._room) < size:
            self._slab = min(8 * max(size, self._slab), _MOST_SLAB_BYTES)
            self._room = super().empty([max(size, self._slab)], dtype)
        taken, self._room = self._room[:size], self._room[size:]
        return taken

    def made(
        self, key: Hashable, make: Callable[..., Tensor], weights: list[Tensor]
    ) -> Tensor | None:
        """See `Queue.constant`. None during a graph's capture, when `make` would not really run."""
        key = key, *[(each.data_ptr(), each.shape, each.stride()) for each in weights]
        with locks.first_use:
            if key not in self._made and not devices.is_capturing(self.device):
                self._made[key] = make(self, *weights)
                torch.get_device_module(self.device).synchronize()  # for other streams
            return self._made.get(key)
