"""A user's model with none of our modules in it, whether it was converted or built from them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import dense_kernels as dk

from ..extras import require
from ..modules import FusedSequential


class _Layer(nn.Module):
    """For the layers that torchvision's cannot be."""

    def forward(self: Any, input: Tensor | list[Tensor]) -> Tensor:
        features = [input] if isinstance(input, Tensor) else input
        return dk.DenseLayer._stock(self, torch.cat(features, 1))


class _Net(nn.Module):
    """For one or three axes."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).relu_().flatten(2).mean(2))


def copy_of(model: nn.Module) -> nn.Module:
    """Only classes change, so the user's own code still finds every attribute."""
    densenet = require("torchvision.models.densenet", "cli")
    twin = dk.unfuse(copy.deepcopy(model))
    for module in twin.modules():
        if isinstance(module, dk.DenseNet):
            _become(module, dk.DenseNet, densenet.DenseNet if module.spatial_dims == 2 else _Net)
        elif isinstance(module, dk.DenseBlock):
            _become(module, dk.DenseBlock, densenet._DenseBlock)
        elif isinstance(module, FusedSequential):
            _become(module, FusedSequential, nn.Sequential)
        elif isinstance(module, dk.DenseLayer):
            usual = hasattr(module, "conv2") and not (module.paper_dropout and module.drop_rate)
            module.memory_efficient = False
            if usual and type(module) is dk.DenseLayer:
                _become(module, dk.DenseLayer, densenet._DenseLayer)
            else:
                del module.memory_efficient  # or `bench` would time it as an efficient peer
                _become(module, dk.DenseLayer, _Layer)
    return twin


def _become(module: nn.Module, ours: type[nn.Module], stock: type[nn.Module]) -> None:
    cls = type(module)
    if cls.__module__.startswith("dense_kernels."):
        module.__class__ = stock
    else:  # a user's subclass keeps its methods, and `super().forward` is the stock one
        plain = type(ours.__name__, (ours,), {"forward": stock.forward})
        module.__class__ = type(cls.__name__, (cls, plain), {})
