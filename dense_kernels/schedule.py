"""The order of kernels in a stage's forward and backward pass, for every backend.

docs/how-it-works.md derives it. In short: the layers share one buffer; each channel's moments
are taken once, by the kernel that writes it; and in backward each BN adds its batch-statistics
correction to two vectors, which are applied once, when the channel's producer reads its gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import exchange
from .kernels.protocol import (
    Correction,
    Gradient,
    Grid,
    Kernels,
    Moments,
    Norm,
    Sink,
    as_features,
    as_matrix,
    is_channels_last,
    is_matrix,
    statistics_dtype,
)
from .stage import UNIT_PARAMETERS, Span, Stage, Unit


class Saved(NamedTuple):
    """What backward needs. All are 2-D, so that saved-tensor hooks cannot change their layout."""

    moments: Tensor  # [2, columns.total]: means, then variances
    buffer: Tensor
    argmax: Tensor | None
    inner: list[Tensor]  # each bottleneck and the tail's pooled activations, unless recomputed


class Signature(NamedTuple):
    """A stage's input, less its values."""

    grid: Grid
    channels: int
    dtype: torch.dtype
    channels_last: bool

    @staticmethod
    def of(x: Tensor) -> "Signature":
        return Signature(Grid(x.shape[0], x.shape[2:]), x.shape[1], x.dtype, is_matrix(x))


def reads_in_place(layers: int, signature: Signature) -> bool:
    """Whether the input itself serves as the buffer."""
    return not layers and signature.channels_last


