"""The DenseNet family."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .dispatch import dispatcher, obstacles, stock_modules
from .dispatch.descriptions import Composite, Step
from .modules import DenseBlock, FusedSequential, Transition, for_axes, per_layer, require_positive
from .weights import Weights, build_with_weights

# The head's functional calls, as steps.
_RELU = nn.ReLU(inplace=True)
_GLOBAL_POOLS = tuple(pool(1) for pool in stock_modules.GLOBAL_POOLS)
_FLATTEN = nn.Flatten()


class DenseNet(Composite, describes_forward=True):
    """A DenseNet with torchvision's arguments, attribute paths and `state_dict` keys.

    Args:
        growth_rate: channels that a layer adds. A sequence has an entry for each block, and each
            entry may be a sequence with one for each layer.
        block_config: layers in each block.
        num_init_features: channels that the stem produces.
        bn_size: a bottleneck's width over the growth rate; may differ as `growth_rate` may.
        drop_rate: dropout after each layer's last convolution.
        num_classes: outputs of the classifier.
        memory_efficient: recompute the bottlenecks in backward instead of saving them.
        in_channels: channels of the input.
        spatial_dims: 1, 2 or 3.
        bottleneck: False gives basic layers, a single 3x3 convolution each.
        compression: the share of channels that a transition keeps, or one for each transition.
        stem: "imagenet" is a 7x7/2 convolution, BN, ReLU and a 3x3/2 max pool; "cifar" is one 3x3.
        paper_dropout: put dropout after every convolution but the first, as the paper does.
        init: scale the initial convolution weights by "fan_in" (torchvision) or "fan_out" (paper).
    """

    def __init__(
        self,
        growth_rate: int | Sequence[int | Sequence[int]] = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: float | Sequence[float | Sequence[float]] = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
        memory_efficient: bool = False,
        *,
        in_channels: int = 3,
        spatial_dims: int = 2,
        bottleneck: bool = True,
        compression: float | Sequence[float] = 0.5,
        stem: Literal["imagenet", "cifar"] = "imagenet",
        paper_dropout: bool = False,
        init: Literal["fan_in", "fan_out"] = "fan_in",
    ) -> None:
        super().__init__()
        blocks = len(block_config)
        require_positive(
            num_init_features=num_init_features,
            num_classes=num_classes,
            in_channels=in_channels,
            **{"len(block_config)": blocks},
        )
        thetas = per_layer("compression", compression, blocks - 1)
        if not all(0 < theta <= 1 for theta in thetas):
            raise ValueError(f"expected compression above 0 and at most 1, got {compression}")
        if init not in ("fan_in", "fan_out"):
            raise ValueError(f"expected init to be 'fan_in' or 'fan_out', got {init!r}")

        self.spatial_dims = spatial_dims
        self.features = _stem(stem, in_channels, num_init_features, spatial_dims)
        channels = num_init_features
        shapes = zip(
            block_config,
            per_layer("bn_size", bn_size, blocks),
            per_layer("growth_rate", growth_rate, blocks),
            strict=True,
        )
        for number, (layers, size, growth) in enumerate(shapes, 1):
            block = DenseBlock(
                layers,
                channels,
                size,
                growth,
                drop_rate,
                memory_efficient,
                bottleneck=bottleneck,
                paper_dropout=paper_dropout,
                spatial_dims=spatial_dims,
            )
            self.features.add_module(f"denseblock{number}", block)
            channels += sum(per_layer("growth_rate", growth, layers))
            if number < blocks:
                # The nudge keeps 0.29 * 100 at 29.
                narrowed = math.floor(thetas[number - 1] * channels + 1e-9)
                rate = drop_rate if paper_dropout else 0.0
                transition = Transition(
                    channels, narrowed, drop_rate=rate, spatial_dims=spatial_dims
                )
                self.features.add_module(f"transition{number}", transition)
                channels = narrowed
        self.features.add_module("norm5", for_axes(stock_modules.NORMS, spatial_dims)(channels))
        self.classifier = nn.Linear(channels, num_classes)

        for module in self.modules():
            if isinstance(module, stock_modules.CONVS):
                nn.init.kaiming_normal_(module.weight, mode=init)
        nn.init.zeros_(self.classifier.bias)

    def _steps(self) -> list[Step]:
        head = _RELU, _GLOBAL_POOLS[self.spatial_dims - 1], _FLATTEN
        for step in head:  # a patch to its class is none to the function
            obstacles.require_unobserved(step)
        return [self.features, *head, self.classifier]

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            fused = dispatcher.run_composite(self, x)
            if fused is not None:
                return fused
        x = functional.relu(self.features(x), inplace=True)
        if self.spatial_dims == 1:
            x = functional.adaptive_avg_pool1d(x, 1)
        elif self.spatial_dims == 2:
            x = functional.adaptive_avg_pool2d(x, (1, 1))
        else:
            x = functional.adaptive_avg_pool3d(x, (1, 1, 1))
        logits: Tensor = self.classifier(torch.flatten(x, 1))
        return logits


def _stem(kind: str, inputs: int, outputs: int, spatial_dims: int) -> FusedSequential:
    conv, stem = for_axes(stock_modules.CONVS, spatial_dims), FusedSequential()
    if kind == "cifar":
        stem.conv0 = conv(inputs, outputs, 3, padding=1, bias=False)
    elif kind == "imagenet":
        stem.conv0 = conv(inputs, outputs, 7, stride=2, padding=3, bias=False)
        stem.norm0 = for_axes(stock_modules.NORMS, spatial_dims)(outputs)
        stem.relu0 = nn.ReLU(inplace=True)
        stem.pool0 = for_axes(stock_modules.MAX_POOLS, spatial_dims)(3, stride=2, padding=1)
    else:
        raise ValueError(f"expected stem to be 'imagenet' or 'cifar', got {kind!r}")
    return stem


def _imagenet(
    depth: int,
    growth_rate: int,
    blocks: tuple[int, ...],
    weights: Weights,
    progress: bool,
    options: dict[str, Any],
) -> DenseNet:
    def build(**kwargs: Any) -> DenseNet:
        return DenseNet(growth_rate, blocks, 2 * growth_rate, **kwargs)

    return build_with_weights(build, options, weights, progress, f"densenet{depth}")


def densenet121(weights: Weights = None, *, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-121. `weights` is what `load_weights` takes; the rest goes to `DenseNet`.

    The weights decide `num_classes` and `in_channels`. Another number of classes gets a new
    classifier, and another number of channels an adapted first convolution.
    """
    return _imagenet(121, 32, (6, 12, 24, 16), weights, progress, kwargs)


