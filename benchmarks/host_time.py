"""The host's time for a training step on the GPU path, beside that of the stock modules.

Both run DenseNet-121's 58 layers one channel wide, so that eager's arithmetic hardly counts. Ours
goes through Triton's launcher into the stand-in driver.
"""

import itertools
import statistics
import time
from unittest import mock

import torch
import torchvision
from torch import nn

import dense_kernels as dk
from dense_kernels.kernels.gpu import vetting
from dense_kernels.tools.precision import PRECISIONS

from .offline import CARDS, offline_card


def _seconds(model: nn.Module, parameters: list[nn.Parameter], size: tuple[int, ...]) -> float:
    x = torch.randn(2, *size, 3).movedim(-1, 1)
    start = time.perf_counter()
    for parameter in parameters:
        parameter.grad = None
    with PRECISIONS["bf16"].autocast("cpu"):
        y = model(x)
    y.sum().backward()
    return time.perf_counter() - start


def report() -> None:
    torch.set_num_threads(1)
    classes = {"dense-kernels": dk.DenseNet, "eager": torchvision.models.DenseNet}
    models = {
        name: cls(1, num_init_features=2, bn_size=1, num_classes=2) for name, cls in classes.items()
    }
    parameters = {name: list(model.parameters()) for name, model in models.items()}
    # Sizes four apart differ in the first block too.
    fresh = list(itertools.product(range(33, 53, 4), repeat=2))
    with (
        offline_card(CARDS[90]),
        mock.patch.object(vetting, "fault_of", lambda *_: ""),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        for label, sizes in (("the same shape", [(32, 32)] * 200), ("a new shape", fresh)):
            rounds = [
                [_seconds(models[name], parameters[name], size) for name in models]
                for size in sizes
            ]
            for name, pick in (("median", statistics.median), ("fastest", min)):
                ours, eager = (pick(times) * 1e3 for times in zip(*rounds, strict=True))
                figures = f"dense-kernels {ours:.1f} ms, eager {eager:.1f} ms: {ours / eager:.2f}"
                print(f"{label}, {name}: {figures}")
