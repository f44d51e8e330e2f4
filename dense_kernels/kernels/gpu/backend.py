"""The Triton backend. It launches on the current stream, and never waits for the device."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..interface import Operation
from ..library import KINDS, LibraryKernels
from ..protocol import (
    Conv,
    Gradient,
    Grid,
    Moments,
    Norm,
    Sink,
    Window,
    as_features,
    as_matrix,
    row_stride,
    three_axes,
)
from ..queue import Queue
from . import binaries, convolutions, copies, elementwise, pairs, vetting
from .arguments import axes_of, grid_of, input_of, output_of, sink_of, sizes_of
from .binaries import alignment
from .convolutions import Launches, Scale
from .pool import pool_backward, pool_forward
from .primitives import divisor
from .tiles import ceil_div, elementwise_tile
from .workspace import Workspace, reducing

_POOL_TILE = {"ROWS": 16, "COLUMNS": 64}


class TritonKernels:
    """See `Kernels`. If nvcc built nothing, PyTorch makes the planar copies."""

    activates_outputs = True
    cache_bytes: int | None = None

    def __init__(self, queue: Queue, dtype: torch.dtype) -> None:
        self.queue, self.space = queue, Workspace(queue, dtype)
        self.settings: Hashable = (binaries.stream(), self.space.card, self.space.precision)
        self._waiting: pairs.Call | None = None

    def prepare(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.space.pack(weights) if weights else weights

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        if row_stride(features) and moments is not None:
            self._take_moments(as_matrix(features), out, moments)
        elif row_stride(features):
            self.activate(as_matrix(features), None, out)
        else:
            if copies.fault(self.queue.device):
                self.queue.copy(as_features(out, Grid.of(features)), features)
            else:
                copies.start(Operation.APPEND, self.queue, self.space.card, features, out)
            if moments is not None:
                self.moments(out, moments)

    def export(self, x: Tensor, features: Tensor) -> None:
        if copies.fault(self.queue.device):
            self.queue.copy(features, as_features(x, Grid.of(features)))
        else:
            copies.start(Operation.EXPORT, self.queue, self.space.card, features, x)

    def moments(self, x: Tensor, out: Moments) -> None:
        self._take_moments(x, None, out)

    def _take_moments(self, x: Tensor, copy: Tensor | None, moments: Moments) -> None:
        channels, tile = x.shape[1], elementwise_tile(x.shape[1])
        launch = elementwise.take_moments.bind(
            0, **input_of(x, None), **output_of(copy, moments),
            **reducing(True), ALIGN=alignment(x, copy), **tile,
        )  # fmt: skip
        self.space.spread(launch, channels, tile["ROWS"])
        launch.start(self.queue)

    def _convolve(self, planner: Callable[..., Launches], grid: Grid, *args: object) -> None:
        scale = Scale(grid, self.space.card.processors)
        launches = planner(self.space, scale, *args)
        vetting.require_right(launches, self.space, planner, scale, args)
        launches.start(self.space)

    def conv(
        self, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor, moments: Moments | None,
        then: Norm | None = None,
    ) -> None:  # fmt: skip
        self._convolve(convolutions.conv, conv.grid, x, norm, conv, out, moments, then)

    def conv_backward(
        self, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient, sink: Sink,
        dweight: Tensor | None,
    ) -> None:  # fmt: skip
        call = pairs.Call(x, norm, conv, dy, sink, dweight)
        if sink.accumulate and self._waiting is not None:
            self._convolve(pairs.pair_backward, conv.grid, call, self._waiting)
            self._waiting = None
        elif parts := pairs.split(self.space, call):
            now, later = parts
            self._convolve(convolutions.conv_backward, conv.grid, *now, later.dy.partial)
            self._waiting = later
        else:
            self._convolve(convolutions.conv_backward, conv.grid, *call, None)

    def enter(self, image: Tensor, conv: Conv, out: Tensor, moments: Moments | None) -> None:
        self._convolve(convolutions.enter, conv.grid, image, conv, out, moments)

    def enter_backward(self, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor) -> None:
        self._convolve(convolutions.enter_backward, conv.grid, image, conv, dy, dweight)

    def pool(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, out: Tensor, argmax: Tensor | None
    ) -> None:
        rows, channels = out.shape
        pool_forward(
            self.queue, ceil_div(rows, _POOL_TILE["ROWS"]) * ceil_div(channels, _POOL_TILE["COLUMNS"]),
            **input_of(x, norm), **sizes_of(grid.sizes), **_window_of(window), **output_of(out),
            **grid_of(window.pooled(grid), "out_"), out_pixels=rows, argmax=argmax,
            X_ALIGN=alignment(x), OUT_ALIGN=alignment(out),
            MAXIMUM=window.maximum, **_POOL_TILE,
        )  # fmt: skip

    def pool_backward(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, dy: Tensor, argmax: Tensor | None,
        sink: Sink,
    ) -> None:  # fmt: skip
        channels, steps = x.shape[1], three_axes(window.stride)
        reach_z, reach_y, reach_x = map(ceil_div, three_axes(window.size), steps)
        launch = pool_backward.bind(
            0, **input_of(x, norm), **sizes_of(window.pooled(grid).sizes, "out_"), **_window_of(window),
            **axes_of("by_step", tuple(map(divisor, steps))), **grid_of(grid), **sink_of(sink),
            **reducing(True), dy=dy, dy_stride=dy.stride(0), argmax=argmax,
            X_ALIGN=alignment(x, sink.partial),
            DY_ALIGN=alignment(dy),
            REACH_Z=reach_z, REACH_Y=reach_y, REACH_X=reach_x, **_POOL_TILE,
        )  # fmt: skip
        self.space.spread(launch, channels, _POOL_TILE["ROWS"])
        launch.start(self.queue)

    def activate(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        (rows, channels), tile = x.shape, elementwise_tile(x.shape[1])
        elementwise.activate(
            self.queue, ceil_div(rows, tile["ROWS"]) * ceil_div(channels, tile["COLUMNS"]),
            **input_of(x, norm), **output_of(out), ALIGN=alignment(x, out), **tile,
        )  # fmt: skip

    def activate_backward(self, x: Tensor, norm: Norm | None, g: Tensor, sink: Sink) -> None:
        if sink.accumulate and (waiting := self._waiting) is not None:
            self._waiting = None  # its partner has gone to the library, and it follows
            LibraryKernels(self, self.space.dtype, KINDS).conv_backward(*waiting)
        channels, tile = x.shape[1], elementwise_tile(x.shape[1])
        launch = elementwise.activate_backward.bind(
            0, **input_of(x, norm), gradient=g, gradient_stride=g.stride(0), **sink_of(sink),
            **reducing(norm is not None), ALIGN=alignment(x, g, sink.partial), **tile,
        )  # fmt: skip
        self.space.spread(launch, channels, tile["ROWS"])
        launch.start(self.queue)

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        convolutions.settle(gradient, out).start(self.queue)

    def finish(self) -> None:
        assert self._waiting is None, "no sink followed the one that could wait"
        self.space.finish()


def _window_of(window: Window) -> dict[str, int]:
    return (
        axes_of("size", window.size)
        | axes_of("step", window.stride)
        | axes_of("pad", window.padding, 0)
    )
