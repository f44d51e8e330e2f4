"""The kernels in plain PyTorch: the specification, and the backend for every other device."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .protocol import (
    Conv,
    Gradient,
    Grid,
    Moments,
    Norm,
    Sink,
    Window,
    as_features,
    statistics_dtype,
)
from .queue import Queue


def _wide(x: Tensor) -> Tensor:
    return x.to(statistics_dtype(x.dtype))


def _rows(features: Tensor) -> Tensor:
    return features.movedim(1, -1).flatten(0, -2)


def _rstd(norm: Norm) -> Tensor:
    return (_wide(norm.var) + norm.eps).rsqrt()


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    return (x - _wide(norm.mean)).mul_(norm.gamma * _rstd(norm)).add_(norm.beta)


def _activate(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else norm.activation.forward(_normalised(x, norm))


def _settled(gradient: Gradient) -> Tensor:
    partial, values, correction = gradient
    if correction is None or values is None:
        return partial
    return (partial - correction.offset).sub_((values - correction.mean).mul_(correction.slope))


def _norm_backward(g: Tensor, x: Tensor, norm: Norm | None, sink: Sink) -> None:
    if norm is not None:
        assert sink.dbeta is not None and sink.dgamma is not None
        rstd = _rstd(norm)
        scale = norm.gamma * rstd
        g = g.to(statistics_dtype(g.dtype), copy=True)
        norm.activation.backward(g, _normalised(x, norm))
        sink.dbeta.copy_(g.sum(0))
        sink.dgamma.copy_((x - _wide(norm.mean)).mul_(g).sum(0) * rstd)
        if sink.correction is not None:
            rows = max(len(x), 1)
            sink.correction.offset.add_(scale * sink.dbeta / rows)
            sink.correction.slope.add_(scale * rstd * sink.dgamma / rows)
        g.mul_(scale)
    if sink.accumulate:
        sink.partial.add_(g)
    else:
        sink.partial.copy_(g)


def conv_geometry(window: Window) -> tuple[Any, ...]:
    """Stride, padding, dilation, transposed, output padding and groups."""
    axes = len(window.size)
    return (
        window.stride,
        window.padding,
        window.dilation or [1] * axes,
        False,
        [0] * axes,
        window.groups,
    )


def _padding(window: Window) -> list[int]:
    return [side for padding in reversed(window.padding) for side in (padding, padding)]


def _taps(padded: Tensor, window: Window, pooled: Grid) -> Iterator[Tensor]:
    """For each place in the window, the view of `padded` that the outputs find there."""
    for place in itertools.product(*map(range, window.size)):
        axes = zip(place, window.stride, pooled.sizes, strict=True)
        spans = [slice(at, at + (n - 1) * step + 1, step) for at, step, n in axes]
        yield padded[slice(None), slice(None), *spans]


def _tiles(features: Tensor, window: Window, pooled: Grid) -> Tensor:
    """A view `[N, C, n0, k0, n1, k1, ...]` of the pixels that averaging windows cover."""
    for axis, (count, side) in enumerate(zip(pooled.sizes, window.size, strict=True)):
        dim = 2 + 2 * axis
        features = features.narrow(dim, 0, count * side).unflatten(dim, (count, side))
    return features


class ReferenceKernels:
    """See `Kernels`. It computes on tensors, so a plan runs each of its calls as one step."""

    activates_outputs = True
    cache_bytes: int | None = None
    settings: Hashable = None

    def __init__(self, queue: Queue, dtype: torch.dtype) -> None:
        self.queue, self.dtype = queue, dtype

    def prepare(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return weights

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        as_features(out, Grid.of(features)).copy_(features)
        if moments is not None:
            self.moments(out, moments)

    def export(self, x: Tensor, features: Tensor) -> None:
        features.copy_(as_features(x, Grid.of(features)))

    def moments(self, x: Tensor, out: Moments) -> None:
        # The second pass makes a constant channel's mean exact.
        rough = x.mean(0, dtype=statistics_dtype(x.dtype))
        shifted = x - rough
        rest = shifted.mean(0)
        out.var.copy_(shifted.sub_(rest).square_().mean(0))
        out.mean.copy_(rough + rest)

    def _convolved(self, x: Tensor, conv: Conv) -> Tensor:
        x, weight = x.to(self.dtype), conv.weight.to(self.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return _rows(torch.convolution(x, weight, None, *conv_geometry(conv.window)))

    def conv(
        self, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor, moments: Moments | None,
        then: Norm | None = None,
    ) -> None:  # fmt: skip
        y = self._convolved(as_features(_activate(x, norm), conv.grid), conv)
        out.copy_(_activate(y, then))
        if moments is not None:
            self.moments(out, moments)

    def conv_backward(
        self, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient, sink: Sink,
        dweight: Tensor | None,
    ) -> None:  # fmt: skip
        activated = _activate(x, norm)
        g, dw, _ = torch.ops.aten.convolution_backward(
            as_features(_settled(dy).to(self.dtype), conv.grid),
            as_features(activated.to(self.dtype), conv.grid),
            conv.weight.to(self.dtype),
            None,
            *conv_geometry(conv.window),
            [True, dweight is not None, False],
        )
        if dweight is not None:
            dweight.copy_(dw)
        _norm_backward(_rows(g), x, norm, sink)

    def enter(self, image: Tensor, conv: Conv, out: Tensor, moments: Moments | None) -> None:
        out.copy_(self._convolved(image, conv))
        if moments is not None:
            self.moments(out, moments)

    def enter_backward(self, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor) -> None:
        _, found, _ = torch.ops.aten.convolution_backward(
            as_features(_settled(dy).to(self.dtype), conv.grid),
            image.to(self.dtype),
            torch.empty_like(dweight, dtype=self.dtype),
            None,
            *conv_geometry(conv.window),
            [False, True, False],
        )
        dweight.copy_(found)

    def pool(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, out: Tensor, argmax: Tensor | None
    ) -> None:
        activated = as_features(_activate(x, norm), grid)
        pooled = window.pooled(grid)
        if not window.maximum:
            tiles = _tiles(activated, window, pooled)
            as_features(out, pooled).copy_(tiles.mean(list(range(3, tiles.dim(), 2))))
            return
        taps = list(_taps(pad(activated, _padding(window), value=-math.inf), window, pooled))
        best = taps[0]
        best_place = torch.zeros_like(best, dtype=torch.uint8)
        for place, tap in enumerate(taps):
            better = (tap > best) | tap.isnan()
            best = torch.where(better, tap, best)
            best_place.masked_fill_(better, place)
        as_features(out, pooled).copy_(best)
        if argmax is not None:
            as_features(argmax, pooled).copy_(best_place)

    def pool_backward(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, dy: Tensor, argmax: Tensor | None,
        sink: Sink,
    ) -> None:  # fmt: skip
        pooled = window.pooled(grid)
        upstream = as_features(_wide(dy), pooled)
        g = as_features(torch.zeros_like(x, dtype=statistics_dtype(x.dtype)), grid)
        if argmax is None:
            tiles = _tiles(g, window, pooled)
            for dim in range(3, tiles.dim(), 2):
                upstream = upstream.unsqueeze(dim)
            tiles.copy_(upstream / math.prod(window.size))
        else:
            g = pad(g, _padding(window))
            for place, tap in enumerate(_taps(g, window, pooled)):
                tap.add_(upstream.where(as_features(argmax, pooled) == place, 0))
            g = pad(g, [-side for side in _padding(window)])
        _norm_backward(_rows(g), x, norm, sink)

    def activate(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        out.copy_(_activate(x, norm))

    def activate_backward(self, x: Tensor, norm: Norm | None, g: Tensor, sink: Sink) -> None:
        activated = _activate(x, norm)
        _norm_backward(g, x, norm, sink)
        g.copy_(activated)

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        out.copy_(_settled(gradient))

    def finish(self) -> None:
        pass
