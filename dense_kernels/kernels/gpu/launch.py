"""The Triton backend: chooses tiles and grids, and launches the kernels on the current stream."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from ...errors import LaunchError
from .. import tape
from ..protocol import Gradient, Grid, Moments, Norm, Sink, Window, three_axes
from ..reference import ReferenceKernels
from . import copies, passes, tiles
from .conv_backward import conv_backward, finish_backward
from .conv_forward import conv_forward
from .pool import pool_backward, pool_forward
from .steps import divisor
from .tiles import ceil_div, run_length

_NO_NORM = (None, None, None, None, 0.0)
_PACK_SLOTS = 64
# Above this many rows, a launch that settles dy once costs less than settling it for each tap.
_SETTLE_APART = 1 << 14
_PASS_ELEMENTS = 2048  # in a tile of a kernel that multiplies nothing


def _stream() -> Any:
    driver = triton.runtime.driver.active
    return driver.get_current_stream(driver.get_current_device())


def compiled(
    kernel: Any, programs: tuple[int, ...], args: Sequence[object], constants: dict[str, object]
) -> Any:
    """A function that launches `kernel` as it would be for `args`, given their addresses and values."""
    try:
        binary = kernel.warmup(*args, grid=programs, **constants)
        run = binary.run  # loads it onto the card
    except Exception as error:  # compilers and drivers fail in many types
        raise LaunchError(f"{kernel.__name__}: {str(error).strip()[-300:]}") from error
    # No launch metadata or hooks, as in PyTorch's own compiled code.
    grid = (*programs, 1, 1)[:3]
    leading = (*grid, _stream(), binary.function, binary.packed_metadata, None, None, None)
    trailing = [constants[name] for name in kernel.arg_names[len(args) :]]
    return lambda *values: run(*leading, *values, *trailing)


def launch(kernel: Any, programs: tuple[int, ...], *args: object, **constants: object) -> None:
    tape.call(compiled(kernel, programs, args, constants), *args)


def _slots(values: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(passes.pack_field, [*values, *[0] * (_PACK_SLOTS - len(values))]))


def _wide(*matrices: Tensor) -> int:
    """Elements in a 16-byte load if every row of the matrices starts on one, and otherwise 1."""
    for matrix in matrices:
        if (matrix.data_ptr() | matrix.stride(0) * matrix.itemsize) & 15:
            return 1
    return 16 // matrices[0].itemsize


def _exact(align: int, columns: int) -> int:
    """`align` if it divides `columns`, and otherwise 1."""
    return 1 if columns % align else align


@functools.lru_cache(1024)
def _geometry(grid: Grid) -> tuple[int, ...]:
    sizes = three_axes(grid.sizes)
    return grid.pixels, *sizes, *map(divisor, sizes)


def _pass_tile(channels: int) -> tuple[int, int, int]:
    """Rows, columns, and programs across."""
    columns = 32 if channels <= 32 else 64
    return _PASS_ELEMENTS // columns, columns, ceil_div(channels, columns)


class TritonKernels(ReferenceKernels):
    """See `Kernels`. Allocation is the reference's, as are the copies if nvcc built nothing."""

    enters = False  # cuDNN's output serves as the stem's buffer as it is

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.card = tiles.card_of(device)
        self.precision = "tf32" if dtype == torch.float32 and allows_tf32(device) else "ieee"
        self._scratches: dict[str, Tensor] = {}
        stream = _stream() if device.type == "cuda" else None
        self.settings = (stream, self.card, self.precision, *tiles.TABLES.values())

    def _scratch(self, purpose: str, size: int, dtype: torch.dtype) -> Tensor:
        """Memory that the next launch reads before any other writes it again."""
        if purpose not in self._scratches or len(self._scratches[purpose]) < size:
            self._scratches[purpose] = torch.empty(
                size + size // 4, dtype=dtype, device=self.device
            )
        return self._scratches[purpose][:size]

    def _partials(self, groups: int, channels: int) -> Tensor:
        return self._scratch("partials", 2 * groups * channels, torch.float32)

    def prepare(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = [(w.shape[0], w.shape[1], math.prod(w.shape[2:])) for w in weights]
        sizes = [taps * ceil_div(o, 8) * ceil_div(c, 8) * 64 for o, c, taps in shapes]
        offsets = [0, *itertools.accumulate(sizes)]
        packed = torch.empty(offsets[-1], dtype=self.dtype, device=self.device)
        for dtype in dict.fromkeys(weight.dtype for weight in weights):
            alike = [index for index, weight in enumerate(weights) if weight.dtype == dtype]
            for start in range(0, len(alike), _PACK_SLOTS):
                some = alike[start : start + _PACK_SLOTS]
                forms = [
                    passes.pack_shape(*shapes[i], not weights[i].is_contiguous()) for i in some
                ]
                self._pack([weights[i] for i in some], forms, [offsets[i] for i in some], packed)
        views = []
        for weight, (outputs, inputs, _), offset in zip(weights, shapes, offsets, strict=False):
            stride = ceil_div(inputs, 8) * 8
            taps = [stride * ceil_div(outputs, 8) * 8]
            for side in weight.shape[:2:-1]:
                taps.insert(0, taps[0] * side)
            views.append(packed.as_strided(weight.shape, (stride, 1, *taps), offset))
        return views

    def _pack(
        self, weights: list[Tensor], shapes: list[int], offsets: list[int], packed: Tensor
    ) -> None:
        programs = min(
            ceil_div(max(map(Tensor.numel, weights)), 4096), ceil_div(self.card.processors, 4)
        )
        fields = _slots(shapes), _slots(offsets)
        start = compiled(
            passes.pack_weights,
            (programs, len(weights)),
            (weights[0], _slots([]), *fields, packed),
            {"PRECISION": self.precision, "SLOTS": _PACK_SLOTS, "BLOCK": 1024},
        )
        tape.call(
            lambda to, *addresses: start(addresses[0], _slots(addresses), *fields, to),
            packed,
            *weights,
        )

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        if not copies.available(self.device):
            super().append(features, out, moments)
            return
        pixels, channels = out.shape
        run = copies.run_length(self.card, pixels, channels)
        partials = None if moments is None else self._partials(ceil_div(pixels, run), channels)
        copies.append(features, out, run, partials)
        if partials is not None and moments is not None:
            self._merge(partials, pixels, run, moments)

    def export(self, x: Tensor, features: Tensor) -> None:
        if copies.available(self.device):
            copies.export(x, features, copies.run_length(self.card, *x.shape))
        else:
            super().export(x, features)

    def moments(self, x: Tensor, out: Moments) -> None:
        pixels, channels = x.shape
        rows, columns, across = _pass_tile(channels)
        run = run_length(pixels, rows, ceil_div(8 * self.card.processors, across))
        groups = ceil_div(pixels, run)
        partials = self._partials(groups, channels)
        launch(
            passes.partial_moments, (groups * across,), x, x.stride(0), channels, pixels, partials, run,
            X_ALIGN=_wide(x), ROWS=rows, COLUMNS=columns,
        )  # fmt: skip
        self._merge(partials, pixels, run, out)

    def _merge(self, partials: Tensor, pixels: int, run: int, out: Moments) -> None:
        channels = out.mean.shape[0]
        launch(
            passes.merge_moments,
            (ceil_div(channels, 8),),
            partials,
            channels,
            pixels,
            run,
            *out,
            GROUPS=256,
            COLUMNS=8,
        )

    def conv(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Tensor,
        grid: Grid,
        out: Tensor,
        moments: Moments | None,
        then: Norm | None = None,
        rough: bool = False,
    ) -> None:
        pixels, inputs = x.shape
        outputs = out.shape[1]
        side_depth, side_height, side_width = three_axes(weight.shape[2:])
        shift, lines = side_width // 2, side_depth * side_height > 1
        table = tiles.table_for(self.card, self.dtype, x.dtype)
        choices = table.spatial if shift or lines else table.pointwise
        tile = tiles.forward_tile(choices, self.card.processors, pixels, outputs, 2 * shift)
        across = ceil_div(outputs, tile.columns)
        # Without moments to merge, one tile each lets the card balance the programs.
        groups = pixels if moments is None else ceil_div(8 * self.card.processors, across)
        run = run_length(pixels, tile.rows - 2 * shift, groups)
        groups = ceil_div(pixels, run)
        partials = None if moments is None else self._partials(groups, outputs)
        x_align = _wide(x)
        launch(
            conv_forward, (groups * across,), x, x.stride(0), inputs, *(norm or _NO_NORM),
            weight, side_depth, side_height, *_geometry(grid), *(then or _NO_NORM),
            out, out.stride(0), outputs, partials, run,
            X_ALIGN=x_align, INPUTS_ALIGN=_exact(x_align, inputs), OUT_ALIGN=_exact(_wide(out), outputs),
            LINES=lines, SHIFT=shift, PRECISION=self.precision, ROWS=tile.rows, COLUMNS=tile.columns,
            TERMS=tile.terms, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if partials is not None and moments is not None:
            self._merge(partials, pixels, run, moments)

    def conv_backward(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Tensor,
        grid: Grid,
        dy: Gradient,
        sink: Sink,
        dweight: Tensor | None,
        rough: bool = False,
    ) -> None:
        pixels, inputs = x.shape
        outputs, sides = weight.shape[0], three_axes(weight.shape[2:])
        taps, padded = math.prod(sides), ceil_div(outputs, 8) * 8
        table = tiles.table_for(self.card, self.dtype, x.dtype)
        spatial = table.fused_spatial if pixels > _SETTLE_APART else table.settling_spatial
        fused = spatial if taps > 1 else table.fused_pointwise
        resident = tiles.resident_terms(taps * padded, fused.terms)
        if dy.correction is not None and (not resident or (taps > 1 and pixels > _SETTLE_APART)):
            scratch = self._scratch("dy", pixels * padded, self.dtype)
            settled = scratch.view(pixels, padded)[:, :outputs]
            self.settle(dy, settled)
            dy = Gradient(settled)
        if taps > 1 and dy.partial.stride(0) * (2 * math.prod(grid.sizes[1:]) + 256) >= 2**31:
            raise LaunchError("a pixel's neighbours are more than 2**31 elements apart")
        tile = fused if resident else table.split
        terms, more_terms = resident or (tile.terms, 0)
        if terms + more_terms > 160:  # dweight alone then takes most of the registers
            tile = tile._replace(rows=16)
        columns = tile.columns if inputs > 64 else min(tile.columns, 64)
        dy_align = _wide(dy.partial) if dy.values is None else _wide(dy.partial, dy.values)

        def pass_over_x(partial: Tensor | None, wants_dweight: bool) -> tuple[Any, Any, int]:
            across = ceil_div(inputs, columns) * (
                ceil_div(taps * padded, terms) if partial is None else 1
            )
            # Each group's share of dweight is written and read again, so there is one wave of them.
            wave = self.card.processors * 8 // tile.warps
            most = max(wave // across, 1) if wants_dweight else ceil_div(4 * wave, across)
            run = run_length(pixels, tile.rows, most, ceil_div(self.card.processors, across))
            groups = ceil_div(pixels, run)
            sums = self._partials(groups, inputs) if norm and partial is not None else None
            # Stock rounds the whole gradient to bfloat16; rounding its parts is no worse.
            dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32
            dweights = (
                self._scratch("dweights", groups * taps * padded * ceil_div(inputs, 8) * 8, dtype)
                if wants_dweight
                else None
            )
            launch(
                conv_backward, (groups * across,), x, x.stride(0), inputs, *(norm or _NO_NORM),
                weight, *sides, *_geometry(grid),
                dy.partial, dy.values, dy.partial.stride(0), outputs, *(dy.correction or (None,) * 3),
                partial, sink.partial.stride(0), sums, dweights, run,
                X_ALIGN=_wide(x, sink.partial), DY_ALIGN=dy_align, OUTPUTS_ALIGN=_exact(dy_align, outputs),
                TAPS=taps > 1, ACCUMULATE=sink.accumulate and partial is not None, RESIDENT=bool(resident),
                PRECISION=self.precision, ROWS=tile.rows, COLUMNS=columns, TERMS=terms, MORE_TERMS=more_terms,
                STAGES=tile.stages if resident or partial is None else 1,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            return sums, dweights, groups

        sums, dweights, sum_groups = pass_over_x(
            sink.partial, bool(resident) and dweight is not None
        )
        weight_groups = sum_groups
        if dweight is not None and not resident:
            _, dweights, weight_groups = pass_over_x(None, True)
        self._finish(x, norm, sink, sums, sum_groups, dweight, dweights, weight_groups)

    def _finish(
        self,
        x: Tensor,
        norm: Norm | None,
        sink: Sink,
        sums: Tensor | None,
        sum_groups: int,
        dweight: Tensor | None = None,
        dweights: Tensor | None = None,
        weight_groups: int = 0,
    ) -> None:
        if sums is None and dweight is None:
            return
        pixels, inputs = x.shape
        outputs, taps = (
            (0, 0) if dweight is None else (dweight.shape[0], math.prod(dweight.shape[2:]))
        )
        strides = (taps, 1) if dweight is None or dweight.is_contiguous() else (1, inputs)
        _, var, gamma, _, eps = norm or _NO_NORM
        offset, slope, _ = sink.correction or (None, None, None)
        launch(
            finish_backward, ((taps * outputs + (sums is not None)) * ceil_div(inputs, 64),),
            dweights, weight_groups, dweight, inputs, outputs, taps, *strides,
            sums, sum_groups, var, gamma, eps, sink.dgamma, sink.dbeta, offset, slope, 1 / pixels,
            GROUPS=32, COLUMNS=64,
        )  # fmt: skip

    def pool(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, out: Tensor, argmax: Tensor | None
    ) -> None:
        channels = x.shape[1]
        launch(
            pool_forward, (ceil_div(out.shape[0], 16) * ceil_div(channels, 64),), x, x.stride(0), channels, *norm,
            *three_axes(grid.sizes), *window.three_axes(), *_geometry(window.pooled(grid)), out, out.stride(0), argmax,
            X_ALIGN=_wide(x), OUT_ALIGN=_exact(_wide(out), channels), MAXIMUM=window.maximum,
            ROWS=16, COLUMNS=64,
        )  # fmt: skip

    def pool_backward(
        self,
        x: Tensor,
        norm: Norm,
        grid: Grid,
        window: Window,
        dy: Tensor,
        argmax: Tensor | None,
        sink: Sink,
    ) -> None:
        pixels, channels = x.shape
        across = ceil_div(channels, 64)
        run = run_length(pixels, 16, ceil_div(8 * self.card.processors, across))
        groups = ceil_div(pixels, run)
        sums = self._partials(groups, channels)
        steps = three_axes(window.stride)
        reach = list(map(ceil_div, three_axes(window.size), steps))
        launch(
            pool_backward, (groups * across,), x, x.stride(0), channels, *norm,
            *three_axes(window.pooled(grid).sizes), *window.three_axes(), *map(divisor, steps), *_geometry(grid),
            dy, dy.stride(0), argmax, sink.partial, sink.partial.stride(0), sums, run,
            X_ALIGN=_wide(x, sink.partial), DY_ALIGN=_wide(dy) if argmax is None else _exact(_wide(dy), channels),
            REACH_Z=reach[0], REACH_Y=reach[1], REACH_X=reach[2], ROWS=16, COLUMNS=64,
        )  # fmt: skip
        self._finish(x, norm, sink, sums, groups)

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        partial, values, correction = gradient
        pixels, channels = out.shape
        rows, columns, across = _pass_tile(channels)
        align = _wide(partial, out) if values is None else _wide(partial, values, out)
        launch(
            passes.settle, (ceil_div(pixels, rows) * across,), partial, values, partial.stride(0), channels, pixels,
            *(correction or (None,) * 3), out, out.stride(0),
            ALIGN=_exact(align, channels), ROWS=rows, COLUMNS=columns,
        )  # fmt: skip


def allows_tf32(device: torch.device) -> bool:
    """PyTorch's switch for convolutions."""
    cudnn: Any = torch.backends.cudnn
    return device.type == "cuda" and cudnn.conv.fp32_precision == "tf32"
