"""The backends, and which one a device gets."""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator

import torch

from ..errors import BackendWarning, LaunchError
from . import native, tape
from .cpu import CpuKernels
from .protocol import Kernels
from .reference import ReferenceKernels
from .shapes import ShapeKernels
from .tape import Tensors

BACKENDS = ("cpu", "triton", "reference")

_forced = os.environ.get("DENSE_KERNELS_BACKEND") or None
_verdicts: dict[tuple[torch.device, torch.dtype], tuple[str, str]] = {}


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Within this context, forward passes of every thread use the backend `name`."""
    global _forced
    _require_known(name)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def _require_known(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"expected a backend from {', '.join(BACKENDS)}, got {name!r}")


def backend_for(device: torch.device | str, dtype: torch.dtype = torch.float32) -> tuple[str, str]:
    """The backend that convolutions of `dtype` get on `device` and, if it is not the fast one, why."""
    device = torch.device(device)
    if dtype not in native.DTYPES:
        return "reference", f"only it computes in {dtype}"
    if _forced is not None:
        _require_known(_forced)
        return _forced, "it was asked for"
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if (verdict := _verdicts.get((device, dtype))) is not None:
        return verdict
    if device.type == "cpu":
        name, fault = "cpu", native.library("cpu").fault
    elif device.type != "cuda":
        return "reference", f"there are no kernels for {device.type}"
    elif torch.cuda.is_current_stream_capturing():
        return "reference", "the kernels cannot be tested during graph capture; warm up first"
    else:
        from .gpu.vetting import find_fault

        name, fault = "triton", find_fault(device, dtype)
    if fault:
        _demote(device, dtype, fault)
    return _verdicts.setdefault((device, dtype), (name, ""))


def _demote(device: torch.device, dtype: torch.dtype, fault: str) -> None:
    _verdicts[device, dtype] = ("reference", fault)
    message = f"{device} uses the slower reference backend for {dtype}: {fault}"
    warnings.warn(message, BackendWarning, stacklevel=3)


def choose(device: torch.device, dtype: torch.dtype) -> str:
    return backend_for(device, dtype)[0]


def enters(name: str) -> bool:
    return backend_class(name).enters


# What torch.compiler.assume_constant_result does, without importing the compiler.
choose._dynamo_marked_constant = enters._dynamo_marked_constant = True  # type: ignore[attr-defined]


def backend_class(name: str) -> type[Kernels]:
    if name == "triton":
        from .gpu.launch import TritonKernels

        return TritonKernels
    if name == "cpu":
        return CpuKernels
    return ShapeKernels if name == "shapes" else ReferenceKernels


def run(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    work: Callable[[Kernels], Tensors],
    plan: Hashable | None = None,
    tensors: Tensors = (),
) -> Tensors:
    """Runs one pass with the backend's kernels, and their device current.

    With a `plan`, the pass may be played back from a tape; see `tape.run`. A pass writes only
    tensors of its own, so if a Triton kernel will not compile, the reference can start it again.
    """

    def attempt() -> Tensors:
        backend = backend_class(name)(device, dtype)
        if plan is None or backend.settings is None:
            return work(backend)
        return tape.run((plan, device, backend.settings), tensors, lambda: work(backend))

    if name != "triton":
        return attempt()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        try:
            if _forced or _verdicts.get((device, dtype), (name,))[0] == name:
                return attempt()
        except LaunchError as error:
            if _forced:
                raise
            _demote(device, dtype, f"a Triton kernel failed: {error}")
        return work(ReferenceKernels(device, dtype))