def _row_stride(width: int, dtype: torch.dtype) -> int:
    # Rows start on cache lines, but not a multiple of 1 KiB apart: those share a few cache sets.
    line = 64 // dtype.itemsize
    stride = -(-width // 8) * 8 if width < 4 * line else -(-width // line) * line
    return stride + line if stride % (16 * line) == 0 else stride


def _regular(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous() or is_channels_last(weight) else weight.contiguous()


class _Pass:
    """What the two passes share. Units are addressed by their index in `stage.units`."""

    moments: Tensor
    buffer: Tensor

    def __init__(self, stage: Stage, signature: Signature, kernels: Kernels) -> None:
        self.stage = stage
        self.signature = signature
        self.kernels = kernels
        self.grid = signature.grid
        self.pixels = self.grid.pixels
        self.dtype = stage.options.dtype
        self.units = stage.units
        self.columns = stage.columns(signature.channels)
        self.regular = [_regular(unit.weight) for unit in self.units if unit.weight is not None]
        self.weights = kernels.prepare(self.regular)
        self.buffer_has_moments = any(chain[0].mean is None for chain in stage.chains)

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A new matrix of at least `width` columns."""
        matrix = self.kernels.empty(rows, _row_stride(width, dtype), dtype)
        if self.stage.options.zero_padding and matrix.shape[1] > width:
            matrix[:, width:].zero_()
        return matrix

    def features(self, grid: Grid, channels: int, dtype: torch.dtype, last: bool) -> Tensor:
        """New `[N, C, ...]` features. They are no view, so their owner may write into them."""
        axes = range(2, 2 + len(grid.sizes))
        features = torch.empty_permuted(
            (grid.batch, channels, *grid.sizes),
            (0, *axes, 1) if last else (0, 1, *axes),
            dtype=dtype,
            device=self.buffer.device,
        )
        return self.kernels.will_fill(features)

    def moments_of(self, span: Span) -> Moments:
        return Moments(*span.of(self.moments).unbind())

    def norm(self, index: int) -> Norm:
        gamma, beta, _, _, mean, var, _, eps, _ = self.units[index]
        if mean is None or var is None:
            mean, var = self.moments_of(self.columns.reads[index])
        gamma = torch.ones_like(mean) if gamma is None else gamma
        return Norm(mean, var, gamma, torch.zeros_like(mean) if beta is None else beta, eps)

    def drop(self, unit: Unit, x: Tensor, grid: Grid) -> None:
        if unit.keep is not None and grid.batch:
            x.unflatten(0, (grid.batch, -1)).mul_(unit.keep).mul_(unit.keep_scale)

    def convolve(
        self,
        index: int,
        x: Tensor,
        norm: Norm | None,
        grid: Grid,
        out: Tensor,
        moments: Moments | None,
    ) -> None:
        unit = self.units[index]
        plain = unit.bias is None and unit.keep is None
        self.kernels.conv(x, norm, self.weights[index], grid, out, moments if plain else None)
        if not plain:
            if unit.bias is not None:
                out.add_(unit.bias)
            self.drop(unit, out, grid)
            if moments is not None:
                self.kernels.moments(out, moments)

    def bottleneck(self, index: int, moments: Moments | None) -> Tensor:
        width = self.columns.reads[index + 1].width
        z = self.matrix(self.pixels, width, self.dtype)
        x = self.columns.reads[index].of(self.buffer)
        self.convolve(index, x, self.norm(index), self.grid, _first(z, width), moments)
        return z

    def pooled(self, argmax: Tensor | None, out: Tensor | None = None) -> Tensor:
        window, width = self.stage.window, self.columns.width
        assert window is not None
        if out is None:
            out = self.matrix(window.pooled(self.grid).pixels, width, self.dtype)
        x = _first(self.buffer, width)
        self.kernels.pool(x, self.norm(-1), self.grid, window, _first(out, width), argmax)
        return out


def _first(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else matrix.narrow(1, 0, width)


class _Forward(_Pass):
    def run(self, x: Tensor, save: bool) -> tuple[Tensor, Saved]:
        stage, columns = self.stage, self.columns
        self.save = save
        self.argmax: Tensor | None = None
        self.inner: list[Tensor] = []
        self.moments = x.new_empty((2, columns.total), dtype=statistics_dtype(x.dtype))
        if stage.options.zero_padding:
            self.moments.zero_()

        moments = self.moments_of(columns.input) if self.buffer_has_moments else None
        if reads_in_place(len(stage.layers), self.signature):
            self.buffer = as_matrix(x)
            if moments is not None:
                self.kernels.moments(self.buffer, moments)
        else:
            self.buffer = self.matrix(self.pixels, columns.width, x.dtype)
            self.kernels.append(x, columns.input.of(self.buffer), moments)
        self.share(moments)

        index = 0
        for chain, span in zip(stage.layers, columns.writes, strict=True):
            moments = self.moments_of(span) if self.buffer_has_moments else None
            self.chain(index, len(chain), span.of(self.buffer), moments)
            self.share(moments)
            index += len(chain)
        return self.output(index), Saved(self.moments, self.buffer, self.argmax, self.inner)

    def share(self, moments: Moments | None) -> None:
        if moments is not None and self.stage.options.group is not None:
            exchange.merge_moments(moments, self.pixels, self.stage.options.group)

    def keep(self, inner: Tensor) -> None:
        if self.save and not self.stage.options.recompute:
            self.inner.append(inner)

    def activates_early(self, index: int) -> bool:
        """Whether a bottleneck can be stored with its BN and ReLU already applied."""
        first, second = self.units[index : index + 2]
        plain = first.bias is None and first.keep is None
        return (
            self.kernels.activates_outputs and not self.save and plain and second.mean is not None
        )

    def chain(self, index: int, length: int, out: Tensor, moments: Moments | None) -> None:
        if length == 2 and self.activates_early(index):
            width = self.columns.reads[index + 1].width
            activated = _first(self.matrix(self.pixels, width, self.dtype), width)
            x, then = self.columns.reads[index].of(self.buffer), self.norm(index + 1)
            self.kernels.conv(
                x, self.norm(index), self.weights[index], self.grid, activated, None, then
            )
            self.convolve(index + 1, activated, None, self.grid, out, moments)
            return
        if length == 2:
            span = self.columns.reads[index + 1]
            inner_moments = self.moments_of(span) if self.units[index + 1].mean is None else None
            z = self.bottleneck(index, inner_moments)
            self.share(inner_moments)
            self.keep(z)
            index, x = index + 1, _first(z, span.width)
        else:
            x = self.columns.reads[index].of(self.buffer)
        self.convolve(index, x, self.norm(index), self.grid, out, moments)

    def output(self, index: int) -> Tensor:
        stage, width = self.stage, self.columns.width
        grid, last = stage.output_grid(self.grid), stage.options.channels_last
        convolved = bool(stage.tail) and stage.tail[-1].weight is not None
        channels = stage.tail[-1].outputs if convolved else width
        dtype = self.dtype if convolved else self.buffer.dtype
        y = self.features(grid, channels, dtype, last)
        if stage.tail:
            out = as_matrix(y) if last else self.kernels.empty(grid.pixels, channels, dtype)
            self.tail(index, grid, out)
        else:
            out = _first(self.buffer, width)
            if last:
                as_matrix(y).copy_(out)
        if not last:
            self.kernels.export(out, y)
        return y

    def tail(self, index: int, grid: Grid, out: Tensor) -> None:
        window, width = self.stage.window, self.columns.width
        if window is None:
            self.chain(index, len(self.stage.tail), out, None)
        elif self.units[index].weight is None:
            if window.maximum and self.save:
                self.argmax = self.kernels.empty(grid.pixels, width, torch.uint8)
            self.pooled(self.argmax, out)
        else:
            pooled = self.pooled(None)
            self.keep(pooled)
            self.convolve(index, _first(pooled, width), None, grid, out, None)


class _Backward(_Pass):
    def run(
        self, saved: Saved, dy: Tensor, input_needed: bool, needed: Sequence[bool]
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        stage, columns = self.stage, self.columns
        self.moments, self.buffer, self.argmax = saved.moments, saved.buffer, saved.argmax
        self.inner = list(saved.inner)
        self.needed = needed
        self.gradients: list[Tensor | None] = [None] * len(needed)
        self.corrections = torch.zeros_like(self.moments)
        self.partial = self.kernels.empty(self.pixels, self.buffer.shape[1], self.buffer.dtype)

        index = len(self.units) - len(stage.tail)
        if stage.tail:
            self.tail(index, self.incoming(dy))
        else:
            self.kernels.append(dy, _first(self.partial, columns.width), None)

        lowest = 0 if input_needed or True not in needed else needed.index(True) // UNIT_PARAMETERS
        for chain, span in zip(reversed(stage.layers), reversed(columns.writes), strict=True):
            if index <= lowest:
                break
            index -= len(chain)
            self.chain(index, len(chain), self.buffer_gradient(span), accumulate=True)

        gradients = [
            g if wanted else None for g, wanted in zip(self.gradients, needed, strict=True)
        ]
        return self.input_gradient() if input_needed else None, gradients

    def incoming(self, dy: Tensor) -> Tensor:
        if is_matrix(dy):
            return as_matrix(dy)
        rows = Grid(dy.shape[0], dy.shape[2:]).pixels
        out = _first(self.matrix(rows, dy.shape[1], dy.dtype), dy.shape[1])
        self.kernels.append(dy, out, None)
        return out

    def correction(self, span: Span) -> Correction:
        offset, slope = span.of(self.corrections).unbind()
        return Correction(offset, slope, span.of(self.moments[0]))

    def gradient(self, partial: Tensor, values: Tensor, correction: Correction | None) -> Gradient:
        """The gradient of `values`, once all their consumers have run."""
        if correction is None:
            return Gradient(partial)
        if self.stage.options.group is not None:
            exchange.merge_correction(correction, self.pixels, self.stage.options.group)
        return Gradient(partial, values, correction)

    def buffer_gradient(self, span: Span) -> Gradient:
        correction = self.correction(span) if self.buffer_has_moments else None
        return self.gradient(span.of(self.partial), span.of(self.buffer), correction)

    def sink(self, index: int, partial: Tensor, accumulate: bool) -> Sink:
        span = self.columns.reads[index]
        dgamma, dbeta = self.moments.new_empty(span.width), self.moments.new_empty(span.width)
        self.gradients[index * UNIT_PARAMETERS : index * UNIT_PARAMETERS + 2] = dgamma, dbeta
        correction = self.correction(span) if self.units[index].mean is None else None
        return Sink(partial, accumulate, dgamma, dbeta, correction)

    def convolve_backward(
        self, index: int, x: Tensor, norm: Norm | None, grid: Grid, dy: Gradient, sink: Sink
    ) -> None:
        unit, at = self.units[index], index * UNIT_PARAMETERS
        if unit.keep is not None or self.needed[at + 3]:
            settled = _first(self.matrix(grid.pixels, unit.outputs, self.dtype), unit.outputs)
            self.kernels.settle(dy, settled)
            self.drop(unit, settled, grid)
            dy = Gradient(settled)
            if self.needed[at + 3]:
                self.gradients[at + 3] = settled.sum(0, dtype=self.moments.dtype)
        dweight = torch.empty_like(self.regular[index]) if self.needed[at + 2] else None
        self.gradients[at + 2] = dweight
        self.kernels.conv_backward(x, norm, self.weights[index], grid, dy, sink, dweight)

    def chain(self, index: int, length: int, dy: Gradient, accumulate: bool) -> None:
        if length == 2:
            width = self.columns.reads[index + 1].width
            z = _first(self.inner.pop() if self.inner else self.bottleneck(index, None), width)
            dz = _first(self.matrix(self.pixels, width, self.dtype), width)
            sink = self.sink(index + 1, dz, accumulate=False)
            self.convolve_backward(index + 1, z, self.norm(index + 1), self.grid, dy, sink)
            dy = self.gradient(dz, z, sink.correction)
        span = self.columns.reads[index]
        sink = self.sink(index, span.of(self.partial), accumulate)
        self.convolve_backward(index, span.of(self.buffer), self.norm(index), self.grid, dy, sink)

    def tail(self, index: int, dy: Tensor) -> None:
        window, width = self.stage.window, self.columns.width
        if window is None:
            self.chain(index, len(self.stage.tail), Gradient(dy), accumulate=False)
            return
        if self.units[index].weight is not None:
            grid = window.pooled(self.grid)
            pooled = _first(self.inner.pop() if self.inner else self.pooled(None), width)
            dpooled = _first(self.matrix(grid.pixels, width, self.dtype), width)
            self.convolve_backward(index, pooled, None, grid, Gradient(dy), Sink(dpooled))
            dy = dpooled
        sink = self.sink(index, _first(self.partial, width), accumulate=False)
        x = _first(self.buffer, width)
        self.kernels.pool_backward(x, self.norm(index), self.grid, window, dy, self.argmax, sink)

    def input_gradient(self) -> Tensor:
        grid, channels, dtype, last = self.signature
        gradient = self.buffer_gradient(self.columns.input)
        if reads_in_place(len(self.stage.layers), self.signature):
            # A stem's gradient is the largest tensor of the step: do not make a second one.
            self.kernels.settle(gradient, self.partial)
            return as_features(self.partial, grid)
        dx = self.features(grid, channels, dtype, last)
        self.kernels.settle(gradient, as_matrix(dx) if last else gradient.partial)
        if not last:
            self.kernels.export(gradient.partial, dx)
        return dx


def forward(stage: Stage, x: Tensor, kernels: Kernels, *, save: bool) -> tuple[Tensor, Saved]:
    """Runs the stage. Without `save`, only the moments in the result are of use."""
    return _Forward(stage, Signature.of(x), kernels).run(x, save)


def backward(
    stage: Stage,
    signature: Signature,
    kernels: Kernels,
    saved: Saved,
    dy: Tensor,
    input_needed: bool,
    needed: Sequence[bool],
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradients of the input and of each unit's `UNIT_PARAMETERS` tensors, where needed."""
    return _Backward(stage, signature, kernels).run(saved, dy, input_needed, needed)
