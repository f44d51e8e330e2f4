"""Reads modules as units for one input, and validates every tensor that they hold."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..autograd.running_stats import Running
from ..errors import InputError
from ..kernels.protocol import Grid
from ..schedule.stage import (
    Convolution,
    Dropout,
    Normalisation,
    Unit,
)
from ..torch_internals import is_plain
from . import stock_modules, sync_batch_norm, validation
from .dense_layer import UnitModules
from .descriptions import Ineligible
from .obstacles import require_unobserved


class Found(NamedTuple):
    unit: Unit
    running: Running | None
    group: Any


def attribute(module: nn.Module, store: dict[str, Any], name: str) -> Any:
    # Module.__getattr__ is slow, but replicas and wrappers keep tensors as plain attributes.
    return store[name] if name in store else getattr(module, name)


class UnitReader:
    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.axes = x.dim() - 2
        self.grid = Grid.of(x) if self.axes > 0 else Grid(0, ())
        self.device = x.device
        self.dtype = validation.compute_dtype(x)

    def chain(self, units: list[UnitModules], channels: int) -> list[Found]:
        chain = []
        for modules in units:
            chain.append(self.unit(modules, channels))
            conv = chain[-1].unit.conv
            channels = channels if conv is None else conv.weight.shape[0]
        return chain

    def unit(self, modules: UnitModules, channels: int) -> Found:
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
            own = [attribute(conv, conv._parameters, name) for name in ("weight", "bias")]
            conv = self.convolution(channels, Convolution(own[0], own[1], modules.window))
        if dropout is not None:
            by_channel = type(dropout) in stock_modules.CHANNEL_DROPOUTS
            fits = not by_channel or type(dropout) is stock_modules.CHANNEL_DROPOUTS[self.axes - 1]
            if not (fits and 0 <= dropout.p <= 1):
                raise Ineligible(f"a {type(dropout).__name__} does not suit its input")
            dropout = Dropout(dropout.p, by_channel) if dropout.training and dropout.p > 0 else None
        return Found(Unit(norm, modules.activation, conv, dropout, modules.then), running, group)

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
            attribute(norm, buffers, "running_mean"),
            attribute(norm, buffers, "running_var"),
        )
        training = norm.training and not kind.frozen
        running = None
        if training and norm.track_running_stats and mean is not None:
            running = Running(
                mean, var, attribute(norm, buffers, "num_batches_tracked"), norm.momentum
            )
            if running.momentum is None and running.batches is None:
                raise Ineligible("a BatchNorm has neither a momentum nor a batch count")
        group = sync_batch_norm.group_of(norm)
        gamma, beta = attribute(norm, affine, "weight"), attribute(norm, affine, "bias")
        given = Normalisation(gamma, beta, mean, var, norm.eps)
        shared = group is not None
        return self.normalisation(channels, given, training or mean is None, shared), running, group

    def _per_image_norm(self, norm: Any, over: str, channels: int) -> Normalisation:
        gamma, beta = [attribute(norm, norm._parameters, name) for name in ("weight", "bias")]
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
