"""The layers of a DenseNet. Their children are stock modules under torchvision's names.

Each `forward` first offers the call to the fused path. The code after that is the stock
computation, which also is all that TorchScript, FX and the exporters see.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .dispatch import checkpointing, dispatcher, obstacles, patches, stock_modules
from .dispatch.descriptions import Composite, Dense, FunctionalDropout, Ineligible, Layers, Step


def require_positive(**values: object) -> None:
    for name, value in values.items():
        if not hasattr(value, "__index__") or value.__index__() < 1:
            raise ValueError(f"expected {name} to be a positive integer, got {value!r}")


def _require_rate(drop_rate: float) -> None:
    if not 0 <= drop_rate <= 1:
        raise ValueError(f"expected drop_rate between 0 and 1, got {drop_rate}")


def for_axes(classes: Sequence[Any], spatial_dims: int) -> Any:
    """Picks from a 1D, a 2D and a 3D class."""
    if spatial_dims not in (1, 2, 3):
        raise ValueError(f"expected spatial_dims to be 1, 2 or 3, got {spatial_dims!r}")
    return classes[spatial_dims - 1]


def per_layer(name: str, value: Any, count: int) -> list[Any]:
    """One value for all, or a sequence with one each."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"expected {name} to be one value or {count} values, got {len(value)}")
    return list(value)


