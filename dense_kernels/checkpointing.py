"""`memory_efficient=True` for modules that run one by one."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def can_recompute() -> bool:
    return (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()  # type: ignore[no-untyped-call,attr-defined]
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def recomputed(owner: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, run again in backward instead of saving what it computes.

    The second run sees copies of `owner`'s buffers as they were before the first. It therefore
    repeats the first, and running statistics advance once.
    """
    before = [
        (module._buffers, name, buffer.clone())
        for module in owner.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]

    @contextlib.contextmanager
    def earlier_buffers() -> Iterator[None]:
        current = [store[name] for store, name, _ in before]
        for store, name, buffer in before:
            store[name] = buffer.clone()
        try:
            yield
        finally:
            for (store, name, _), kept in zip(before, current, strict=True):
                store[name] = kept

    runs = 0

    def run(*tensors: Tensor) -> Tensor:
        nonlocal runs
        runs += 1
        with earlier_buffers() if runs > 1 else contextlib.nullcontext():
            return function(*tensors)

    result: Tensor = checkpoint(run, *inputs, use_reentrant=False)
    return result
