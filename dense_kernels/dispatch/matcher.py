"""Matches modules to a stage for one input."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..autograd.call import Call
from ..autograd.running_stats import Running
from ..kernels.activations import IDENTITY
from ..kernels.protocol import Grid, Window
from ..schedule.stage import (
    Convolution,
    Options,
    Signature,
    Stage,
    Unit,
    outputs_of,
)
from ..torch_internals import is_plain
from . import dense_layer, stock_modules, validation
from .descriptions import Ineligible, Layers, Step
from .obstacles import is_observed, require_unobserved
from .units import Found, UnitReader, attribute

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_PIXELS = 2**30  # row numbers, and sums of two, are 32-bit on a GPU
_MAX_WINDOW = 256  # a maximum's place is kept in a byte
_MAX_ENTRY_CHANNELS, _MAX_ENTRY_TERMS = 8, 2048  # keeps a chunk of unfolded windows in the cache
# On a GPU, each image's statistics take launches of their own.
_MOST_IMAGES, _LARGE_IMAGE = 3, 2**15


class Match(NamedTuple):
    stage: Stage
    call: Call
    length: int  # how many steps its tail covers


def _entry(conv: Any, x: Tensor) -> Convolution:
    """A convolution that has no BN before it, as the entry of the next stage."""
    require_unobserved(conv)
    weight, dtype = attribute(conv, conv._parameters, "weight"), validation.compute_dtype(x)
    window = stock_modules.conv_window(conv)
    plain = (
        window is not None
        and is_plain(weight)
        and conv.bias is None
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and window.size == tuple(weight.shape[2:])
        and len(window.size) == len(window.stride) == len(window.padding)
        and min(window.stride) > 0
        and min(window.padding) >= 0
    )
    if window is None or not plain:
        raise Ineligible("the convolution is biased, grouped, dilated or not padded with zeros")
    suits = (
        x.dim() == weight.dim()
        and x.shape[1] == weight.shape[1] <= _MAX_ENTRY_CHANNELS
        and 0 < math.prod(weight.shape[1:]) <= _MAX_ENTRY_TERMS
        and x.dtype in _FLOATS
        and weight.dtype in _FLOATS
        and validation.compute_dtype(weight) == dtype
        and weight.device == x.device
        and x.numel() > 0
        and all([size > 0 for size in window.pooled(Grid.of(x)).sizes])  # noqa: C419
    )
    if not suits or (x.requires_grad and torch.is_grad_enabled()):
        raise Ineligible("the convolution's input is too wide, is wrong, or needs a gradient")
    return Convolution(weight, None, window)


def why_not_per_image(stage: Stage, x: Signature, on_cpu: bool) -> str:
    """What keeps a stage with instance or group norms from this input, or nothing."""
    if not stage.per_image:
        return ""
    grid, channels, _, _ = stage.first_columns(x)
    if (pixels := math.prod(grid.sizes)) == 1:
        return "an instance or group norm gets images of one pixel"
    if on_cpu or stage.options.recompute or pixels >= _LARGE_IMAGE:
        return ""
    reads = zip(stage.units, stage.columns(channels).reads, strict=True)
    if all([unit.groups in (0, span.width) for unit, span in reads]) and grid.batch <= _MOST_IMAGES:  # noqa: C419
        return ""
    return (
        "with instance or group norm on small images, a GPU would wait for the launches; "
        "memory_efficient=True fuses it all the same"
    )


class Matcher(UnitReader):
    def __init__(self, x: Tensor, first_conv: Step | None = None) -> None:
        self.given, self.entry = x, None if first_conv is None else _entry(first_conv, x)
        if self.entry is not None:  # from here on, x stands for its output
            batch, sizes = self.entry.window.pooled(Grid.of(x))
            shape = (batch, self.entry.weight.shape[0], *sizes)
            x = x.new_empty((), dtype=validation.compute_dtype(x)).expand(shape)
        super().__init__(x)

    def block(self, layers: Layers, following: Sequence[Step]) -> Match:
        """A dense block, with as much of what follows as can join it."""
        channels = self.x.shape[1] if self.axes >= 0 else 0
        chains, given = [], channels
        for steps in layers.steps:
            chains.append(self.chain(dense_layer.chain(steps), channels))
            channels += outputs_of(tuple([each.unit for each in chains[-1]]))
        if not chains:
            raise Ineligible("the block has no layers")
        if layers.closing:
            tail = self.chain(dense_layer.chain(layers.closing, is_saved=False), channels)
            if layers.residual and outputs_of(tuple([each.unit for each in tail])) != given:
                raise Ineligible("its result and its input differ in their channels")
            return self._match(chains, layers, tail, None, 0)
        try:
            return self._match(chains, layers, *self._tail(following, channels))
        except Ineligible:
            return self._match(chains, layers, [], None, 0)

    def tail(self, steps: Sequence[Step], memory_efficient: bool) -> Match:
        """A norm and an activation at the start of `steps`, with what follows them."""
        tail = self._tail(steps, self.x.shape[1] if self.axes >= 0 else 0)
        # A 3D stem's output would be a quarter of all that the model saves.
        recompute = self.entry is not None and (memory_efficient or self.axes == 3)
        return self._match([], Layers([], False, recompute), *tail)

    def lone(self, unit: Unit, running: Running | None) -> Match:
        return self._match([], Layers([], False, False), [Found(unit, running, None)], None, 0)

    def _match(
        self, chains: list[list[Found]], layers: Layers, tail: list[Found], window: Window | None,
        length: int,
    ) -> Match:  # fmt: skip
        found = [each for chain in (*chains, tail) for each in chain]
        taking = [each for each in found if each.unit.takes_statistics]
        if len({each.unit.groups == 0 for each in taking}) > 1:
            raise Ineligible("some of its norms take the batch's statistics, and some each image's")
        groups = [each.group for each in taking]
        group = groups[0] if groups else None
        if any([other is not group for other in groups]):  # noqa: C419
            raise Ineligible("its BatchNorms do not share statistics with the same processes")
        if group is not None and torch.compiler.is_compiling():
            raise Ineligible("SyncBatchNorm is being compiled")
        stage = Stage(
            tuple([tuple([each.unit for each in chain]) for chain in chains]),
            tuple([each.unit for each in tail]),
            window,
            self._options(group, layers.memory_efficient)._replace(
                prepend=layers.prepend, only_new=layers.only_new, residual=layers.residual
            ),
            self.entry,
        )
        updated = [each.running.mean for each in found if each.running is not None]
        frozen = [unit.norm.mean for unit in stage.units if unit.norm is not None]
        if not torch.compiler.is_compiling() and {*map(id, updated)} & {*map(id, frozen)}:
            raise Ineligible("one BatchNorm reads the statistics that another updates")
        if reason := why_not_per_image(stage, given := Signature.of(self.given), self.x.is_cpu):
            raise Ineligible(reason)
        buffers = [each.running for each in found]
        return Match(stage, Call.of(stage, given, buffers), length)

    def _options(self, group: Any, recompute: bool) -> Options:
        x = self.x
        if x.dtype not in _FLOATS or x.dtype not in (self.dtype, torch.float32):
            raise Ineligible(f"the input is {x.dtype} and the convolutions run in {self.dtype}")
        if x.numel() == 0 and group is None:
            raise Ineligible("the input is empty")
        if self.grid.pixels >= MAX_PIXELS:
            raise Ineligible(f"the batch has {MAX_PIXELS} pixels or more")
        # A rank with an empty batch must still take part in every exchange.
        backend, reason = kernels.choose(self.device, self.dtype)
        if backend == "stock" and not recompute:
            raise Ineligible(reason)
        backend = "reference" if backend == "stock" or not x.numel() else backend
        return Options(backend, self.dtype, recompute=recompute, group=group)

    def _tail(self, steps: Sequence[Step], channels: int) -> tuple[list[Found], Window | None, int]:
        modules = dense_layer.activated_norm(steps, 0)
        if modules.norm is None or modules.activation == IDENTITY:
            found_instead = dense_layer.name_of(steps[modules.end :])
            raise Ineligible(f"expected a norm and then an activation, found {found_instead}")
        if (window := self._window(steps[modules.end :])) is None:
            modules = dense_layer.with_convolution(modules, steps)
            if modules.conv is None:
                found_instead = dense_layer.name_of(steps[modules.end :])
                raise Ineligible(f"expected a convolution or a plain pool, found {found_instead}")
            modules = dense_layer.with_dropout(modules, steps)
        found = self.unit(modules, channels)
        if (conv := found.unit.conv) is not None:
            window = self._window(steps[modules.end :])
            commutes = math.prod(conv.window.size) == 1 and found.unit.dropout is None
            window = window if window is not None and commutes and not window.maximum else None
        if window is not None:
            validation.check_size(self.x, [window])
        return [found], window, modules.end + (window is not None)

    def _window(self, steps: Sequence[Step]) -> Window | None:
        """That of the first step, if it is a pool that the kernels have."""
        if not steps or is_observed(steps[0]):
            return None
        if (window := stock_modules.window_of(steps[0], self.grid.sizes)) is None:
            return None
        if window.maximum:
            return window if math.prod(window.size) <= _MAX_WINDOW else None
        return window if window.size == window.stride and not any(window.padding) else None