def _add_unit(
    owner: nn.Module,
    suffix: str,
    inputs: int,
    outputs: int,
    side: int,
    spatial_dims: int,
    bias: bool = False,
) -> None:
    conv = for_axes(stock_modules.CONVS, spatial_dims)
    owner.add_module(f"norm{suffix}", for_axes(stock_modules.NORMS, spatial_dims)(inputs))
    owner.add_module(f"relu{suffix}", nn.ReLU(inplace=True))
    owner.add_module(f"conv{suffix}", conv(inputs, outputs, side, padding=side // 2, bias=bias))


class FusedSequential(Composite, nn.Sequential, describes_forward=True):
    """An `nn.Sequential` that fuses the dense blocks, BNs, ReLUs, convolutions and pools in it."""

    def _steps(self) -> list[Step]:
        obstacles.require_unpatched(nn.Sequential)
        return list(self._modules.values())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):  # subclasses have constructors of their own
            return FusedSequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            fused = dispatcher.run_composite(self, input)
            if fused is not None:
                return fused
            return super().forward(input)
        for module in self:
            input = module(input)
        return input


class BNReLUConv(FusedSequential):
    """BatchNorm, ReLU and a convolution that keeps the size: `norm`, `relu` and `conv`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        *,
        bias: bool = False,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        require_positive(
            in_channels=in_channels, out_channels=out_channels, kernel_size=kernel_size
        )
        if kernel_size % 2 == 0:
            raise ValueError(f"expected an odd kernel_size, got {kernel_size}")
        _add_unit(self, "", in_channels, out_channels, kernel_size, spatial_dims, bias)


class Transition(FusedSequential):
    """BatchNorm, ReLU, a 1x1 convolution and an average pool that halves each axis."""

    def __init__(
        self,
        num_input_features: int,
        num_output_features: int,
        *,
        drop_rate: float = 0.0,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        require_positive(
            num_input_features=num_input_features, num_output_features=num_output_features
        )
        _require_rate(drop_rate)
        _add_unit(self, "", num_input_features, num_output_features, 1, spatial_dims)
        if drop_rate > 0:
            self.drop = nn.Dropout(drop_rate)
        self.pool = for_axes(stock_modules.AVERAGE_POOLS, spatial_dims)(kernel_size=2, stride=2)


class DenseLayer(Composite, describes_forward=True):
    """One layer of a dense block. It takes a tensor or a list, and returns its new channels.

    With a bottleneck it is `norm1, relu1, conv1` (1x1) and `norm2, relu2, conv2` (3x3). A basic
    layer has the first three only, and its `conv1` is the 3x3.
    """

    if TYPE_CHECKING:  # TorchScript would try to resolve these
        norm1: nn.Module
        relu1: nn.Module
        conv1: nn.Module

    def __init__(
        self,
        num_input_features: int,
        growth_rate: int,
        bn_size: float,
        drop_rate: float = 0.0,
        memory_efficient: bool = False,
        *,
        bottleneck: bool = True,
        paper_dropout: bool = False,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        require_positive(num_input_features=num_input_features, growth_rate=growth_rate)
        _require_rate(drop_rate)
        if bottleneck:
            width = round(bn_size * growth_rate)
            require_positive(**{"bn_size * growth_rate": width})
            _add_unit(self, "1", num_input_features, width, 1, spatial_dims)
            _add_unit(self, "2", width, growth_rate, 3, spatial_dims)
        else:
            _add_unit(self, "1", num_input_features, growth_rate, 3, spatial_dims)
        self.drop_rate = float(drop_rate)
        self.paper_dropout = paper_dropout
        self.memory_efficient = memory_efficient

    def _steps(self) -> list[Step]:
        children: dict[str, Any] = self._modules
        dropout = [FunctionalDropout(self.drop_rate, self.training)] if self.drop_rate > 0 else []
        try:
            steps = [children["norm1"], children["relu1"], children["conv1"]]
            if "conv2" in children:
                steps += dropout if self.paper_dropout else []
                steps += [children["norm2"], children["relu2"], children["conv2"]]
        except KeyError:
            raise Ineligible("a layer has lost one of its modules") from None
        return steps + dropout

    def _concatenated(self, *features: Tensor) -> Tensor:
        patches.refresh()
        # A hook can tell the copy that stock makes even of a single tensor.
        alone = (
            len(features) == 1
            and stock_modules.norm_kind(self.norm1)
            and not obstacles.is_observed(self.norm1)
            and not obstacles.patch_of(Dense)
        )
        x = (
            features[0]
            if alone and obstacles.obstacle(features[0]) is None
            else torch.cat(features, 1)
        )
        fused = dispatcher.run_composite(self, x)
        return self._stock(x) if fused is None else fused

    def _stock(self, x: Tensor) -> Tensor:
        x = self.conv1(self.relu1(self.norm1(x)))
        if hasattr(self, "conv2"):
            if self.paper_dropout and self.drop_rate > 0:
                x = functional.dropout(x, self.drop_rate, self.training)
            x = self.conv2(self.relu2(self.norm2(x)))  # type: ignore[operator]
        if self.drop_rate > 0:
            x = functional.dropout(x, self.drop_rate, self.training)
        return x

    def forward(self, input: Tensor | list[Tensor]) -> Tensor:
        if isinstance(input, Tensor):  # noqa: SIM108
            features = [input]
        else:
            features = input
        if not torch.jit.is_scripting():  # noqa: SIM102
            if isinstance(features, (list, tuple)) and isinstance(features[0], Tensor):
                if self.memory_efficient and checkpointing.can_recompute(self, features[0]):
                    return checkpointing.recomputed(self, self._concatenated, *features)
                return self._concatenated(*features)
        return self._stock(torch.cat(features, 1))


class DenseBlock(Dense, nn.ModuleDict, describes_forward=True):
    """Layers `denselayer1`, `denselayer2`, ..., each of which reads all earlier channels.

    It returns its input followed by every layer's channels. `growth_rate` and `bn_size` may each
    be a sequence with a value for every layer.
    """

    def __init__(
        self,
        num_layers: int,
        num_input_features: int,
        bn_size: float | Sequence[float],
        growth_rate: int | Sequence[int],
        drop_rate: float = 0.0,
        memory_efficient: bool = False,
        *,
        bottleneck: bool = True,
        paper_dropout: bool = False,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        require_positive(num_layers=num_layers)
        growths = per_layer("growth_rate", growth_rate, num_layers)
        sizes = per_layer("bn_size", bn_size, num_layers)
        channels = num_input_features
        for number, (growth, size) in enumerate(zip(growths, sizes, strict=True), 1):
            self[f"denselayer{number}"] = DenseLayer(
                channels,
                growth,
                size,
                drop_rate,
                memory_efficient,
                bottleneck=bottleneck,
                paper_dropout=paper_dropout,
                spatial_dims=spatial_dims,
            )
            channels += growth

    def _layers(self) -> Layers:
        steps, memory_efficient = [], False
        obstacles.require_unpatched(Dense)
        for layer in self._modules.values():
            if not isinstance(layer, DenseLayer) or not obstacles.keeps_its_forward(layer):
                raise Ineligible(f"a layer is a {type(layer).__name__}, with a forward of its own")
            obstacles.require_unobserved(layer)
            steps.append(layer._steps())
            memory_efficient = memory_efficient or layer.memory_efficient
        return Layers(steps, False, memory_efficient)

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            fused = dispatcher.run_block(self, init_features)
            if fused is not None:
                return fused
        features = [init_features]
        for layer in self.values():
            features.append(layer(features))
        return torch.cat(features, 1)
