"""Where weights come from: a file, torchvision, Hugging Face or the caller."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointError
from ..extras import require
from .reading import Unread, read_checkpoint

Weights = Any  # see `load_weights`

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")


class Source(NamedTuple):
    checkpoint: Any
    prefix: str | None  # of the set of weights that the user chose


def fetch(weights: Weights, progress: bool, torchvision_name: str | None) -> Source:
    prefix = None
    if isinstance(weights, str) and "#" in weights and not _exists(weights):
        name, _, chosen = weights.rpartition("#")
        if _exists(name) or _hub_name(name):
            weights, prefix = name, chosen
    if isinstance(weights, str) and not _exists(weights):
        if torchvision_name and re.fullmatch(r"(\w+_Weights\.)?[A-Z][A-Z0-9_]*", weights):
            weights = _torchvision_weights(torchvision_name, weights)
        elif hub_name := _hub_name(weights):
            weights = _download(*hub_name.groups())
    if isinstance(weights, (str, os.PathLike)):
        weights = read_checkpoint(Path(weights).expanduser())
    elif hasattr(weights, "url"):
        weights = torch.hub.load_state_dict_from_url(
            weights.url, map_location="cpu", progress=progress, check_hash=True, weights_only=True
        )
    if not isinstance(weights, (Mapping, list, tuple, Unread)):
        raise CheckpointError(
            f"expected weights to be a state dict, got a {type(weights).__name__}"
        )
    return Source(weights, prefix)


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _hub_name(name: str) -> re.Match[str] | None:
    match = _HUB_NAME.fullmatch(name)
    return None if match and match[1].endswith(_FILE_SUFFIXES) else match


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


def _download(name: str, revision: str | None) -> Path:
    hub = require("huggingface_hub", "weights")
    try:
        try:
            return Path(hub.hf_hub_download(name, "model.safetensors", revision=revision))
        except hub.errors.EntryNotFoundError:
            return Path(hub.hf_hub_download(name, "pytorch_model.bin", revision=revision))
    except (OSError, hub.errors.EntryNotFoundError) as error:
        pinned = f" at revision {revision!r}" if revision else ""
        raise CheckpointError(
            f"{name!r} is no file here, and Hugging Face gave no weights for it{pinned} "
            f"({type(error).__name__})"
        ) from error
