"""`memory_efficient=True` for modules that run one by one."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import obstacles, sync_batch_norm
from .preserving import buffers_of, copies_in_place_of


def can_recompute(owner: nn.Module, x: Tensor) -> bool:
    """A second run of a `SyncBatchNorm` would make exchanges that other ranks do not."""
    return (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and obstacles.tensor_obstacle(x) is None
        and not sync_batch_norm.within(owner)
    )


def recomputed(owner: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, run again in backward instead of saving what it computes.

    The second run sees copies of `owner`'s buffers as they were before the first. It therefore
    repeats the first, and running statistics advance once.
    """
    before = [(store, name, buffer.clone()) for store, name, buffer in buffers_of(owner)]
    runs = 0

    def run(*tensors: Tensor) -> Tensor:
        nonlocal runs
        runs += 1
        with copies_in_place_of(before) if runs > 1 else contextlib.nullcontext():
            return function(*tensors)

    result: Tensor = checkpoint(run, *inputs, use_reentrant=False)
    return result
