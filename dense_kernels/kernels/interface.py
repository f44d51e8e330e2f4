"""The structs of csrc/interface.h, and the protocol's values as those.

A call's struct is without its `Host`. Moments and corrections are the protocol's own.
"""

import enum
import struct
from collections import namedtuple
from typing import Any

import torch
from torch import Tensor

from . import protocol
from .native import DTYPES
from .protocol import three_axes
from .queue import Queue


class Operation(enum.IntEnum):
    APPEND, EXPORT, CONV, CONV_BACKWARD, ENTER, ENTER_BACKWARD = range(6)
    POOL, POOL_BACKWARD, ACTIVATE, ACTIVATE_BACKWARD, SETTLE, SPIN = range(6, 12)


class Purpose(enum.IntEnum):
    CONVOLVE, MEASURE_PACKED, PACK, COUNT_BUSIEST = range(4)


Matrix = namedtuple("Matrix", "data stride columns dtype")
Features = namedtuple(
    "Features", "data dtype batch pixels batch_stride channel_stride pixel_stride"
)
Vector = namedtuple("Vector", "data dtype")
Grid = namedtuple("Grid", "batch size")
Window = namedtuple("Window", "maximum size stride padding")
Weight = namedtuple("Weight", "data dtype channels_last side dilation")
Image = namedtuple("Image", "data dtype channels size batch_stride channel_stride stride window")
Norm = namedtuple("Norm", "mean var gamma beta eps slope")
Gradient = namedtuple("Gradient", "partial values correction")
Sink = namedtuple("Sink", "partial accumulate dgamma dbeta correction")
Host = namedtuple("Host", "workspace workspace_bytes threads upcoming upcoming_rows")
Packed = namedtuple("Packed", "data bytes")
AppendCall = namedtuple("AppendCall", "features out moments")
ExportCall = namedtuple("ExportCall", "x features")
ConvCall = namedtuple(
    "ConvCall", "bfloat16_operands x norm weight grid out moments after_bottleneck packed purpose"
)
ConvBackwardCall = namedtuple(
    "ConvBackwardCall", "bfloat16_operands x norm weight grid dy sink dweight after_bottleneck"
)
EnterCall = namedtuple("EnterCall", "conv image")  # EnterBackwardCall too
PoolCall = namedtuple("PoolCall", "x norm grid window pooled argmax")
BackwardCall = namedtuple("BackwardCall", "forward sink")  # of a pool or an activation
ActivateCall = namedtuple("ActivateCall", "rows x norm out")
SettleCall = namedtuple("SettleCall", "rows gradient out")
SpinCall = namedtuple("SpinCall", "bfloat16_operands")
Copy = namedtuple("Copy", "features matrix rows_per_block")  # of csrc/cuda/layout.cuh

NO_MATRIX, NO_MOMENTS, _NO_CORRECTION = Matrix(0, 0, 0, 0), (0, 0), (0, 0, 0)
_NO_NORM = Norm._make([*[Vector(0, 0)] * 4, 0, 0])
NO_SINK = Sink(NO_MATRIX, accumulate=0, dgamma=0, dbeta=0, correction=_NO_CORRECTION)


def words(value: tuple[Any, ...], found: list[Any]) -> list[Any]:
    """Adds a struct's fields to `found`, each as an integer or a tensor."""
    for field in value:
        if isinstance(field, tuple):
            words(field, found)
        else:
            found.append(0 if field is None else field)
    return found


def matrix(x: Tensor | None) -> Matrix:
    if x is None:
        return NO_MATRIX
    return Matrix(x, stride=x.stride(0), columns=x.shape[1], dtype=DTYPES[x.dtype])


def features(queue: Queue, x: Tensor, dtype: torch.dtype) -> Features:
    """A copy, if `x` has another dtype or its pixels do not lie at one stride."""
    try:
        flat = x.view(*x.shape[:2], -1) if x.dtype == dtype else None
    except RuntimeError:
        flat = None
    if flat is None:
        flat = queue.copy(queue.empty(x.shape, dtype), x).view(*x.shape[:2], -1)
    return Features(
        flat, DTYPES[dtype], batch=len(flat), pixels=flat.shape[2],
        batch_stride=flat.stride(0), channel_stride=flat.stride(1), pixel_stride=flat.stride(2),
    )  # fmt: skip


def grid(value: protocol.Grid) -> Grid:
    return Grid(value.batch, three_axes(value.sizes))


def window(value: protocol.Window) -> Window:
    size, stride = three_axes(value.size), three_axes(value.stride)
    return Window(value.maximum, size, stride, padding=three_axes(value.padding, 0))


def weight(conv: protocol.Conv) -> Weight:
    x = conv.weight
    return Weight(
        x, DTYPES[x.dtype], channels_last=not x.is_contiguous(), side=three_axes(x.shape[2:]),
        dilation=three_axes(conv.window.dilation or ()),
    )  # fmt: skip


def image(x: Tensor, windows: protocol.Window) -> Image:
    return Image(
        x, DTYPES[x.dtype], channels=x.shape[1], size=three_axes(x.shape[2:]),
        batch_stride=x.stride(0), channel_stride=x.stride(1), stride=three_axes(x.stride()[2:], 0),
        window=window(windows),
    )  # fmt: skip


def norm(value: protocol.Norm | None) -> Norm:
    if value is None:
        return _NO_NORM
    mean, var, gamma, beta = [Vector(vector, DTYPES[vector.dtype]) for vector in value[:4]]
    eps, slope = struct.unpack("2q", struct.pack("2d", value.eps, value.activation.slope))
    return Norm(mean, var, gamma, beta, eps, slope)


def gradient(value: protocol.Gradient) -> Gradient:
    return Gradient(matrix(value.partial), matrix(value.values), value.correction or _NO_CORRECTION)


def sink(value: protocol.Sink) -> Sink:
    partial, accumulate, dgamma, dbeta, correction, _ = value
    return Sink(matrix(partial), accumulate, dgamma, dbeta, correction or _NO_CORRECTION)
