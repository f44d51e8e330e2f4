"""The protocol's values as the kernels' named arguments."""

import functools
from typing import Any

from torch import Tensor

from ..protocol import Gradient, Grid, Moments, Norm, Sink, Window, three_axes
from .primitives import divisor

Arguments = dict[str, Any]

_NO_NORM = (None, None, None, None, 0.0)


def input_of(x: Tensor, norm: Norm | None) -> Arguments:
    pixels, inputs = x.shape
    mean, var, gamma, beta, eps, *_ = norm or _NO_NORM
    return {
        "x": x, "x_stride": x.stride(0), "inputs": inputs, "pixels": pixels,
        "mean": mean, "var": var, "gamma": gamma, "beta": beta, "eps": eps,
        "SLOPE": 0.0 if norm is None else norm.activation.slope,
    }  # fmt: skip


def output_of(out: Tensor | None, moments: Moments | None = None) -> Arguments:
    mean, var = moments or (None, None)
    stride, outputs = (0, 0) if out is None else (out.stride(0), out.shape[1])
    return {"out": out, "out_stride": stride, "outputs": outputs, "out_mean": mean, "out_var": var}


def norm_of(norm: Norm | None, prefix: str) -> Arguments:
    """For a kernel's second BN."""
    return {
        prefix + name: value
        for name, value in zip(Norm._fields[:5], norm or _NO_NORM, strict=False)
    }


def gradient_of(gradient: Gradient) -> Arguments:
    dy, values, correction = gradient
    offset, slope, mean = correction or (None, None, None)
    return {
        "dy": dy, "dy_values": values, "dy_stride": dy.stride(0), "outputs": dy.shape[1],
        "dy_offset": offset, "dy_slope": slope, "dy_mean": mean,
    }  # fmt: skip


def sink_of(sink: Sink | None) -> Arguments:
    partial, accumulate, dgamma, dbeta, correction, *_ = sink or (None, False, None, None, None)
    offset, slope, _ = correction or (None, None, None)
    return {
        "partial": partial, "partial_stride": 0 if partial is None else partial.stride(0),
        "dgamma": dgamma, "dbeta": dbeta, "offset": offset, "slope": slope, "ACCUMULATE": accumulate,
    }  # fmt: skip


@functools.lru_cache(1024)
def sizes_of(sizes: tuple[int, ...], prefix: str = "") -> Arguments:
    return {
        f"{prefix}{axis}": n
        for axis, n in zip(("depth", "height", "width"), three_axes(sizes), strict=True)
    }


@functools.lru_cache(1024)
def grid_of(grid: Grid, prefix: str = "") -> Arguments:
    """Its sizes, and what divides a row's number by each."""
    return sizes_of(grid.sizes, prefix) | sizes_of(
        tuple(map(divisor, three_axes(grid.sizes))), "by_"
    )


def dilation_of(window: Window) -> Arguments:
    return dict(zip(("DZ", "DY", "DX"), three_axes(window.dilation or ()), strict=True))


def axes_of(prefix: str, values: tuple[int, ...], fill: int = 1) -> Arguments:
    return {f"{prefix}_{axis}": n for axis, n in zip("zyx", three_axes(values, fill), strict=True)}


@functools.lru_cache(1024)
def windows_of(
    grid: Grid,
    larger: tuple[int, ...] = (),
    sides: tuple[int, ...] = (),
    stride: tuple[int, ...] = (),
) -> Arguments:
    """Where the window of each of `grid`'s pixels lies, in a matrix of `larger` images."""
    depth, height, width = three_axes(larger)
    step_z, step_y, _ = three_axes(stride)
    _, side_height, side_width = three_axes(sides)
    return grid_of(grid) | {
        "image_step": depth * height * width, "z_step": step_z * height * width,
        "y_step": step_y * width, "side_height": side_height, "side_width": side_width,
        "plane_rows": height * width, "line_rows": width,
    }  # fmt: skip
