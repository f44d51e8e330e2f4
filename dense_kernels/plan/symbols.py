"""A tensor's layout without its values: it has a tensor's views, and no arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.queue import dense_strides

Shape = tuple[int, ...]


class Symbol:
    """A view of a plan's slot, whose tensor starts `misalignment` bytes past a multiple of 16."""

    __slots__ = ("dtype", "itemsize", "misalignment", "offset", "shape", "slot", "strides")

    def __init__(
        self, slot: int, shape: Shape, strides: Shape, dtype: torch.dtype, offset: int = 0,
        misalignment: int = 0,
    ) -> None:  # fmt: skip
        self.slot, self.shape, self.strides, self.offset = slot, shape, strides, offset
        self.dtype, self.itemsize, self.misalignment = dtype, dtype.itemsize, misalignment

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> None:
        raise TypeError(f"{function.__name__} is no step of the plan; call it through the queue")

    def __repr__(self) -> str:
        return (
            f"%{self.slot}{f'+{self.offset}' * bool(self.offset)}[{'x'.join(map(str, self.shape))}]"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This view of its slot's tensor."""
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def data_ptr(self) -> int:
        """A number with the alignment that its address will have."""
        return self.misalignment + self.offset * self.itemsize

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> "Symbol":
        return Symbol(
            self.slot, tuple(shape), tuple(strides), self.dtype, offset, self.misalignment
        )

    def narrow(self, axis: int, start: int, length: int) -> "Symbol":
        shape, offset = list(self.shape), self.offset + start * self.strides[axis]
        assert start + length <= shape[axis]
        shape[axis] = length
        return Symbol(self.slot, tuple(shape), self.strides, self.dtype, offset, self.misalignment)

    def unbind(self) -> list["Symbol"]:
        starts = [self.offset + row * self.strides[0] for row in range(len(self))]
        return [self.as_strided(self.shape[1:], self.strides[1:], start) for start in starts]

    def movedim(self, source: int, destination: int) -> "Symbol":
        shape, strides = list(self.shape), list(self.strides)
        for each in (shape, strides):
            each.insert(destination % len(self.shape), each.pop(source))
        return self.as_strided(shape, strides, self.offset)

    def view(self, *shape: int) -> "Symbol":
        if -1 in shape:
            shape = tuple([self.numel() // -math.prod(shape) if n < 0 else n for n in shape])
        if 0 in shape:
            return self.as_strided(shape, dense_strides(shape), self.offset)
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, left, step = [], 1, 1  # `left` elements of the axes taken so far lie `step` apart
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = axes.pop()
            while left % size:
                more, stride = axes.pop()
                if stride != left * step:
                    raise RuntimeError(f"{self} has no view of shape {shape}")
                left *= more
            strides.append(step)
            left, step = left // size, step * size
        return self.as_strided(shape, strides[::-1], self.offset)
