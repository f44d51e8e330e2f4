"""Small models with stock twins, and assertions that apply the accuracy rule."""

import contextlib
import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torchvision.models import densenet

import dense_kernels as dk
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import PRECISIONS
from tests.device import emulated

ROOT = Path(__file__).resolve().parents[1]
SMALL = {"growth_rate": 8, "block_config": (2, 2), "num_init_features": 16, "num_classes": 5}
FP32, BF16 = PRECISIONS["fp32"], PRECISIONS["bf16"]


@contextlib.contextmanager
def card(capability=90):
    """The machine's own card or, without one, the test device as this one. Gives the device."""
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        with emulated(capability):
            yield torch.device("cpu")


def twins(kind="built", **options):
    """A small DenseNet of ours, built or converted, and torchvision's with the same state.

    A tier is a converted one whose last block has layers of that tier.
    """
    stock = densenet.DenseNet(**SMALL | options)
    for layer in stock.features[-2].values():
        if kind == "first tier":
            layer.relu1, layer.norm2 = nn.LeakyReLU(0.2, True), nn.Identity()
            layer.conv2 = nn.Conv2d(layer.conv2.in_channels, layer.conv2.out_channels, 3, 1, 2, 2)
        elif kind == "second tier":
            layer.norm1, layer.relu1 = nn.GroupNorm(2, layer.conv1.in_channels), nn.PReLU()
            layer.norm2, layer.relu2 = nn.GroupNorm(1, layer.conv2.in_channels), nn.SiLU()
    accuracy.randomise(stock)
    if kind != "built":
        return dk.fuse(copy.deepcopy(stock)), stock
    ours = dk.DenseNet(**SMALL | options)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def images(batch=3, **options):
    return torch.randn(batch, 3, 20, 24, **options)


def assert_passes(findings):
    assert findings
    failed = [finding for finding in findings if not finding.passed]
    assert not failed, f"{len(failed)} of {len(findings)}: {failed[:5]}"


def assert_accurate(make, shape, precision=FP32, device="cpu", **options):
    """`make` returns our module and its stock twin, or ours alone to compare with its own graph."""

    def build():
        made = make()
        ours, stock = made if isinstance(made, tuple) else (made, accuracy.as_stock(made))
        return accuracy.Case(ours.double(), stock.double(), torch.randn(shape, dtype=torch.float64))

    assert_passes(accuracy.compare(build, precision, device, **options))


def assert_same(ours, stock):
    """For float64 results: trees of tensors that agree as the accuracy rule demands."""
    tolerance = accuracy.FLOAT64_TOLERANCE
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


def state_after_step(model, x):
    y = model(x)
    y.square().sum().backward()
    return (
        y.detach(),
        {name: p.grad for name, p in model.named_parameters()},
        dict(model.named_buffers()),
    )


def per_extra_image(model, shape, precision=FP32, batches=(8, 16)):
    with precision.autocast("cpu"):
        low, high = (
            dk.profile_memory(model, torch.randn(batch, *shape)).peak_bytes for batch in batches
        )
    return (high - low) / (batches[1] - batches[0])


def is_fused(model, x):
    paths = dk.explain(model, x)
    return bool(paths) and all(path.fused for path in paths)


def python(*arguments, cwd=ROOT, check=True, **environment):
    """Runs Python in a process of its own."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        text=True,
        capture_output=True,
    )
    assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
    return done
