"""What the choice of a route needs to know about each kind of device."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Hashable
from typing import Any

import torch

from . import cpu, native, trial
from .gpu import cards
from .protocol import Kernels
from .queue import Queue
from .reference import ReferenceKernels
from .verdicts import Key


class Device:
    """One that we have no kernels for."""

    name = "reference"  # that of its own backend
    checks_itself = False  # each fused kernel is compared with the reference before its first use

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def kernels(self, queue: Queue, dtype: torch.dtype) -> Kernels:
        return ReferenceKernels(queue, dtype)

    def fault(self, dtype: torch.dtype) -> str:
        """Why not even its small kernels can run, or nothing."""
        return f"there are no kernels for {self.device.type}"

    def can_fuse(self) -> bool:
        return True

    def why_library(self, dtype: torch.dtype) -> str:
        """The fixed rule: why to start from the library's convolutions, or nothing."""
        return ""

    def variant(self, dtype: torch.dtype) -> Hashable:
        """The settings that may change the verdict within a process."""
        return None

    def identity(self, dtype: torch.dtype) -> Key:
        """All that a verdict depends on."""
        return {"torch": torch.__version__, "dtype": str(dtype), "variant": self.variant(dtype)}


class Cpu(Device):
    name = "cpu"

    def kernels(self, queue: Queue, dtype: torch.dtype) -> Kernels:
        return cpu.CpuKernels(queue, dtype)

    def fault(self, dtype: torch.dtype) -> str:
        return cpu.fault()

    def why_library(self, dtype: torch.dtype) -> str:
        return "this chip has matrix units, which oneDNN uses" * cpu.has_matrix_units(dtype)

    def variant(self, dtype: torch.dtype) -> Hashable:
        return cpu.current_level()

    def identity(self, dtype: torch.dtype) -> Key:
        return {
            **super().identity(dtype),
            "chip": dict(torch.cpu.get_capabilities()),
            "onednn": [torch.backends.mkldnn.enabled, os.environ.get("ONEDNN_MAX_CPU_ISA")],
            "kernels": native.source_hash_of("cpu"),
        }


class Gpu(Device):
    name = "triton"
    checks_itself = True

    def kernels(self, queue: Queue, dtype: torch.dtype) -> Kernels:
        from .gpu.backend import TritonKernels

        return TritonKernels(queue, dtype)

    def fault(self, dtype: torch.dtype) -> str:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        try:
            with current(self.device):
                faults = trial.disagreements(self.kernels, self.device, dtype, trial.SMALL_KERNELS)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many types
            return f"a Triton kernel failed: {str(error).strip()[-300:]}"
        return f"Triton disagrees with the reference in: {', '.join(faults)}" if faults else ""

    def can_fuse(self) -> bool:
        return cards.card_of(self.device).capability >= 80

    def why_library(self, dtype: torch.dtype) -> str:
        if not self.can_fuse():
            return "the fused kernels need an NVIDIA card of compute capability 8.0 or later"
        if dtype == torch.float32 and not cards.allows_tf32():
            return "without TF32 the fused kernels have no tensor cores"
        return ""

    def variant(self, dtype: torch.dtype) -> Hashable:
        return dtype == torch.float32 and cards.allows_tf32()

    def identity(self, dtype: torch.dtype) -> Key:
        return {
            **super().identity(dtype),
            "card": cards.card_of(self.device),
            "triton": importlib.import_module("triton").__version__,
            "cudnn": [torch.backends.cudnn.enabled, torch.backends.cudnn.version()],
        }


@functools.cache
def describe(device: torch.device) -> Device:
    return {"cpu": Cpu, "cuda": Gpu}.get(device.type, Device)(device)


def current(device: torch.device) -> Any:
    """A context within which kernels launch on `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
