"""The order of kernels in a stage's forward and backward pass, for every backend.

docs/how-it-works.md derives it. In short: the layers share one buffer; each channel's moments
are taken once, by the kernel that writes it; and in backward each BN adds its batch-statistics
correction to two vectors, which are applied once, when the channel's producer reads its gradient.
"""

import functools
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
    channels_last,
    is_channels_last,
    is_matrix,
    statistics_dtype,
)
from .stage import UNIT_PARAMETERS, Signature, Span, Stage, Unit

_LEAST_PIXELS = 2048  # in a part of a batch, so that packing the weights again costs little


class Saved(NamedTuple):
    """What backward needs. Matrices are whole, so saved-tensor hooks cannot lose their layout."""

    moments: Tensor  # [2, columns.total]: means, then variances
    buffer: Tensor | None  # unless recomputed
    argmax: Tensor | None
    image: Tensor | None  # the entry's input
    inner: list[Tensor]  # each bottleneck and the tail's pooled activations, unless recomputed


def _row_stride(width: int, dtype: torch.dtype) -> int:
    # Rows start on cache lines, but not a multiple of 1 KiB apart: those share a few cache sets.
    line = 64 // dtype.itemsize
    stride = -(-width // 8) * 8 if width < 4 * line else -(-width // line) * line
    return stride + line if stride % (16 * line) == 0 else stride


def _regular(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous() or is_channels_last(weight) else weight.contiguous()


def _new_features(like: Tensor, signature: Signature) -> Tensor:
    """`[N, C, ...]` features that are no view, so that their owner may write into them."""
    grid, channels, dtype, last = signature
    axes = range(2, 2 + len(grid.sizes))
    order = (0, *axes, 1) if last else (0, 1, *axes)
    return torch.empty_permuted(
        (grid.batch, channels, *grid.sizes), order, dtype=dtype, device=like.device
    )


def _new_output(stage: Stage, x: Tensor) -> Tensor:
    return _new_features(x, stage.output(Signature.of(x)))


def _parts(stage: Stage, x: Tensor, cache_bytes: int | None) -> int:
    """In how many parts a forward pass that saves nothing takes the batch, to stay in the cache."""
    signature = Signature.of(x)
    coupled = any(unit.mean is None or unit.keep is not None for unit in stage.units)
    if cache_bytes is None or coupled or stage.reads_in_place(signature):
        return 1
    grid, channels, dtype, _ = stage.first_columns(signature)
    pixels = max(cache_bytes // (stage.columns(channels).width * dtype.itemsize), _LEAST_PIXELS)
    return min(-(-grid.pixels // pixels), grid.batch)


class _Pass:
    """What the two passes share. Units are addressed by their index in `stage.units`."""

    moments: Tensor
    buffer: Tensor
    spare: dict[str, Tensor]

    def __init__(self, stage: Stage, signature: Signature, kernels: Kernels) -> None:
        self.stage = stage
        self.in_place = stage.reads_in_place(signature)
        self.first = stage.first_columns(signature)
        self.kernels = kernels
        self.grid = self.first.grid
        self.pixels = self.grid.pixels
        self.dtype = stage.options.dtype
        self.units = stage.units
        self.columns = stage.columns(self.first.channels)
        self.regular = [_regular(unit.weight) for unit in self.units if unit.weight is not None]
        self.weights = kernels.prepare(self.regular)
        self.buffer_has_moments = any(chain[0].mean is None for chain in stage.chains)

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A new matrix of at least `width` columns."""
        matrix = self.kernels.empty(rows, _row_stride(width, dtype), dtype)
        if self.stage.options.zero_padding and matrix.shape[1] > width:
            matrix[:, width:].zero_()
        return matrix

    def scratch(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A matrix whose memory later layers, and later parts of the batch, use again."""
        size = rows * (stride := _row_stride(width, dtype))
        if purpose not in self.spare or self.spare[purpose].numel() < size:
            self.spare[purpose] = self.kernels.empty(rows, stride, dtype).view(-1)
        return self.spare[purpose][:size].view(rows, stride)

    def fill(self, buffer: Tensor, x: Tensor, moments: Moments | None) -> Tensor:
        """Writes the buffer's first columns, and returns it."""
        out = self.columns.input.of(buffer)
        if self.stage.entry is None:
            self.kernels.append(x, out, moments)
        else:
            weight, window = self.stage.entry
            self.kernels.enter(x, channels_last(weight), window, out, moments)
        return buffer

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
        rough: bool = False,
    ) -> None:
        unit, weight = self.units[index], self.weights[index]
        plain = unit.bias is None and unit.keep is None
        self.kernels.conv(x, norm, weight, grid, out, moments if plain else None, rough=rough)
        if not plain:
            if unit.bias is not None:
                out.add_(unit.bias)
            self.drop(unit, out, grid)
            if moments is not None:
                self.kernels.moments(out, moments)

    def bottleneck(self, index: int, z: Tensor, moments: Moments | None) -> Tensor:
        x, out = self.columns.reads[index].of(self.buffer), _first(z, self.units[index].outputs)
        self.convolve(index, x, self.norm(index), self.grid, out, moments)
        return out

    def pool(self, out: Tensor, argmax: Tensor | None = None) -> Tensor:
        window, width = self.stage.window, self.columns.width
        assert window is not None
        x, out = _first(self.buffer, width), _first(out, width)
        self.kernels.pool(x, self.norm(-1), self.grid, window, out, argmax)
        return out


def _first(matrix: Tensor, width: int) -> Tensor:
    return matrix if matrix.shape[1] == width else matrix.narrow(1, 0, width)


class _Forward(_Pass):
    def run(
        self, x: Tensor, save: bool, spare: dict[str, Tensor], y: Tensor | None = None
    ) -> tuple[Tensor, Saved]:
        stage, columns = self.stage, self.columns
        self.save, self.spare = save, spare
        self.argmax: Tensor | None = None
        self.inner: list[Tensor] = []
        self.moments = x.new_empty((2, columns.total), dtype=statistics_dtype(x.dtype))
        self.local: Tensor | None = None  # this rank's own moments, once others' are merged in
        if stage.options.zero_padding:
            self.moments.zero_()

        moments = self.moments_of(columns.input) if self.buffer_has_moments else None
        if self.in_place:
            self.buffer = as_matrix(x)
            if moments is not None:
                self.kernels.moments(self.buffer, moments)
        else:
            allocate = self.matrix if save else functools.partial(self.scratch, "buffer")
            self.buffer = self.fill(
                allocate(self.pixels, columns.width, self.first.dtype), x, moments
            )

        index = 0
        for chain, span in zip(stage.layers, columns.writes, strict=True):
            moments = self.moments_of(span) if self.buffer_has_moments else None
            self.chain(index, len(chain), span.of(self.buffer), moments)
            index += len(chain)
        y = self.kernels.will_fill(_new_output(stage, x)) if y is None else y
        self.output(index, y)
        buffer = None if stage.recomputes_buffer else self.buffer
        return y, Saved(self.moments, buffer, self.argmax, x if stage.entry else None, self.inner)

    def share(self, index: int) -> None:
        """Exchanges a `SyncBatchNorm`'s moments. A column keeps those that its first reader got."""
        unit, span, group = self.units[index], self.columns.reads[index], self.stage.options.group
        if group is None or unit.mean is not None:
            return
        if self.local is None:
            self.local = torch.empty_like(self.moments)
            self.merged = torch.zeros_like(self.moments[0], dtype=torch.bool)
        table, local, merged = span.of(self.moments), span.of(self.local), span.of(self.merged)
        local.copy_(local.where(merged, table))
        shared, count = exchange.merged_moments(Moments(*local), self.pixels, unit.eps, group)
        table.copy_(table.where(merged, torch.stack(shared)))
        merged.fill_(True)
        self.moments[:, -1] = count

    def inner_matrix(self, rows: int, width: int) -> Tensor:
        if not self.save or self.stage.options.recompute:
            return self.scratch("inner", rows, width, self.dtype)
        self.inner.append(self.matrix(rows, width, self.dtype))
        return self.inner[-1]

    def activates_early(self, index: int) -> bool:
        """Whether a bottleneck can be stored with its BN and ReLU already applied."""
        first, second = self.units[index : index + 2]
        plain = first.bias is None and first.keep is None
        return (
            self.kernels.activates_outputs and not self.save and plain and second.mean is not None
        )

    def chain(self, index: int, length: int, out: Tensor, moments: Moments | None) -> None:
        self.share(index)
        if length == 2 and self.activates_early(index):
            width = self.columns.reads[index + 1].width
            activated = _first(self.inner_matrix(self.pixels, width), width)
            x, then = self.columns.reads[index].of(self.buffer), self.norm(index + 1)
            self.kernels.conv(
                x, self.norm(index), self.weights[index], self.grid, activated, None, then
            )
            self.convolve(index + 1, activated, None, self.grid, out, moments)
            return
        if length == 2:
            span = self.columns.reads[index + 1]
            inner_moments = self.moments_of(span) if self.units[index + 1].mean is None else None
            x = self.bottleneck(index, self.inner_matrix(self.pixels, span.width), inner_moments)
            index += 1
            self.share(index)
        else:
            x = self.columns.reads[index].of(self.buffer)
        self.convolve(index, x, self.norm(index), self.grid, out, moments, rough=length == 2)

    def output(self, index: int, y: Tensor) -> None:
        stage, grid, last = self.stage, Grid.of(y), self.stage.options.channels_last
        if stage.tail:
            out = as_matrix(y) if last else self.scratch("out", grid.pixels, y.shape[1], y.dtype)
            out = _first(out, y.shape[1])
            self.tail(index, grid, out)
        else:
            out = _first(self.buffer, self.columns.width)
            if last:
                as_matrix(y).copy_(out)
        if not last:
            self.kernels.export(out, y)

    def tail(self, index: int, grid: Grid, out: Tensor) -> None:
        window, width = self.stage.window, self.columns.width
        if window is None:
            self.chain(index, len(self.stage.tail), out, None)
            return
        self.share(index)
        if self.units[index].weight is None:
            if window.maximum and self.save:
                self.argmax = self.kernels.empty(grid.pixels, width, torch.uint8)
            self.pool(out, self.argmax)
        else:
            pooled = self.pool(self.inner_matrix(grid.pixels, width))
            self.convolve(index, pooled, None, grid, out, None)


class _Backward(_Pass):
    def run(
        self, saved: Saved, dy: Tensor, input_needed: bool, needed: Sequence[bool]
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        stage, columns = self.stage, self.columns
        self.moments, self.argmax = saved.moments, saved.argmax
        if saved.buffer is not None:
            self.buffer = saved.buffer
        else:
            assert saved.image is not None
            buffer = self.matrix(self.pixels, columns.width, self.first.dtype)
            self.buffer = self.fill(buffer, saved.image, None)
        self.inner = list(saved.inner)
        self.needed, self.spare = needed, {}
        self.gradients: list[Tensor | None] = [None] * len(needed)
        self.corrections = torch.zeros_like(self.moments)
        self.partial = self.kernels.empty(self.pixels, self.buffer.shape[1], self.buffer.dtype)

        entry_needed = stage.entry is not None and needed[-1]
        to_the_end = input_needed or entry_needed or True not in needed
        lowest = 0 if to_the_end else needed.index(True) // UNIT_PARAMETERS
        self.first_differentiated = 0 if to_the_end else lowest + 1  # unit whose input is

        index = len(self.units) - len(stage.tail)
        if stage.tail:
            self.tail(index, self.incoming(dy))
        else:
            self.kernels.append(dy, _first(self.partial, columns.width), None)

        for chain, span in zip(reversed(stage.layers), reversed(columns.writes), strict=True):
            if index <= lowest:
                break
            index -= len(chain)
            self.chain(index, len(chain), self.buffer_gradient(span), accumulate=True)
        self.spare.clear()
        if entry_needed:
            self.gradients[-1] = self.entry_gradient(saved.image)
        self.kernels.finish()
        for index, (unit, regular) in enumerate(zip(self.units, self.regular, strict=False)):
            at = index * UNIT_PARAMETERS + 2
            if regular is not unit.weight and (found := self.gradients[at]) is not None:
                self.gradients[at] = torch.empty_like(unit.weight).copy_(found)  # type: ignore[arg-type]

        gradients = [
            g if wanted else None for g, wanted in zip(self.gradients, needed, strict=True)
        ]
        return self.input_gradient() if input_needed else None, gradients

    def incoming(self, dy: Tensor) -> Tensor:
        if is_matrix(dy):
            return as_matrix(dy)
        rows = Grid.of(dy).pixels
        out = _first(self.matrix(rows, dy.shape[1], dy.dtype), dy.shape[1])
        self.kernels.append(dy, out, None)
        return out

    def correction(self, span: Span) -> Correction:
        offset, slope = span.of(self.corrections).unbind()
        return Correction(offset, slope, span.of(self.moments[0]))

    def gradient(self, partial: Tensor, values: Tensor, correction: Correction | None) -> Gradient:
        """The gradient of `values`, once all their consumers have run."""
        return Gradient(partial) if correction is None else Gradient(partial, values, correction)

    def buffer_gradient(self, span: Span) -> Gradient:
        correction = self.correction(span) if self.buffer_has_moments else None
        return self.gradient(span.of(self.partial), span.of(self.buffer), correction)

    def sink(self, index: int, partial: Tensor, accumulate: bool) -> Sink:
        span = self.columns.reads[index]
        dgamma, dbeta = self.moments.new_empty(span.width), self.moments.new_empty(span.width)
        self.gradients[index * UNIT_PARAMETERS : index * UNIT_PARAMETERS + 2] = dgamma, dbeta
        alone = self.units[index].mean is None and self.stage.options.group is None
        return Sink(partial, accumulate, dgamma, dbeta, self.correction(span) if alone else None)

    def share(self, index: int, sink: Sink) -> None:
        """Adds a `SyncBatchNorm`'s correction, from all ranks' sums, if its input needs a gradient."""
        group = self.stage.options.group
        if group is None or self.units[index].mean is not None or index < self.first_differentiated:
            return
        assert sink.dbeta is not None and sink.dgamma is not None
        _, var, gamma, _, eps = self.norm(index)
        rstd, owed = (var + eps).rsqrt(), self.correction(self.columns.reads[index])
        total, moment = exchange.merged_sums(sink.dbeta, sink.dgamma / rstd, group)
        share = gamma * rstd / self.moments[0, -1]
        owed.offset.add_(share * total)
        owed.slope.add_(share * rstd * rstd * moment)

    def convolve_backward(
        self,
        index: int,
        x: Tensor,
        norm: Norm | None,
        grid: Grid,
        dy: Gradient,
        sink: Sink,
        rough: bool = False,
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
        self.kernels.conv_backward(x, norm, self.weights[index], grid, dy, sink, dweight, rough)
        if norm is not None:
            self.share(index, sink)

    def chain(self, index: int, length: int, dy: Gradient, accumulate: bool) -> None:
        if length == 2:
            width = self.columns.reads[index + 1].width
            if self.inner:
                z = _first(self.inner.pop(), width)
            else:
                z = self.bottleneck(index, self.scratch("z", self.pixels, width, self.dtype), None)
            dz = _first(self.scratch("dz", self.pixels, width, self.dtype), width)
            sink = self.sink(index + 1, dz, accumulate=False)
            self.convolve_backward(
                index + 1, z, self.norm(index + 1), self.grid, dy, sink, rough=True
            )
            owes = self.units[index + 1].mean is None
            dy = self.gradient(
                dz, z, self.correction(self.columns.reads[index + 1]) if owes else None
            )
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
            if self.inner:
                pooled = _first(self.inner.pop(), width)
            else:
                pooled = self.pool(self.matrix(grid.pixels, width, self.dtype))
            dpooled = _first(self.matrix(grid.pixels, width, self.dtype), width)
            self.convolve_backward(index, pooled, None, grid, Gradient(dy), Sink(dpooled))
            dy = dpooled
        sink = self.sink(index, _first(self.partial, width), accumulate=False)
        x = _first(self.buffer, width)
        self.kernels.pool_backward(x, self.norm(index), self.grid, window, dy, self.argmax, sink)
        self.share(index, sink)

    def entry_gradient(self, image: Tensor | None) -> Tensor:
        assert image is not None and self.stage.entry is not None
        weight, window = self.stage.entry
        found = torch.empty_like(channels_last(weight))
        self.kernels.enter_backward(image, window, self.buffer_gradient(self.columns.input), found)
        self.kernels.finish()
        return torch.empty_like(weight).copy_(found)

    def input_gradient(self) -> Tensor:
        gradient = self.buffer_gradient(self.columns.input)
        if self.first.channels_last and not self.in_place:
            dx = self.kernels.will_fill(_new_features(self.buffer, self.first))
            self.kernels.settle(gradient, as_matrix(dx))
            return dx
        if gradient.correction is not None:
            self.kernels.settle(gradient, gradient.partial)
        if self.in_place:  # a stem's gradient is the largest tensor of the step: make no second one
            return as_features(self.partial, self.grid)
        dx = self.kernels.will_fill(_new_features(self.buffer, self.first))
        self.kernels.export(gradient.partial, dx)
        return dx


def forward(stage: Stage, x: Tensor, kernels: Kernels, *, save: bool) -> tuple[Tensor, Saved]:
    """Runs the stage. Without `save`, only the moments in the result are of use."""
    spare: dict[str, Tensor] = {}
    if save or (parts := _parts(stage, x, kernels.cache_bytes)) == 1:
        return _Forward(stage, Signature.of(x), kernels).run(x, save, spare)
    y = kernels.will_fill(_new_output(stage, x))
    for part, out in zip(x.chunk(parts), y.chunk(parts), strict=True):
        _, unused = _Forward(stage, Signature.of(part), kernels).run(part, save, spare, out)
    return y, unused


def backward(
    stage: Stage,
    signature: Signature,
    kernels: Kernels,
    saved: Saved,
    dy: Tensor,
    input_needed: bool,
    needed: Sequence[bool],
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradients, where needed, of the input; of each unit's parameters and the entry's."""
    return _Backward(stage, signature, kernels).run(saved, dy, input_needed, needed)
