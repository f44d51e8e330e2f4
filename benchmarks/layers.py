"""Single kernels on DenseNet-121's layers, with the bytes and FLOPs that each must spend."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import dense_kernels as dk
from dense_kernels import kernels
from dense_kernels.kernels.protocol import Correction, Gradient, Grid, Moments, Norm, Sink, Window

# Each block's image side, its middle layer's input channels, and its buffer's width.
BLOCKS = ((56, 160, 256), (28, 320, 512), (14, 640, 1024), (7, 768, 1024))


class Layer(NamedTuple):
    kernel: str
    side: int
    run: Callable[[], None]
    bytes: int
    flops: int  # of the direct convolution


def layers(
    device: torch.device, dtype: torch.dtype, batch: int, block: tuple[int, int, int]
) -> Iterator[Layer]:
    side, channels, width = block
    backend = kernels.backend_class(dk.backend_for(device, dtype)[0])(device, dtype)
    grid = Grid(batch, (side, side))

    def matrix(columns: int, stride: int = 0, rows: int = grid.pixels) -> Tensor:
        return backend.empty(rows, stride or columns, dtype).normal_()[:, :columns]

    def vectors(count: int, columns: int) -> tuple[Tensor, ...]:
        return torch.rand(count, columns, device=device).unbind()

    def norm_and_sink(x: Tensor, accumulate: bool) -> tuple[Norm, Sink]:
        mean, var, gamma, beta, dgamma, dbeta, offset, slope = vectors(8, x.shape[1])
        sink = Sink(
            matrix(x.shape[1], x.stride(0)),
            accumulate,
            dgamma,
            dbeta,
            Correction(offset, slope, mean),
        )
        # Half of the ReLUs are open, as in a new model.
        return Norm(mean - 0.5, var + 1, gamma, beta - 0.5, 1e-5), sink

    for taps, x, outputs in ((1, matrix(channels, width + 32), 128), (3, matrix(128), 32)):
        raw = torch.randn(outputs, x.shape[1], taps, taps, device=device) / 30
        (weight,), (norm, sink), y = (
            backend.prepare([raw]),
            norm_and_sink(x, taps == 1),
            matrix(outputs),
        )
        dy = Gradient(matrix(outputs), matrix(outputs), Correction(*vectors(3, outputs)))
        flops = 2 * grid.pixels * raw.numel()
        run = functools.partial(
            backend.conv, x, norm, weight, grid, y, Moments(*vectors(2, outputs)), rough=taps == 3
        )
        yield Layer(f"{taps}x{taps} forward", side, run, x.nbytes + y.nbytes, flops)
        run = functools.partial(
            backend.conv_backward, x, norm, weight, grid, dy, sink, torch.empty_like(raw), taps == 3
        )
        yield Layer(
            f"{taps}x{taps} backward",
            side,
            run,
            (2 + sink.accumulate) * x.nbytes + 2 * y.nbytes,
            2 * flops,
        )

    x, window = matrix(width, width + 32), Window(False, (2, 2), (2, 2), (0, 0))
    (norm, sink), y = norm_and_sink(x, False), matrix(width, rows=window.pooled(grid).pixels)
    yield Layer(
        "pool forward",
        side,
        functools.partial(backend.pool, x, norm, grid, window, y, None),
        x.nbytes + y.nbytes,
        0,
    )
    run = functools.partial(backend.pool_backward, x, norm, grid, window, y, None, sink)
    yield Layer("pool backward", side, run, 2 * x.nbytes + y.nbytes, 0)
