"""What a card has, and whether float32 may use its tensor cores."""

import functools
import os
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    name: str
    capability: int  # 0 for AMD's
    processors: int
    shared_bytes: int  # the most for one program


@functools.cache
def card_of(device: torch.device) -> Card:
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.cuda is None:
        return Card(found.name, 0, found.multi_processor_count, 64 << 10)
    capability = 10 * found.major + found.minor
    return Card(
        found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin
    )


def allows_tf32() -> bool:
    """Whether stock's convolutions would use it."""
    cudnn: Any = torch.backends.cudnn
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" or not cudnn.enabled:
        return False
    return bool(cudnn.conv.fp32_precision == "tf32")
