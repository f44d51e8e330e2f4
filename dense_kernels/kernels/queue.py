"""Where a backend's allocations and calls go."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import native

Tensors = Sequence[Tensor | None]
_HUGE_PAGE = 2 << 20


class Queue:
    """This one makes each allocation and call at once. A plan writes them down instead."""

    is_frozen = False  # the weights never change, so what is made from them may be kept

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> Tensor:
        """A new tensor, contiguous by default."""
        return allocate(shape, strides or dense_strides(shape), dtype, self.device)

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    def launch(self, kernel: Callable[..., object], *args: object, source: object = None) -> None:
        """Calls a kernel with each tensor's address in its place. `source` describes the call."""
        kernel(*[arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args])

    def compute(self, function: Callable[..., object], *args: object) -> None:
        """Calls a function that writes into its tensors."""
        function(*args)

    def produce(
        self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Tensor], *args: object
    ) -> Tensor:  # fmt: skip
        """Calls a function that returns a new contiguous tensor of that shape and dtype."""
        return function(*args)

    def constant(self, key: Hashable, make: Callable[..., Tensor], *weights: Tensor) -> Any:
        """`make(queue, *weights)`, made once for each key and weights. None, unless `is_frozen`."""
        return None

    def scratch(self, purpose: str, size: int, dtype: torch.dtype) -> Tensor:
        """A vector that is the caller's until the next one for this purpose is taken."""
        key = purpose, dtype
        if key not in self._scratch:
            self._scratch[key] = self.empty([size], dtype)
        elif len(self._scratch[key]) < size:  # the layers of a block need more and more
            del self._scratch[key]
            self._scratch[key] = self.empty([size + size // 4], dtype)
        return self._scratch[key].narrow(0, 0, size)

    def copy(self, to: Tensor, values: Tensor) -> Tensor:
        self.compute(Tensor.copy_, to, values)
        return to

    def fill(self, tensor: Tensor, value: float) -> Tensor:
        self.compute(Tensor.fill_, tensor, value)
        return tensor


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    axes, strides, step = range(len(shape)), [1] * len(shape), 1
    for axis in (1, *axes[:1:-1], 0) if channels_last else reversed(axes):
        strides[axis], step = step, step * (shape[axis] or 1)
    return tuple(strides)


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    large = type(tensor) is Tensor and tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu
    if large and (library := native.library("cpu").handle):
        library.dk_prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
