"""The CPU backend: calls into csrc/cpu, on PyTorch's threads and without the GIL."""

import functools
import itertools
import os
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from . import interface as c
from . import native
from .interface import Operation, Purpose
from .protocol import Conv, Gradient, Grid, Moments, Norm, Sink, Window, as_features
from .queue import Queue

# Each level, and the features that it needs beyond those of the one before.
_FEATURES = {
    "baseline": (),
    "avx2": ("avx2", "fma3", "f16c", "bmi", "popcnt"),
    "avx512": ("avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"),
    "avx512_bf16": ("avx512_bf16",),
}
LEVELS = tuple(_FEATURES)
_CACHE_PER_THREAD = 4 << 20


def fault() -> str:
    """Why the backend cannot run, or nothing."""
    if torch_internals.parallel_for is None:
        return "this PyTorch does not export torch_parallel_for"
    return native.library("cpu").fault


@functools.cache
def _library() -> Any:
    if cause := fault():
        raise RuntimeError(f"the cpu backend is not available: {cause}")
    handle: Any = native.library("cpu").handle
    handle.dk_set_parallel_for(torch_internals.parallel_for)
    return handle


class _Kernel:
    """Takes a level, an operation and its struct's words. csrc/cpu/program.h reads what it packs."""

    def __call__(self, *args: Any) -> None:
        self.join([(args, [])])(0)

    def join(self, calls: Sequence[tuple[Sequence[Any], Any]]) -> Callable[[int], None]:
        """See `Program`."""
        return functools.partial(_run_program, _packed(calls), len(calls))


def _packed(calls: Sequence[tuple[Sequence[Any], Any]]) -> bytes:
    program = array("q")
    for (level, operation, *words), addresses in calls:
        program.extend([level, operation, len(words), len(addresses), *words])
        program.extend([word for place, slot in addresses for word in (place - 2, slot)])
    return program.tobytes()


def _run_program(program: bytes, count: int, starts: int) -> None:
    if lacking := _library().dk_run(program, count, starts):
        raise RuntimeError(f"a CPU kernel needs a workspace of {lacking} bytes, and has less")


_kernel = _Kernel()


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
    call = c.SpinCall(bfloat16_operands=dtype == torch.bfloat16)
    return CpuKernels(Queue(torch.device("cpu")), dtype).ask(Operation.SPIN, call)


