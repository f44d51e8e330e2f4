"""The one place that decides, on every call, whether modules may run as a fused stage.

A stage bypasses its modules' `forward`. Whenever that could be noticed, `Ineligible` says why.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from . import kernels, leaves, patches, synchronised, validation
from .autograd import Call
from .errors import InputError
from .kernels.protocol import Grid, Window
from .running import Running
from .stage import UNIT_MASK, UNIT_TENSORS, Entry, Options, Stage, Unit
from .structure import Composite, Dense, Described, Dropout, Ineligible, Layers, Step

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INSTANCE_METHODS = ("_call_impl", *patches.METHODS[1:-1])
_MAX_PIXELS = 2**30  # row numbers, and sums of two, are 32-bit on a GPU
_MAX_WINDOW = 256  # a maximum's place is kept in a byte
_MAX_ENTRY_CHANNELS, _MAX_ENTRY_TERMS = 8, 2048  # keeps a chunk of unfolded windows in the cache


class Obstacle(NamedTuple):
    """Why nothing in this call can be fused."""

    reason: str
    expected: bool = True  # nobody hopes for fused kernels here, so it deserves no warning


def obstacle(x: object) -> Obstacle | None:
    """What rules out the fused path whatever the modules are."""
    if (found := tensor_obstacle(x)) is None and (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return Obstacle("a global module hook is registered", expected=False)
    return found


def tensor_obstacle(x: object) -> Obstacle | None:
    """What keeps a kernel from reading `x` as plain memory."""
    if not isinstance(x, Tensor):
        return Obstacle("the input is not a tensor, as under FX tracing")
    # In torch 2.11, is_exporting() also says True under torch.compile.
    if torch.compiler._is_exporting_flag:
        return Obstacle("the model is being exported")
    if torch._C._are_functorch_transforms_active():
        return Obstacle("a torch.func transform is active", expected=False)
    if torch.autograd.forward_ad._current_level >= 0:
        return Obstacle("forward-mode differentiation is active", expected=False)
    if not torch.compiler.is_compiling():
        if torch.jit.is_tracing():
            return Obstacle("the model is being traced")
        if torch._C._len_torch_dispatch_stack() or _function_mode_is_active():
            return Obstacle("a mode that intercepts operators is active")
    if not leaves.is_plain(x):
        return Obstacle(f"the input is {leaves.describe(x)}", expected=False)
    if x.is_meta:
        return Obstacle("the input is on the meta device")
    return None


def _function_mode_is_active() -> bool:
    return torch._C._len_torch_function_stack() > 0 and any(
        type(mode).__name__ != "DeviceContext"  # torch.set_default_device
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def patch_of(cls: type) -> str:
    return patches.patch_now(cls) if torch.compiler.is_compiling() else patches.patch_of(cls)


def require_unpatched(cls: type) -> None:
    if patch := patch_of(cls):
        raise Ineligible(f"{patch} is patched")


def observer(step: Step) -> str:
    """What calling `step` would do besides running its class's own `forward`, or nothing."""
    if isinstance(step, Dropout):
        patch = patch_of(nn.Dropout)
    elif (
        step._forward_hooks
        or step._forward_pre_hooks
        or step._backward_hooks
        or step._backward_pre_hooks
    ):
        return "has a hook"
    else:
        state, cls = step.__dict__, type(step)
        if "forward" in state and not isinstance(state["forward"], synchronised.StandIn):
            return "has a patched forward"
        for name in _INSTANCE_METHODS:
            if name in state:
                return f"has a patched {name}"
        if leaves.is_stock(step):
            patch = patch_of(cls)
        elif cls.__call__ is not nn.Module.__call__ or cls._call_impl is not nn.Module._call_impl:
            patch = f"{cls.__name__}.__call__"
        else:
            patch = patch_of(Dense if isinstance(step, Dense) else nn.Module)
    return patch and f"passes through a patched {patch}"


def is_observed(step: Step) -> bool:
    return observer(step) != ""


def require_unobserved(step: Step) -> None:
    if found := observer(step):
        raise Ineligible(f"a {type(step).__name__} inside {found}")


def keeps_its_forward(module: Described) -> bool:
    return type(module).forward is type(module)._described_forward


def inline(steps: Sequence[Step]) -> list[Step]:
    """`steps`, with each container that nothing observes replaced by its own steps."""
    flat: list[Step] = []
    for step in steps:
        inner: Sequence[Step] | None = None
        if type(step) in (nn.Sequential, nn.Identity) and not is_observed(step):
            inner = list(step._modules.values())  # type: ignore[arg-type,union-attr]
        elif isinstance(step, Composite) and keeps_its_forward(step) and not is_observed(step):
            try:
                inner = step._steps()
            except Ineligible:
                inner = None
        flat += [step] if inner is None else inline(inner)
    return flat


