"""The backends, and the one that a device gets."""

import contextlib
import os
from collections.abc import Iterator

import torch

from .. import torch_internals
from . import devices, native, routes
from .library import KINDS, LibraryKernels
from .protocol import Kernels
from .queue import Queue
from .reference import ReferenceKernels
from .routes import Route

BACKENDS = ("cpu", "triton", "library", "reference")

_forced = os.environ.get("DENSE_KERNELS_BACKEND") or None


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


def _named(name: str, device: torch.device) -> Route:
    if name == "library":
        return Route(devices.describe(device).name, KINDS, "it was asked for")
    return Route(name, (), "it was asked for")


def _route(device: torch.device, dtype: torch.dtype, compiling: bool = False) -> Route:
    if dtype not in native.DTYPES:
        return Route("reference", (), f"only it computes in {dtype}")
    if _forced is not None:
        _require_known(_forced)
        return _named(_forced, device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return routes.route_for(device, dtype, compiling)


def backend_for(device: torch.device | str, dtype: torch.dtype = torch.float32) -> tuple[str, str]:
    """The backend that convolutions of `dtype` get on `device` and, unless all are fused, why.

    It is "stock" where the stock modules run.
    """
    route = _route(torch.device(device), dtype)
    return route.name, route.reason


def choose(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """`backend_for`, as `torch.compile` can trace it."""
    return _constant_choice(device, dtype, torch.compiler.is_compiling())


@torch_internals.constant_when_compiled
def _constant_choice(device: torch.device, dtype: torch.dtype, compiling: bool) -> tuple[str, str]:
    route = _route(device, dtype, compiling)
    return route.name, route.reason


def is_forced() -> bool:
    """Whether a backend was asked for, so that a kernel's failure is an error."""
    return _forced is not None


def backend(name: str, queue: Queue, dtype: torch.dtype) -> Kernels:
    """The kernels for one pass."""
    if name in ("reference", "stock"):
        return ReferenceKernels(queue, dtype)
    if (route := _route(queue.device, dtype)).name != name:  # as in backward, after `use_backend`
        route = _named(name, queue.device)
    description = devices.describe(queue.device)
    if route.backend != description.name:
        raise RuntimeError(f"the {name} backend cannot run on {queue.device}")
    return LibraryKernels(description.kernels(queue, dtype), dtype, route.library, is_forced())
