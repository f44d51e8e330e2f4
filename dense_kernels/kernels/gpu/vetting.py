"""Keeps Triton kernels that fail on a card from stopping training or corrupting it."""

import importlib.util

import torch

from ..protocol import Kernels
from ..trial import TRIALS, disagreements


def find_fault(device: torch.device, dtype: torch.dtype) -> str:
    """Why the Triton backend must not serve `device` in `dtype`, or nothing."""
    if torch.version.cuda is None:
        return "the kernels are written for NVIDIA cards"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"Triton needs compute capability 8.0, and this card has {capability[0]}.{capability[1]}"
    with torch.cuda.device(device):
        return trial_fault(device, dtype)


def trial_fault(device: torch.device, dtype: torch.dtype) -> str:
    """Compares the kernels with the reference, on the tiles for large inputs and for small ones."""
    try:
        from .launch import TritonKernels

        def with_large_tiles(device: torch.device, dtype: torch.dtype) -> Kernels:
            kernels = TritonKernels(device, dtype)
            kernels.card = kernels.card._replace(processors=1)
            return kernels

        for trial in TRIALS:
            for backend in (with_large_tiles, TritonKernels):
                if faults := disagreements(backend, device, dtype, trial):
                    return f"a Triton kernel disagrees with the reference in: {', '.join(faults)}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail in many types
        return f"a Triton kernel failed: {str(error).strip()[-300:]}"
    return ""
