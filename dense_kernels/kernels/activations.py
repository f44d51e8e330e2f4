"""The pointwise functions that may follow a norm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten
# For each of PyTorch's operators: the gradient, from that of its result, its input and its arguments.
_BACKWARD: dict[str, Callable[..., Tensor]] = {
    "identity": lambda g, x: g,
    "relu": lambda g, x: g.masked_fill(x <= 0, 0),
    "leaky_relu": lambda g, x, slope: _aten.leaky_relu_backward(g, x, slope, False),
    "elu": lambda g, x, alpha: _aten.elu_backward(g, alpha, 1, 1, False, x),
    "gelu": lambda g, x: _aten.gelu_backward(g, x),
    "silu": lambda g, x: _aten.silu_backward(g, x),
    "mish": lambda g, x: _aten.mish_backward(g, x),
    "hardswish": lambda g, x: _aten.hardswish_backward(g, x),
}


class Activation(NamedTuple):
    name: str
    arguments: tuple[float, ...] = ()

    def forward(self, x: Tensor, in_place: bool = False) -> Tensor:
        if self.name == "identity":
            return x
        operator: Any = getattr(_aten, self.name + "_" * in_place)
        y: Tensor = operator(x, *self.arguments)
        return y

    def backward(self, g: Tensor, x: Tensor) -> Tensor:
        return _BACKWARD[self.name](g, x, *self.arguments)


# Our convolutions and pools take the first, and `activate` and its backward take both.
RELU, IDENTITY = Activation("relu"), Activation("identity")
