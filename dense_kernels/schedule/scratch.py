"""Memory that one pass uses again and again."""

import torch
from torch import Tensor

from ..kernels.activations import IDENTITY, Activation
from ..kernels.protocol import Norm, Sink
from ..kernels.queue import Queue


def padded_stride(width: int, dtype: torch.dtype) -> int:
    # Rows start on cache lines, but not a multiple of 1 KiB apart: those share a few cache sets.
    line = 64 // dtype.itemsize
    stride = -(-width // 8) * 8 if width < 4 * line else -(-width // line) * line
    return stride + line if stride % (16 * line) == 0 else stride


class Scratch:
    """`wide` is the dtype of statistics. No matrix is wider than `widest`."""

    def __init__(self, queue: Queue, wide: torch.dtype, widest: int) -> None:
        self._queue, self.wide, self._widest = queue, wide, widest
        self._spare: dict[tuple[str, torch.dtype], Tensor] = {}
        self._constants: dict[int, Tensor] = {}

    def matrix(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """One of at least `width` columns, which is the caller's until the next for this purpose."""
        key, size = (purpose, dtype), rows * (stride := padded_stride(width, dtype))
        if key not in self._spare:
            self._spare[key] = self._queue.empty([size], dtype)
        elif self._spare[key].numel() < size:  # the layers of a block need more and more
            most = rows * padded_stride(self._widest, dtype)
            self._spare[key] = self._queue.empty([max(size, min(2 * size, most))], dtype)
        return self._spare[key].as_strided((rows, stride), (stride, 1), 0)

    def constant(self, value: int, width: int) -> Tensor:
        if value not in self._constants:
            vector = self._queue.empty([self._widest], self.wide)
            self._constants[value] = self._queue.fill(vector, value)
        return self._constants[value].narrow(0, 0, width)

    def no_norm(
        self, width: int, activation: Activation = IDENTITY, bias: Tensor | None = None
    ) -> Norm:
        """`activation(x + bias)`, in the form that kernels take."""
        zeros, ones = self.constant(0, width), self.constant(1, width)
        # The 1 is in eps, as a kernel reads the lanes past a vector's end as zero.
        return Norm(zeros, zeros, ones, zeros if bias is None else bias, 1.0, activation)

    def sink(self, partial: Tensor) -> Sink:
        """For the backward pass of `no_norm`, whose `dbeta` is the gradient of the bias."""
        dgamma, dbeta = [self._queue.empty([partial.shape[1]], self.wide) for _ in range(2)]
        return Sink(partial, False, dgamma, dbeta)
