"""Lists the launches of a model's step from its plans. Its tensors are never touched."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dense_kernels import torch_internals
from dense_kernels.kernels.gpu import binaries, cards, copies, vetting
from dense_kernels.kernels.protocol import channels_last, is_channels_last
from dense_kernels.plan import cache
from dense_kernels.plan.builder import Plan
from dense_kernels.plan.symbols import Symbol
from dense_kernels.tools.precision import Precision


class Launch(NamedTuple):
    name: str
    bytes: int
    arguments: dict[str, Any]  # with True for each tensor
    binary: Any = None  # of a Triton kernel, as are the next two
    programs: int = 1
    wave: int = 1


def footprint(value: object) -> int:
    """Bytes to or from device memory, which moves in sectors of 32."""
    if isinstance(value, list | tuple):
        return sum(map(footprint, value))
    if not isinstance(value, Tensor | Symbol):
        return 0
    if value.dim() == 2 and value.stride(1) == 1 and not value.is_contiguous():
        return len(value) * math.ceil(value.shape[1] * value.itemsize / 32) * 32
    return value.itemsize * math.prod(
        n for n, step in zip(value.shape, value.stride(), strict=True) if step
    )


def _triton_launch(launch: binaries.Launch, device: torch.device) -> Launch:
    """Each tensor counts once, or twice if it is read and written. Programs that share rows have
    adjacent numbers, so their repeated reads are taken to hit L2."""
    kernel, given = launch.kernel, launch.arguments
    names = [name for name in (*kernel.tables, *kernel.values) if not name.startswith("like")]
    twice = ["partials", "gradient", *["partial"] * bool(given.get("ACCUMULATE"))]
    moved = sum(footprint(given[name]) * (1 + (name in twice)) for name in names)
    arguments = {
        k: True if isinstance(v, Tensor | Symbol) else v
        for k, v in given.items()
        if k not in kernel.tables
    }
    wave = launch.wave(cards.card_of(device))
    return Launch(kernel.name, moved, arguments, launch.binary, launch.programs, wave)


def _torch_launches(name: str, args: Any, result: Any) -> list[Launch]:
    """As cuDNN and PyTorch's CUDA kernels do it: a BN in training reads its inputs twice."""
    moved, count = footprint(tree_leaves((args, result))), 1
    if name in ("copy_", "zero_", "fill_") or name.endswith("_like") or name.startswith("new_"):
        moved -= footprint(args[0])
    elif name.startswith("_foreach"):
        count = math.ceil(len(args[0]) / 64)
    elif name == "native_batch_norm" and args[5]:
        moved, count = moved + footprint(args[0]), 3
    elif name == "native_batch_norm_backward":
        moved, count = moved + footprint(args[:2]), 2
    elif name == "convolution_backward":
        count = sum(args[-1][:2])
        moved = count * footprint(args[:3])
    return [Launch(f"torch {name}", 0 if index else moved, {}) for index in range(count)]


class _TorchLaunches(TorchDispatchMode):
    """Notes each PyTorch operator that would launch a kernel, and computes only its shapes."""

    def __init__(self, launches: list[Launch], device: torch.device) -> None:
        super().__init__()
        self.launches, self.device = launches, device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if name in ("_local_scalar_dense", "nonzero", "equal"):
            raise RuntimeError(f"{name} would make the host wait for the device")
        if func.is_view or "empty" in name or name in ("_unsafe_view", "_nnpack_available"):
            return func(*args, **kwargs)
        if name.endswith("_"):
            result = None if name.startswith("_foreach") else args[0]
        else:
            meta = tree_map_only(Tensor, functools.partial(_like, device="meta"), args)
            shapes = func(*meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            if name.startswith("convolution") and is_channels_last(args[0]):  # as cuDNN keeps it
                shapes = tree_map_only(Tensor, channels_last, shapes)
            result = tree_map_only(Tensor, functools.partial(_like, device=self.device), shapes)
        self.launches += _torch_launches(name, args, result)
        return result


def _like(tensor: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@contextlib.contextmanager
def _noting(launches: list[Launch], device: torch.device, vet: bool) -> Iterator[None]:
    def really(*args: Any, fault_of: Any = vetting.fault_of) -> str:
        with _disable_current_modes():
            return str(fault_of(*args))

    def count_instead(plan: Plan) -> None:
        for instruction in plan.instructions:
            if isinstance(instruction.source, binaries.Launch):
                launch = _triton_launch(instruction.source, device)
            elif instruction.function is copies.submit:
                name = f"cuda {instruction.args[0].name.lower()}"
                launch = Launch(name, footprint(instruction.args), {})
            else:
                continue
            instruction.function = lambda *_, launch=launch: launches.append(launch)

    with (
        cache.observing(count_instead),
        mock.patch.object(vetting, "fault_of", really)
        if vet
        else mock.patch.object(vetting, "require_right", lambda *_: None),
        mock.patch.object(copies, "fault", lambda _: ""),
        mock.patch.object(torch_internals, "dispatch_modes", lambda: 0),  # or nothing would fuse
        _TorchLaunches(launches, device),
    ):
        yield


def record(
    model: nn.Module,
    shape: tuple[int, ...],
    precision: Precision,
    training: bool,
    vet: bool = False,
) -> list[Launch]:
    """Every launch of one step on a channels-last input. The model's values become garbage.

    With `vet`, each convolution's binaries are really run, in the miniatures that check them.
    """
    launches: list[Launch] = []
    model = model.to(precision.parameters).train(training)
    device = next(model.parameters()).device
    x = torch.empty(shape[0], *shape[2:], shape[1], dtype=precision.parameters, device=device)
    with _noting(launches, device, vet), torch.set_grad_enabled(training):
        with precision.autocast(device):
            y = model(x.movedim(-1, 1))
        if training:
            torch.autograd.grad(y, list(model.parameters()), torch.empty_like(y))
    return launches
