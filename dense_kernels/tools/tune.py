"""Races a device's routes again, and says how each kind of convolution fared."""

import math
import warnings

import torch

from ..errors import BackendWarning
from ..kernels import routes
from .precision import PRECISIONS


def run(device: torch.device, precision: str) -> tuple[str, list[tuple[str, ...]]]:
    """The verdict in a line, and a row for each kind that was timed."""
    dtype, label = PRECISIONS[precision].compute, f"{device}, {precision}"
    with warnings.catch_warnings(action="ignore", category=BackendWarning):
        if fault := routes.fault_of(device, dtype):
            return f"{label}: the stock modules run, because {fault}", []
    route, times = routes.tune(device, dtype)
    rows = [
        (
            kind,
            *[
                "none" if math.inf in halves else f"{min(halves) * 1e3:.3f}"
                for halves in candidates
            ],
            "library" if kind in route.library else "fused",
        )
        for kind, candidates in times.items()
    ]
    return f"{label}: {route.name}", rows
