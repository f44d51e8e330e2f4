"""Result files."""

import contextlib
import importlib.metadata
import json
import math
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


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write(content: bytes, path: Path) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def save(result: dict[str, Any], path: Path) -> None:
    write(json.dumps(_finite({"format": FORMAT, **result}), indent=1).encode() + b"\n", path)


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
