"""The CPU backend: calls into csrc/cpu, on PyTorch's threads and without the GIL."""

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import native, tape
from .native import DTYPES, matrix, optional
from .playback import Address
from .protocol import Gradient, Grid, Moments, Norm, Sink, Window, three_axes

# Each level, and the features that it needs beyond those of the one before.
_FEATURES = {
    "baseline": (),
    "avx2": ("avx2", "fma3", "f16c", "bmi", "popcnt"),
    "avx512": ("avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"),
    "avx512_bf16": ("avx512_bf16",),
}
LEVELS = tuple(_FEATURES)
_HUGE_PAGE = 2 << 20
_CACHE_PER_THREAD = 4 << 20

# The structs of csrc/interface.h after their Host. All fields are integers but a Norm's eps.
_MATRIX, _NORM = "4q", "8qd"
_NO_SINK, _NO_HINT = (0,) * 10, (0,) * 5
_LAYOUTS = {
    operation: struct.Struct("8q" + fields)
    for operation, fields in {
        native.APPEND: "13q",
        native.EXPORT: "11q",
        native.CONV: f"q{_MATRIX}{_NORM}17q",
        native.CONV_BACKWARD: f"q{_MATRIX}{_NORM}33q",
        native.ENTER: f"q{_MATRIX}{_NORM}38q",
        native.ENTER_BACKWARD: f"q{_MATRIX}{_NORM}54q",
        native.POOL: f"{_MATRIX}{_NORM}19q",
        native.POOL_BACKWARD: f"{_MATRIX}{_NORM}29q",
        native.ACTIVATE: f"q{_MATRIX}{_NORM}4q",
        native.ACTIVATE_BACKWARD: f"q{_MATRIX}{_NORM}14q",
        native.SETTLE: "16q",
        native.SPIN: "q",
    }.items()
}


