"""Loads checkpoints as people really save them, without running pickled code."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .errors import CheckpointError
from .extras import require

Weights = Any  # see `load_weights`
Model = TypeVar("Model", bound=nn.Module)

_NESTING = ("state_dict", "model", "model_state_dict", "net")
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
_DOTTED = re.compile(r"(?<=\.)(norm|conv)\.([12])(?=\.)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Loads all of `weights` into `model`, or raises `CheckpointError` and loads nothing.

    `weights` is a torchvision weights enum, a state dict, the path of a `.pth` or `.safetensors`
    file, or a Hugging Face name such as "timm/densenet121.tv_in1k".
    """
    _load(model, _fetch(weights, True, None))


def build_with_weights(
    build: Callable[..., Model],
    options: dict[str, Any],
    weights: Weights,
    progress: bool,
    torchvision_name: str | None,
) -> Model:
    """Builds a model and loads `weights`, whose classifier sets the default number of classes."""
    options = dict(options)
    if options.pop("pretrained", False) and weights is None:  # torchvision's older spelling
        weights = "DEFAULT"
    if weights is None or weights is False:
        return build(**options)
    state = _fetch("DEFAULT" if weights is True else weights, progress, torchvision_name)
    if "classifier.weight" in (canonical := _canonical(state)):
        options.setdefault("num_classes", len(canonical["classifier.weight"]))
    model = build(**options)
    _load(model, state)
    return model


def _fetch(weights: Weights, progress: bool, torchvision_name: str | None) -> Mapping[str, Any]:
    if isinstance(weights, str) and not os.path.exists(weights):
        if torchvision_name and re.fullmatch(r"(\w+_Weights\.)?[A-Z][A-Z0-9_]*", weights):
            weights = _torchvision_weights(torchvision_name, weights)
        elif _HUB_NAME.fullmatch(weights) and not weights.endswith(_FILE_SUFFIXES):
            weights = _download(weights)
    if hasattr(weights, "url"):
        weights = torch.hub.load_state_dict_from_url(
            weights.url, map_location="cpu", progress=progress, check_hash=True, weights_only=True
        )
    elif isinstance(weights, (str, os.PathLike)):
        weights = read_checkpoint(Path(weights).expanduser())
    while isinstance(weights, Mapping):
        nested = [key for key in _NESTING if isinstance(weights.get(key), Mapping)]
        if not nested:
            return weights
        weights = weights[nested[0]]
    raise CheckpointError(f"expected weights to be a state dict, got a {type(weights).__name__}")


def _torchvision_weights(model_name: str, name: str) -> Any:
    try:
        choices = require("torchvision.models", "weights").get_model_weights(model_name)
    except ValueError:
        raise CheckpointError(f"torchvision has no weights for {model_name}") from None
    try:
        return choices.verify(name)
    except KeyError:
        known = ", ".join(choices.__members__)
        raise CheckpointError(f"{model_name} has no weights {name!r}; it has {known}") from None


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "weights")
    try:
        try:
            return Path(hub.hf_hub_download(name, "model.safetensors"))
        except hub.errors.EntryNotFoundError:
            return Path(hub.hf_hub_download(name, "pytorch_model.bin"))
    except (OSError, hub.errors.EntryNotFoundError) as error:
        raise CheckpointError(
            f"{name!r} is no file here, and Hugging Face gave no weights for it ({type(error).__name__})"
        ) from error


def read_checkpoint(path: Path) -> Any:
    """The contents of a `.safetensors` file or a `torch.save` file, on the CPU."""
    if not path.is_file():
        raise FileNotFoundError(f"no checkpoint at {path}")
    safe = require("safetensors.torch", "weights") if path.suffix == ".safetensors" else None
    try:
        return (
            safe.load_file(path)
            if safe
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except Exception as error:  # damaged files raise half a dozen unrelated types
        refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = (
            f"it holds a pickled {refused[1]}, and loading that could run code; save a state_dict"
            if refused
            else "it is truncated, damaged or not a checkpoint"
        )
        raise CheckpointError(f"cannot read {path}: {cause}") from error


def _canonical_key(key: str) -> str:
    return _DOTTED.sub(r"\1\2", _WRAPPERS.sub("", key))


def _canonical(state: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {_canonical_key(str(key)): value for key, value in state.items()}
    if len(renamed) != len(state):
        raise CheckpointError("the checkpoint holds some keys twice, under different prefixes")
    return renamed


def _listed(label: str, keys: list[str]) -> list[str]:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return [f"{label}: {', '.join(keys[:5])}{more}"] if keys else []


def _load(model: nn.Module, state: Mapping[str, Any]) -> None:
    given, current = _canonical(state), model.state_dict()
    own = _canonical(current)
    for key, value in own.items():
        if key.endswith("num_batches_tracked"):
            given.setdefault(key, torch.zeros_like(value))
    misshapen = [
        f"{key} is {tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__}, "
        f"expected {tuple(own[key].shape)}"
        for key, value in given.items()
        if key in own and not (isinstance(value, Tensor) and value.shape == own[key].shape)
    ]
    faults = (
        _listed("missing", [key for key in own if key not in given])
        + _listed("unexpected", [key for key in given if key not in own])
        + _listed("wrong shape", misshapen)
    )
    if faults:
        raise CheckpointError(f"the checkpoint does not fit the model; {'; '.join(faults)}")
    model.load_state_dict({key: given[_canonical_key(key)] for key in current})
