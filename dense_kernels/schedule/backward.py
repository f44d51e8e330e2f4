"""The order of kernels in a stage's backward pass."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..kernels.activations import IDENTITY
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
from . import exchange, groups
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
        self.means, self.variances = self.tables(saved.moments)
        self.argmax, self.inner = saved.argmax, list(saved.inner)
        if saved.buffer is not None:
            self.buffer = saved.buffer
        else:
            assert saved.image is not None
            buffer = self.matrix(self.pixels, columns.width, self.first.dtype)
            self.buffer = self.fill(buffer, saved.image, None)
        self.wanted = wanted
        self.offsets, self.slopes = self.tables(queue.fill(queue.empty_like(saved.moments), 0))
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
            self.kernels.append(dy, columns.output.of(self.partial), None)
            if stage.options.only_new:
                queue.fill(columns.input.of(self.partial), 0)

        for chain, span in zip(reversed(stage.layers), reversed(columns.writes), strict=True):
            if index <= lowest:
                break
            index -= len(chain)
            dnew, new = self.buffer_gradient(span), span.of(self.buffer)
            self.chain(index, len(chain), dnew, new, accumulate=True)
        given = [unit.conv.weight for unit in self.units if unit.conv]
        copied = [
            w for w, regular in zip(given, self.regular.values(), strict=True) if regular is not w
        ]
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
        if (norm := self.prologue(index)) is None:
            return Sink(partial, accumulate)
        dgamma, dbeta = [self.queue.empty(norm.mean.shape, self.wide) for _ in range(2)]
        alone = (
            unit.takes_statistics
            and self.stage.options.group is None
            and not self.is_grouped(index)
        )
        return Sink(partial, accumulate, dgamma, dbeta, self.correction(span) if alone else None)

    def take_sums(self, index: int, sink: Sink) -> None:
        """Takes the sums that a unit's kernel has left in its sink."""
        unit, group = self.units[index], self.stage.options.group
        if unit.norm is None:
            return
        if group is not None and unit.takes_statistics and index >= self.first_differentiated:
            owed = self.correction(self.columns.reads[index])
            count = self.columns.tally.of(self.means)
            self.queue.compute(exchange.share_sums, self.norm(index), sink, owed, count, group)
        if self.is_grouped(index):
            owed, pixels = self.correction(self.columns.reads[index]), self.pixels // self.images
            self.queue.compute(
                groups.add_correction, self.norm(index), sink, owed, unit.groups, pixels
            )
        for parameter, sums in ((unit.norm.gamma, sink.dgamma), (unit.norm.beta, sink.dbeta)):
            if id(parameter) in self.wanted and sums is not None:
                self.gradients[id(parameter)] = self.over_images(sums)

    def over_images(self, sums: Tensor) -> Tensor:
        if sums.dim() == 1:
            return sums
        total = self.queue.empty(sums.shape[1:], self.wide)
        self.queue.compute(_sum_rows, sums, total)
        return total

    def apply_backward(
        self, index: int, x: Tensor, norm: Norm | None, grid: Grid, dy: Gradient, y: Tensor | None,
        sink: Sink,
    ) -> None:  # fmt: skip
        """The backward pass of `apply`. `y` is its output, unless it ends the tail."""
        unit, shape = self.units[index], dy.partial.shape
        sums_needed = unit.then != IDENTITY or id(unit.bias) in self.wanted
        if unit.dropout or unit.conv is None or sums_needed:
            g = self.spare("dy", shape, self.dtype)
            self.kernels.settle(dy, g)
            self.drop(index, g)
            dy = Gradient(g)
        if sums_needed:
            y = g if y is None else y
            before = self.scratch.sink(self.spare("before then", shape, y.dtype))
            self.kernels.activate_backward(y, self.scratch.no_norm(shape[1], unit.then), g, before)
            assert before.dbeta is not None
            dy, self.gradients[id(unit.bias)] = Gradient(before.partial), before.dbeta
        if unit.conv is None:
            return self.kernels.activate_backward(x, norm, g, sink)
        dweight = None
        if id(weight := unit.conv.weight) in self.wanted:
            dweight = self.gradients[id(weight)] = self.queue.empty_like(self.regular[index])
        self.kernels.conv_backward(x, norm, self.conv(index, grid), dy, sink, dweight)

    def inputs_of(self, first: int, length: int) -> list[Tensor]:
        """Those of a chain's units, as saved or else computed again."""
        inputs = [self.columns.reads[first].of(self.buffer)]
        saved = [self.inner.pop() for _ in range(length - 1) if self.inner]
        for index in range(first, first + length - 1):
            width = self.columns.reads[index + 1].width
            if saved:
                inputs.append(leading(saved.pop(), width))
                continue
            inputs.append(self.spare(f"z {index - first}", (self.pixels, width), self.dtype))
            self.apply(index, inputs[-2], self.prologue(index), self.grid, inputs[-1], None)
        return inputs

    def chain(
        self, first: int, length: int, dy: Gradient, y: Tensor | None, accumulate: bool
    ) -> None:
        for place, x in reversed(list(enumerate(self.inputs_of(first, length)))):
            index, span = first + place, self.columns.reads[first + place]
            if place:
                sink = self.sink(index, self.spare(f"dz {place % 2}", x.shape, self.dtype), False)
            else:
                sink = self.sink(index, span.of(self.partial), accumulate)
                sink = sink._replace(can_wait=self.can_wait(index)) if accumulate else sink
            self.apply_backward(index, x, self.prologue(index), self.grid, dy, y, sink)
            self.take_sums(index, sink)
            if place:
                dy, y = self.gradient(sink.partial, x, span, self.units[index].takes_statistics), x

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
        before = next(at for at in reversed(range(index)) if reads[at].start < self.columns.width)
        if not (self.units[index].is_fusable and self.units[before].is_fusable):
            return None
        start = reads[before].start - reads[index].start
        return range(start, start + reads[before].width)

    def tail(self, index: int, dy: Tensor) -> None:
        window, width = self.stage.window, self.columns.width
        if window is None:
            residual, dtail = self.stage.options.residual, dy
            if residual is not None and residual.scale != 1:
                dtail = self.spare("dtail", dy.shape, dy.dtype)
                self.queue.compute(_scale, dy, residual.scale, dtail)
            self.chain(index, len(self.stage.tail), Gradient(dtail), None, accumulate=False)
            if residual is not None:
                self.queue.compute(Tensor.add_, self.columns.input.of(self.partial), dy)
            return
        if self.units[index].conv is not None:
            grid = window.pooled(self.grid)
            if self.inner:
                pooled = leading(self.inner.pop(), width)
            else:
                pooled = self.pool(self.matrix(grid.pixels, width, self.dtype))
            dpooled = leading(self.matrix(grid.pixels, width, self.dtype), width)
            self.apply_backward(index, pooled, None, grid, Gradient(dy), None, Sink(dpooled))
            dy = dpooled
        sink = self.sink(index, leading(self.partial, width), accumulate=False)
        x, norm = leading(self.buffer, width), self.norm(index)
        self.kernels.pool_backward(x, norm, self.grid, window, dy, self.argmax, sink)
        self.take_sums(index, sink)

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


def _scale(x: Tensor, scale: float, out: Tensor) -> None:
    torch.mul(x, scale, out=out)


def _sum_rows(x: Tensor, out: Tensor) -> None:
    torch.sum(x, 0, out=out)
