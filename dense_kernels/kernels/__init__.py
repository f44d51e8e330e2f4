"""The backends, and which one a device gets."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from ..errors import BackendWarning
from . import native
from .cpu import CpuKernels
from .protocol import Kernels
from .reference import ReferenceKernels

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
    if dtype == torch.float64:
        return "reference", "only it computes in float64"
    if _forced is not None:
        _require_known(_forced)
        return _forced, "it was asked for"
    if (verdict := _verdicts.get((device, dtype))) is not None:
        return verdict
    if device.type == "cpu":
        name, fault = "cpu", native.library("cpu").fault
    elif device.type != "cuda":
        return "reference", f"there are no kernels for {device.type}"
    elif torch.cuda.is_current_stream_capturing():
        return "reference", "the kernels cannot be tested during graph capture; warm up first"
    else:
        from .gpu.trial import find_fault

        name, fault = "triton", find_fault(device, dtype)
    verdict = _verdicts[device, dtype] = ("reference", fault) if fault else (name, "")
    if fault:
        message = f"{device} uses the slower reference backend for {dtype}: {fault}"
        warnings.warn(message, BackendWarning, stacklevel=2)
    return verdict


def choose(device: torch.device, dtype: torch.dtype) -> str:
    return backend_for(device, dtype)[0]


# What torch.compiler.assume_constant_result does, without importing the compiler.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def session(name: str, device: torch.device, dtype: torch.dtype) -> Iterator[Kernels]:
    """The kernels for one pass, with their device current."""
    backend: type[Kernels]
    if name == "triton":
        from .gpu.launch import TritonKernels

        backend = TritonKernels
    else:
        backend = CpuKernels if name == "cpu" else ReferenceKernels
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        yield backend(device, dtype)
