"""Which kernels a device gets: a fixed rule, and then what its own race shows."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..errors import BackendWarning
from . import devices, locks, race, trial, verdicts
from .library import KINDS, LibraryKernels
from .protocol import Kernels
from .queue import Queue


class Route(NamedTuple):
    backend: str  # whose small kernels run, or "stock" if there are none
    library: tuple[str, ...] = ()  # the kinds of convolution that are not fused
    reason: str = ""

    @property
    def name(self) -> str:
        return "library" if self.library == KINDS else self.backend


_faults: dict[tuple[torch.device, torch.dtype], str] = {}
_routes: dict[Hashable, Route] = {}


def route_for(device: torch.device, dtype: torch.dtype, compiling: bool = False) -> Route:
    own = devices.describe(device)
    setting = device, dtype, own.variant(dtype)
    deterministic = torch.are_deterministic_algorithms_enabled()
    if not deterministic and (route := _routes.get(setting)) is not None:
        return route
    capturing = devices.is_capturing(device)
    if capturing and (device, dtype) not in _faults:
        return Route(
            "stock", (), "the kernels cannot be tested during graph capture; warm up first"
        )
    with locks.first_use:
        if fault := fault_of(device, dtype):
            return Route("stock", (), fault)
        if deterministic:
            return by_rule(device, dtype)
        if setting not in _routes:
            if (kinds := verdicts.load(own.identity(dtype))) is not None:
                _routes[setting] = _measured(device, kinds)
            elif compiling or capturing:
                return by_rule(device, dtype)
            else:
                try:
                    tune(device, dtype)
                except torch.OutOfMemoryError:  # the model itself may still fit
                    _routes[setting] = by_rule(device, dtype)
        return _routes[setting]


def fault_of(device: torch.device, dtype: torch.dtype) -> str:
    """Why none of our kernels can serve `device`, or nothing."""
    if (device, dtype) not in _faults:
        withdraw(device, dtype, devices.describe(device).fault(dtype))
    return _faults[device, dtype]


def withdraw(device: torch.device, dtype: torch.dtype, fault: str) -> None:
    _faults[device, dtype] = fault
    if fault:
        _routes.clear()
        message = f"the stock modules run on {device} in {dtype}, because {fault}"
        warnings.warn(message, BackendWarning, stacklevel=2)


def by_rule(device: torch.device, dtype: torch.dtype) -> Route:
    own = devices.describe(device)
    reason = own.why_library(dtype)
    return Route(own.name, KINDS if reason else (), reason)


def _measured(device: torch.device, kinds: tuple[str, ...]) -> Route:
    if kinds == KINDS:
        reason = "the library's convolutions suit this machine better"
    else:
        reason = f"the library's convolutions serve {', '.join(kinds)}" if kinds else ""
    return Route(devices.describe(device).name, kinds, reason)


def tune(device: torch.device, dtype: torch.dtype) -> tuple[Route, dict[str, race.Times]]:
    """Races the candidates that agree with the reference, and keeps the verdict."""
    own = devices.describe(device)

    def library(queue: Queue, dtype: torch.dtype) -> Kernels:
        return LibraryKernels(own.kernels(queue, dtype), dtype, KINDS)

    with locks.first_use, devices.current(device):
        kinds, times = by_rule(device, dtype).library, {}
        if not own.can_fuse():
            kinds = KINDS
        elif trial.faults_of(library, device, dtype):
            kinds = ()
        elif not own.checks_itself and trial.faults_of(own.kernels, device, dtype):
            kinds = KINDS
        else:
            times = race.race(own.kernels, device, dtype)
            kinds = tuple(kind for kind in KINDS if times[kind].prefers_library(kind in kinds))
        verdicts.save(own.identity(dtype), kinds)
        route = _routes[device, dtype, own.variant(dtype)] = _measured(device, kinds)
    return route, times
