"""Reads a checkpoint file, or says why not. Only PyTorch's restricted unpickler sees its pickle."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..extras import require

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # before PyTorch 1.6
# A stand-in would disarm these too, but a file that asks for one deserves no trust.
_PROGRAMS = re.compile(
    r"(os|posix|nt|sys|subprocess|runpy|shutil)\..*|(builtins|_?io)\.(eval|exec|open|__import__)"
)


class Unread(list[Any]):
    """Takes the place of a pickled object, whose class is neither imported nor called.

    It is a list because the unpickler appends to nothing else.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _UnreadMapping:
    """The same for a class of dictionaries: the unpickler fills only its own kinds."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def could_run_code(name: str) -> str:
    return f"it holds a pickled {name}, and loading that could run code; save a state_dict"


def read_checkpoint(path: Path) -> Any:
    """The contents of a safetensors file or a `torch.save` file, on the CPU."""
    if not path.is_file():
        raise FileNotFoundError(f"no checkpoint at {path}")
    with path.open("rb") as file:
        head = file.read(40)
    try:
        if head.startswith(_ZIP_MAGIC):
            _check_archive(path)
            return _unpickle(path, verified=True)
        if _OLD_MAGIC in head:
            return _unpickle(path, verified=False)
        if head[7:9] == b"\0{":
            return _read_safetensors(path)
        raise CheckpointError(
            f"it is not a file of torch.save or safetensors, and begins {head!r}"
            if head
            else "it is empty"
        )
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error.__cause__


def _read_safetensors(path: Path) -> Any:
    safetensors = require("safetensors", "weights")
    try:
        return require("safetensors.torch", "weights").load_file(path)
    except safetensors.SafetensorError as error:
        cut = re.search("incomplete|length|EOF", str(error), re.IGNORECASE)
        cause = "it is truncated or damaged" if cut else "safetensors refuses it"
        raise CheckpointError(f"{cause} ({error})") from error


def _check_archive(path: Path) -> None:
    """`torch.load` does not look at the checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
            # `torch.serialization.set_crc32_options(False)` leaves them all zero.
            summed = any(member.CRC for member in archive.infolist())
            failed = archive.testzip() if summed and "data.pkl" in names else None
    except Exception as error:  # damaged archives raise half a dozen unrelated types
        raise CheckpointError("it is truncated or damaged") from error
    if failed:
        raise CheckpointError(f"it is damaged: the checksum of {failed} fails")
    if "data.pkl" not in names:
        raise CheckpointError("it is a zip archive, but not one of torch.save")
    if "constants.pkl" in names:
        raise CheckpointError(
            "it is a TorchScript program, and loading that could run code; save a state_dict"
        )


def _unpickle(path: Path, verified: bool) -> Any:
    """Loads again with a stand-in for each class that the unpickler stops at."""
    stand_ins: dict[str, type] = {}
    while True:
        try:
            with (
                path.open("rb") as file,
                torch.serialization.safe_globals([(cls, name) for name, cls in stand_ins.items()]),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:
            name, kind = _wanted_stand_in(error)
            if not name or (name in stand_ins and issubclass(stand_ins[name], kind)):
                raise CheckpointError(_cause(error, verified)) from error
            if _PROGRAMS.fullmatch(name):
                raise CheckpointError(could_run_code(name)) from error
            stand_ins[name] = type(name, (kind,), {"__module__": "unread"})


def _wanted_stand_in(error: Exception) -> tuple[str, type]:
    if unknown := re.search(r"GLOBAL (\S+) (was not an allowed|whose module)", str(error)):
        return unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}", Unread
    filled = re.search(r"Can only SETITEM.*<class 'unread\.(\S+)'>", str(error))
    return filled[1] if filled else "", _UnreadMapping


def _cause(error: Exception, verified: bool) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        if not verified and not isinstance(error, TypeError):
            return f"it is truncated or damaged ({error})"
        return f"PyTorch cannot load it safely ({error}); save a state_dict"
    if "call reduce" in str(error):
        return could_run_code("call of a method")
    reason = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return (
        f"PyTorch cannot load it safely ({reason or error}); "
        "save a state_dict, with the default pickle_protocol"
    )
