"""Single convolutions on random values, to time: one of each kind that a DenseNet has."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .protocol import Conv, Correction, Gradient, Grid, Kernels, Moments, Norm, Sink, Window

_BOTTLENECK, _GROWTH, _STEM = 128, 32, 64
_STEM_WINDOW = Window(False, (7, 7), (2, 2), (3, 3))


class Layer(NamedTuple):
    """A layer of DenseNet-121 that reads `channels` of its block's buffer, which has `spare` more."""

    batch: int
    side: int
    channels: int
    spare: int = _GROWTH


class Sample(NamedTuple):
    run: Callable[[Kernels], None]
    bytes: int  # the least that it must move
    flops: int  # of the direct convolution


class Draws:
    """Draws from a generator of its own, so that the user's is left as it was."""

    def __init__(self, device: torch.device, dtype: torch.dtype, rows: int) -> None:
        self.device, self.dtype, self.rows = device, dtype, rows
        self.generator = torch.Generator(device).manual_seed(0)

    def draw(self, *shape: int, dtype: torch.dtype = torch.float32, low: float = -1) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self.device)
        return values.uniform_(low, 1, generator=self.generator)

    def matrix(self, columns: int, spare: int = 0) -> Tensor:
        return self.draw(self.rows, columns + spare, dtype=self.dtype)[:, :columns]

    def norm(self, columns: int) -> Norm:
        """It opens about half of the ReLUs, as in a new model."""
        (mean, beta), (var, gamma) = self.draw(2, columns).div_(10), self.draw(2, columns, low=0.5)
        return Norm(mean, var, gamma, beta, 1e-5)

    def sink(self, norm: Norm, spare: int, accumulate: bool) -> Sink:
        dgamma, dbeta, offset, slope = self.draw(4, len(norm.mean))
        partial = self.matrix(len(norm.mean), spare)
        return Sink(partial, accumulate, dgamma, dbeta, Correction(offset, slope, norm.mean))

    def gradient(self, values: Tensor) -> Gradient:
        columns = values.shape[1]
        return Gradient(self.matrix(columns), values, Correction(*self.draw(3, columns)))


def sample(kind: str, layer: Layer, own: Kernels, dtype: torch.dtype) -> Sample:
    """`kind` is one of `library.KINDS`."""
    shape, direction = kind.split()
    grid = Grid(layer.batch, (layer.side, layer.side))
    values = Draws(own.queue.device, dtype, grid.pixels)
    if shape == "stem":
        return _stem(direction, grid, values)
    side, inputs, outputs, spare = (
        (1, layer.channels, _BOTTLENECK, layer.spare)
        if shape == "1x1"
        else (3, _BOTTLENECK, _GROWTH, 0)
    )
    x, y = values.matrix(inputs, spare), values.matrix(outputs)
    norm = values.norm(inputs)
    raw = values.draw(outputs, inputs, side, side)
    (weight,) = own.prepare([raw])
    conv = Conv.keeping_size(weight, grid, after_bottleneck=side == 3)
    flops = 2 * grid.pixels * raw.numel()
    if direction == "forward":
        moments = Moments(*values.draw(2, outputs))
        return Sample(
            lambda kernels: kernels.conv(x, norm, conv, y, moments, None),
            x.nbytes + y.nbytes,
            flops,
        )
    sink = values.sink(norm, spare, accumulate=side == 1)
    dy, dweight = values.gradient(y), values.draw(*raw.shape)
    return Sample(
        lambda kernels: kernels.conv_backward(x, norm, conv, dy, sink, dweight),
        (2 + sink.accumulate) * x.nbytes + 2 * y.nbytes,
        2 * flops,
    )


def _stem(direction: str, grid: Grid, values: Draws) -> Sample:
    sizes = [2 * size for size in grid.sizes]
    image = values.draw(grid.batch, *sizes, 3, dtype=values.dtype).movedim(-1, 1)
    weight, y = values.draw(_STEM, *_STEM_WINDOW.size, 3).movedim(-1, 1), values.matrix(_STEM)
    conv, flops = Conv(weight, _STEM_WINDOW, grid), 2 * grid.pixels * weight.numel()
    if direction == "forward":
        moments = Moments(*values.draw(2, _STEM))
        return Sample(
            lambda kernels: kernels.enter(image, conv, y, moments),
            image.nbytes + y.nbytes,
            flops,
        )
    dy = values.gradient(y)
    return Sample(
        lambda kernels: kernels.enter_backward(image, conv, dy, weight),
        image.nbytes + 2 * y.nbytes,
        flops,
    )
