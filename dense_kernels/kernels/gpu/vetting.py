"""Compares each convolution's binaries with the reference, before a process first relies on them.

The comparison is a miniature of the call that needs them: the same channels, dtypes, alignments
and tiles on a few small images, with a trial's exact values.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import LaunchError, NoKernelError
from .. import devices, locks, trial
from ..protocol import Conv, Grid, Norm, Window, channels_last
from ..queue import Queue
from ..reference import ReferenceKernels
from .convolutions import Launches, Scale
from .pairs import Call
from .workspace import Workspace

# More rows than two programs take in two tiles, and more columns than a walk's strip; all ragged.
_GRIDS = {1: Grid(3, (187,)), 2: Grid(5, (5, 27)), 3: Grid(2, (3, 4, 23))}

faults: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # of each binary so far


def require_right(
    launches: Launches,
    space: Workspace,
    planner: Callable[..., Launches],
    scale: Scale,
    args: Sequence[Any],
) -> None:
    binaries = [launch.binary for launch in launches.each]
    if not all(binary in faults for binary in binaries):
        if devices.is_capturing(space.queue.device):
            raise NoKernelError("it cannot be tested during graph capture")
        with locks.first_use, torch.no_grad():
            if new := [binary for binary in binaries if binary not in faults]:
                faults.update(dict.fromkeys(new, fault_of(binaries, space, planner, scale, args)))
    for binary in binaries:
        if fault := faults[binary]:
            raise LaunchError(fault)


class _Miniature(trial.Values):
    """Copies a call's arguments, on a small grid and with exact values. `wide` is for the reference."""

    def __init__(self, device: torch.device, grid: Grid, wide: bool) -> None:
        super().__init__(device, torch.float64 if wide else torch.float32)
        self.grid, self.is_wide = grid, wide

    def like(self, value: Any, name: str) -> Any:
        if isinstance(value, Grid):
            return self.grid
        if isinstance(value, Norm):
            exact = self.norm(len(value.mean), value.activation)
            return Norm._make([*map(self.placed, exact[:4], value[:4], [name] * 4), *exact[4:]])
        if isinstance(value, tuple) and not isinstance(value, Window):
            fields = value._asdict().items()  # type: ignore[attr-defined]
            return type(value)(*[self.like(item, f"{name} {field}") for field, item in fields])
        if not hasattr(value, "shape"):  # as tensors and a plan's symbols have
            return value
        if value.dim() > 2:
            drawn = self.draw(*value.shape, most=1, dtype=self.dtype_for(value))
            self.results[name] = drawn if value.is_contiguous() else channels_last(drawn)
            return self.results[name]
        rows = [self.grid.pixels] * (value.dim() - 1)
        return self.placed(self.draw(*rows, value.shape[-1], most=1), value, name)

    def dtype_for(self, like: Tensor) -> torch.dtype:
        return torch.float64 if self.is_wide else like.dtype

    def placed(self, values: Tensor, like: Tensor, name: str) -> Tensor:
        """`values` among NaN, aligned as `like` is."""
        columns, offset = like.shape[-1], like.data_ptr() % 16 // like.itemsize
        stride = columns // 8 * 8 + 24 + like.stride(0) % 8 * (like.dim() - 1)
        whole = values.new_full(
            (values.numel() // columns + 16, stride), math.nan, dtype=self.dtype_for(like)
        )
        self.results[name] = whole
        return whole[8:-8, offset : offset + columns].copy_(values).view(values.shape)

    def arguments(self, planner: Callable[..., Launches], args: Sequence[Any]) -> dict[str, Any]:
        given = dict(zip(list(inspect.signature(planner).parameters)[2:], args, strict=True))
        if (image := given.get("image")) is not None:
            axes = zip(self.grid.sizes, *given["conv"].window[1:4], strict=True)
            sizes = [max((n - 1) * step + side - 2 * pad, 1) for n, side, step, pad in axes]
            self.grid = given["conv"].window.pooled(Grid(self.grid.batch, tuple(sizes)))
            shape = self.grid.batch, image.shape[1], *sizes
            given["image"] = torch.empty(shape, dtype=image.dtype, device="meta")
        found = {name: self.like(value, name) for name, value in given.items()}
        if (sink := found.get("sink")) and not sink.accumulate:  # its padding may be overwritten
            self.results["sink partial"] = sink.partial
        if (call := found.get("call")) is not None:
            waiting = found["waiting"]
            sink = call.sink._replace(dgamma=waiting.sink.dgamma, dbeta=waiting.sink.dbeta)
            found["waiting"] = waiting._replace(x=call.x, sink=sink)
        return found


class _Reference(ReferenceKernels):
    """It has a method for each planner."""

    def conv_backward(self, *args: Any, settled_dy: Tensor | None = None, **named: Any) -> None:
        super().conv_backward(*args, **named)
        if settled_dy is not None:
            self.settle(named["dy"], settled_dy)

    def pair_backward(self, call: Call, waiting: Call) -> None:
        self.conv_backward(*waiting)
        self.conv_backward(*call)


def _packed(space: Workspace, value: Any) -> Any:
    if isinstance(value, Call):
        return value._replace(conv=_packed(space, value.conv))
    return (
        value._replace(weight=space.pack([value.weight])[0]) if isinstance(value, Conv) else value
    )


def fault_of(
    binaries: list[Any],
    space: Workspace,
    planner: Callable[..., Launches],
    scale: Scale,
    args: Sequence[Any],
) -> str:
    """What is wrong with the binaries that `planner` picks for `args`, or nothing."""
    cpu, grid = torch.device("cpu"), _GRIDS[len(scale.grid.sizes)]
    ours, exact = _Miniature(space.queue.device, grid, False), _Miniature(cpu, grid, True)
    small, reference = ours.arguments(planner, args), exact.arguments(planner, args)
    own = Workspace(Queue(space.queue.device), space.dtype)
    own.card = own.card._replace(processors=2)
    name = binaries[-1].name
    if "image" not in small:  # a first convolution packs its own
        small = {key: _packed(own, value) for key, value in small.items()}
    launches = planner(own, scale, **small)
    if [launch.binary for launch in launches.each] != binaries:
        return f"{name} cannot be tested"
    try:
        launches.start(own)
        own.finish()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"{name} failed: {error}"
    getattr(_Reference(Queue(cpu), torch.float64), planner.__name__)(**reference)
    for values, given in ((ours, small), (exact, reference)):
        if given.get("moments"):
            del values.results["moments mean"], values.results["moments var"]
            values.moments_error("moments", given["out"], given["moments"])
    wrong = ours.disagreements(exact, space.dtype, ours.grid.pixels)
    return f"{name} disagrees with the reference in: {', '.join(wrong)}" if wrong else ""
