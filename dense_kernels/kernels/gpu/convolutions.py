"""Chooses each fused convolution's tiles, and works out its launches.

A planner writes none of its arguments. It is told which `Scale` to choose tiles for, so that a
miniature of a call gets the same binaries.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...errors import NoKernelError
from ..protocol import Conv, Gradient, Grid, Moments, Norm, Sink, Window, three_axes
from . import elementwise, tiles, weights
from .arguments import (
    Arguments,
    axes_of,
    dilation_of,
    gradient_of,
    grid_of,
    input_of,
    norm_of,
    output_of,
    sink_of,
    sizes_of,
    windows_of,
)
from .binaries import Launch, alignment, full_alignment
from .conv_backward import conv_backward as backward_kernel
from .pointwise_forward import pointwise_forward
from .primitives import divisor
from .spatial_forward import spatial_forward, walk_forward
from .tiles import Tile, ceil_div, power_of_two, round_up
from .workspace import UNSIZED, Workspace, reducing

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_LEAST_WALK = 1  # lines for each processor; with fewer, `spatial_forward` needs only one round
_WIDEST_LINE = 256  # of a first convolution's window, in values


class Launches(NamedTuple):
    each: list[Launch]
    shares: Sequence[weights.Shares] = ()

    def start(self, space: Workspace) -> None:
        for launch in self.each:
            launch.start(space.queue)
        for shares in self.shares:
            space.put_off(shares)


class Scale(NamedTuple):
    """What tiles are chosen for."""

    grid: Grid
    processors: int


def tiled(tile: Tile) -> Arguments:
    return {
        "ROWS": tile.rows, "COLUMNS": tile.columns, "TERMS": tile.terms,
        "num_warps": tile.warps, "num_stages": tile.stages,
    }  # fmt: skip


def _require_32_bits(elements: int) -> None:
    if elements >= 2**31:
        raise NoKernelError("its offsets would pass 32 bits")


def conv(
    space: Workspace, scale: Scale, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor,
    moments: Moments | None, then: Norm | None,
) -> Launches:  # fmt: skip
    weight, grid = conv.weight, conv.grid
    outputs, sides = out.shape[1], three_axes(weight.shape[2:])
    arguments = {
        **input_of(x, norm), **output_of(out, moments), **reducing(moments is not None),
        "weight": weight, "X_ALIGN": alignment(x),
        "OUT_ALIGN": alignment(out), "PRECISION": space.precision,
    }  # fmt: skip
    table = space.table(x)
    if sides == (1, 1, 1):
        return Launches(
            [_pointwise(space, scale, table, arguments | windows_of(grid) | norm_of(then, "then_"))]
        )
    if sides[2] == 1 or then is not None:
        raise NoKernelError("it is a rare one")
    arguments["OUT_ALIGN"] = full_alignment(out)
    walk = _walk_tile(table, scale, sides, x.shape[1], outputs)
    if walk and conv.window.dilation is None:
        return Launches([_walk(space, walk, grid, arguments)])
    dilation = dilation_of(conv.window)
    halo = 2 * dilation["DX"]
    tall = tuple(tile for tile in table.spatial if 2 * halo <= tile.rows)
    if not tall:
        raise NoKernelError("it is dilated by too much")
    tile = tiles.forward_tile(tall, scale.processors, scale.grid.pixels, outputs, halo)
    if not 64 < x.shape[1] <= tile.terms:
        tile = tile._replace(terms=min(tile.terms, 64))
    launch = spatial_forward.bind(
        0, side_depth=sides[0], side_height=sides[1], **grid_of(grid), **arguments, **tiled(tile),
        ONE_BLOCK=x.shape[1] <= tile.terms, **dilation,
    )  # fmt: skip
    space.spread(launch, outputs, tile.rows - halo)
    return Launches([launch])


def _pointwise(
    space: Workspace, scale: Scale, table: tiles.Table, arguments: Arguments, unfolded: bool = False
) -> Launch:
    outputs = arguments["outputs"]
    tile = tiles.forward_tile(table.pointwise, scale.processors, scale.grid.pixels, outputs, 0)
    launch = pointwise_forward.bind(
        0, UNFOLDED=unfolded, TRANSPOSED=tile.transposed, **arguments, **tiled(tile),
        by_stride=divisor(arguments["x_stride"]) if unfolded else 0,
        by_side_height=divisor(arguments["side_height"]),
    )  # fmt: skip
    space.spread(launch, outputs, tile.rows)
    return launch


def _strips(grid: Grid, tile: Tile) -> int:
    return ceil_div(grid.pixels // grid.sizes[-2], tile.rows - 2)


def _walk_tile(
    table: tiles.Table, scale: Scale, sides: tuple[int, ...], inputs: int, outputs: int
) -> Tile | None:
    """The first whose taps fit, if the walk then has enough lines for each processor."""
    fitting = [tile for tile in table.walk if inputs <= tile.terms]
    if sides != (1, 3, 3) or not fitting:
        return None
    tile = fitting[0]._replace(columns=min(fitting[0].columns, power_of_two(outputs)))
    lines = _strips(scale.grid, tile) * scale.grid.sizes[-2] * ceil_div(outputs, tile.columns)
    return tile if lines >= _LEAST_WALK * scale.processors else None


def _walk(space: Workspace, tile: Tile, grid: Grid, arguments: Arguments) -> Launch:
    inputs, across = arguments["inputs"], ceil_div(arguments["outputs"], tile.columns)
    terms = power_of_two(inputs) if inputs <= 128 else 64
    launch = walk_forward.bind(
        0, **sizes_of(grid.sizes), **arguments, **tiled(tile._replace(terms=terms)),
        PARTS=ceil_div(inputs, terms),
    )  # fmt: skip
    height, strips, wave = grid.sizes[-2], _strips(grid, tile) * across, launch.wave(space.card)
    # A program's start, with its two extra lines, costs about as much as four.
    runs = {ceil_div(height, parts) for parts in range(1, ceil_div(4 * wave, strips) + 1)}
    run = min(runs, key=lambda run: ceil_div(strips * ceil_div(height, run), wave) * (run + 4))
    launch.arguments["run"] = run
    stride = max(arguments["x_stride"], arguments["out_stride"])
    _require_32_bits((tile.rows + 2 * grid.sizes[-1]) * height * stride)
    space.size(launch, strips * ceil_div(height, run), across)
    return launch


def settle(gradient: Gradient, out: Tensor, precision: str = "ieee", **border: int) -> Launch:
    rows, columns = len(out), gradient.partial.shape[1]
    tile = tiles.elementwise_tile(columns)
    return elementwise.settle.bind(
        ceil_div(rows, tile["ROWS"]) * ceil_div(columns, tile["COLUMNS"]),
        **gradient_of(gradient), out=out, out_stride=out.stride(0), out_rows=rows,
        **border or {**sizes_of(()), **grid_of(Grid(1, ()), "out_"), "margin": 0},
        ALIGN=(full_alignment if border else alignment)(gradient.partial, gradient.values, out),
        BORDERED=bool(border), PRECISION=precision, **tile,
    )  # fmt: skip


def conv_backward(
    space: Workspace, scale: Scale, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient,
    sink: Sink, dweight: Tensor | None, settled_dy: Tensor | None = None,
) -> Launches:  # fmt: skip
    weight, grid = conv.weight, conv.grid
    outputs, _, *sides = weight.shape
    taps, padded = math.prod(sides), round_up(outputs, 8)
    table = space.table(x)
    fused = table.fused_spatial if taps > 1 else table.fused_pointwise
    resident = tiles.resident_terms(taps * padded, fused.terms)
    if settled_dy is not None:
        resident = power_of_two(outputs), 0
    launches, windows, dilation = [], windows_of(grid), dilation_of(conv.window)
    if taps > 1:
        # Neighbouring lines and images share the border between them.
        larger = Grid(grid.batch, tuple(map(operator.add, grid.sizes, conv.window.padding)))
        windows = windows_of(grid, larger.sizes, tuple(sides))
        steps = windows["plane_rows"], windows["line_rows"], 1
        margin = sum(map(operator.mul, three_axes(conv.window.padding, 0), steps))
        windows = windows | {
            "plane_rows": steps[0] * dilation["DZ"],
            "line_rows": steps[1] * dilation["DY"],
        }
        _require_32_bits((larger.pixels + margin) * padded)
        settled = space.matrix("dy", larger.pixels + margin, padded, space.dtype).narrow(
            1, 0, outputs
        )
        border = {**sizes_of(grid.sizes), **grid_of(larger, "out_"), "margin": margin}
        launches, dy = [settle(dy, settled, space.precision, **border)], Gradient(settled)
    elif dy.correction is not None and not resident:
        settled = space.matrix("dy", grid.pixels, padded, space.dtype).narrow(1, 0, outputs)
        launches, dy = [settle(dy, settled)], Gradient(settled)
    align = alignment(x, sink.partial)
    arguments = {
        **input_of(x, norm), **windows, "weight": weight, "taps": taps, "X_ALIGN": align,
        "weight_stride": weight.stride(0) // taps, "settled_dy": settled_dy,
        "settled_stride": 0 if settled_dy is None else settled_dy.stride(0),
        **dilation, "UNFOLDED": False, "TMA": table.tma and align * x.itemsize == 16,
    }  # fmt: skip
    tile = fused if resident else table.split
    if dweight is not None and not (resident and (taps == 1 or table.fuses_spatial)):
        launches += _pass_over_x(space, tile, resident, arguments, dy, sink, None).each
        found = _pass_over_x(space, table.split_weights, None, arguments, dy, None, dweight)
    else:
        found = _pass_over_x(space, tile, resident, arguments, dy, sink, dweight)
    return Launches([*launches, *found.each], found.shares)


def _pass_over_x(
    space: Workspace, tile: Tile, resident: tuple[int, int] | None, arguments: Arguments,
    dy: Gradient, sink: Sink | None, dweight: Tensor | None,
) -> Launches:  # fmt: skip
    inputs, outputs, taps = arguments["inputs"], dy.partial.shape[1], arguments["taps"]
    terms, more_terms = resident or (tile.terms, 0)
    if taps == 1 and sink is not None and (more_terms or not arguments["TMA"]):
        tile = tile._replace(rows=min(tile.rows, 32))  # more would take too many registers
    narrow = inputs <= 64 < tile.columns and arguments["X_ALIGN"] * space.dtype.itemsize >= 16
    if narrow and (terms <= 64 or space.card.capability == 90):
        tile = tile._replace(columns=64, warps=4)
    launch = backward_kernel.bind(
        0, **arguments, **gradient_of(dy), **sink_of(sink), **tiled(tile._replace(terms=terms)),
        **reducing(sink is not None and arguments["mean"] is not None),
        shares=None if dweight is None else UNSIZED[space.share_dtype],
        DTYPE=DTYPES[space.dtype], DY_ALIGN=alignment(dy.partial, dy.values) if taps == 1 else 8,
        TAPS=taps > 1, RESIDENT=resident is not None, PRECISION=space.precision,
        MORE_TERMS=more_terms, STAGES=tile.stages if resident or sink is None else 1,
    )  # fmt: skip
    copies = ceil_div(taps * round_up(outputs, 8), terms) if sink is None else 1
    groups = space.spread(launch, inputs, tile.rows, copies)
    if dweight is None:
        return Launches([launch])
    shares = space.shares(dweight, groups)
    launch.arguments["shares"] = shares.values
    return Launches([launch], [shares])


def _by_lines(weight: Tensor) -> Tensor:
    """A channels-last weight as that of a convolution whose taps are the window's lines."""
    lines = math.prod(weight.shape[2:-1])
    return weight.movedim(1, -1).view(len(weight), lines, -1).movedim(1, -1)