def densenet161(weights: Weights = None, *, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-161; see `densenet121`."""
    return _imagenet(161, 48, (6, 12, 36, 24), weights, progress, kwargs)


def densenet169(weights: Weights = None, *, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-169; see `densenet121`."""
    return _imagenet(169, 32, (6, 12, 32, 32), weights, progress, kwargs)


def densenet201(weights: Weights = None, *, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-201; see `densenet121`."""
    return _imagenet(201, 32, (6, 12, 48, 32), weights, progress, kwargs)


def densenet264(weights: Weights = None, *, progress: bool = True, **kwargs: Any) -> DenseNet:
    """DenseNet-264; see `densenet121`."""
    return _imagenet(264, 32, (6, 12, 64, 48), weights, progress, kwargs)


def densenet_cifar(
    depth: int = 100,
    growth_rate: int = 12,
    *,
    bottleneck: bool = True,
    compression: float = 0.5,
    num_classes: int | None = None,
    weights: Weights = None,
    **kwargs: Any,
) -> DenseNet:
    """The paper's model for small images: three equal blocks and `depth` weighted layers in all.

    Dropout and initialisation follow the paper unless `paper_dropout` or `init` say otherwise.
    `weights` is as for `densenet121`. Without any, `num_classes` defaults to 10.
    """
    period = 6 if bottleneck else 3
    require_positive(depth=depth, growth_rate=growth_rate)
    if depth <= 4 or (depth - 4) % period:
        below = max(depth - (depth - 4) % period, 4 + period)
        raise ValueError(
            f"expected a depth of {period}n + 4, such as {below} or {below + period}, got {depth}"
        )
    options = {
        "growth_rate": growth_rate,
        "block_config": ((depth - 4) // period,) * 3,
        "num_init_features": 2 * growth_rate if bottleneck and compression < 1 else 16,
        "num_classes": num_classes,
        "bottleneck": bottleneck,
        "compression": compression,
        "stem": "cifar",
        "paper_dropout": True,
        "init": "fan_out",
    }
    build = functools.partial(DenseNet, num_classes=10)
    return build_with_weights(build, options | kwargs, weights, True, "densenet_cifar")
