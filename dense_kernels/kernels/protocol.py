"""What a backend must do, and the small values that its kernels exchange.

A *matrix* is a `[pixels, channels]` tensor with unit column stride, usually a range of columns of
a wider one. Its rows run over the batch and then the spatial axes. Every per-channel vector has
one entry for each column of the matrix that it travels with.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .activations import RELU, Activation
from .queue import Queue

_WIDEST_ROW = 2**22  # a GPU addresses the rows of one tile with 32 bits


class Grid(NamedTuple):
    """The pixels behind a matrix's rows: a batch of images with one to three axes."""

    batch: int
    sizes: tuple[int, ...]

    @staticmethod
    def of(features: Tensor) -> "Grid":
        return Grid(features.shape[0], tuple(features.shape[2:]))

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.sizes)


class Window(NamedTuple):
    """The window of a convolution or a pool. An average pool's has no padding or overlap."""

    maximum: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...] | None = None  # the last two only where a convolution keeps the size
    groups: int = 1

    @staticmethod
    def keeping_size(
        sides: Sequence[int], dilation: Sequence[int] | None = None, groups: int = 1
    ) -> "Window":
        """That of a convolution of stride 1."""
        ones = (1,) * len(sides)
        pairs = [(side, 1 if side == 1 else step) for side, step in zip(sides, dilation or ones)]  # noqa: B905
        padding, steps = [side // 2 * step for side, step in pairs], [step for _, step in pairs]
        dilated = None if tuple(steps) == ones else tuple(steps)
        return Window(False, tuple(sides), ones, tuple(padding), dilated, groups)

    @property
    def is_fusable(self) -> bool:
        """Whether our own kernels have this convolution of stride 1."""
        return self.groups == 1 and max(self.size) <= 3

    def pooled(self, grid: Grid) -> Grid:
        axes = zip(grid.sizes, self.size, self.stride, self.padding, strict=True)
        return Grid(grid.batch, tuple([(n + 2 * p - k) // s + 1 for n, k, s, p in axes]))


class Moments(NamedTuple):
    """Each channel's mean and biased variance."""

    mean: Tensor
    var: Tensor


class Norm(NamedTuple):
    """`activation((x - mean) * s + beta)`, with `s = gamma * rstd` and `rstd = (var + eps) ** -0.5`.

    Kernels take the activations that have a `slope`.
    """

    mean: Tensor
    var: Tensor
    gamma: Tensor
    beta: Tensor
    eps: float
    activation: Activation = RELU


class Conv(NamedTuple):
    """A convolution with zero padding after the activation. `grid` is its output's.

    A bottleneck already carries a convolution's rounding errors, so `after_bottleneck` the accuracy
    rule leaves room for an algorithm that rounds more.
    """

    weight: Tensor
    window: Window
    grid: Grid
    after_bottleneck: bool = False

    @staticmethod
    def keeping_size(weight: Tensor, grid: Grid, after_bottleneck: bool = False) -> "Conv":
        return Conv(weight, Window.keeping_size(weight.shape[2:]), grid, after_bottleneck)


class Correction(NamedTuple):
    """What batch statistics still owe to a gradient: `offset + (x - mean) * slope`."""

    offset: Tensor
    slope: Tensor
    mean: Tensor


class Gradient(NamedTuple):
    """The gradient of `values`: `partial`, less the correction if there is one.

    The two matrices have the same dtype and strides.
    """

    partial: Tensor
    values: Tensor | None = None
    correction: Correction | None = None


class Sink(NamedTuple):
    """Where the backward pass of a `Norm` leaves its results.

    With `g` the gradient of the activation's input and `P` the number of rows:

        dbeta = sum(g)                       dgamma = sum(g * (x - mean)) * rstd
        partial (+)= s * g
        correction.offset += s * dbeta / P   correction.slope += s * rstd * dgamma / P

    Without a `Norm`, `partial` receives the plain gradient and the rest is None. Unless it
    accumulates, `partial` is a whole matrix, whose padding may be overwritten too.

    The next sink that accumulates is exactly the columns that `can_wait`, and nothing reads their
    results before it is filled. So a backend may fill both in one pass.
    """

    partial: Tensor
    accumulate: bool = False
    dgamma: Tensor | None = None
    dbeta: Tensor | None = None
    correction: Correction | None = None
    can_wait: range | None = None


class Kernels(Protocol):
    """One forward or backward pass's kernels. Callers validate; kernels write their arguments.

    Tensors may be a plan's symbols, so a kernel allocates and computes only through its `queue`.
    Weights are contiguous or channels-last, and their gradients are laid out alike.
    A `Sink`'s matrix has the dtype of the kernel's `x`. Moments are those of the values as stored.
    """

    activates_outputs: bool
    """Whether `conv` takes `then`, and gains by it."""

    cache_bytes: int | None
    """If it gains by taking a batch in parts: the size of a buffer that stays in its cache."""

    settings: Hashable
    """Whatever else decides the calls that it makes."""

    queue: Queue

    def __init__(self, queue: Queue, dtype: torch.dtype) -> None:
        """`dtype` is the precision to which a convolution may narrow its operands."""

    def prepare(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same weights, in the dtype and layout that `conv` and `conv_backward` take."""

    def append(self, features: Tensor, out: Tensor, moments: Moments | None) -> None:
        """Copies `[N, C, ...]` features of any layout into the matrix `out`."""

    def export(self, x: Tensor, features: Tensor) -> None:
        """Copies the matrix `x` into contiguous `[N, C, ...]` features."""

    def moments(self, x: Tensor, out: Moments) -> None:
        """Takes the moments of the matrix `x`."""

    def conv(
        self, x: Tensor, norm: Norm | None, conv: Conv, out: Tensor, moments: Moments | None,
        then: Norm | None = None,
    ) -> None:  # fmt: skip
        """`out = then(conv(norm(x)))`, which keeps the size. A device's own takes only a
        window that `is_fusable`.

        It takes `moments` or `then`, never both. `then` has a ReLU.
        """

    def conv_backward(
        self, x: Tensor, norm: Norm | None, conv: Conv, dy: Gradient, sink: Sink,
        dweight: Tensor | None,
    ) -> None:  # fmt: skip
        """The backward pass of `conv`."""

    def enter(self, image: Tensor, conv: Conv, out: Tensor, moments: Moments | None) -> None:
        """`out = conv(image)`, for a window of any size, stride and padding.

        `image` is `[N, C, ...]` with any strides. The weight and its gradient are channels-last.
        """

    def enter_backward(self, image: Tensor, conv: Conv, dy: Gradient, dweight: Tensor) -> None:
        """The gradient of `enter`'s weight."""

    def pool(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, out: Tensor, argmax: Tensor | None
    ) -> None:
        """`out = pool(norm(x))`. `argmax` takes each maximum's place in its window, as uint8."""

    def pool_backward(
        self, x: Tensor, norm: Norm, grid: Grid, window: Window, dy: Tensor, argmax: Tensor | None,
        sink: Sink,
    ) -> None:  # fmt: skip
        """The backward pass of `pool`. It never accumulates."""

    def activate(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        """`out = norm(x)`, which may be `x`. With `activate_backward`, it lets a library multiply."""

    def activate_backward(self, x: Tensor, norm: Norm | None, g: Tensor, sink: Sink) -> None:
        """Takes `g`, the gradient of `norm(x)`, into the sink, and leaves `norm(x)` in its place."""

    def settle(self, gradient: Gradient, out: Tensor) -> None:
        """`out = partial - offset - (values - mean) * slope`; `out` may be `partial`."""

    def finish(self) -> None:
        """Completes the weights' gradients, which may have been put off until now."""


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of moments and sums over values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def three_axes(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
    """Per-axis values as (depth, height, width)."""
    return (fill,) * (3 - len(values)) + tuple(values)


def as_features(matrix: Tensor, grid: Grid) -> Tensor:
    """A channels-last `[N, C, ...]` view of a matrix."""
    return matrix.view(grid.batch, *grid.sizes, matrix.shape[1]).movedim(-1, 1)


def as_matrix(features: Tensor) -> Tensor:
    """A matrix view of features that have a `row_stride`."""
    return features.movedim(1, -1).view(Grid.of(features).pixels, features.shape[1])


def row_stride(features: Tensor) -> int | None:
    """The step from pixel to pixel in channels-last features, or in some of their channels."""
    shape, strides = features.shape, features.stride()
    axes = [axis for axis in (*range(len(shape) - 1, 1, -1), 0) if shape[axis] != 1]
    if features.numel() == 0:
        return shape[1]
    if shape[1] != 1 and strides[1] != 1:
        return None
    step = row = strides[axes[0]] if axes else shape[1]
    for axis in axes:
        if strides[axis] != step:
            return None
        step = step * shape[axis]
    return row if row == shape[1] or shape[1] < row < _WIDEST_ROW else None


def is_channels_last(features: Tensor) -> bool:
    return row_stride(features) == features.shape[1]


def channels_last(features: Tensor) -> Tensor:
    """The same values, channels-last, for any number of axes."""
    return features.movedim(1, -1).contiguous().movedim(-1, 1)
