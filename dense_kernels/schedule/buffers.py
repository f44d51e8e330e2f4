"""What a stage's two passes share: the buffer, its tables, and the steps that both take.

docs/how-it-works.md derives them. In short: the layers share one buffer; each channel's moments
are taken once, by the kernel that writes it; and in backward each BN adds its batch-statistics
correction to two vectors, which are applied once, when the channel's producer reads its gradient.

The tensors here are a plan's symbols, which have views and no arithmetic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..kernels.activations import IDENTITY
from ..kernels.protocol import (
    Conv,
    Grid,
    Kernels,
    Moments,
    Norm,
    is_channels_last,
    statistics_dtype,
)
from ..kernels.queue import Queue, dense_strides
from . import groups
from .scratch import Scratch, padded_stride
from .stage import Signature, Span, Stage, outputs_of
from .unfused import Unfused


class Saved(NamedTuple):
    """What backward needs. Matrices are whole, so saved-tensor hooks cannot lose their layout."""

    moments: (
        Tensor  # [2, columns.total]: means, then variances; each image's in turn, if they differ
    )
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

    def __init__(
        self, stage: Stage, signature: Signature, kernels: Kernels, scratch: Scratch | None = None
    ) -> None:
        self.stage, self.kernels, self.queue = stage, kernels, kernels.queue
        self.in_place = stage.reads_in_place(signature)
        self.first = stage.first_columns(signature)
        self.grid, self.pixels = self.first.grid, self.first.grid.pixels
        self.units, self.dtype = stage.units, stage.options.dtype
        self.columns = stage.columns(self.first.channels)
        self.regular = {
            index: self.regular_copy(unit.conv.weight)
            for index, unit in enumerate(self.units)
            if unit.conv
        }
        self.weights = dict(
            zip(self.regular, kernels.prepare(list(self.regular.values())), strict=True)
        )
        self.buffer_has_moments = any(chain[0].takes_statistics for chain in stage.chains)
        self.images = self.grid.batch if stage.per_image else 1  # with statistics of their own
        self.wide = statistics_dtype(self.first.dtype)
        last = [outputs_of(stage.tail)] if stage.tail and stage.tail[0].conv else []
        widest = max([self.columns.width, *last, *[span.width for span in self.columns.reads]])
        self.scratch = scratch or Scratch(self.queue, self.wide, widest)
        self.gradients: dict[int, Tensor] = {}
        if self.images > 1 or any(unit.activation.slope is None for unit in self.units):
            unfused = Unfused(kernels, self.scratch, self.images, self.dtype, self.gradients)
            self.kernels = cast(Kernels, unfused)
        self._norms: dict[int, Norm] = {}

    def regular_copy(self, weight: Tensor) -> Tensor:
        """The weight itself, if it has one of the two layouts that kernels take."""
        if weight.is_contiguous() or is_channels_last(weight):
            return weight
        return self.queue.copy(self.queue.empty(weight.shape, weight.dtype), weight)

    def channels_last_like(self, weight: Tensor) -> Tensor:
        return self.queue.empty(weight.shape, weight.dtype, dense_strides(weight.shape, True))

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A new matrix of at least `width` columns."""
        matrix = self.queue.empty((rows, stride := padded_stride(width, dtype)), dtype)
        if self.stage.options.zero_padding and stride > width:
            self.queue.fill(matrix.narrow(1, width, stride - width), 0)
        return matrix

    def spare(self, purpose: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A matrix whose memory later layers, and later parts of the batch, use again."""
        rows, width = shape
        return leading(self.scratch.matrix(purpose, rows, width, dtype), width)

    def tables(self, both: Tensor) -> Sequence[Tensor]:
        """The two rows of a tensor like the saved moments."""
        return (
            both if self.images == 1 else both.view(2, self.images, self.columns.total)
        ).unbind()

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
        if index not in self._norms:
            self._norms[index] = self._new_norm(index)
        return self._norms[index]

    def _new_norm(self, index: int) -> Norm:
        unit, span = self.units[index], self.columns.reads[index]
        if unit.norm is None:
            return self.scratch.no_norm(span.width, unit.activation)
        gamma, beta, mean, var, eps, _ = unit.norm
        if mean is None or var is None:
            mean, var = own = self.moments_of(span)
            if self.is_grouped(index):
                mean, var = [self.queue.empty(mean.shape, self.wide) for _ in range(2)]
                self.queue.compute(groups.merge_moments, own, unit.groups, Moments(mean, var))
        gamma = self.scratch.constant(1, span.width) if gamma is None else gamma
        beta = self.scratch.constant(0, span.width) if beta is None else beta
        return Norm(mean, var, gamma, beta, eps, unit.activation)

    def prologue(self, index: int) -> Norm | None:
        """What comes before the unit's convolution, if anything does."""
        unit = self.units[index]
        return None if unit.norm is None and unit.activation == IDENTITY else self.norm(index)

    def is_grouped(self, index: int) -> bool:
        """Whether channels share statistics."""
        return 0 < self.units[index].groups < self.columns.reads[index].width

    def conv(self, index: int, grid: Grid) -> Conv:
        own = self.units[index].conv
        assert own is not None
        after_bottleneck = self.columns.reads[index].start >= self.columns.width
        return Conv(self.weights[index], own.window, grid, after_bottleneck)

    def drop(self, index: int, x: Tensor) -> None:
        if (dropout := self.units[index].dropout) and self.grid.batch:
            self.queue.compute(_drop, x, self.stage.mask_of(index), dropout.scale)

    def apply(
        self, index: int, x: Tensor, norm: Norm | None, grid: Grid, out: Tensor,
        moments: Moments | None,
    ) -> None:  # fmt: skip
        """Runs a unit. `norm` is its prologue, or None if `x` has had that."""
        unit, taken = self.units[index], None
        if unit.conv is None:
            self.kernels.activate(x, norm, out)
        else:
            taken = moments if unit.is_plain else None
            self.kernels.conv(x, norm, self.conv(index, grid), out, taken)
        if unit.has_epilogue:
            self.kernels.activate(
                out, self.scratch.no_norm(out.shape[1], unit.then, unit.bias), out
            )
        self.drop(index, out)
        if moments is not None and taken is None:
            self.kernels.moments(out, moments)

    def pool(self, out: Tensor, argmax: Tensor | None = None) -> Tensor:
        window, width = self.stage.window, self.columns.width
        assert window is not None
        x, out = leading(self.buffer, width), leading(out, width)
        self.kernels.pool(x, self.norm(len(self.units) - 1), self.grid, window, out, argmax)
        return out
