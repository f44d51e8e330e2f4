"""The description of one fused computation, free of modules.

A *unit* is BN, ReLU and usually a convolution. A *chain* is one unit, or a bottleneck unit and a
second one. A *stage* is a dense block's layers, a chain each, and then an optional *tail*: one
more chain that reads the whole buffer, such as a transition or the head. A stem or a lone
BN-ReLU-Conv is a stage with a tail and no layers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.protocol import Grid, Window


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

Chain = tuple[Unit, ...]


class Options(NamedTuple):
    """How a stage runs."""

    backend: str
    dtype: torch.dtype  # of the convolutions' operands and outputs
    prepend: bool = False  # a layer's channels go before the earlier ones
    recompute: bool = False  # backward recomputes the bottlenecks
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

    @property
    def chains(self) -> tuple[Chain, ...]:
        return (*self.layers, self.tail) if self.tail else self.layers

    @property
    def units(self) -> list[Unit]:
        return [unit for chain in self.chains for unit in chain]

    def output_grid(self, grid: Grid) -> Grid:
        return grid if self.window is None else self.window.pooled(grid)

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
        return Columns(width, total, first, reads, writes)

    def with_units(self, units: Sequence[Unit]) -> "Stage":
        layers, tail = _grouped(units, [len(chain) for chain in (*self.layers, self.tail)])
        return Stage(layers, tail, self.window, self.options)

    def tensors(self) -> list[Tensor | None]:
        return [tensor for unit in self.units for tensor in unit[:UNIT_TENSORS]]  # type: ignore[misc]

    def outline(self) -> "Outline":
        numbers = [number for unit in self.units for number in (unit.eps, unit.keep_scale)]
        lengths = [len(chain) for chain in (*self.layers, self.tail)]
        return Outline(tuple(lengths), tuple(numbers), self.window, self.options)


class Outline(NamedTuple):
    """A stage less its tensors, which autograd and the dispatcher must see as a flat list."""

    lengths: tuple[int, ...]  # units in each layer, and then in the tail
    numbers: tuple[float, ...]  # each unit's eps and keep_scale
    window: Window | None
    options: Options

    def filled(self, tensors: Sequence[Tensor | None]) -> Stage:
        units = [
            Unit._make((*tensors[at : at + UNIT_TENSORS], *self.numbers[2 * index : 2 * index + 2]))
            for index, at in enumerate(range(0, len(tensors), UNIT_TENSORS))
        ]
        return Stage(*_grouped(units, self.lengths), self.window, self.options)


def _aligned(columns: int) -> int:
    """Keeps each vector in the tables on a 16-byte boundary."""
    return (columns + 3) // 4 * 4


def _grouped(units: Sequence[Unit], lengths: Sequence[int]) -> tuple[tuple[Chain, ...], Chain]:
    chains, at = [], 0
    for length in lengths:
        chains.append(tuple(units[at : at + length]))
        at += length
    return tuple(chains[:-1]), chains[-1]
