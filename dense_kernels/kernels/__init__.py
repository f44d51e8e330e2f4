"""The backends, and running a pass on the one that a device gets."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator

import torch

from ..errors import LaunchError
from . import devices, native, routes, tape
from .library import KINDS, LibraryKernels
from .protocol import Kernels
from .reference import ReferenceKernels
from .routes import Route
from .shapes import ShapeKernels
from .tape import Tensors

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


def _constant_choice(device: torch.device, dtype: torch.dtype, compiling: bool) -> tuple[str, str]:
    route = _route(device, dtype, compiling)
    return route.name, route.reason


# What torch.compiler.assume_constant_result does, without importing the compiler.
_constant_choice._dynamo_marked_constant = True  # type: ignore[attr-defined]


def backend(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    """The kernels for one pass."""
    if name in ("shapes", "reference", "stock"):
        return (ShapeKernels if name == "shapes" else ReferenceKernels)(device, dtype)
    if (route := _route(device, dtype)).name != name:  # as in backward, after `use_backend`
        route = _named(name, device)
    description = devices.describe(device)
    if route.backend != description.name:
        raise RuntimeError(f"the {name} backend cannot run on {device}")
    own = description.kernels(device, dtype)
    return LibraryKernels(own, dtype, route.library, strict=_forced is not None)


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
    tensors of its own, so if a small kernel will not compile, the reference can start it again.
    """
    if name == "shapes":
        return work(backend(name, device, dtype))
    with devices.current(device):
        kernels = backend(name, device, dtype)
        try:
            if plan is None or kernels.settings is None:
                return work(kernels)
            return tape.run((plan, device, kernels.settings), tensors, lambda: work(kernels))
        except LaunchError as error:
            if _forced:
                raise
            routes.withdraw(device, dtype, f"a Triton kernel failed: {error}")
        return work(ReferenceKernels(device, dtype))
