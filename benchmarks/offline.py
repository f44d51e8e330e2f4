"""A card that is not there: Triton's real compiler and launcher, over a stand-in for the driver.

Tensors stay on the CPU, and a launch does nothing unless tests/device executes it.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from dense_kernels.files import replacing
from dense_kernels.kernels import devices, routes
from dense_kernels.kernels.gpu import cards
from dense_kernels.kernels.gpu.cards import Card

CARDS = {
    card.capability: card
    for card in (
        Card("V100", 70, 80, 96 << 10),
        Card("T4", 75, 40, 64 << 10),
        Card("A100", 80, 108, 163 << 10),
        Card("RTX 3090", 86, 82, 99 << 10),
        Card("RTX 4090", 89, 128, 99 << 10),
        Card("H100", 90, 132, 227 << 10),
        Card("B200", 100, 148, 227 << 10),
        Card("RTX 5090", 120, 170, 99 << 10),
    )
}


def built(name: str, command: list[str], sources: list[Path]) -> Path:
    """The shared library that `command` makes of the first source. It is kept until one changes."""
    digest = hashlib.sha256(b"".join([repr(command).encode(), *map(Path.read_bytes, sources)]))
    path = Path(__file__).parents[1] / "build" / digest.hexdigest()[:16] / name
    if not path.exists():
        with replacing(path) as partial:
            subprocess.run([*command, "-shared", "-fPIC", sources[0], "-o", partial], check=True)
    return path


@functools.cache
def stand_in_driver() -> ctypes.CDLL:
    if torch.cuda.is_available():  # which PyTorch thus finds out before it could meet the stand-in
        raise RuntimeError(
            "this process has a real driver; hide its cards with CUDA_VISIBLE_DEVICES="
        )
    source = Path(__file__).with_name("stand_in_driver.c")
    path = built("libcuda.so.1", ["cc", "-O2", "-Wl,-soname,libcuda.so.1"], [source])
    with contextlib.suppress(FileExistsError):
        path.with_name("libcuda.so").symlink_to(path.name)
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@functools.cache
def _triton_driver() -> Any:
    stand_in_driver()
    return CudaDriver()


@contextlib.contextmanager
def offline_card(card: Card, number: int = 0, tf32: bool | None = None) -> Iterator[None]:
    """Within this context, models on the CPU take the route that the fixed rule gives `card`.

    Cards of different `number` share no loaded binary. TF32 follows PyTorch's switches by default.
    """
    driver, gpu = _triton_driver(), devices.Gpu(torch.device("cpu"))
    ctypes.c_int.in_dll(stand_in_driver(), "shared_bytes").value = card.shared_bytes
    driver.get_current_device = lambda: 1000 * number + card.capability
    driver.get_current_stream = lambda _: number
    driver.get_device_capability = lambda _=None: divmod(card.capability, 10)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(cards, "card_of", lambda _: card),
        mock.patch.object(
            cards, "allows_tf32", cards.allows_tf32 if tf32 is None else lambda: tf32
        ),
        mock.patch.object(devices, "describe", lambda _: gpu),
        mock.patch.object(
            routes, "route_for", lambda device, dtype, _: routes.by_rule(device, dtype)
        ),
    ):
        yield
