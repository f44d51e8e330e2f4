"""Norms and activations that no kernel fuses, as calls of kernels that exist.

The activated features are written to scratch, and convolved or pooled from there. Backward writes
them again, so nothing more is saved. Statistics that differ by image are `[images, channels]`
matrices in place of vectors, and the small kernels then take one image at a time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.activations import IDENTITY, Activation
from ..kernels.protocol import (
    Conv,
    Correction,
    Gradient,
    Grid,
    Kernels,
    Moments,
    Norm,
    Sink,
    Window,
)
from .scratch import Scratch


def _by_image(statistics: Norm | Moments | Correction | None) -> bool:
    return statistics is not None and statistics.mean.dim() == 2


def _is_fused(norm: Norm | None) -> bool:
    return norm is None or not (_by_image(norm) or norm.activation.slope is None)


def _own_part(norm: Norm) -> Norm:
    """What a kernel can do of it."""
    return norm._replace(activation=IDENTITY) if norm.activation.slope is None else norm


class Unfused:
    """See `Kernels`. The gradients of activations' weights go into `gradients`, by their `id`."""

    def __init__(
        self, kernels: Kernels, scratch: Scratch, images: int, dtype: torch.dtype,
        gradients: dict[int, Tensor],
    ) -> None:  # fmt: skip
        self._kernels, self._scratch, self._images = kernels, scratch, images
        self._dtype, self._gradients, self.queue = dtype, gradients, kernels.queue
        self.activates_outputs = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def _call(self, kernel: Callable[..., None], statistics: Any, *args: object) -> None:
        if not _by_image(statistics):
            return kernel(*args)
        for image in range(self._images):
            kernel(*[self._part(arg, image) for arg in args])

    def _part(self, value: Any, image: int) -> Any:
        if isinstance(value, Norm | Moments | Correction | Gradient | Sink):
            return type(value)(*[self._part(field, image) for field in value])
        if not hasattr(value, "dim") or value.dim() < 2:
            return value
        rows = len(value) // self._images  # an image has more than one pixel
        part = value.narrow(0, image * rows, rows)
        return part.view(value.shape[1]) if rows == 1 else part

    def _like(self, purpose: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows, width = x.shape
        return self._scratch.matrix(purpose, rows, width, dtype).narrow(1, 0, width)

    def _writing(self, kernel: Callable[..., None], *args: Any) -> None:
        """Calls a kernel whose last two arguments are its output and that output's moments."""
        *given, moments = args
        kernel(*given, None if _by_image(moments) else moments)
        if _by_image(moments):
            self.moments(given[-1], moments)

    def moments(self, x: Tensor, out: Moments) -> None:
        self._call(self._kernels.moments, out, x, out)

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        self._writing(self._kernels.append, features, out, moments)

    def enter(self, image: Tensor, conv: Conv, out: Tensor, moments: Moments | None) -> None:
        self._writing(self._kernels.enter, image, conv, out, moments)

    def _normalised(self, x: Tensor, norm: Norm, out: Tensor) -> Tensor:
        self._call(self._kernels.activate, norm, x, _own_part(norm), out)
        return out

    def activate(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        if norm is None:
            return self._kernels.activate(x, None, out)
        self._normalised(x, norm, out)
        if norm.activation.slope is None:
            self.queue.compute(Activation.write, norm.activation, out, out)

    def conv(
        self, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor, moments: Moments | None
    ) -> None:
        if not _is_fused(norm):
            self.activate(x, norm, x := self._like("activated", x, self._dtype))
            norm = None
        self._writing(self._kernels.conv, x, norm, conv, out, moments)

    def pool(self, x: Tensor, norm: Norm, *rest: Any) -> None:
        if not _is_fused(norm):
            self.activate(x, norm, x := self._like("activated", x, x.dtype))
            norm = self._scratch.no_norm(x.shape[1])
        self._kernels.pool(x, norm, *rest)

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        self._call(self._kernels.settle, gradient.correction, gradient, out)

    def _settled(self, dy: Gradient) -> Gradient:
        if not _by_image(dy.correction):
            return dy
        self.settle(dy, settled := self._like("settled", dy.partial, self._dtype))
        return Gradient(settled)

    def enter_backward(self, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor) -> None:
        self._kernels.enter_backward(image, conv, self._settled(dy), dweight)

    def activate_backward(
        self, x: Tensor, norm: Norm | None, g: Tensor, sink: Sink, before: Tensor | None = None
    ) -> None:
        """`before` is the activation's input, if that is at hand. `g` is left undefined."""
        if norm is not None and (activation := norm.activation).slope is None:
            if before is None:
                before = self._normalised(x, norm, self._like("before", x, g.dtype))
            dweight = None
            if activation.weight is not None:
                dweight = self.queue.empty(activation.weight.shape, self._scratch.wide)
                self._gradients[id(activation.weight)] = dweight
            self.queue.compute(Activation.backward, activation, g, before, dweight)
        self._call(self._kernels.activate_backward, norm, x, norm and _own_part(norm), g, sink)

    def conv_backward(
        self, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient, sink: Sink,
        dweight: Tensor | None,
    ) -> None:  # fmt: skip
        dy = self._settled(dy)
        if norm is None or _is_fused(norm):
            return self._kernels.conv_backward(x, norm, conv, dy, sink, dweight)
        activated, before = self._like("activated", x, self._dtype), None
        if norm.activation.slope is None:
            before = self._normalised(x, norm, self._like("before", x, self._dtype))
            self.queue.compute(Activation.write, norm.activation, before, activated)
        else:
            self._normalised(x, norm, activated)
        g = self._like("g", x, self._dtype)
        self._kernels.conv_backward(activated, None, conv, dy, Sink(g), dweight)
        self.activate_backward(x, norm, g, sink, before)

    def pool_backward(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, dy: Tensor, argmax: Tensor | None,
        sink: Sink,
    ) -> None:  # fmt: skip
        if _is_fused(norm):
            return self._kernels.pool_backward(x, norm, grid, window, dy, argmax, sink)
        g, width = self._like("g", x, x.dtype), x.shape[1]
        plain = self._scratch.no_norm(width), grid, window, dy, argmax, self._scratch.sink(g)
        self._kernels.pool_backward(x, *plain)
        self.activate_backward(x, norm, g, sink)
