"""Runs every kernel of a backend on small inputs, and compares it with the reference in float64.

Inputs are small multiples of a half, which every dtype holds exactly and which keep each ReLU's
input clear of zero. So only a result's own rounding separates a right kernel from the reference.
Every matrix lies in a wider one full of NaN, which shows stray reads and writes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .activations import RELU, Activation
from .protocol import (
    Conv,
    Correction,
    Gradient,
    Grid,
    Kernels,
    Moments,
    Norm,
    Sink,
    Window,
    channels_last,
    statistics_dtype,
)
from .queue import Queue
from .reference import ReferenceKernels

Backend = Callable[[Queue, torch.dtype], Kernels]
_ROUNDINGS = 4  # that a result may be off by, relative to its largest value


class Trial(NamedTuple):
    """The shapes and options of one run of every kernel."""

    grid: Grid
    inputs: int
    outputs: int
    sides: tuple[int, ...]  # with none, only the kernels that multiply nothing run
    window: Window | None = None
    norm: bool = True
    accumulate: bool = True
    corrected: bool = True
    dweight: bool = True
    channels_last: bool = False  # weights and features
    offset: int = 0  # columns before each matrix
    float32_buffer: bool = False
    after_bottleneck: bool = False
    activation: Activation = RELU
    dilation: tuple[int, ...] | None = None
    entry: Window | None = None  # if given, only `enter` and its backward run


_GRID = Grid(2, (9, 10))
# DenseNet-121's layer shapes, so that a GPU's binaries are mostly ones that a model needs anyway.
TRIALS = (
    Trial(_GRID, 160, 128, (1, 1), Window(False, (2, 2), (2, 2), (0, 0))),
    Trial(
        _GRID,
        128,
        32,
        (3, 3),
        Window(True, (3, 3), (2, 2), (1, 1)),
        accumulate=False,
        after_bottleneck=True,
    ),
    Trial(_GRID, 72, 256, (1, 1), norm=False, accumulate=False, corrected=False),
    Trial(_GRID, 3, 64, (), entry=Window(False, (7, 7), (2, 2), (3, 3))),
)
SMALL_KERNELS = Trial(_GRID, 160, 32, (), Window(True, (3, 3), (2, 2), (1, 1)))


class Values:
    """Draws exact values, and keeps the tensors that are to be compared."""

    def __init__(self, device: torch.device, wide: torch.dtype) -> None:
        self.device, self.wide = device, wide
        self.generator = torch.Generator().manual_seed(0)
        self.results: dict[str, Tensor] = {}

    def draw(self, *shape: int, most: int = 2, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randint(-most, most + 1, shape, generator=self.generator, device="cpu")
        return values.to(self.device, dtype or self.wide)

    def norm(self, columns: int, activation: Activation = RELU) -> Norm:
        var = torch.full((columns,), 0.75, dtype=self.wide, device=self.device)
        return Norm(
            self.draw(columns),
            var,
            self.draw(columns, most=1),
            self.draw(columns, most=1) + 0.5,
            0.25,
            activation,
        )

    def moments_error(self, name: str, x: Tensor, moments: Moments) -> None:
        """Moments are those of the values as stored, so they are judged against those."""
        var, mean = torch.var_mean(x.to(self.wide), 0, correction=0)
        scale = var.max() + mean.square().max() + 1
        self.results[name] = (
            torch.stack([(moments.mean - mean) / scale.sqrt(), (moments.var - var) / scale]) + 1
        )

    def disagreements(
        self, exact: "Values", dtype: torch.dtype, rows: int, least: float = 0
    ) -> list[str]:
        """The results that differ by more than their own rounding, or by more than `least`."""
        # Sums in float32 round once for each term, by a random walk.
        walk, faults = torch.finfo(torch.float32).eps * math.sqrt(rows), []
        for name, result in self.results.items():
            value, expected = result.cpu().double(), exact.results[name]
            rounding = (
                walk if name.endswith("moments") else max(torch.finfo(dtype).eps, walk, least)
            )
            bound = _ROUNDINGS * rounding * max(float(expected.nan_to_num().abs().max()), 1)
            if not torch.allclose(value, expected, rtol=0, atol=bound, equal_nan=True):
                faults.append(name)
        return faults


class _Run(Values):
    def __init__(
        self, kernels: Kernels, device: torch.device, dtype: torch.dtype, trial: Trial
    ) -> None:
        super().__init__(device, statistics_dtype(dtype))
        self.kernels, self.dtype, self.trial = kernels, dtype, trial
        self.buffer_dtype = self.wide if trial.float32_buffer else dtype

    def matrix(
        self, name: str, rows: int, columns: int, dtype: torch.dtype, filled: bool
    ) -> Tensor:
        offset = self.trial.offset
        whole = torch.full(
            (rows + 2, (offset + columns) // 8 * 8 + 16), math.nan, dtype=dtype, device=self.device
        )
        inner = whole[1:-1, offset : offset + columns]
        if filled:
            inner.copy_(self.draw(rows, columns))
        self.results[name] = whole
        return inner

    def vectors(self, columns: int, *names: str) -> list[Tensor]:
        return [self.matrix(name, 1, columns, self.wide, False)[0] for name in names]

    def sink(self, name: str, x: Tensor, norm: Norm | None, accumulate: bool) -> Sink:
        rows, columns = x.shape
        partial = self.matrix(f"{name} partial", rows, columns, x.dtype, accumulate)
        if not accumulate:  # the padding may be overwritten
            self.results[f"{name} partial"] = partial
        if norm is None:
            return Sink(partial, accumulate)
        dgamma, dbeta, offset, slope = self.vectors(
            columns, *(f"{name} {n}" for n in ("dgamma", "dbeta", "offset", "slope"))
        )
        correction = Correction(offset.fill_(1), slope.fill_(-1), norm.mean)
        return Sink(
            partial, accumulate, dgamma, dbeta, correction if self.trial.corrected else None
        )

    def laid_out(self, tensor: Tensor) -> Tensor:
        return channels_last(tensor) if self.trial.channels_last else tensor

    def gradient(self, name: str, rows: int) -> Gradient:
        outputs = self.trial.outputs
        partial = self.matrix(f"{name} dy", rows, outputs, self.buffer_dtype, True)
        if not self.trial.corrected:
            return Gradient(partial)
        correction = Correction(self.draw(outputs), self.draw(outputs, most=1), self.draw(outputs))
        values = self.matrix(f"{name} y", rows, outputs, self.buffer_dtype, True)
        return Gradient(partial, values, correction)

    def moments(self, columns: int) -> Moments:
        return Moments(self.draw(columns), self.draw(columns))

    def all(self) -> Values:
        if self.trial.entry is not None:
            self.entry(self.trial.entry)
            self.kernels.finish()
            return self
        x = self.copies()
        self.activation(x)
        if self.trial.sides:
            self.convolution(x)
        if self.trial.window is not None:
            self.pooling(x, self.trial.window)
        self.kernels.finish()
        return self

    def copies(self) -> Tensor:
        grid, inputs, dtype = self.trial.grid, self.trial.inputs, self.buffer_dtype
        features = self.laid_out(self.draw(grid.batch, inputs, *grid.sizes, dtype=dtype))
        x = self.matrix("append", grid.pixels, inputs, dtype, False)
        appended, taken = self.moments(inputs), self.moments(inputs)
        self.kernels.append(features, x, appended)
        self.kernels.moments(x, taken)
        self.moments_error("append's moments", x, appended)
        self.moments_error("moments", x, taken)
        self.results["export"] = x.new_full(features.shape, math.nan)
        self.kernels.export(x, self.results["export"])
        return x

    def activation(self, x: Tensor) -> None:
        rows, inputs = x.shape
        norm = self.norm(inputs, self.trial.activation) if self.trial.norm else None
        self.kernels.activate(x, norm, self.matrix("activate", rows, inputs, self.dtype, False))
        g = self.matrix("activate_backward", rows, inputs, self.dtype, True)
        sink = self.sink("activate_backward", x, norm, self.trial.accumulate)
        self.kernels.activate_backward(x, norm, g, sink)
        settled = self.matrix("settle", rows, self.trial.outputs, self.dtype, False)
        self.kernels.settle(self.gradient("settle", rows), settled)

    def convolution(self, x: Tensor) -> None:
        trial, kernels = self.trial, self.kernels
        grid, inputs, outputs = trial.grid, trial.inputs, trial.outputs
        norm = self.norm(inputs, self.trial.activation) if trial.norm else None
        original = self.laid_out(self.draw(outputs, inputs, *trial.sides, most=1))
        (weight,) = kernels.prepare([original])
        y = self.matrix("conv", grid.pixels, outputs, self.buffer_dtype, False)
        moments = self.moments(outputs)
        conv = Conv(
            weight, Window.keeping_size(trial.sides, trial.dilation), grid, trial.after_bottleneck
        )
        kernels.conv(x, norm, conv, y, moments)
        self.moments_error("conv's moments", y, moments)

        then = self.norm(outputs)
        if kernels.activates_outputs and math.prod(trial.sides) == 1:
            activated = self.matrix("activated conv", grid.pixels, outputs, self.dtype, False)
            kernels.conv(x, norm, conv, activated, None, then)

        dy = self.gradient("conv", grid.pixels)
        dweight = torch.full_like(original, math.nan) if trial.dweight else None
        sink = self.sink("conv_backward", x, norm, trial.accumulate)
        kernels.conv_backward(x, norm, conv, dy, sink, dweight)
        if dweight is not None:
            self.results["conv_backward dweight"] = dweight

    def pooling(self, x: Tensor, window: Window) -> None:
        grid, inputs = self.trial.grid, self.trial.inputs
        norm, rows = self.norm(inputs, self.trial.activation), window.pooled(grid).pixels
        argmax = x.new_zeros(rows, inputs, dtype=torch.uint8) if window.maximum else None
        pooled = self.matrix("pool", rows, inputs, self.dtype, False)
        self.kernels.pool(x, norm, grid, window, pooled, argmax)
        dpooled = self.matrix("dpooled", rows, inputs, self.dtype, True)
        sink = self.sink("pool_backward", x, norm, False)
        self.kernels.pool_backward(x, norm, grid, window, dpooled, argmax, sink)

    def entry(self, window: Window) -> None:
        grid, inputs, outputs = self.trial.grid, self.trial.inputs, self.trial.outputs
        image = self.laid_out(self.draw(grid.batch, inputs, *grid.sizes, dtype=self.buffer_dtype))
        weight = channels_last(self.draw(outputs, inputs, *window.size, most=1))
        conv = Conv(weight, window, window.pooled(grid))
        rows, moments = conv.grid.pixels, self.moments(outputs)
        y = self.matrix("enter", rows, outputs, self.dtype, False)
        self.kernels.enter(image, conv, y, moments)
        self.moments_error("enter's moments", y, moments)
        dweight = self.results["enter_backward"] = torch.full_like(weight, math.nan)
        self.kernels.enter_backward(image, conv, self.gradient("enter", rows), dweight)


@torch.no_grad()
def disagreements(
    backend: Backend, device: torch.device, dtype: torch.dtype, trial: Trial, least: float = 0
) -> list[str]:
    """The results in which `backend` differs from the reference. `least` is a rounding to allow."""
    cpu = torch.device("cpu")
    found = _Run(backend(Queue(device), dtype), device, dtype, trial).all()
    exact = _Run(ReferenceKernels(Queue(cpu), torch.float64), cpu, torch.float64, trial).all()
    return found.disagreements(exact, dtype, trial.grid.pixels, least)


def faults_of(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The disagreements in all `TRIALS`, of a backend whose products may be a library's.

    A library may take a Fourier transform, which rounds even exact inputs.
    """
    least = torch.finfo(torch.float16).eps if device.type == "cuda" else 0
    return [f for trial in TRIALS for f in disagreements(backend, device, dtype, trial, least)]
