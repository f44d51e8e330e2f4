"""Calls into csrc/cuda: the copies into and out of the buffer."""

import ctypes
import functools
import struct
from typing import Any

import torch
from torch import Tensor

from .. import native, tape
from .cards import Card
from .tiles import ceil_div

_TILE = 32
_COPY = struct.Struct("12q")


@functools.cache
def _library() -> Any:
    if (handle := native.library("cuda").handle) is not None:
        handle.dk_probe.restype = handle.dk_copy.restype = ctypes.c_char_p
        handle.dk_copy.argtypes = (ctypes.c_int64, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
    return handle


@functools.cache
def fault(device: torch.device) -> str:
    """Why the library cannot serve `device`, or nothing."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"{device} is not an NVIDIA card"
    if _library() is None:
        return native.library("cuda").fault
    with torch.cuda.device(device):
        error = _library().dk_probe(torch.cuda.current_device())
    return f"the cuda library cannot run on this driver or card: {error.decode()}" if error else ""


def available(device: torch.device) -> bool:
    return not fault(device)


def run_length(card: Card, pixels: int, channels: int) -> int:
    """Rows for each block."""
    groups = ceil_div(8 * card.processors, ceil_div(channels, _TILE))
    return ceil_div(ceil_div(pixels, _TILE), groups) * _TILE


def submit(operation: int, device: torch.device, *fields: int) -> None:
    """Every launch passes through here."""
    stream = torch.cuda.current_stream(device).cuda_stream
    if error := _library().dk_copy(operation, _COPY.pack(*fields), device.index, stream):
        raise RuntimeError(f"CUDA error: {error.decode()}")


def append(features: Tensor, out: Tensor, run: int) -> None:
    fields = *native.features(features.to(out.dtype).flatten(2)), *native.matrix(out)
    tape.call(submit, native.APPEND, out.device, *fields, run)


def export(x: Tensor, features: Tensor, run: int) -> None:
    fields = *native.features(features.flatten(2)), *native.matrix(x)
    tape.call(submit, native.EXPORT, x.device, *fields, run)
