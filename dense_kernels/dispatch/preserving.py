"""Lets a model be run without a trace of it remaining."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

Buffers = list[tuple[dict[str, Tensor | None], str, Tensor]]


def buffers_of(model: nn.Module) -> Buffers:
    """Each buffer, with the dictionary and the name under which it is kept."""
    stores = (module._buffers for module in model.modules())
    return [
        (store, name, buffer)
        for store in stores
        for name, buffer in store.items()
        if buffer is not None
    ]


@contextlib.contextmanager
def copies_in_place_of(buffers: Buffers) -> Iterator[None]:
    """Within this context, the modules hold copies of the given buffers."""
    current = [store[name] for store, name, _ in buffers]
    for store, name, buffer in buffers:
        store[name] = buffer.clone()
    try:
        yield
    finally:
        for (store, name, _), kept in zip(buffers, current, strict=True):
            store[name] = kept


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restores the model's buffers and gradients, and the random generators."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    cards = {parameter.device for parameter, _ in gradients if parameter.is_cuda}
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        with torch.random.fork_rng(cards), copies_in_place_of(buffers_of(model)):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
