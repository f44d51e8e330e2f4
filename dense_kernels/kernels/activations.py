"""The pointwise functions that may follow a norm or a convolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten


def _prelu_backward(g: Tensor, x: Tensor, slopes: Tensor) -> None:
    above = _aten.threshold_backward(g, x, 0, grad_input=x)  # on a CPU, `where` is far slower
    torch.addcmul(above, g.sub_(above), slopes, out=g)


# For each of PyTorch's operators: turns `g`, the gradient of its result, into that of its input `x`.
_BACKWARD: dict[str, Callable[..., object]] = {
    "relu": lambda g, x: g.masked_fill_(x <= 0, 0),
    "leaky_relu": lambda g, x, slope: _aten.leaky_relu_backward(g, x, slope, False, grad_input=g),
    "prelu": _prelu_backward,
    "elu": lambda g, x, *scales: _aten.elu_backward(g, *scales, False, x, grad_input=g),
    "gelu": lambda g, x, **form: _aten.gelu_backward(g, x, **form, grad_input=g),
    "silu": lambda g, x: _aten.silu_backward(g, x, grad_input=g),
    "mish": lambda g, x: g.copy_(_aten.mish_backward(g, x)),
    "hardswish": lambda g, x: g.copy_(_aten.hardswish_backward(g, x)),
    "hardsigmoid": lambda g, x: _aten.hardsigmoid_backward(g, x, grad_input=g),
    "hardtanh": lambda g, x, *ends: _aten.hardtanh_backward(g, x, *ends, grad_input=g),
    "softplus": lambda g, x, *shape: _aten.softplus_backward(g, x, *shape, grad_input=g),
    "sigmoid": lambda g, x: _aten.sigmoid_backward(g, x.sigmoid_(), grad_input=g),
    "tanh": lambda g, x: _aten.tanh_backward(g, x.tanh_(), grad_input=g),
}


class Activation(NamedTuple):
    """One of PyTorch's operators. The second axis of its input has the channels."""

    name: str
    arguments: tuple[float, ...] = ()
    weight: Tensor | None = None  # PReLU's slopes

    @property
    def slope(self) -> float | None:
        """Below zero, for those that our kernels have."""
        if self.name == "leaky_relu":
            return self.arguments[0]
        return 0.0 if self.name == "relu" else None

    def _operator(self, dtype: torch.dtype) -> tuple[str, tuple[Any, ...], dict[str, str]]:
        name, _, form = self.name.partition(".")
        arguments = self.arguments if self.weight is None else (self.weight.to(dtype),)
        return name, arguments, {"approximate": form} if form else {}

    def forward(self, x: Tensor) -> Tensor:
        name, arguments, form = self._operator(x.dtype)
        y: Tensor = getattr(_aten, name)(x, *arguments, **form)
        return y

    def write(self, x: Tensor, out: Tensor) -> None:
        """`out` may be `x`."""
        name, arguments, form = self._operator(x.dtype)
        if name in ("relu", "prelu", "hardswish"):  # which have no true `out`
            out.copy_(self.forward(x))
        else:
            getattr(_aten, name).out(x, *arguments, **form, out=out)

    def backward(self, g: Tensor, x: Tensor, dweight: Tensor | None = None) -> None:
        """Turns `g` into the gradient of the matrix `x`, which it may overwrite."""
        name, arguments, form = self._operator(x.dtype)
        if dweight is not None:
            sums = x.clamp(max=0).mul_(g).sum(0, dtype=dweight.dtype)
            dweight.copy_(sums.sum_to_size(dweight.shape))
        _BACKWARD[name](g, x, *arguments, **form)


RELU, IDENTITY = Activation("relu"), Activation("leaky_relu", (1.0,))
