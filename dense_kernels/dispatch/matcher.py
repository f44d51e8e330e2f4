"""Matches modules to a stage for one input, and validates every tensor that the stage takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import kernels
from ..autograd.call import Call
from ..autograd.running_stats import Running
from ..errors import InputError
from ..kernels.activations import IDENTITY
from ..kernels.protocol import Grid, Window
from ..schedule.stage import (
    Convolution,
    Dropout,
    Normalisation,
    Options,
    Signature,
    Stage,
    Unit,
    outputs_of,
)
from ..torch_internals import is_plain
from . import dense_layer, stock_modules, sync_batch_norm, validation
from .dense_layer import UnitModules
from .descriptions import Ineligible, Layers, Step
from .obstacles import is_observed, require_unobserved

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_PIXELS = 2**30  # row numbers, and sums of two, are 32-bit on a GPU
_MAX_WINDOW = 256  # a maximum's place is kept in a byte
_MAX_ENTRY_CHANNELS, _MAX_ENTRY_TERMS = 8, 2048  # keeps a chunk of unfolded windows in the cache
_MOST_IMAGES, _LARGE_IMAGE = (
    3,
    2**15,
)  # on a GPU, each image's statistics take launches of their own


class Match(NamedTuple):
    stage: Stage
    call: Call
    length: int  # how many steps its tail covers


class _Found(NamedTuple):
    unit: Unit
    running: Running | None
    group: Any


def _attribute(module: nn.Module, store: dict[str, Any], name: str) -> Any:
    # Module.__getattr__ is slow, but replicas and wrappers keep tensors as plain attributes.
    return store[name] if name in store else getattr(module, name)


def _entry(conv: Any, x: Tensor) -> Convolution:
    """A convolution that has no BN before it, as the entry of the next stage."""
    require_unobserved(conv)
    weight, dtype = _attribute(conv, conv._parameters, "weight"), validation.compute_dtype(x)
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


def why_not_per_image(stage: Stage, grid: Grid, on_cpu: bool) -> str:
    """What keeps a stage with instance or group norms from a buffer of this grid, or nothing."""
    if not stage.per_image:
        return ""
    if (pixels := math.prod(grid.sizes)) == 1:
        return "an instance or group norm gets images of one pixel"
    if on_cpu or stage.options.recompute or pixels >= _LARGE_IMAGE:
        return ""
    first = stage.units[0]
    alone = first.conv is not None and first.groups == first.conv.weight.shape[1]
    if alone and grid.batch <= _MOST_IMAGES:
        return ""
    return (
        "with instance or group norm on small images, a GPU would wait for the launches; "
        "memory_efficient=True fuses it all the same"
    )


class Matcher:
    def __init__(self, x: Tensor, first_conv: Step | None = None) -> None:
        self.given, self.entry = x, None if first_conv is None else _entry(first_conv, x)
        if self.entry is not None:  # from here on, x stands for its output
            batch, sizes = self.entry.window.pooled(Grid.of(x))
            shape = (batch, self.entry.weight.shape[0], *sizes)
            x = x.new_empty((), dtype=validation.compute_dtype(x)).expand(shape)
        self.x = x
        self.axes = x.dim() - 2
        self.grid = Grid.of(x) if self.axes > 0 else Grid(0, ())
        self.device = x.device
        self.dtype = validation.compute_dtype(x)

    def block(self, layers: Layers, following: Sequence[Step]) -> Match:
        """A dense block, with as much of what follows as can join it."""
        channels = self.x.shape[1] if self.axes >= 0 else 0
        chains, given = [], channels
        for steps in layers.steps:
            chains.append(self._chain(dense_layer.chain(steps), channels))
            channels += outputs_of(tuple([each.unit for each in chains[-1]]))
        if not chains:
            raise Ineligible("the block has no layers")
        if layers.closing:
            tail = self._chain(dense_layer.chain(layers.closing, is_saved=False), channels)
            if layers.residual and outputs_of(tuple([each.unit for each in tail])) != given:
                raise Ineligible("its result and its input differ in their channels")
            return self._match(chains, layers, tail, None, 0)
        try:
            return self._match(chains, layers, *self._tail(following, channels))
        except Ineligible:
            return self._match(chains, layers, [], None, 0)

    def _chain(self, units: list[UnitModules], channels: int) -> list[_Found]:
        chain = []
        for modules in units:
            chain.append(self._unit(modules, channels))
            conv = chain[-1].unit.conv
            channels = channels if conv is None else conv.weight.shape[0]
        return chain

    def tail(self, steps: Sequence[Step], memory_efficient: bool) -> Match:
        """A norm and an activation at the start of `steps`, with what follows them."""
        tail = self._tail(steps, self.x.shape[1] if self.axes >= 0 else 0)
        # A 3D stem's output would be a quarter of all that the model saves.
        recompute = self.entry is not None and (memory_efficient or self.axes == 3)
        return self._match([], Layers([], False, recompute), *tail)

    def lone(self, unit: Unit, running: Running | None) -> Match:
        return self._match([], Layers([], False, False), [_Found(unit, running, None)], None, 0)

    def _match(
        self, chains: list[list[_Found]], layers: Layers, tail: list[_Found], window: Window | None,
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
        if reason := why_not_per_image(stage, self.grid, self.x.is_cpu):
            raise Ineligible(reason)
        buffers = [each.running for each in found]
        return Match(stage, Call.of(stage, Signature.of(self.given), buffers), length)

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

    def _tail(
        self, steps: Sequence[Step], channels: int
    ) -> tuple[list[_Found], Window | None, int]:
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
        found = self._unit(modules, channels)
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

    def _unit(self, modules: UnitModules, channels: int) -> _Found:
        for step in modules.skipped:
            require_unobserved(step)
        norm, running, group = (
            (None, None, None) if modules.norm is None else self._norm(modules.norm, channels)
        )
        self._require_axes()
        self._check_activation(modules, channels)
        conv, dropout = modules.conv, modules.dropout
        if modules.window is not None:
            if type(conv) is not stock_modules.CONVS[self.axes - 1]:
                raise Ineligible(f"expected a Conv{self.axes}d, found {type(conv).__name__}")
            own = [_attribute(conv, conv._parameters, name) for name in ("weight", "bias")]
            conv = self.convolution(channels, Convolution(own[0], own[1], modules.window))
        if dropout is not None:
            by_channel = type(dropout) in stock_modules.CHANNEL_DROPOUTS
            fits = not by_channel or type(dropout) is stock_modules.CHANNEL_DROPOUTS[self.axes - 1]
            if not (fits and 0 <= dropout.p <= 1):
                raise Ineligible(f"a {type(dropout).__name__} does not suit its input")
            dropout = Dropout(dropout.p, by_channel) if dropout.training and dropout.p > 0 else None
        return _Found(Unit(norm, modules.activation, conv, dropout, modules.then), running, group)

    def _require_axes(self) -> None:
        if not 1 <= self.axes <= 3:
            raise Ineligible("the input does not have one to three spatial axes")

    def _check_activation(self, modules: UnitModules, channels: int) -> None:
        name, _, weight = modules.activation
        if weight is not None and not (
            is_plain(weight)
            and weight.shape in ((1,), (channels,))
            and weight.device == self.device
            and validation.compute_dtype(weight) == self.dtype
        ):
            raise Ineligible("a PReLU's weight does not suit its input")
        if modules.conv is None and torch.is_autocast_enabled(self.device.type):
            kind = stock_modules.norm_kind(modules.norm)
            widens = name == "softplus" or (kind is not None and kind.over == "group")
            if (widens and not self.x.is_cpu) or (name == "prelu" and self.x.dtype != self.dtype):
                raise Ineligible(
                    "autocast would change the dtype of a result that is not convolved"
                )

    def _norm(self, norm: Any, channels: int) -> tuple[Normalisation, Running | None, Any]:
        kind: Any = stock_modules.norm_kind(norm)
        if kind.over == "instance" and self.axes != kind.axes:
            raise Ineligible("an instance norm's input has no batch axis, or the wrong rank")
        if kind.axes is not None and (kind.axes > 1 or self.axes != 0):
            validation.check_rank(self.x, kind.axes)
        self._require_axes()
        if kind.over != "batch":
            return self._per_image_norm(norm, kind.over, channels), None, None

        buffers = norm._buffers
        affine = buffers if kind.frozen else norm._parameters
        mean, var = (
            _attribute(norm, buffers, "running_mean"),
            _attribute(norm, buffers, "running_var"),
        )
        training = norm.training and not kind.frozen
        running = None
        if training and norm.track_running_stats and mean is not None:
            running = Running(
                mean, var, _attribute(norm, buffers, "num_batches_tracked"), norm.momentum
            )
            if running.momentum is None and running.batches is None:
                raise Ineligible("a BatchNorm has neither a momentum nor a batch count")
        group = sync_batch_norm.group_of(norm)
        gamma, beta = _attribute(norm, affine, "weight"), _attribute(norm, affine, "bias")
        given = Normalisation(gamma, beta, mean, var, norm.eps)
        shared = group is not None
        return self.normalisation(channels, given, training or mean is None, shared), running, group

    def _per_image_norm(self, norm: Any, over: str, channels: int) -> Normalisation:
        gamma, beta = [_attribute(norm, norm._parameters, name) for name in ("weight", "bias")]
        if over == "group":
            if (
                norm.num_groups < 1
                or channels % norm.num_groups
                or getattr(norm, "_fast_norm", False)
            ):
                raise Ineligible("a group norm does not divide its channels, or ignores autocast")
            given = Normalisation(gamma, beta, None, None, norm.eps, norm.num_groups)
            return self.normalisation(channels, given, True)
        mean, var = norm.running_mean, norm.running_var
        own = norm.training or not norm.track_running_stats
        if own and mean is not None:
            raise Ineligible("an instance norm updates running statistics")
        if norm.num_features != channels:
            raise Ineligible("an instance norm was built for another number of channels")
        given = Normalisation(gamma, beta, mean, var, norm.eps, channels * own)
        return self.normalisation(channels, given, own)

    def normalisation(
        self, channels: int, given: Normalisation, batch_statistics: bool, shared: bool = False
    ) -> Normalisation:
        """`given`, less its running statistics if it uses the batch's."""
        gamma, beta, mean, var, eps, groups = given
        for vector in (gamma, beta, mean, var):
            if vector is None:
                continue
            if not is_plain(vector):
                raise Ineligible(f"a norm holds {stock_modules.describe(vector)}")
            if vector.shape != (channels,):
                validation.check_channels(self.x, vector.numel(), channels)
                raise Ineligible("a norm's tensors are not vectors")
            if vector.device != self.device or not self._suits(vector.dtype):
                validation.check_weight(self.x, vector)
                raise Ineligible(f"a norm is {vector.dtype} and its input {self.x.dtype}")
            if not vector.is_contiguous():
                raise Ineligible("a norm's tensors are not contiguous")
        if (mean is None) != (var is None) or not (batch_statistics or mean is not None):
            raise InputError("running_mean and running_var must both be given outside training")
        if eps <= 0:
            raise Ineligible("a norm's eps is not positive")
        if batch_statistics and not (shared or groups):
            validation.check_values(self.x, self.grid)
        return Normalisation(gamma, beta, None, None, eps, groups) if batch_statistics else given

    def _suits(self, dtype: torch.dtype) -> bool:
        own = self.x.dtype
        return dtype == own or (dtype == torch.float32 and own in (torch.bfloat16, torch.float16))

    def convolution(self, channels: int, conv: Convolution) -> Convolution:
        """One of stride 1 that keeps the size."""
        weight, bias, window = conv
        for tensor in (weight, bias):
            if tensor is None:
                continue
            if not is_plain(tensor):
                raise Ineligible(f"a convolution holds {stock_modules.describe(tensor)}")
            if tensor.device != self.device or tensor.dtype != self.dtype:
                validation.check_weight(self.x, tensor)
        if bias is not None and not bias.is_contiguous():
            raise Ineligible("a convolution's bias is not contiguous")
        outputs, inputs, *sides = weight.shape
        if len(sides) != self.axes:
            raise Ineligible("a convolution's weight has another number of axes than its input")
        validation.check_channels(self.x, inputs * window.groups, channels)
        if outputs == 0 or inputs == 0 or (bias is not None and bias.shape != (outputs,)):
            raise Ineligible("a convolution has no channels, or a bias of the wrong shape")
        return conv
