"""The description of one fused computation, free of modules.

A *unit* is BN, ReLU and usually a convolution. A *chain* is one unit, or a bottleneck unit and a
second one. A *stage* is a dense block's layers, a chain each, and then an optional *tail*: one
more chain that reads the whole buffer, such as a transition or the head. A stem or a lone
BN-ReLU-Conv is a stage with a tail and no layers. A model's first convolution, which has no BN
before it, is the *entry* of the stage that follows it.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels.protocol import Grid, Window, is_matrix


class Unit(NamedTuple):
    """BN, ReLU, convolution, dropout. Tensors come first; see `UNIT_TENSORS`."""

    gamma: Tensor | None
    beta: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None  # None for a BN that uses batch statistics
    var: Tensor | None
    keep: Tensor | None  # the dropout mask: bool [batch, pixels or 1, channels]
    eps: float
    keep_scale: float

    @property
    def outputs(self) -> int:
        assert self.weight is not None
        return self.weight.shape[0]


UNIT_PARAMETERS = 4
UNIT_TENSORS = 7
UNIT_MASK = Unit._fields.index("keep")

Chain = tuple[Unit, ...]


class Entry(NamedTuple):
    """A convolution that writes the buffer's first columns. Its input gets no gradient."""

    weight: Tensor
    window: Window


class Signature(NamedTuple):
    """Features, less their values."""

    grid: Grid
    channels: int
    dtype: torch.dtype
    channels_last: bool

    @staticmethod
    def of(x: Tensor) -> "Signature":
        return Signature(Grid.of(x), x.shape[1], x.dtype, is_matrix(x))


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


class Stage(NamedTuple):
    layers: tuple[Chain, ...]
    tail: Chain
    window: Window | None  # pools between the ReLU and the convolution of a one-unit tail
    options: Options
    entry: Entry | None = None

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
        weight, window = self.entry
        return Signature(window.pooled(x.grid), weight.shape[0], self.options.dtype, True)

    def output(self, x: Signature) -> Signature:
        grid, channels, dtype, _ = self.first_columns(x)
        if self.tail and self.tail[-1].weight is not None:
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
        total += self.options.group is not None  # the number of values over all ranks
        return Columns(width, total, first, reads, writes)

    def tensors(self) -> list[Tensor | None]:
        """Each unit's, and then the entry's weight."""
        own: list[Any] = [tensor for unit in self.units for tensor in unit[:UNIT_TENSORS]]
        return own if self.entry is None else [*own, self.entry.weight]

    def outline(self) -> "Outline":
        numbers = [number for unit in self.units for number in (unit.eps, unit.keep_scale)]
        lengths = [len(chain) for chain in (*self.layers, self.tail)]
        entry = None if self.entry is None else self.entry.window
        return Outline(tuple(lengths), tuple(numbers), self.window, self.options, entry)


class Outline(NamedTuple):
    """A stage less its tensors, which autograd and the dispatcher must see as a flat list."""

    lengths: tuple[int, ...]  # units in each layer, and then in the tail
    numbers: tuple[float, ...]  # each unit's eps and keep_scale
    window: Window | None
    options: Options
    entry: Window | None

    def laid_out(self, channels_last: bool) -> "Outline":
        return self._replace(options=self.options._replace(channels_last=channels_last))

    def filled(self, tensors: Iterable[Any]) -> Stage:
        slots, numbers = iter(tensors), iter(self.numbers)

        def unit() -> Unit:
            return Unit._make((*islice(slots, UNIT_TENSORS), *islice(numbers, 2)))

        *layers, tail = [tuple([unit() for _ in range(length)]) for length in self.lengths]
        entry = None if self.entry is None else Entry(next(slots), self.entry)
        return Stage(tuple(layers), tail, self.window, self.options, entry)


def _aligned(columns: int) -> int:
    """Keeps each vector in the tables on a 16-byte boundary."""
    return (columns + 3) // 4 * 4
