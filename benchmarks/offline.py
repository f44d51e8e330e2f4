"""Runs a model's real launch code for a card that is not there.

Triton compiles what it would for that card, and its driver's launch does nothing. Tensors are on
the CPU and never touched, so even a batch of 4096 takes no memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

import dense_kernels as dk
from dense_kernels.kernels import tape
from dense_kernels.kernels.gpu import copies, launch, tiles
from dense_kernels.tools.precision import Precision

# Compute capability: processors, and the most shared memory for one block.
CARDS = {
    80: (108, 163 << 10),
    86: (82, 99 << 10),
    90: (132, 227 << 10),
    100: (148, 227 << 10),
    120: (170, 99 << 10),
}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # with a Footprint for each tensor
    binary: Any = None  # None unless it is a Triton kernel, and was compiled


class Footprint(NamedTuple):
    bytes: int

    @staticmethod
    def of(tensor: Tensor) -> "Footprint":
        if tensor.dim() == 2 and not tensor.is_contiguous():  # memory moves in 32-byte sectors
            return Footprint(
                tensor.shape[0] * math.ceil(tensor.shape[1] * tensor.itemsize / 32) * 32
            )
        return Footprint(tensor.nbytes)


class OfflineDriver:
    def __init__(self, capability: int) -> None:
        self.capability = capability
        self.utils = self

    def get_current_device(self) -> int:
        return self.capability  # keys Triton's caches, so it must differ by target

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 1 << 30}  # the report compares, and names the kernel

    def load_binary(self, *_: object) -> tuple[int, ...]:
        return 1, 1, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return lambda *_: None


@contextlib.contextmanager
def offline_card(capability: int) -> Iterator[None]:
    """Within this context, models on the CPU make the launches that they would on that card."""
    triton.runtime.driver.set_active(OfflineDriver(capability))
    card = tiles.Card(capability, CARDS[capability][0])
    with (
        dk.use_backend("triton"),
        mock.patch.object(tiles, "card_of", lambda _: card),
        mock.patch.object(launch, "allows_tf32", lambda _: True),
        mock.patch.object(copies, "available", lambda _: True),
        mock.patch.object(copies, "submit", lambda *_: None),
    ):
        yield


class _TorchLaunches(TorchDispatchMode):
    """Notes each PyTorch operator that would launch a kernel, and computes only its shapes."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if name in ("_local_scalar_dense", "nonzero", "equal"):
            raise RuntimeError(f"{name} would make the host wait for the device")
        if func.is_view or "empty" in name or name == "_unsafe_view":
            return func(*args, **kwargs)
        if name.endswith("_"):
            result = None if name.startswith("_foreach") else args[0]
        else:
            meta = tree_map_only(Tensor, functools.partial(_like, device="meta"), args)
            shapes = func(*meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            result = tree_map_only(Tensor, functools.partial(_like, device="cpu"), shapes)
            if name == "convolution":  # cuDNN keeps the input's layout
                result = torch.empty_like(result, memory_format=torch.channels_last)
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, Tensor)]
        arguments = {str(index): Footprint(t.nbytes) for index, t in enumerate(tensors)}
        # A foreach launch takes 64 tensors or more; a convolution also changes its weight's layout.
        count = (
            math.ceil(len(args[0]) / 64)
            if name.startswith("_foreach")
            else 2
            if "convolution" in name
            else 1
        )
        self.launches += [
            Launch(f"torch {name}", (1,), arguments if i == 0 else {}) for i in range(count)
        ]
        return result


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def record(
    model: nn.Module,
    shape: tuple[int, ...],
    precision: Precision,
    training: bool,
    capability: int,
    compiled: bool = True,
) -> list[Launch]:
    """Every launch of one step on a channels-last input. The model's values become garbage."""
    launches: list[Launch] = []

    def note(kernel: Any, grid: tuple[int, ...], args: Any, constants: dict[str, Any]) -> Any:
        binary = kernel.warmup(*args, grid=grid, **constants) if compiled else None
        named = dict(zip(kernel.arg_names, args, strict=False)) | constants
        arguments = {k: Footprint.of(v) if isinstance(v, Tensor) else v for k, v in named.items()}
        launches.append(Launch(kernel.__name__, grid, arguments, binary))
        return lambda *_: None

    def note_copy(original: Callable[..., None], *args: Any) -> None:
        arguments = {str(i): Footprint.of(t) for i, t in enumerate(args) if isinstance(t, Tensor)}
        launches.append(Launch(f"cuda {original.__name__}", (1,), arguments))

    model = model.to(precision.parameters).train(training)
    model.zero_grad()
    x = torch.empty(shape, dtype=precision.parameters, memory_format=torch.channels_last)
    with (
        offline_card(capability),
        mock.patch.object(launch, "compiled", note),
        mock.patch.object(tape, "run", lambda plan, tensors, work: work()),
        mock.patch.object(copies, "append", functools.partial(note_copy, copies.append)),
        mock.patch.object(copies, "export", functools.partial(note_copy, copies.export)),
        mock.patch.object(
            torch._C, "_len_torch_dispatch_stack", lambda: 0
        ),  # or nothing would fuse
        torch.set_grad_enabled(training),
        _TorchLaunches(launches),
    ):
        with precision.autocast("cpu"):
            y = model(x)
        if training:
            torch.autograd.grad(y, list(model.parameters()), torch.empty_like(y))
    return launches
