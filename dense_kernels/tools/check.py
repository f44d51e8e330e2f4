"""What was built, and whether it computes rightly on this machine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

import dense_kernels as dk

from .. import kernels
from ..kernels import cpu, native, trial
from ..kernels.devices import current
from ..kernels.gpu import copies
from . import accuracy, catalog
from .precision import AUTOCAST, PRECISIONS


class Outcome(NamedTuple):
    device: str
    precision: str
    subject: str
    passed: bool
    detail: str


def devices() -> list[torch.device]:
    return [
        torch.device("cpu"),
        *(torch.device("cuda", index) for index in range(torch.cuda.device_count())),
    ]


def installation() -> dict[str, str]:
    found = {f"{name} library": native.library(name).fault or "built" for name in ("cpu", "cuda")}
    for device in devices():
        for name in AUTOCAST:
            backend, reason = dk.backend_for(device, PRECISIONS[name].compute)
            notes = [backend, reason]
            if backend != "stock" and device.type == "cpu":
                notes.insert(1, cpu.current_level())
            elif backend != "stock" and copies.fault(device):
                notes.append(f"PyTorch does the planar copies, because {copies.fault(device)}")
            label = f"backend for {device}" + ("" if name == "fp32" else f" in {name}")
            found[label] = ", ".join(filter(None, notes))
    if not torch.cuda.is_available():
        found["backend for cuda"] = "none: there is no CUDA device"
    return found


def _stem() -> nn.Module:
    return dk.DenseNet(8, (1,), 24).features[1:4]


# Between them they run every kernel, forward and backward.
_SUBJECTS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "BN-ReLU-Conv 1x1": (lambda: dk.BNReLUConv(72, 48, 1), (2, 72, 5, 6)),
    "BN-ReLU-Conv 3x3": (lambda: dk.BNReLUConv(48, 32, 3), (2, 48, 5, 6)),
    "BN-ReLU-MaxPool": (_stem, (2, 24, 5, 6)),
    "transition": (lambda: dk.Transition(72, 36), (2, 72, 5, 6)),
    "dense block": (lambda: dk.DenseBlock(3, 24, 4, 12), (2, 24, 5, 6)),
    "3D dense block": (
        lambda: dk.DenseBlock(2, 16, 2, 8, memory_efficient=True, spatial_dims=3),
        (2, 16, 3, 3, 4),
    ),
    "whole model": (lambda: dk.DenseNet(16, (2, 2), 32, num_classes=20), (4, 3, 18, 20)),
}


def _case(make: Callable[[], nn.Module], shape: tuple[int, ...]) -> accuracy.Case:
    ours = make().double()
    return accuracy.Case(ours, accuracy.as_stock(ours), torch.randn(shape, dtype=torch.float64))


def outcomes(
    model: str | None,
    announce: Callable[[str], None],
    where: Sequence[torch.device] = (),
    precisions: Sequence[str] = AUTOCAST,
) -> Iterator[Outcome]:
    subjects = dict(_SUBJECTS)
    if model is not None:
        if catalog.is_custom(model):
            raise ValueError(
                "check takes a model of the family; `bench` compares the outputs of your own"
            )
        catalog.build(model)
        subjects[model] = (
            functools.partial(catalog.build, model),
            (2, 3, 64, 64) if model in catalog.IMAGENET else (2, 3, 16, 16),
        )
    for device in where or devices():
        for name in precisions:
            outcome, precision = functools.partial(Outcome, str(device), name), PRECISIONS[name]
            announce(f"{device}, {name}: kernels")
            chosen, _ = dk.backend_for(device, precision.compute)
            with current(device):
                faults = trial.faults_of(
                    functools.partial(kernels.backend, chosen), device, precision.compute
                )
            yield outcome(
                "kernels, on exact inputs",
                not faults,
                ", ".join(faults) or "equal to the reference",
            )
            for subject, (make, shape) in subjects.items():
                announce(f"{device}, {name}: {subject}")
                # cuDNN uses TF32 for some small shapes and not others, so it is no yardstick.
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    findings = accuracy.compare(
                        functools.partial(_case, make, shape),
                        precision,
                        str(device),
                        seeds=range(7),
                        input_gradient=shape[1] > 3,  # as in use: images get none
                    )
                if subject == model:  # see docs/accuracy.md
                    findings = [finding for finding in findings if "gradient" not in finding.name]
                worst = max(findings, key=lambda finding: finding.ratio)
                yield outcome(subject, worst.passed, f"{worst.ratio:.2f} ({worst.name})")
