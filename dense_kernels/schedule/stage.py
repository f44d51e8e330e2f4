"""The description of one fused computation, free of modules.

A *unit* is a norm, an activation and a convolution, each of which may be missing. A *chain* is
units in a row, such as a bottleneck and a 3x3. A *stage* is a dense block's layers, a chain each,
and then an optional *tail*: one more chain that reads the whole buffer, such as a transition, the
head, or the convolution that closes a residual block. A stem or a lone BN-ReLU-Conv is a stage
with a tail and no layers. A model's first convolution, which has no norm before it, is the *entry*
of the stage that follows it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.activations import IDENTITY, Activation
from ..kernels.protocol import Grid, Window, row_stride


class Normalisation(NamedTuple):
    gamma: Tensor | None
    beta: Tensor | None
    mean: Tensor | None  # None if it takes its input's statistics
    var: Tensor | None
    eps: float
    groups: int = 0  # of channels, if each image has statistics of its own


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
    """`dropout(then(conv(activation(norm(x)))))`."""

    norm: Normalisation | None
    activation: Activation
    conv: Convolution | None = None
    dropout: Dropout | None = None
    then: Activation = IDENTITY  # has a slope, so that its output shows where it was open

    @property
    def takes_statistics(self) -> bool:
        return self.norm is not None and self.norm.mean is None

    @property
    def groups(self) -> int:
        return 0 if self.norm is None else self.norm.groups

    @property
    def bias(self) -> Tensor | None:
        return None if self.conv is None else self.conv.bias

    @property
    def has_epilogue(self) -> bool:
        return self.bias is not None or self.then != IDENTITY

    @property
    def is_plain(self) -> bool:
        """Whether nothing is done to its convolution's output."""
        return self.dropout is None and not self.has_epilogue

    @property
    def is_fusable(self) -> bool:
        """Whether one of our kernels does it all."""
        own = self.activation.slope is not None and not self.groups
        return own and (self.conv is None or self.conv.window.is_fusable)

    def tensors(self) -> list[Tensor | None]:
        vectors = (None,) * 4 if self.norm is None else self.norm[:4]
        weight, bias, _ = (None, None, None) if self.conv is None else self.conv
        return [*vectors, weight, bias, self.activation.weight]

    def mapped(self, function: Callable[[Any], Any]) -> "Unit":
        norm, activation, conv, dropout, then = self
        *vectors, weight, bias, slopes = [
            None if tensor is None else function(tensor) for tensor in self.tensors()
        ]
        return Unit(
            norm and Normalisation._make([*vectors, *norm[4:]]),
            activation if slopes is None else activation._replace(weight=slopes),
            conv and Convolution._make([weight, bias, conv.window]),
            dropout,
            then,
        )


Chain = tuple[Unit, ...]  # the first has a convolution, unless it is alone before a pool


def outputs_of(chain: Chain) -> int:
    conv = chain[-1].conv
    return outputs_of(chain[:-1]) if conv is None else conv.weight.shape[0]


class Residual(NamedTuple):
    """The stage returns `scale * tail + input`."""

    scale: float
    input_first: bool = False  # as written, which decides the result's layout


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
    only_new: bool = False  # a block without a tail leaves its input out of its output
    residual: Residual | None = None


class Span(NamedTuple):
    """A range of columns."""

    start: int
    width: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(-1, self.start, self.width)


class Columns(NamedTuple):
    """Where a stage's channels lie in its per-channel tables.

    The tables begin with the buffer's `width` columns, and those between a chain's units follow.
    """

    width: int
    total: int
    input: Span
    reads: list[Span]  # for each unit
    writes: list[Span]  # for each layer
    output: Span  # what a block without a tail returns

    @property
    def tally(self) -> Span:
        """With `SyncBatchNorm`, the moments end with the number of values over all ranks."""
        return Span(self.total - 1, 1)


class Stage(NamedTuple):
    layers: tuple[Chain, ...]
    tail: Chain
    window: Window | None  # pools between the activation and the convolution of a one-unit tail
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
    def per_image(self) -> bool:
        """Whether statistics are each image's, and not the batch's."""
        return any([unit.groups for unit in self.units])  # noqa: C419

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
        convolves = len(self.tail) > 0 and self.tail[0].conv is not None
        channels = outputs_of(self.tail) if convolves else self.columns(channels).output.width
        if self.options.only_new or (convolves and self.options.residual is None):
            dtype = self.options.dtype
        grid = grid if self.window is None else self.window.pooled(grid)
        return Signature(grid, channels, dtype, self.options.channels_last)

    def columns(self, channels: int) -> Columns:
        growths = [outputs_of(chain) for chain in self.layers]
        width = channels + sum(growths)
        total = _aligned(width)
        prepend = self.options.prepend
        first = filled = Span(width - channels if prepend else 0, channels)
        reads, writes = [], []
        for index, chain in enumerate(self.chains):
            reads.append(filled)
            for length in range(1, len(chain)):
                reads.append(Span(total, outputs_of(chain[:length])))
                total += _aligned(reads[-1].width)
            if index < len(growths):
                growth = growths[index]
                writes.append(Span(filled.start - growth if prepend else filled.width, growth))
                filled = Span(writes[-1].start if prepend else 0, filled.width + growth)
        total += int(self.options.group is not None)
        new = Span(0 if prepend else channels, width - channels)
        output = new if self.options.only_new else Span(0, width)
        return Columns(width, total, first, reads, writes, output)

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
