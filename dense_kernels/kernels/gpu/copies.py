"""Calls into csrc/cuda: the copies into and out of the buffer."""

import functools
from array import array
from typing import Any

import torch
from torch import Tensor

from .. import interface, native
from ..queue import Queue
from .cards import Card
from .tiles import ceil_div

_TILE = 32


@functools.cache
def fault(device: torch.device) -> str:
    """Why the library cannot serve `device`, or nothing."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"{device} is not an NVIDIA card"
    if (library := native.library("cuda")).handle is None:
        return library.fault
    with torch.cuda.device(device):
        error = library.handle.dk_probe(torch.cuda.current_device())
    return f"the cuda library cannot run on this driver or card: {error.decode()}" if error else ""


def run_length(card: Card, pixels: int, channels: int) -> int:
    """Rows for each block."""
    groups = ceil_div(8 * card.processors, ceil_div(channels, _TILE))
    return ceil_div(ceil_div(pixels, _TILE), groups) * _TILE


def submit(operation: int, device: torch.device, *words: int) -> None:
    handle: Any = native.library("cuda").handle
    stream = torch.cuda.current_stream(device).cuda_stream
    if error := handle.dk_copy(operation, array("q", words).tobytes(), device.index, stream):
        raise RuntimeError(f"CUDA error: {error.decode()}")


def start(operation: int, queue: Queue, card: Card, features: Tensor, matrix: Tensor) -> None:
    """Appends the features to the matrix, or exports it into them."""
    source = interface.features(queue, features, matrix.dtype)
    copy = interface.Copy(source, interface.matrix(matrix), run_length(card, *matrix.shape))
    queue.launch(submit, operation, queue.device, *interface.words(copy, []))
