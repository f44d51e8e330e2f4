"""Tells users which path each dense block takes: a record for `explain`, and a warning."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..errors import SlowPathWarning


class Decision(NamedTuple):
    module: nn.Module  # a block, or a norm outside any
    backend: str | None  # None: module by module
    reason: str


_local = threading.local()
_warned: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collects this thread's decisions instead of warning about them."""
    _local.decisions = decisions = list[Decision]()
    try:
        yield decisions
    finally:
        _local.decisions = None


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and getattr(_local, "decisions", None) is not None


def report(block: nn.Module, backend: str | None, reason: str = "", warn: bool = False) -> None:
    if torch.compiler.is_compiling():
        return
    if is_recording():
        _local.decisions.append(Decision(block, backend, reason))
    elif (
        warn and block.training and torch.is_grad_enabled() and reason not in _warned.get(block, ())
    ):
        if any(isinstance(each, LazyModuleMixin) for each in block.modules()):
            return  # its first call is slow, and the next is not
        warnings.warn(
            f"a dense block runs module by module, which is slower and takes more memory: {reason}. "
            "dense_kernels.explain(model, input) shows each block's path.",
            SlowPathWarning,
            stacklevel=2,
        )
        _warned.setdefault(block, set()).add(reason)