@functools.cache
def _library() -> Any:
    handle, fault = native.library("cpu")
    if handle is None:
        raise RuntimeError(f"the cpu backend is not available: {fault}")
    handle.dk_set_parallel_for(ctypes.CDLL(torch._C.__file__).torch_parallel_for)
    handle.dk_run.restype = ctypes.c_int64
    handle.dk_run.argtypes = (ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
    handle.dk_prefer_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    handle.dk_run_all.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
    handle.dk_prefer_huge_pages.restype = handle.dk_run_all.restype = None
    return handle


class _Submit:
    """A call of a level, an operation and its struct's fields. See `tape.call`."""

    def __call__(self, level: int, operation: int, *fields: float) -> Any:
        return _library().dk_run(level, operation, _LAYOUTS[operation].pack(*fields))

    def join(self, calls: Sequence[tuple[list[Any], Sequence[Address]]]) -> Callable[[int], None]:
        program = b""
        for (level, operation, *fields), addresses in calls:
            patches = []
            for place, slot, offset in addresses:
                fields[place - 2] = offset
                patches += [place - 2, slot]
            program += struct.pack("4q", level, operation, len(fields), len(addresses))
            program += _LAYOUTS[operation].pack(*fields) + struct.pack(f"{len(patches)}q", *patches)
        return functools.partial(_library().dk_run_all, program, len(calls))


_submit = _Submit()


@functools.cache
def supported_levels() -> tuple[str, ...]:
    chip = torch.cpu.get_capabilities()
    return tuple(itertools.takewhile(lambda level: all(map(chip.get, _FEATURES[level])), LEVELS))


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Whether the chip multiplies `dtype` in units that oneDNN uses and our kernels do not."""
    units = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
    return any(map(torch.cpu.get_capabilities().get, units.get(dtype, ())))


def current_level() -> str:
    """The best instruction set that this CPU has, up to `DENSE_KERNELS_CPU_LEVEL`."""
    limit = os.environ.get("DENSE_KERNELS_CPU_LEVEL") or LEVELS[-1]
    if limit not in LEVELS:
        raise ValueError(
            f"expected DENSE_KERNELS_CPU_LEVEL from {', '.join(LEVELS)}, got {limit!r}"
        )
    return limit if limit in (supported := supported_levels()) else supported[-1]


def spin(dtype: torch.dtype) -> int:
    """Keeps every thread multiplying in registers for a moment, and returns the FLOPs done."""
    return int(
        _submit(
            LEVELS.index(current_level()),
            native.SPIN,
            0,
            0,
            torch.get_num_threads(),
            *_NO_HINT,
            dtype == torch.bfloat16,
        )
    )


def _norm(norm: Norm | None) -> tuple[object, ...]:
    if norm is None:
        return (0,) * 9
    mean, var, gamma, beta, eps = norm
    return (
        mean, DTYPES[mean.dtype], var, DTYPES[var.dtype],
        gamma, DTYPES[gamma.dtype], beta, DTYPES[beta.dtype], eps,
    )  # fmt: skip


def _weight(weight: Tensor) -> tuple[object, ...]:
    channels_last = not weight.is_contiguous()
    return weight, DTYPES[weight.dtype], channels_last, *three_axes(weight.shape[2:])


def _gradient(gradient: Gradient) -> tuple[object, ...]:
    values = (0, 0, 0, 0) if gradient.values is None else matrix(gradient.values)
    return *matrix(gradient.partial), *values, *(gradient.correction or (0, 0, 0))


def _sink(sink: Sink) -> tuple[object, ...]:
    sums = optional(sink.dgamma), optional(sink.dbeta)
    return *matrix(sink.partial), sink.accumulate, *sums, *(sink.correction or (0, 0, 0))


def _pooling(
    x: Tensor, norm: Norm, grid: Grid, window: Window, pooled: Tensor, argmax: Tensor | None
) -> tuple[object, ...]:
    return (
        *matrix(x), *_norm(norm), grid.batch, *three_axes(grid.sizes), window.maximum, *window.three_axes(),
        *matrix(pooled), optional(argmax),
    )  # fmt: skip


def _pointwise(image: Tensor, weight: Tensor, window: Window) -> tuple[object, ...]:
    """The x, norm, weight and grid of a pointwise convolution over the image's windows."""
    grid = window.pooled(Grid.of(image))
    return (
        0, 0, weight[0].numel(), 0, *_norm(None), weight, DTYPES[weight.dtype], False, 1, 1, 1,
        grid.batch, *three_axes(grid.sizes),
    )  # fmt: skip


def _image(image: Tensor, window: Window) -> tuple[object, ...]:
    sizes = image.shape[1], *three_axes(image.shape[2:])
    strides = *image.stride()[:2], *three_axes(image.stride()[2:], 0)
    return image, DTYPES[image.dtype], *sizes, *strides, window.maximum, *window.three_axes()


class CpuKernels:
    """See `Kernels`."""

    activates_outputs = False  # it activates each row once as it is

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._level = LEVELS.index(current_level())
        self._threads = torch.get_num_threads()
        self._bfloat16 = dtype == torch.bfloat16
        self._workspace: tuple[Tensor | int, int] = (0, 0)
        self.cache_bytes: int | None = self._threads * _CACHE_PER_THREAD
        self.settings: Hashable = (self._level, self._threads, self.cache_bytes)

    def _run(self, operation: int, *fields: object) -> None:
        while needed := tape.call(
            _submit, self._level, operation, *self._workspace, self._threads, *_NO_HINT, *fields
        ):
            size = needed + needed // 4  # the layers of a block need more and more
            self._workspace = (0, 0)
            self._workspace = (self.empty(1, size, torch.uint8), size)

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self.will_fill(torch.empty(rows, columns, dtype=dtype, device=self._device))

    def will_fill(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes >= 2 * _HUGE_PAGE:
            tape.call(_library().dk_prefer_huge_pages, tensor, tensor.nbytes)
        return tensor

    def prepare(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return weights

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        flat = features.flatten(2)
        self._run(native.APPEND, *native.features(flat), *matrix(out), *(moments or (0, 0)))

    def export(self, x: Tensor, features: Tensor) -> None:
        self._run(native.EXPORT, *matrix(x), *native.features(features.flatten(2)))

    def moments(self, x: Tensor, out: Moments) -> None:
        self._run(native.APPEND, *native.features(x.T[None]), 0, *matrix(x)[1:], *out)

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
        assert then is None
        self._run(
            native.CONV, self._bfloat16, *matrix(x), *_norm(norm), *_weight(weight),
            grid.batch, *three_axes(grid.sizes), *matrix(out), *(moments or (0, 0)), rough,
        )  # fmt: skip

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
        self._run(
            native.CONV_BACKWARD, self._bfloat16, *matrix(x), *_norm(norm), *_weight(weight),
            grid.batch, *three_axes(grid.sizes), *_gradient(dy), *_sink(sink), optional(dweight),
            rough,
        )  # fmt: skip

    def enter(
        self, image: Tensor, weight: Tensor, window: Window, out: Tensor, moments: Moments | None
    ) -> None:
        self._run(
            native.ENTER, self._bfloat16, *_pointwise(image, weight, window), *matrix(out),
            *(moments or (0, 0)), False, *_image(image, window),
        )  # fmt: skip

    def enter_backward(self, image: Tensor, window: Window, dy: Gradient, dweight: Tensor) -> None:
        self._run(
            native.ENTER_BACKWARD, self._bfloat16, *_pointwise(image, dweight, window),
            *_gradient(dy), *_NO_SINK, dweight, False, *_image(image, window),
        )  # fmt: skip

    def pool(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, out: Tensor, argmax: Tensor | None
    ) -> None:
        self._run(native.POOL, *_pooling(x, norm, grid, window, out, argmax))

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
        self._run(native.POOL_BACKWARD, *_pooling(x, norm, grid, window, dy, argmax), *_sink(sink))

    def activate(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        self._run(native.ACTIVATE, len(x), *matrix(x), *_norm(norm), *matrix(out))

    def activate_backward(self, x: Tensor, norm: Norm | None, g: Tensor, sink: Sink) -> None:
        self._run(
            native.ACTIVATE_BACKWARD, len(x), *matrix(x), *_norm(norm), *matrix(g), *_sink(sink)
        )

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        self._run(native.SETTLE, len(out), *_gradient(gradient), *matrix(out))

    def finish(self) -> None:
        pass
