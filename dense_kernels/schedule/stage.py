"""The description of one fused computation, free of modules.

A *unit* is a norm, an activation and usually a convolution. A *chain* is one unit, or a bottleneck
unit and a second one. A *stage* is a dense block's layers, a chain each, and then an optional
*tail*: one more chain that reads the whole buffer, such as a transition or the head. A stem or a
lone BN-ReLU-Conv is a stage with a tail and no layers. A model's first convolution, which has no
norm before it, is the *entry* of the stage that follows it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.activations import RELU, Activation
from ..kernels.protocol import Grid, Window, row_stride


class BatchNorm(NamedTuple):
    gamma: Tensor | None
    beta: Tensor | None
    mean: Tensor | None  # None if it uses batch statistics
    var: Tensor | None
    eps: float


class Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    window: Window


class Dropout(NamedTuple):
    rate: float
    by_channel: bool = False

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0


class Unit(NamedTuple):
    norm: BatchNorm
    activation: Activation
    conv: Convolution | None = None
    dropout: Dropout | None = None

    @property
    def outputs(self) -> int:
        assert self.conv is not None
        return self.conv.weight.shape[0]

    @property
    def batch_statistics(self) -> bool:
        return self.norm.mean is None

    @property
    def is_plain(self) -> bool:
        """Whether nothing is done to its convolution's output."""
        return self.dropout is None and (self.conv is None or self.conv.bias is None)

    @property
    def is_fusable(self) -> bool:
        """Whether our own kernels have it. Otherwise a library multiplies."""
        return self.activation == RELU and (self.conv is None or self.conv.window.is_fusable)

    def tensors(self) -> list[Tensor | None]:
        gamma, beta, mean, var, _ = self.norm
        weight, bias, _ = (None, None, None) if self.conv is None else self.conv
        return [gamma, beta, mean, var, weight, bias]

    def mapped(self, function: Callable[[Any], Any]) -> "Unit":
        gamma, beta, mean, var, weight, bias = [
            None if tensor is None else function(tensor) for tensor in self.tensors()
        ]
        norm: Any = (gamma, beta, mean, var, self.norm.eps)
        conv: Any = None if self.conv is None else Convolution(weight, bias, self.conv.window)  # type: ignore[arg-type]
        return Unit(BatchNorm(*norm), self.activation, conv, self.dropout)


Chain = tuple[Unit, ...]


class Signature(NamedTuple):
    """Features, less their values."""

    grid: Grid
    channels: int
    dtype: torch.dtype
    channels_last: bool

    @staticmethod
    def of(x: Tensor) -> "Signature":
        return Signature(Grid.of(x), x.shape[1], x.dtype, row_stride(x) is not None)


class Options(NamedTuple):
    """How a stage runs."""

    backend: str
    dtype: torch.dtype  # of the convolutions' operands and outputs
    prepend: bool = False  # a layer's channels go before the earlier ones
    recompute: bool = False  # backward recomputes the bottlenecks or, in a stem, the entry's output
    channels_last: bool = False  # the output's layout
    zero_padding: bool = False  # leaves no part of a saved tensor undefined
    group: "torch.distributed.ProcessGroup | None" = None  # shares batch statistics


class Span(NamedTuple):
    """A range of columns."""

    start: int
    width: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(-1, self.start, self.width)


class Columns(NamedTuple):
    """Where a stage's channels lie in its per-channel tables.

    The tables begin with the buffer's `width` columns, and the bottlenecks' follow.
    """

    width: int
    total: int
    input: Span
    reads: list[Span]  # for each unit
    writes: list[Span]  # for each layer

    @property
    def tally(self) -> Span:
        """With `SyncBatchNorm`, the moments end with the number of values over all ranks."""
        return Span(self.total - 1, 1)


class Stage(NamedTuple):
    layers: tuple[Chain, ...]
    tail: Chain
    window: Window | None  # pools between the ReLU and the convolution of a one-unit tail
    options: Options
    entry: Convolution | None = None  # has no bias, and its input gets no gradient
    masks: tuple[Tensor, ...] = ()  # for each unit with dropout: bool [batch, pixels or 1, outputs]

    @property
    def chains(self) -> tuple[Chain, ...]:
        return (*self.layers, self.tail) if self.tail else self.layers

    @property
    def units(self) -> list[Unit]:
        return [unit for chain in self.chains for unit in chain]

    @property
    def recomputes_buffer(self) -> bool:
        return self.entry is not None and not self.layers and self.options.recompute

    def reads_in_place(self, x: Signature) -> bool:
        """Whether the input itself serves as the buffer."""
        return self.entry is None and not self.layers and x.channels_last

    def first_columns(self, x: Signature) -> Signature:
        """What the buffer starts with: the input, or the entry's output."""
        if self.entry is None:
            return x
        weight, _, window = self.entry
        return Signature(window.pooled(x.grid), weight.shape[0], self.options.dtype, True)

    def output(self, x: Signature) -> Signature:
        grid, channels, dtype, _ = self.first_columns(x)
        if self.tail and self.tail[-1].conv is not None:
            channels, dtype = self.tail[-1].outputs, self.options.dtype
        else:
            channels = self.columns(channels).width
        grid = grid if self.window is None else self.window.pooled(grid)
        return Signature(grid, channels, dtype, self.options.channels_last)

    def columns(self, channels: int) -> Columns:
        growths = [chain[-1].outputs for chain in self.layers]
        width = channels + sum(growths)
        total = _aligned(width)
        prepend = self.options.prepend
        first = filled = Span(width - channels if prepend else 0, channels)
        reads, writes = [], []
        for index, chain in enumerate(self.chains):
            reads.append(filled)
            if len(chain) == 2:
                reads.append(Span(total, chain[0].outputs))
                total += _aligned(chain[0].outputs)
            if index < len(growths):
                growth = growths[index]
                writes.append(Span(filled.start - growth if prepend else filled.width, growth))
                filled = Span(writes[-1].start if prepend else 0, filled.width + growth)
        total += int(self.options.group is not None)
        return Columns(width, total, first, reads, writes)

    def mask_of(self, index: int) -> Tensor:
        return self.masks[sum([unit.dropout is not None for unit in self.units[:index]])]

    def laid_out(self, channels_last: bool) -> "Stage":
        return self._replace(options=self.options._replace(channels_last=channels_last))

    def tensors(self) -> list[Tensor]:
        """All but the masks, in the order in which `mapped` takes them."""
        own = [tensor for unit in self.units for tensor in unit.tensors() if tensor is not None]
        return own if self.entry is None else [*own, self.entry.weight]

    def mapped(self, function: Callable[[Any], Any]) -> "Stage":
        *layers, tail = [
            tuple([unit.mapped(function) for unit in chain]) for chain in (*self.layers, self.tail)
        ]
        entry = self.entry
        if entry is not None:
            entry = Convolution(function(entry.weight), None, entry.window)
        return Stage(tuple(layers), tail, self.window, self.options, entry)

    def outline(self) -> "Outline":
        return self.mapped(lambda _: True)

    def filled(self, tensors: Iterable[Any]) -> "Stage":
        """An outline, with its `tensors()` and then its masks."""
        rest = iter(tensors)
        return self.mapped(lambda _: next(rest))._replace(masks=tuple(rest))


# A stage with True in place of each tensor. Autograd and operators take those as a flat list.
Outline: TypeAlias = Stage


def _aligned(columns: int) -> int:
    """Keeps each vector in the tables on a 16-byte boundary."""
    return (columns + 3) // 4 * 4
