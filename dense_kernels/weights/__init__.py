"""Loads checkpoints as people really save them, without running pickled code."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .matching import State, find
from .sources import Weights, fetch

__all__ = ["Weights", "build_with_weights", "load_weights"]

Model = TypeVar("Model", bound=nn.Module)

_STEM, _HEAD, _HEAD_BIAS = "features.conv0.weight", "classifier.weight", "classifier.bias"
# The constructor's arguments that a checkpoint can decide, and the axes that show them.
_SIZES = {"in_channels": (_STEM, 1), "num_classes": (_HEAD, 0)}


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Loads every tensor of `model` from `weights`, or raises `CheckpointError` and loads nothing.

    `weights` is a torchvision weights enum, a state dict, the path of a `.pth` or `.safetensors`
    file, or a Hugging Face name such as "timm/densenet121.tv_in1k", with an optional "@revision".
    Where a file holds several sets of weights, "model.pth#ema" chooses the one under `ema`.
    """
    model.load_state_dict(find(model.state_dict(), *fetch(weights, True, None)))


def build_with_weights(
    build: Callable[..., Model],
    options: dict[str, Any],
    weights: Weights,
    progress: bool,
    torchvision_name: str,
) -> Model:
    """Builds a model from `weights`, which decide `in_channels` and `num_classes` unless given."""
    options = {k: v for k, v in options.items() if k not in _SIZES or v is not None}
    if options.pop("pretrained", False) and weights is None:  # torchvision's older spelling
        weights = "DEFAULT"
    if weights is None or weights is False:
        return build(**options)
    source = fetch("DEFAULT" if weights is True else weights, progress, torchvision_name)
    model = build(**options)
    own = model.state_dict()
    state = find(own, *source, adapt=functools.partial(_adapted, options))
    sizes = {name: state[key].shape[axis] for name, (key, axis) in _SIZES.items()}
    if any(sizes[name] != own[key].shape[axis] for name, (key, axis) in _SIZES.items()):
        model = build(**options | sizes)
    model.load_state_dict(state)
    return model


def _adapted(options: Mapping[str, Any], found: State, own: State) -> tuple[State, State]:
    """The checkpoint's tensors fitted to the sizes that were given, and the model's to the rest."""
    found, own = dict(found), dict(own)
    if _alike_but_for(1, found.get(_STEM), own[_STEM]):
        if "in_channels" in options:
            found[_STEM] = _for_channels(found[_STEM], own[_STEM].shape[1])
        else:
            own[_STEM] = found[_STEM]
    has_head = _alike_but_for(0, found.get(_HEAD), own[_HEAD])
    if "num_classes" not in options:
        if has_head:
            own[_HEAD], own[_HEAD_BIAS] = found[_HEAD], found[_HEAD][:, 0]
    elif len(found[_HEAD]) != len(own[_HEAD]) if has_head else _HEAD not in found:
        found[_HEAD], found[_HEAD_BIAS] = own[_HEAD], own[_HEAD_BIAS]
    return found, own


def _alike_but_for(axis: int, found: object, own: Tensor) -> bool:
    return (
        isinstance(found, Tensor)
        and found.dim() == own.dim()
        and all(found.shape[at] == size for at, size in enumerate(own.shape) if at != axis)
    )


def _for_channels(weight: Tensor, channels: int) -> Tensor:
    """timm's rule, which keeps the response to a grey image about the same."""
    trained = weight.shape[1]
    if channels == trained:
        return weight
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    if channels == 1:
        return weight.sum(1, keepdim=True)
    repeated = torch.cat([weight] * math.ceil(channels / trained), 1)
    return repeated[:, :channels] * (trained / channels)