class CpuKernels:
    """See `Kernels`."""

    activates_outputs = False  # it activates each row once as it is

    def __init__(self, queue: Queue, dtype: torch.dtype) -> None:
        self.queue, self._bfloat16 = queue, dtype == torch.bfloat16
        self._level, self._threads = LEVELS.index(current_level()), torch.get_num_threads()
        self.cache_bytes: int | None = self._threads * _CACHE_PER_THREAD
        self.settings: Hashable = (self._level, self._threads, self.cache_bytes)
        self._bare = self._host = self._host_with(0, 0)
        self._workspace_bytes = 0

    def _host_with(self, workspace: Tensor | int, size: int) -> list[Any]:
        host = c.Host(workspace, size, self._threads, upcoming=c.NO_MATRIX, upcoming_rows=0)
        return c.words(host, [])

    def _run(self, operation: int, call: tuple[Any, ...]) -> None:
        words = c.words(call, [])
        asked = array("q", self._bare + [word if isinstance(word, int) else 1 for word in words])
        needed = _library().dk_workspace_bytes(self._level, operation, asked.tobytes())
        if needed > self._workspace_bytes:  # the layers of a block need more and more
            self._workspace_bytes = size = needed + needed // 4
            self._host = self._host_with(self.queue.empty([size], torch.uint8), size)
        self.queue.launch(_kernel, self._level, operation, *self._host, *words)

    def ask(self, operation: int, call: tuple[Any, ...]) -> int:
        """Makes a call at once, with no workspace, and returns its result. It may follow no symbol."""
        words = self._bare + [
            w if isinstance(w, int) else w.data_ptr() or 1 for w in c.words(call, [])
        ]
        return int(_library().dk_run(_packed([([self._level, operation, *words], [])]), 1, 0))

    def prepare(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return weights

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        source = c.features(self.queue, features, features.dtype)
        self._run(Operation.APPEND, c.AppendCall(source, c.matrix(out), moments or c.NO_MOMENTS))

    def export(self, x: Tensor, features: Tensor) -> None:
        target = c.features(self.queue, features, features.dtype)
        self._run(Operation.EXPORT, c.ExportCall(c.matrix(x), target))

    def moments(self, x: Tensor, out: Moments) -> None:
        source = c.features(self.queue, as_features(x, Grid(1, (len(x),))), x.dtype)
        self._run(Operation.APPEND, c.AppendCall(source, c.matrix(x)._replace(data=0), out))

    def _operands(self, x: Tensor | None, norm: Norm | None, conv: Conv) -> dict[str, Any]:
        """Without `x`, those of a pointwise convolution over an image's windows."""
        source, weight = c.matrix(x), c.weight(conv)
        if x is None:
            source = source._replace(columns=conv.weight.numel() // len(conv.weight))
            weight = weight._replace(channels_last=False, side=(1, 1, 1))
        return {
            "bfloat16_operands": self._bfloat16, "x": source, "norm": c.norm(norm), "weight": weight,
            "grid": c.grid(conv.grid), "after_bottleneck": conv.after_bottleneck,
        }  # fmt: skip

    def conv(
        self, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor, moments: Moments | None,
        then: Norm | None = None,
    ) -> None:  # fmt: skip
        assert then is None
        self._convolve(None, x, norm, conv, out, moments)

    def _convolve(
        self, image: Tensor | None, x: Tensor | None, norm: Norm | None, conv: Conv, out: Tensor,
        moments: Moments | None,
    ) -> None:  # fmt: skip
        operation = Operation.CONV if image is None else Operation.ENTER

        def call(purpose: Purpose, packed: Tensor | None, norm: Norm | None, conv: Conv) -> Any:
            own = c.ConvCall(
                **self._operands(x, norm, conv), out=c.matrix(out), moments=moments or c.NO_MOMENTS,
                packed=c.Packed(packed, 0 if packed is None else len(packed)), purpose=purpose,
            )  # fmt: skip
            return own if image is None else c.EnterCall(own, c.image(image, conv.window))

        def pack(queue: Queue, weight: Tensor, *vectors: Tensor) -> Tensor:
            packed = queue.empty([measure // 64 * 64], torch.uint8)
            real = norm and Norm._make([*vectors, *norm[len(vectors) :]])
            self.ask(operation, call(Purpose.PACK, packed, real, conv._replace(weight=weight)))
            return packed

        packed = None
        if self.queue.is_frozen:
            measure = self.ask(operation, call(Purpose.MEASURE_PACKED, None, norm, conv))
            key = self._level, self._bfloat16, measure, norm and norm.eps
            packed = self.queue.constant(key, pack, conv.weight, *(norm[:4] if norm else ()))
        self._run(operation, call(Purpose.CONVOLVE, packed, norm, conv))

    def conv_backward(
        self, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient, sink: Sink,
        dweight: Tensor | None,
    ) -> None:  # fmt: skip
        operands = self._operands(x, norm, conv)
        call = c.ConvBackwardCall(**operands, dy=c.gradient(dy), sink=c.sink(sink), dweight=dweight)
        self._run(Operation.CONV_BACKWARD, call)

    def enter(self, image: Tensor, conv: Conv, out: Tensor, moments: Moments | None) -> None:
        self._convolve(image, None, None, conv, out, moments)

    def enter_backward(self, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor) -> None:
        operands = self._operands(None, None, conv)
        call = c.ConvBackwardCall(**operands, dy=c.gradient(dy), sink=c.NO_SINK, dweight=dweight)
        self._run(Operation.ENTER_BACKWARD, c.EnterCall(call, c.image(image, conv.window)))

    def pool(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, out: Tensor, argmax: Tensor | None
    ) -> None:
        self._run(Operation.POOL, _pooling(x, norm, grid, window, out, argmax))

    def pool_backward(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, dy: Tensor, argmax: Tensor | None,
        sink: Sink,
    ) -> None:  # fmt: skip
        forward = _pooling(x, norm, grid, window, dy, argmax)
        self._run(Operation.POOL_BACKWARD, c.BackwardCall(forward, c.sink(sink)))

    def activate(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        call = c.ActivateCall(len(x), c.matrix(x), c.norm(norm), c.matrix(out))
        self._run(Operation.ACTIVATE, call)

    def activate_backward(self, x: Tensor, norm: Norm | None, g: Tensor, sink: Sink) -> None:
        forward = c.ActivateCall(len(x), c.matrix(x), c.norm(norm), c.matrix(g))
        self._run(Operation.ACTIVATE_BACKWARD, c.BackwardCall(forward, c.sink(sink)))

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        self._run(Operation.SETTLE, c.SettleCall(len(out), c.gradient(gradient), c.matrix(out)))

    def finish(self) -> None:
        pass


def _pooling(
    x: Tensor, norm: Norm, grid: Grid, window: Window, pooled: Tensor, argmax: Tensor | None
) -> c.PoolCall:
    return c.PoolCall(
        c.matrix(x), c.norm(norm), c.grid(grid), c.window(window), c.matrix(pooled), argmax
    )
