"""Finds and vets the libraries built from csrc/, and flattens values into their structs."""

import ctypes
import functools
import importlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .sources import source_hash

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
APPEND, EXPORT, CONV, CONV_BACKWARD, ENTER, ENTER_BACKWARD = range(6)
POOL, POOL_BACKWARD, ACTIVATE, ACTIVATE_BACKWARD, SETTLE, SPIN = range(6, 12)

_REBUILD = "reinstall dense-kernels, with `pip install -e .` in a checkout"


class Library(NamedTuple):
    handle: ctypes.CDLL | None
    fault: str = ""


@functools.cache
def library(name: str) -> Library:
    """The "cpu" or the "cuda" library, or why it cannot be used."""
    try:
        record = importlib.import_module("_dense_kernels_build")
    except ModuleNotFoundError:
        return Library(None, f"the native libraries were never built; {_REBUILD}")
    if name in record.OMITTED:
        return Library(None, f"the build left the {name} library out: {record.OMITTED[name]}")
    try:
        handle = ctypes.CDLL(str(Path(str(record.__file__)).with_name(f"_dense_kernels_{name}.so")))
        handle.dk_source_hash.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        return Library(None, f"the {name} library will not load: {error}")
    if handle.dk_source_hash().decode() != (source_hash() or record.SOURCE_HASH):
        return Library(None, f"the {name} library was built from other sources; {_REBUILD}")
    return Library(handle)


def source_hash_of(name: str) -> str:
    handle = library(name).handle
    return "" if handle is None else str(handle.dk_source_hash().decode())


def matrix(x: Tensor) -> tuple[object, ...]:
    return x, x.stride(0), x.shape[1], DTYPES[x.dtype]


def features(flat: Tensor) -> tuple[object, ...]:
    """`flat` is `[batch, channels, pixels]`."""
    return flat, DTYPES[flat.dtype], flat.shape[0], flat.shape[2], *flat.stride()


def optional(tensor: Tensor | None) -> object:
    return 0 if tensor is None else tensor
