"""The order of kernels in a stage's forward pass."""

import functools

import torch
from torch import Tensor

from ..kernels.activations import RELU
from ..kernels.protocol import Grid, Kernels, Moments, as_matrix
from . import exchange
from .buffers import Pass, Saved, leading, new_features
from .stage import Signature, Stage

_LEAST_PIXELS = 2048  # in a part of a batch, so that packing the weights again costs little


def forward(stage: Stage, x: Tensor, kernels: Kernels, *, save: bool) -> tuple[Tensor, Saved]:
    """Runs the stage. Without `save`, only the moments in the result are of use."""
    signature = Signature.of(x)
    if save or (parts := _parts(stage, signature, kernels.cache_bytes)) == 1:
        return _Forward(stage, signature, kernels).run(x, save)
    y, images = new_features(kernels.queue, stage.output(signature)), -(-len(x) // parts)
    scratch = None
    for start in range(0, len(x), images):
        part, out = [whole.narrow(0, start, min(images, len(x) - start)) for whole in (x, y)]
        work = _Forward(stage, Signature.of(part), kernels, scratch)
        (_, unused), scratch = work.run(part, save, out), work.scratch
    if stage.per_image:  # a compiler expects the whole batch's shape
        unused = unused._replace(moments=work.new_moments(len(x)))
    return y, unused


def _parts(stage: Stage, signature: Signature, cache_bytes: int | None) -> int:
    """In how many parts a pass that saves nothing takes the batch, to stay in the cache."""
    coupled = any(
        (unit.takes_statistics and not unit.groups) or unit.dropout for unit in stage.units
    )
    if cache_bytes is None or coupled or stage.reads_in_place(signature):
        return 1
    grid, channels, dtype, _ = stage.first_columns(signature)
    pixels = max(cache_bytes // (stage.columns(channels).width * dtype.itemsize), _LEAST_PIXELS)
    return min(-(-grid.pixels // pixels), grid.batch)


class _Forward(Pass):
    def new_moments(self, images: int) -> Tensor:
        moments = self.queue.empty((2, images * self.columns.total), self.wide)
        return self.queue.fill(moments, 0) if self.stage.options.zero_padding else moments

    def run(self, x: Tensor, save: bool, y: Tensor | None = None) -> tuple[Tensor, Saved]:
        stage, columns, queue = self.stage, self.columns, self.queue
        self.save = save
        self.argmax: Tensor | None = None
        self.inner: list[Tensor] = []
        self.moments = self.new_moments(self.images)
        self.means, self.variances = self.tables(self.moments)
        if stage.options.group is not None:  # this rank's own moments, and which are merged
            self.local = queue.empty_like(self.moments)
            self.merged = queue.fill(queue.empty([columns.total], torch.bool), False)

        moments = self.moments_of(columns.input) if self.buffer_has_moments else None
        if self.in_place:
            self.buffer = as_matrix(x)
            if moments is not None:
                self.kernels.moments(self.buffer, moments)
        else:
            allocate = self.matrix if save else functools.partial(self.scratch.matrix, "buffer")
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
        if group is not None and unit.norm is not None and unit.takes_statistics:
            tables = [span.of(table) for table in (self.moments, self.local, self.merged)]
            count = self.columns.tally.of(self.moments)
            arguments = *tables, count, self.pixels, unit.norm.eps, group
            self.queue.compute(exchange.share_moments, *arguments)

    def inner_matrix(self, rows: int, width: int, place: int = 0) -> Tensor:
        if not self.save or self.stage.options.recompute:
            return self.spare(f"inner {place % 2}", (rows, width), self.dtype)
        self.inner.append(self.matrix(rows, width, self.dtype))
        return leading(self.inner[-1], width)

    def chain(self, first: int, length: int, out: Tensor, moments: Moments | None) -> None:
        x, last = self.columns.reads[first].of(self.buffer), first + length - 1
        self.share(first)
        norm = self.prologue(first)
        for index in range(first, last):
            span, following = self.columns.reads[index + 1], self.units[index + 1]
            z = self.inner_matrix(self.pixels, span.width, index - first)
            if self.can_activate_output(index):
                conv, then = self.conv(index, self.grid), self.prologue(index + 1)
                self.kernels.conv(x, norm, conv, z, None, then)
                x, norm = z, None
                continue
            taken = self.moments_of(span) if following.takes_statistics else None
            self.apply(index, x, norm, self.grid, z, taken)
            self.share(index + 1)
            x, norm = z, self.prologue(index + 1)
        self.apply(last, x, norm, self.grid, out, moments)

    def can_activate_output(self, index: int) -> bool:
        """Whether the unit's kernel may also do the next one's prologue."""
        unit, following = self.units[index : index + 2]
        if self.save or not self.kernels.activates_outputs or following.takes_statistics:
            return False
        pointwise = unit.conv is not None and max(unit.conv.window.size) == 1
        return pointwise and unit.is_plain and bool(following.conv) and following.activation == RELU

    def output(self, index: int, y: Tensor) -> None:
        stage, grid, last = self.stage, Grid.of(y), self.stage.options.channels_last
        if stage.tail or last or y.dtype != self.buffer.dtype:
            out = as_matrix(y) if last else self.spare("out", (grid.pixels, y.shape[1]), y.dtype)
            if stage.tail:
                self.tail(index, grid, out)
            else:
                self.queue.copy(out, self.columns.output.of(self.buffer))
        else:
            out = self.columns.output.of(self.buffer)
        if (residual := stage.options.residual) is not None:
            self.queue.compute(
                _scale_and_add, out, residual.scale, self.columns.input.of(self.buffer)
            )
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
            self.apply(index, pooled, None, grid, out, None)


def _scale_and_add(out: Tensor, scale: float, x: Tensor) -> None:
    torch.add(x, out, alpha=scale, out=out)
