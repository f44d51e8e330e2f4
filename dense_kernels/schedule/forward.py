"""The order of kernels in a stage's forward pass."""

import functools

import torch
from torch import Tensor

from ..kernels.protocol import Grid, Kernels, Moments, as_matrix, statistics_dtype
from . import exchange
from .buffers import Pass, Saved, leading, new_features
from .stage import Signature, Stage

_LEAST_PIXELS = 2048  # in a part of a batch, so that packing the weights again costs little


def forward(stage: Stage, x: Tensor, kernels: Kernels, *, save: bool) -> tuple[Tensor, Saved]:
    """Runs the stage. Without `save`, only the moments in the result are of use."""
    signature, spare = Signature.of(x), dict[str, Tensor]()
    if save or (parts := _parts(stage, signature, kernels.cache_bytes)) == 1:
        return _Forward(stage, signature, kernels).run(x, save, spare)
    y, images = new_features(kernels.queue, stage.output(signature)), -(-len(x) // parts)
    for start in range(0, len(x), images):
        part, out = [whole.narrow(0, start, min(images, len(x) - start)) for whole in (x, y)]
        _, unused = _Forward(stage, Signature.of(part), kernels).run(part, save, spare, out)
    return y, unused


def _parts(stage: Stage, signature: Signature, cache_bytes: int | None) -> int:
    """In how many parts a pass that saves nothing takes the batch, to stay in the cache."""
    coupled = any(unit.batch_statistics or unit.dropout for unit in stage.units)
    if cache_bytes is None or coupled or stage.reads_in_place(signature):
        return 1
    grid, channels, dtype, _ = stage.first_columns(signature)
    pixels = max(cache_bytes // (stage.columns(channels).width * dtype.itemsize), _LEAST_PIXELS)
    return min(-(-grid.pixels // pixels), grid.batch)


class _Forward(Pass):
    def run(
        self, x: Tensor, save: bool, spare: dict[str, Tensor], y: Tensor | None = None
    ) -> tuple[Tensor, Saved]:
        stage, columns, queue = self.stage, self.columns, self.queue
        self.save, self.spare = save, spare
        self.argmax: Tensor | None = None
        self.inner: list[Tensor] = []
        self.moments = queue.empty((2, columns.total), statistics_dtype(x.dtype))
        self.means, self.variances = self.moments.unbind()
        if stage.options.zero_padding:
            queue.fill(self.moments, 0)
        if stage.options.group is not None:  # this rank's own moments, and which are merged
            self.local = queue.empty_like(self.moments)
            self.merged = queue.fill(queue.empty([columns.total], torch.bool), False)

        moments = self.moments_of(columns.input) if self.buffer_has_moments else None
        if self.in_place:
            self.buffer = as_matrix(x)
            if moments is not None:
                self.kernels.moments(self.buffer, moments)
        else:
            allocate = self.matrix if save else functools.partial(self.scratch, "buffer")
            buffer = allocate(self.pixels, columns.width, self.first.dtype)
            self.buffer = self.fill(buffer, x, moments)

        index = 0
        for chain, span in zip(stage.layers, columns.writes, strict=True):
            moments = self.moments_of(span) if self.buffer_has_moments else None
            self.chain(index, len(chain), span.of(self.buffer), moments)
            index += len(chain)
        y = new_features(queue, stage.output(Signature.of(x))) if y is None else y
        self.output(index, y)
        kept = None if stage.recomputes_buffer else self.buffer
        return y, Saved(self.moments, kept, self.argmax, x if stage.entry else None, self.inner)

    def share(self, index: int) -> None:
        unit, span, group = self.units[index], self.columns.reads[index], self.stage.options.group
        if group is not None and unit.batch_statistics:
            tables = [span.of(table) for table in (self.moments, self.local, self.merged)]
            count = self.columns.tally.of(self.moments)
            arguments = *tables, count, self.pixels, unit.norm.eps, group
            self.queue.compute(exchange.share_moments, *arguments)

    def inner_matrix(self, rows: int, width: int) -> Tensor:
        if not self.save or self.stage.options.recompute:
            return self.scratch("inner", rows, width, self.dtype)
        self.inner.append(self.matrix(rows, width, self.dtype))
        return self.inner[-1]

    def chain(self, index: int, length: int, out: Tensor, moments: Moments | None) -> None:
        self.share(index)
        x, grid = self.columns.reads[index].of(self.buffer), self.grid
        if length == 1:
            self.convolve(index, x, self.norm(index), grid, out, moments)
            return
        (first, second), span = self.units[index : index + 2], self.columns.reads[index + 1]
        z = leading(self.inner_matrix(self.pixels, span.width), span.width)
        needed_later = self.save or second.batch_statistics or not first.is_plain
        if self.kernels.activates_outputs and second.is_fusable and not needed_later:
            conv, then = self.conv(index, grid), self.norm(index + 1)
            self.kernels.conv(x, self.norm(index), conv, z, None, then)
            self.convolve(index + 1, z, None, grid, out, moments)
        else:
            self.bottleneck(index, z, self.moments_of(span) if second.batch_statistics else None)
            self.share(index + 1)
            self.convolve(index + 1, z, self.norm(index + 1), grid, out, moments)

    def output(self, index: int, y: Tensor) -> None:
        stage, grid, last = self.stage, Grid.of(y), self.stage.options.channels_last
        if stage.tail:
            out = as_matrix(y) if last else self.scratch("out", grid.pixels, y.shape[1], y.dtype)
            out = leading(out, y.shape[1])
            self.tail(index, grid, out)
        else:
            out = leading(self.buffer, self.columns.width)
            if last:
                self.queue.copy(as_matrix(y), out)
        if not last:
            self.kernels.export(out, y)

    def tail(self, index: int, grid: Grid, out: Tensor) -> None:
        window, width = self.stage.window, self.columns.width
        if window is None:
            self.chain(index, len(self.stage.tail), out, None)
            return
        self.share(index)
        if self.units[index].conv is None:
            if window.maximum and self.save:
                self.argmax = self.queue.empty((grid.pixels, width), torch.uint8)
            self.pool(out, self.argmax)
        else:
            pooled = self.pool(self.inner_matrix(grid.pixels, width))
            self.convolve(index, pooled, None, grid, out, None)
