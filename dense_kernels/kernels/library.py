"""Convolutions by cuDNN, MIOpen or oneDNN, between a device's own small kernels.

The schedule and its memory stay as they are. Only the products are the library's: the device
activates before them, and masks, sums and accumulates after them.
"""

import math
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from ..errors import BackendWarning, LaunchError, NoKernelError
from .protocol import (
    Conv,
    Gradient,
    Grid,
    Kernels,
    Moments,
    Norm,
    Sink,
    Window,
    as_features,
    channels_last,
)
from .reference import conv_geometry

KINDS = (
    "1x1 forward",
    "3x3 forward",
    "stem forward",
    "1x1 backward",
    "3x3 backward",
    "stem backward",
)


def _kind(conv: Conv, direction: str) -> str:
    return f"{'3x3' if math.prod(conv.window.size) > 1 else '1x1'} {direction}"


def _operands(window: Window, dtype: torch.dtype, *tensors: Tensor) -> tuple[Window, list[Tensor]]:
    """Channels-last tensors of `dtype`. PyTorch has that layout for two and three axes only."""
    if len(window.size) == 1:
        _, size, stride, padding, dilation, groups = window
        dilation = dilation and (1, *dilation)
        window = Window(False, (1, *size), (1, *stride), (0, *padding), dilation, groups)
        tensors = tuple(tensor.unsqueeze(2) for tensor in tensors)
    layout = torch.channels_last if len(window.size) == 2 else torch.channels_last_3d
    return window, [
        t.contiguous(memory_format=layout)
        if t.dtype == dtype
        else t.to(dtype, memory_format=layout)
        for t in tensors
    ]


def _matrix(features: Tensor) -> Tensor:
    return features.movedim(1, -1).contiguous().view(-1, features.shape[1])


def _convolution(x: Tensor, weight: Tensor, window: Window, dtype: torch.dtype) -> Tensor:
    # Also for a 1x1: a matrix product would follow other switches for TF32 than stock does.
    window, (x, weight) = _operands(window, dtype, x, weight)
    with torch.autocast(x.device.type, enabled=False):
        return _matrix(torch.convolution(x, weight, None, *conv_geometry(window)))


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, window: Window, *wanted: bool) -> Any:
    window, operands = _operands(window, dy.dtype, dy, x, weight)
    backward = torch.ops.aten.convolution_backward.default
    return backward(*operands, None, *conv_geometry(window), [*wanted, False])


def _input_gradient(dy: Tensor, weight: Tensor, window: Window) -> Tensor:
    unread = dy.new_empty(len(dy), *dy.shape[2:], weight.shape[1] * window.groups).movedim(-1, 1)
    return _matrix(_gradients(dy, unread, weight, window, True, False)[0])


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, window: Window, out: Tensor) -> None:
    out.copy_(_gradients(dy, x, weight, window, False, True)[1].view(out.shape))


class LibraryKernels:
    """See `Kernels`. All is `own`'s but the convolutions of `kinds`, and those that it declines.

    If `strict`, a kernel that fails is an error.
    """

    def __init__(
        self, own: Kernels, dtype: torch.dtype, kinds: Collection[str], strict: bool = False
    ) -> None:
        self._own, self._dtype, self._kinds, self._strict = own, dtype, kinds, strict
        self.queue = own.queue
        self.activates_outputs = own.activates_outputs or {"1x1 forward", "3x3 forward"} <= {*kinds}
        self.settings: Hashable = (own.settings, *kinds, strict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def _fused(self, kind: str, kernel: Callable[..., None], *args: object) -> bool:
        if kind in self._kinds:
            return False
        try:
            kernel(*args)
        except LaunchError as error:
            if self._strict:
                raise
            message = f"a {kind} convolution gives way to the library backend: {error}"
            warnings.warn(message, BackendWarning, stacklevel=2)
            return False
        except NoKernelError:
            return False
        return True

    def _operand(self, like: Tensor) -> Tensor:
        return self.queue.scratch("operand", like.numel(), self._dtype).view(*like.shape)

    def _is_operand(self, x: Tensor) -> bool:
        return x.is_contiguous() and x.dtype == self._dtype

    def _settled(self, dy: Gradient, grid: Grid) -> Tensor:
        settled = dy.partial
        if dy.correction is not None or not self._is_operand(settled):
            self._own.settle(dy, settled := self._operand(settled))
        return as_features(settled, grid)

    def _narrowed(self, _: object, weight: Tensor) -> Tensor:
        return channels_last(weight.to(self._dtype))

    def _convolve(
        self, x: Tensor, conv: Conv, out: Tensor, moments: Moments | None, then: Norm | None = None
    ) -> None:
        kept = self.queue.constant(self._dtype, self._narrowed, conv.weight)
        args = x, conv.weight if kept is None else kept, conv.window, self._dtype
        y = self.queue.produce(out.shape, self._dtype, _convolution, *args)
        if moments is None:
            self._own.activate(y, then, out)
        else:
            self._own.append(as_features(y, Grid(1, (len(y),))), out, moments)

    def conv(
        self, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor, moments: Moments | None,
        then: Norm | None = None,
    ) -> None:  # fmt: skip
        args = x, norm, conv, out, moments, then
        if conv.window.is_fusable and self._fused(_kind(conv, "forward"), self._own.conv, *args):
            return
        if norm is not None or not self._is_operand(x):
            self._own.activate(x, norm, x := self._operand(x))
        self._convolve(as_features(x, conv.grid), conv, out, moments, then)

    def conv_backward(
        self, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient, sink: Sink,
        dweight: Tensor | None,
    ) -> None:  # fmt: skip
        args = x, norm, conv, dy, sink, dweight
        if conv.window.is_fusable and self._fused(
            _kind(conv, "backward"), self._own.conv_backward, *args
        ):
            return
        weight, window, grid, _ = conv
        settled = self._settled(dy, grid)
        g = self.queue.produce(x.shape, self._dtype, _input_gradient, settled, weight, window)
        self._own.activate_backward(x, norm, g, sink)
        if dweight is not None:
            activated = as_features(g, grid)
            self.queue.compute(_weight_gradient, settled, activated, weight, window, dweight)

    def enter(self, image: Tensor, conv: Conv, out: Tensor, moments: Moments | None) -> None:
        if not self._fused("stem forward", self._own.enter, image, conv, out, moments):
            self._convolve(image, conv, out, moments)

    def enter_backward(self, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor) -> None:
        if not self._fused("stem backward", self._own.enter_backward, image, conv, dy, dweight):
            settled = self._settled(dy, conv.grid)
            self.queue.compute(_weight_gradient, settled, image, dweight, conv.window, dweight)
