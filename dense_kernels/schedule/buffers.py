"""What a stage's two passes share: the buffer, its tables, and the steps that both take.

docs/how-it-works.md derives them. In short: the layers share one buffer; each channel's moments
are taken once, by the kernel that writes it; and in backward each BN adds its batch-statistics
correction to two vectors, which are applied once, when the channel's producer reads its gradient.

The tensors here are a plan's symbols, which have views and no arithmetic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.protocol import Conv, Grid, Kernels, Moments, Norm, is_channels_last
from ..kernels.queue import Queue, dense_strides
from .stage import Signature, Span, Stage


class Saved(NamedTuple):
    """What backward needs. Matrices are whole, so saved-tensor hooks cannot lose their layout."""

    moments: Tensor  # [2, columns.total]: means, then variances
    buffer: Tensor | None  # unless recomputed
    argmax: Tensor | None
    image: Tensor | None  # the entry's input
    inner: list[Tensor]  # each bottleneck and the tail's pooled activations, unless recomputed

    def flat(self) -> list[Tensor | None]:
        return [self.moments, self.buffer, self.argmax, self.image, *self.inner]

    @staticmethod
    def of(flat: Sequence[Any]) -> "Saved":
        moments, buffer, argmax, image, *inner = flat
        return Saved(moments, buffer, argmax, image, inner)


def _row_stride(width: int, dtype: torch.dtype) -> int:
    # Rows start on cache lines, but not a multiple of 1 KiB apart: those share a few cache sets.
    line = 64 // dtype.itemsize
    stride = -(-width // 8) * 8 if width < 4 * line else -(-width // line) * line
    return stride + line if stride % (16 * line) == 0 else stride


def new_features(queue: Queue, signature: Signature) -> Tensor:
    """`[N, C, ...]` features that are no view, so that their owner may write into them."""
    shape = signature.grid.batch, signature.channels, *signature.grid.sizes
    return queue.empty(shape, signature.dtype, dense_strides(shape, signature.channels_last))


def leading(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else matrix.narrow(1, 0, width)


def _drop(x: Tensor, mask: Tensor, scale: float) -> None:
    x.unflatten(0, (len(mask), -1)).mul_(mask).mul_(scale)


class Pass:
    """Units are addressed by their index in `stage.units`."""

    buffer: Tensor
    means: Tensor
    variances: Tensor

    def __init__(self, stage: Stage, signature: Signature, kernels: Kernels) -> None:
        self.stage, self.kernels, self.queue = stage, kernels, kernels.queue
        self.in_place = stage.reads_in_place(signature)
        self.first = stage.first_columns(signature)
        self.grid, self.pixels = self.first.grid, self.first.grid.pixels
        self.units, self.dtype = stage.units, stage.options.dtype
        self.columns = stage.columns(self.first.channels)
        self.regular = [self.regular_copy(unit.conv.weight) for unit in self.units if unit.conv]
        self.weights = kernels.prepare(self.regular)
        self.buffer_has_moments = any(chain[0].batch_statistics for chain in stage.chains)
        self.spare: dict[str, Tensor] = {}

    def regular_copy(self, weight: Tensor) -> Tensor:
        """The weight itself, if it has one of the two layouts that kernels take."""
        if weight.is_contiguous() or is_channels_last(weight):
            return weight
        return self.queue.copy(self.queue.empty(weight.shape, weight.dtype), weight)

    def channels_last_like(self, weight: Tensor) -> Tensor:
        return self.queue.empty(weight.shape, weight.dtype, dense_strides(weight.shape, True))

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A new matrix of at least `width` columns."""
        matrix = self.queue.empty((rows, stride := _row_stride(width, dtype)), dtype)
        if self.stage.options.zero_padding and stride > width:
            self.queue.fill(matrix.narrow(1, width, stride - width), 0)
        return matrix

    def scratch(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A matrix whose memory later layers, and later parts of the batch, use again."""
        size = rows * (stride := _row_stride(width, dtype))
        if purpose not in self.spare or self.spare[purpose].numel() < size:
            self.spare[purpose] = self.queue.empty([size], dtype)
        return self.spare[purpose].as_strided((rows, stride), (stride, 1), 0)

    def fill(self, buffer: Tensor, x: Tensor, moments: Moments | None) -> Tensor:
        """Writes the buffer's first columns, and returns it."""
        out = self.columns.input.of(buffer)
        if self.stage.entry is None:
            self.kernels.append(x, out, moments)
            return buffer
        weight, _, window = self.stage.entry
        if not is_channels_last(weight):
            weight = self.queue.copy(self.channels_last_like(weight), weight)
        self.kernels.enter(x, Conv(weight, window, self.grid), out, moments)
        return buffer

    def moments_of(self, span: Span) -> Moments:
        return Moments(span.of(self.means), span.of(self.variances))

    def norm(self, index: int) -> Norm:
        (gamma, beta, mean, var, eps), activation, _, _ = self.units[index]
        if mean is None or var is None:
            mean, var = self.moments_of(self.columns.reads[index])
        if gamma is None:
            gamma = self.queue.fill(self.queue.empty(mean.shape, mean.dtype), 1)
        if beta is None:
            beta = self.queue.fill(self.queue.empty(mean.shape, mean.dtype), 0)
        return Norm(mean, var, gamma, beta, eps, activation)

    def conv(self, index: int, grid: Grid) -> Conv:
        own = self.units[index].conv
        assert own is not None
        after_bottleneck = self.columns.reads[index].start >= self.columns.width
        return Conv(self.weights[index], own.window, grid, after_bottleneck)

    def drop(self, index: int, x: Tensor) -> None:
        if (dropout := self.units[index].dropout) and self.grid.batch:
            self.queue.compute(_drop, x, self.stage.mask_of(index), dropout.scale)

    def convolve(
        self, index: int, x: Tensor, norm: Norm | None, grid: Grid, out: Tensor,
        moments: Moments | None,
    ) -> None:  # fmt: skip
        unit = self.units[index]
        self.kernels.conv(x, norm, self.conv(index, grid), out, moments if unit.is_plain else None)
        if not unit.is_plain:
            if unit.conv and unit.conv.bias is not None:
                self.queue.compute(Tensor.add_, out, unit.conv.bias)
            self.drop(index, out)
            if moments is not None:
                self.kernels.moments(out, moments)

    def bottleneck(self, index: int, z: Tensor, moments: Moments | None) -> Tensor:
        x, out = self.columns.reads[index].of(self.buffer), leading(z, self.units[index].outputs)
        self.convolve(index, x, self.norm(index), self.grid, out, moments)
        return out

    def pool(self, out: Tensor, argmax: Tensor | None = None) -> Tensor:
        window, width = self.stage.window, self.columns.width
        assert window is not None
        x, out = leading(self.buffer, width), leading(out, width)
        self.kernels.pool(x, self.norm(-1), self.grid, window, out, argmax)
        return out