def _unfolded(space: Workspace, image: Tensor, window: Window) -> tuple[Launch, Arguments]:
    """The launch that unfolds the image's lines, and the arguments of one that reads them."""
    grid, channels = window.pooled(Grid.of(image)), image.shape[1]
    padded = [n + 2 * p for n, p in zip(image.shape[2:], window.padding, strict=True)]
    larger = Grid(grid.batch, (*padded[:-1], grid.sizes[-1]))
    line, strides = round_up(window.size[-1] * channels, 8), three_axes(image.stride()[2:], 0)
    _require_32_bits(larger.pixels * line)
    if line > _WIDEST_LINE:
        raise NoKernelError("its window is too wide")
    x, columns = space.matrix("unfolded", larger.pixels, line, space.dtype), power_of_two(line)
    launch = elementwise.unfold.bind(
        ceil_div(larger.pixels, 2048 // columns),
        image=image, image_stride=image.stride(0), channel_stride=image.stride(1),
        z_stride=strides[0], y_stride=strides[1], x_stride=strides[2],
        channels=channels, by_channels=divisor(channels), **sizes_of(tuple(image.shape[2:])),
        size_x=window.size[-1], step_x=window.stride[-1], **axes_of("pad", window.padding, 0),
        out=x, out_stride=line, out_rows=larger.pixels, **grid_of(larger, "out_"),
        ROWS=2048 // columns, COLUMNS=columns,
    )  # fmt: skip
    return launch, {
        **input_of(x, None), **windows_of(grid, larger.sizes, (*window.size[:-1], 1), window.stride),
        "pixels": grid.pixels, "inputs": math.prod(window.size[:-1]) * line, "X_ALIGN": alignment(x),
    }  # fmt: skip


def enter(
    space: Workspace, scale: Scale, image: Tensor, conv: Conv, out: Tensor,
    moments: Moments | None,
) -> Launches:  # fmt: skip
    unfold, arguments = _unfolded(space, image, conv.window)
    (packed,) = space.pack([_by_lines(conv.weight)])
    arguments |= {
        **output_of(out, moments), **reducing(moments is not None), **norm_of(None, "then_"),
        "weight": packed,
        "OUT_ALIGN": alignment(out), "PRECISION": space.precision,
    }  # fmt: skip
    table = space.table(arguments["x"])
    return Launches([unfold, _pointwise(space, scale, table, arguments, unfolded=True)])


def enter_backward(
    space: Workspace, scale: Scale, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor
) -> Launches:
    unfold, arguments = _unfolded(space, image, conv.window)
    arguments |= {
        "weight": None, "weight_stride": 0, "taps": 1, "settled_dy": None, "settled_stride": 0,
        "UNFOLDED": True, "TMA": False, "DX": 1,
    }  # fmt: skip
    tile = space.table(arguments["x"]).stem
    found = _pass_over_x(space, tile, None, arguments, dy, None, _by_lines(dweight))
    return Launches([unfold, *found.each], found.shares)
