"""Memory that a pass's kernels use again and again."""

import torch
from torch import Tensor

from .protocol import Kernels


class Scratch:
    def __init__(self) -> None:
        self._held: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, kernels: Kernels, purpose: str, size: int, dtype: torch.dtype) -> Tensor:
        """A vector that is the caller's until the next one for this purpose is taken."""
        key = purpose, dtype
        if key not in self._held:
            self._held[key] = kernels.empty(1, size, dtype)[0]
        elif len(self._held[key]) < size:  # the layers of a block need more and more
            del self._held[key]
            self._held[key] = kernels.empty(1, size + size // 4, dtype)[0]
        return self._held[key][:size]
