"""Finds and vets the libraries built from csrc/."""

import ctypes
import functools
import importlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .sources import library_file, source_hash

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_INDEX, _ADDRESS, _BYTES = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p
_SIGNATURES: dict[str, dict[str, tuple[Any, ...]]] = {  # each function's result and parameters
    "cpu": {
        "dk_workspace_bytes": (_INDEX, _INDEX, _INDEX, _BYTES),
        "dk_run": (_INDEX, _BYTES, _INDEX, _ADDRESS),
        "dk_prefer_huge_pages": (None, _ADDRESS, _INDEX),
    },
    "cuda": {
        "dk_probe": (_BYTES, ctypes.c_int),
        "dk_copy": (_BYTES, _INDEX, _BYTES, ctypes.c_int, _ADDRESS),
    },
}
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
    path = Path(str(record.__file__)).with_name(library_file(name, sys.platform))
    try:
        handle = ctypes.CDLL(str(path))
        handle.dk_source_hash.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        return Library(None, f"the {name} library will not load: {error}")
    if handle.dk_source_hash().decode() != (source_hash() or record.SOURCE_HASH):
        return Library(None, f"the {name} library was built from other sources; {_REBUILD}")
    for function, (result, *parameters) in _SIGNATURES[name].items():
        getattr(handle, function).restype, getattr(handle, function).argtypes = result, parameters
    return Library(handle)


def source_hash_of(name: str) -> str:
    handle = library(name).handle
    return "" if handle is None else str(handle.dk_source_hash().decode())
