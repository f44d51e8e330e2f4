"""The order of kernels in a stage's backward pass."""

from collections.abc import Collection

from torch import Tensor

from ..kernels.protocol import (
    Conv,
    Correction,
    Gradient,
    Grid,
    Kernels,
    Norm,
    Sink,
    as_features,
    as_matrix,
    is_channels_last,
    row_stride,
)
from . import exchange
from .buffers import Pass, Saved, leading, new_features
from .stage import Signature, Span, Stage


def backward(
    stage: Stage, signature: Signature, kernels: Kernels, saved: Saved, dy: Tensor,
    input_wanted: bool, wanted: Collection[int],
) -> tuple[Tensor | None, dict[int, Tensor]]:  # fmt: skip
    """The input's gradient, and those of the `wanted` parameters. Each is known by its `id`."""
    return _Backward(stage, signature, kernels).run(saved, dy, input_wanted, wanted)


class _Backward(Pass):
    def run(
        self, saved: Saved, dy: Tensor, input_wanted: bool, wanted: Collection[int]
    ) -> tuple[Tensor | None, dict[int, Tensor]]:
        stage, columns, queue = self.stage, self.columns, self.queue
        self.means, self.variances = saved.moments.unbind()
        self.argmax, self.inner = saved.argmax, list(saved.inner)
        if saved.buffer is not None:
            self.buffer = saved.buffer
        else:
            assert saved.image is not None
            buffer = self.matrix(self.pixels, columns.width, self.first.dtype)
            self.buffer = self.fill(buffer, saved.image, None)
        self.wanted, self.gradients = wanted, dict[int, Tensor]()
        self.offsets, self.slopes = queue.fill(queue.empty_like(saved.moments), 0).unbind()
        self.partial = queue.empty(self.buffer.shape, self.buffer.dtype)

        entry_wanted = stage.entry is not None and id(stage.entry.weight) in wanted
        trained = [any(id(t) in wanted for t in unit.tensors()) for unit in self.units]
        to_the_end = input_wanted or entry_wanted or True not in trained
        lowest = 0 if to_the_end else trained.index(True)
        self.first_differentiated = 0 if to_the_end else lowest + 1  # unit whose input is

        index = len(self.units) - len(stage.tail)
        if stage.tail:
            self.tail(index, self.incoming(dy))
        else:
            self.kernels.append(dy, leading(self.partial, columns.width), None)

        for chain, span in zip(reversed(stage.layers), reversed(columns.writes), strict=True):
            if index <= lowest:
                break
            index -= len(chain)
            self.chain(index, len(chain), self.buffer_gradient(span), accumulate=True)
        given = [unit.conv.weight for unit in self.units if unit.conv]
        copied = [w for w, regular in zip(given, self.regular, strict=True) if regular is not w]
        if entry_wanted:
            copied += self.entry(saved.image)
        self.kernels.finish()
        for weight in copied:
            if (found := self.gradients.get(id(weight))) is not None:
                self.gradients[id(weight)] = queue.copy(queue.empty_like(weight), found)
        return self.input_gradient() if input_wanted else None, self.gradients

    def incoming(self, dy: Tensor) -> Tensor:
        if row_stride(dy) is not None:
            return as_matrix(dy)
        out = leading(self.matrix(Grid.of(dy).pixels, dy.shape[1], dy.dtype), dy.shape[1])
        self.kernels.append(dy, out, None)
        return out

    def correction(self, span: Span) -> Correction:
        return Correction(span.of(self.offsets), span.of(self.slopes), span.of(self.means))

    def gradient(self, partial: Tensor, values: Tensor, span: Span, corrected: bool) -> Gradient:
        """The gradient of `values`, once all their consumers have run."""
        return Gradient(partial, values, self.correction(span)) if corrected else Gradient(partial)

    def buffer_gradient(self, span: Span) -> Gradient:
        partial, values = span.of(self.partial), span.of(self.buffer)
        return self.gradient(partial, values, span, self.buffer_has_moments)

    def sink(self, index: int, partial: Tensor, accumulate: bool) -> Sink:
        unit, span = self.units[index], self.columns.reads[index]
        dgamma, dbeta = [self.queue.empty([span.width], self.means.dtype) for _ in range(2)]
        self.gradients |= {id(unit.norm.gamma): dgamma, id(unit.norm.beta): dbeta}
        alone = unit.batch_statistics and self.stage.options.group is None
        return Sink(partial, accumulate, dgamma, dbeta, self.correction(span) if alone else None)

    def share(self, index: int, norm: Norm, sink: Sink) -> None:
        group, shared = self.stage.options.group, self.units[index].batch_statistics
        if group is not None and shared and index >= self.first_differentiated:
            owed = self.correction(self.columns.reads[index])
            count = self.columns.tally.of(self.means)
            self.queue.compute(exchange.share_sums, norm, sink, owed, count, group)

    def convolve_backward(
        self, index: int, x: Tensor, norm: Norm | None, grid: Grid, dy: Gradient, sink: Sink
    ) -> None:
        unit, dweight = self.units[index], None
        assert unit.conv is not None
        weight, bias, _ = unit.conv
        if unit.dropout or id(bias) in self.wanted:
            settled = leading(self.matrix(grid.pixels, unit.outputs, self.dtype), unit.outputs)
            self.kernels.settle(dy, settled)
            self.drop(index, settled)
            dy = Gradient(settled)
            if id(bias) in self.wanted:
                self.gradients[id(bias)] = self.queue.empty([unit.outputs], self.means.dtype)
                self.queue.compute(_sum_rows, settled, self.gradients[id(bias)])
        if id(weight) in self.wanted:
            dweight = self.gradients[id(weight)] = self.queue.empty_like(self.regular[index])
        self.kernels.conv_backward(x, norm, self.conv(index, grid), dy, sink, dweight)
        if norm is not None:
            self.share(index, norm, sink)

    def chain(self, index: int, length: int, dy: Gradient, accumulate: bool) -> None:
        if length == 2:
            span, second = self.columns.reads[index + 1], index + 1
            width = span.width
            if self.inner:
                z = leading(self.inner.pop(), width)
            else:
                z = self.bottleneck(index, self.scratch("z", self.pixels, width, self.dtype), None)
            dz = leading(self.scratch("dz", self.pixels, width, self.dtype), width)
            sink = self.sink(second, dz, accumulate=False)
            self.convolve_backward(second, z, self.norm(second), self.grid, dy, sink)
            dy = self.gradient(dz, z, span, self.units[second].batch_statistics)
        span = self.columns.reads[index]
        sink = self.sink(index, span.of(self.partial), accumulate)
        if accumulate:
            sink = sink._replace(can_wait=self.can_wait(index))
        self.convolve_backward(index, span.of(self.buffer), self.norm(index), self.grid, dy, sink)

    def can_wait(self, index: int) -> range | None:
        """Which of a layer's inputs the layer before it reads too, if that one's turn comes."""
        options, reads = self.stage.options, self.columns.reads
        # Waiting holds on to a bottleneck's gradient, and other processes need the sums at once.
        if (
            index < max(self.first_differentiated, 1)
            or options.recompute
            or options.group is not None
        ):
            return None
        shared = next(s for s in reversed(reads[:index]) if s.start < self.columns.width)
        start = shared.start - reads[index].start
        return range(start, start + shared.width)

    def tail(self, index: int, dy: Tensor) -> None:
        window, width = self.stage.window, self.columns.width
        if window is None:
            self.chain(index, len(self.stage.tail), Gradient(dy), accumulate=False)
            return
        if self.units[index].conv is not None:
            grid = window.pooled(self.grid)
            if self.inner:
                pooled = leading(self.inner.pop(), width)
            else:
                pooled = self.pool(self.matrix(grid.pixels, width, self.dtype))
            dpooled = leading(self.matrix(grid.pixels, width, self.dtype), width)
            self.convolve_backward(index, pooled, None, grid, Gradient(dy), Sink(dpooled))
            dy = dpooled
        sink = self.sink(index, leading(self.partial, width), accumulate=False)
        x, norm = leading(self.buffer, width), self.norm(index)
        self.kernels.pool_backward(x, norm, self.grid, window, dy, self.argmax, sink)
        self.share(index, norm, sink)

    def entry(self, image: Tensor | None) -> list[Tensor]:
        """Returns the entry's weight, if its gradient is still to be copied into its layout."""
        assert image is not None and self.stage.entry is not None
        weight, _, window = self.stage.entry
        last, dy = is_channels_last(weight), self.buffer_gradient(self.columns.input)
        dweight = self.queue.empty_like(weight) if last else self.channels_last_like(weight)
        self.kernels.enter_backward(image, Conv(dweight, window, self.grid), dy, dweight)
        self.gradients[id(weight)] = dweight
        return [] if last else [weight]

    def input_gradient(self) -> Tensor:
        gradient = self.buffer_gradient(self.columns.input)
        if self.first.channels_last and not self.in_place:
            dx = new_features(self.queue, self.first)
            self.kernels.settle(gradient, as_matrix(dx))
            return dx
        if gradient.correction is not None:
            self.kernels.settle(gradient, gradient.partial)
        if self.in_place:  # a stem's gradient is the largest tensor of the step: make no second one
            return as_features(self.partial, self.grid)
        dx = new_features(self.queue, self.first)
        self.kernels.export(gradient.partial, dx)
        return dx


def _sum_rows(x: Tensor, out: Tensor) -> None:
    out.copy_(x.sum(0, dtype=out.dtype))