def is_open_block(step: Step) -> bool:
    """Whether `step` is a dense block that may be run without calling it."""
    return isinstance(step, Dense) and keeps_its_forward(step) and not is_observed(step)


class Mask(NamedTuple):
    """A dropout mask that each call draws anew."""

    slot: int
    shape: tuple[int, int, int]
    rate: float


class Match(NamedTuple):
    """A stage, ready but for its dropout masks, and how many steps its tail covers."""

    call: Call
    masks: list[Mask]
    length: int


class _Found(NamedTuple):
    unit: Unit
    running: Running | None
    dropout: tuple[float, bool] | None  # the rate, and whether by channel
    group: Any
    end: int


def _attribute(module: nn.Module, store: dict[str, Any], name: str) -> Any:
    # Module.__getattr__ is slow, but replicas and wrappers keep tensors as plain attributes.
    return store[name] if name in store else getattr(module, name)


def _entry(conv: Any, x: Tensor) -> Entry:
    """A convolution that has no BN before it, as the entry of the next stage."""
    require_unobserved(conv)
    weight, dtype = _attribute(conv, conv._parameters, "weight"), validation.compute_dtype(x)
    window = leaves.conv_window(conv)
    plain = (
        window is not None
        and leaves.is_plain(weight)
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
    return Entry(weight, window)


class Reader:
    """Reads steps into a stage for the input `x`, and validates every tensor that it takes."""

    def __init__(self, x: Tensor, first_conv: Step | None = None) -> None:
        self.entry = None if first_conv is None else _entry(first_conv, x)
        if self.entry is not None:  # from here on, x stands for its output
            batch, sizes = self.entry.window.pooled(Grid.of(x))
            shape = (batch, self.entry.weight.shape[0], *sizes)
            x = x.new_empty((), dtype=validation.compute_dtype(x)).expand(shape)
        self.x = x
        self.axes = x.dim() - 2
        self.grid = Grid.of(x) if self.axes > 0 else Grid(0, ())
        self.device = x.device
        self.dtype = validation.compute_dtype(x)
        self.single_value = self.grid.pixels == 1

    def block(self, layers: Layers, following: Sequence[Step]) -> Match:
        """A dense block, with as much of what follows as can join it."""
        channels = self.x.shape[1] if self.axes >= 0 else 0
        chains: list[list[_Found]] = []
        for steps in layers.steps:
            chain = self._chain(steps, 0, channels)
            if chain[-1].end != len(steps):
                extra = steps[chain[-1].end]
                raise Ineligible(f"a layer has a {type(extra).__name__} after its convolutions")
            chains.append(chain)
            channels += chain[-1].unit.outputs
        if not chains:
            raise Ineligible("the block has no layers")
        try:
            tail, window = self._tail(following, channels)
            return self._match(chains, tail, window, layers)
        except Ineligible:
            return self._match(chains, [], None, layers)

    def tail(self, steps: Sequence[Step]) -> Match:
        """A BN and a ReLU at the start of `steps`, with what follows them."""
        tail, window = self._tail(steps, self.x.shape[1] if self.axes >= 0 else 0)
        # A 3D stem's output would be a quarter of all that the model saves.
        recompute = self.entry is not None and self.axes == 3
        return self._match([], tail, window, Layers([], False, recompute))

    def _match(
        self,
        chains: list[list[_Found]],
        tail: list[_Found],
        window: Window | None,
        layers: Layers,
    ) -> Match:
        found = [each for chain in (*chains, tail) for each in chain]
        groups = [each.group for each in found if each.unit.mean is None]
        group = groups[0] if groups else None
        if any([other is not group for other in groups]):  # noqa: C419
            raise Ineligible("its BatchNorms do not share statistics with the same processes")
        if group is not None and torch.compiler.is_compiling():
            raise Ineligible("SyncBatchNorm is being compiled")
        stage = Stage(
            tuple([tuple([each.unit for each in chain]) for chain in chains]),
            tuple([each.unit for each in tail]),
            window,
            self.options(group, layers.memory_efficient)._replace(prepend=layers.prepend),
            self.entry,
        )
        masks = []
        for index, (unit, _, dropout, _, _) in enumerate(found):
            if dropout is not None:
                rate, by_channel = dropout
                pixels = 1 if by_channel else math.prod(self.grid.sizes)
                shape = (self.grid.batch, pixels, unit.outputs)
                masks.append(Mask(index * UNIT_TENSORS + UNIT_MASK, shape, rate))
        updated = [each.running.mean for each in found if each.running is not None]
        frozen = [each.unit.mean for each in found if each.unit.mean is not None]
        if not torch.compiler.is_compiling() and {*map(id, updated)} & {*map(id, frozen)}:
            raise Ineligible("one BatchNorm reads the statistics that another updates")
        call = Call.of(stage, self.grid, self.x.shape[1], [each.running for each in found])
        return Match(call, masks, tail[-1].end if tail else 0)

    def options(self, group: Any = None, recompute: bool = False) -> Options:
        x = self.x
        if x.dtype not in _FLOATS or x.dtype not in (self.dtype, torch.float32):
            raise Ineligible(f"the input is {x.dtype} and the convolutions run in {self.dtype}")
        if x.numel() == 0 and group is None:
            raise Ineligible("the input is empty")
        if self.grid.pixels >= _MAX_PIXELS:
            raise Ineligible(f"the batch has {_MAX_PIXELS} pixels or more")
        # A rank with an empty batch must still take part in every exchange.
        backend, reason = kernels.choose(self.device, self.dtype)
        if backend == "stock" and not recompute:
            raise Ineligible(reason)
        backend = "reference" if backend == "stock" or not x.numel() else backend
        return Options(backend, self.dtype, recompute=recompute, group=group)

    def _tail(self, steps: Sequence[Step], channels: int) -> tuple[list[_Found], Window | None]:
        first = self._activation(steps, 0, channels)
        if first.end < len(steps) and (window := self._window(steps[first.end])) is not None:
            return [first._replace(end=first.end + 1)], window
        first = self._convolution(first, steps, channels)
        if first.end < len(steps) and (window := self._window(steps[first.end])) is not None:
            assert first.unit.weight is not None
            pointwise = math.prod(first.unit.weight.shape[2:]) == 1
            if pointwise and not window.maximum and first.dropout is None:
                return [first._replace(end=first.end + 1)], window
        return [first], None

    def _window(self, step: Step) -> Window | None:
        window = None if is_observed(step) else leaves.window_of(step, self.grid.sizes)
        if window is None:
            return None
        if window.maximum and math.prod(window.size) > _MAX_WINDOW:
            return None
        if not window.maximum and (window.size != window.stride or any(window.padding)):
            return None
        validation.check_size(self.x, [window])
        return window

    def _chain(self, steps: Sequence[Step], at: int, channels: int) -> list[_Found]:
        first = self._convolution(self._activation(steps, at, channels), steps, channels)
        if first.end == len(steps) or leaves.norm_kind(steps[first.end]) is None:
            return [first]
        channels = first.unit.outputs
        return [
            first,
            self._convolution(self._activation(steps, first.end, channels), steps, channels),
        ]

    def _activation(self, steps: Sequence[Step], at: int, channels: int) -> _Found:
        """A BN and its ReLU."""
        kind = leaves.norm_kind(steps[at]) if at < len(steps) else None
        if kind is None:
            raise Ineligible(f"expected a BatchNorm, found {_name(steps, at)}")
        norm: Any = steps[at]
        require_unobserved(norm)
        if kind.activates:
            require_unobserved(norm.drop)
            if type(norm.drop) is not nn.Identity:
                raise Ineligible(f"a {type(norm).__name__} has dropout inside")
            activation: Sequence[Step] = [norm.act]
        else:
            at += 1
            activation = steps[at : at + 1]
        if not activation or type(activation[0]) is not nn.ReLU:
            raise Ineligible(f"expected a ReLU, found {_name(activation, 0)}")
        require_unobserved(activation[0])
        if kind.axes is not None and (kind.axes > 1 or self.axes != 0):
            validation.check_rank(self.x, kind.axes)
        if not 1 <= self.axes <= 3:
            raise Ineligible("the input does not have one to three spatial axes")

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
        group = synchronised.group_of(norm)
        unit = self.normalisation(
            channels,
            _attribute(norm, affine, "weight"),
            _attribute(norm, affine, "bias"),
            mean,
            var,
            training or mean is None,
            norm.eps,
            shared=group is not None,
        )
        return _Found(unit, running, None, group, at + 1)

    def normalisation(
        self,
        channels: int,
        gamma: Tensor | None,
        beta: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        batch_statistics: bool,
        eps: float,
        shared: bool = False,
    ) -> Unit:
        """A unit without a convolution."""
        for vector in (gamma, beta, mean, var):
            if vector is None:
                continue
            if not leaves.is_plain(vector):
                raise Ineligible(f"a BatchNorm holds {leaves.describe(vector)}")
            if vector.shape != (channels,):
                validation.check_channels(self.x, vector.numel(), channels)
                raise Ineligible("a BatchNorm's tensors are not vectors")
            if vector.device != self.device or not self._suits(vector.dtype):
                validation.check_weight(self.x, vector)
                raise Ineligible(f"a BatchNorm is {vector.dtype} and its input {self.x.dtype}")
            if not vector.is_contiguous():
                raise Ineligible("a BatchNorm's tensors are not contiguous")
        if (mean is None) != (var is None) or not (batch_statistics or mean is not None):
            raise InputError("running_mean and running_var must both be given outside training")
        if eps <= 0:
            raise Ineligible("a BatchNorm's eps is not positive")
        if batch_statistics:
            if self.single_value and not shared:
                raise validation.single_value_error(self.x, self.grid.sizes)
            mean = var = None
        return Unit(gamma, beta, None, None, mean, var, None, eps, 1.0)

    def _suits(self, dtype: torch.dtype) -> bool:
        own = self.x.dtype
        return dtype == own or (dtype == torch.float32 and own in (torch.bfloat16, torch.float16))

    def _convolution(self, found: _Found, steps: Sequence[Step], channels: int) -> _Found:
        """Adds the convolution that follows a BN and ReLU, and any dropout after it."""
        at = found.end
        if at >= len(steps) or type(steps[at]) is not leaves.CONVS[self.axes - 1]:
            raise Ineligible(f"expected a Conv{self.axes}d, found {_name(steps, at)}")
        conv: Any = steps[at]
        require_unobserved(conv)
        weight = _attribute(conv, conv._parameters, "weight")
        if not leaves.is_plain(weight):
            raise Ineligible(f"a convolution holds {leaves.describe(weight)}")
        ones = (1,) * self.axes
        if conv.stride != ones or conv.dilation != ones or conv.groups != 1:
            raise Ineligible("a convolution is strided, dilated or grouped")
        same = conv.padding == "same" or conv.padding == tuple([k // 2 for k in weight.shape[2:]])
        if not same or conv.padding_mode != "zeros":
            raise Ineligible("a convolution is not padded with zeros to keep the size")
        unit = self.convolution(
            found.unit, channels, weight, _attribute(conv, conv._parameters, "bias")
        )

        dropout = None
        at += 1
        if at < len(steps) and type(steps[at]) in leaves.DROPOUTS:
            step: Any = steps[at]
            require_unobserved(step)
            by_channel = type(step) in leaves.CHANNEL_DROPOUTS
            if not 0 <= step.p <= 1 or (
                by_channel and type(step) is not leaves.CHANNEL_DROPOUTS[self.axes - 1]
            ):
                raise Ineligible(f"a {type(step).__name__} does not suit its input")
            if step.training and step.p > 0:
                dropout = (step.p, by_channel)
                unit = unit._replace(keep_scale=1 / (1 - step.p) if step.p < 1 else 0.0)
            at += 1
        return _Found(unit, found.running, dropout, found.group, at)

    def convolution(self, unit: Unit, channels: int, weight: Tensor, bias: Tensor | None) -> Unit:
        """`unit` with a convolution of stride 1 that keeps the size."""
        for tensor in (weight, bias):
            if tensor is None:
                continue
            if not leaves.is_plain(tensor):
                raise Ineligible(f"a convolution holds {leaves.describe(tensor)}")
            if tensor.device != self.device or tensor.dtype != self.dtype:
                validation.check_weight(self.x, tensor)
        outputs, inputs, *sides = weight.shape
        if len(sides) != self.axes or any([side != 1 and side != 3 for side in sides]):  # noqa: C419
            raise Ineligible(f"a convolution's kernel is {'x'.join([str(side) for side in sides])}")
        validation.check_channels(self.x, inputs, channels)
        if outputs == 0 or inputs == 0 or (bias is not None and bias.shape != (outputs,)):
            raise Ineligible("a convolution has no channels, or a bias of the wrong shape")
        return Unit(unit.gamma, unit.beta, weight, bias, unit.mean, unit.var, None, unit.eps, 1.0)


def _name(steps: Sequence[Step], at: int) -> str:
    if at >= len(steps):
        return "nothing"
    return type(steps[at]).__name__ + (f" that {found}" if (found := observer(steps[at])) else "")
