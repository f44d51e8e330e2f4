"""Result files."""

import contextlib
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

import dense_kernels as dk

from ..files import replacing

FORMAT = 1
_PACKAGES = ("dense-kernels", "torch", "torchvision", "triton", "timm", "onnxruntime", "openvino")


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def environment(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": processor_name(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else None,
        "backend": dk.backend_for(device)[0],
        "versions": versions,
    }


def save(result: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT, **result}, indent=1) + "\n")


def load(path: Path, kind: str) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"cannot read {path}: it is truncated or not JSON ({error})") from None
    if not isinstance(result, dict) or result.get("kind") != kind:
        raise ValueError(f"{path} is not a result of `dense-kernels {kind}`")
    if result.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {result.get('format')!r}, and this release reads format {FORMAT}"
        )
    return result
