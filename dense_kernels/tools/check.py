"""What was built, and whether it computes rightly on this machine."""

import copy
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
from .catalog import Workload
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


def _is_random(model: nn.Module, x: torch.Tensor) -> bool:
    with torch.no_grad():
        first, second = (accuracy.tensors_in(copy.deepcopy(model)(x)) for _ in range(2))
    return not all(map(torch.equal, first, second))


def _model_subject(work: Workload) -> tuple[str, Callable[[], accuracy.Case]]:
    """Dropout would swamp the errors of both sides, and any result would pass."""
    model, name, x = work.build(), work.model, torch.randn(work.shape)
    if _is_random(model.train(), x):
        name += ", in evaluation mode as it is random in training"
        if _is_random(model.eval(), x):
            raise ValueError(f"{work.model} is random even in evaluation mode, so nothing compares")
    model.double()

    def case() -> accuracy.Case:
        ours = copy.deepcopy(model)
        stock = catalog.stock_twin(work.model, ours).double()
        return accuracy.Case(ours, stock, torch.randn(work.shape, dtype=torch.float64))

    return name, case


def outcomes(
    work: Workload | None,
    announce: Callable[[str], None],
    where: Sequence[torch.device] = (),
    precisions: Sequence[str] = AUTOCAST,
) -> Iterator[Outcome]:
    """Checks the kernels and our own subjects and, on inputs of its shape, the model of `work`."""
    # As in use, images get no gradient.
    subjects: list[tuple[str, Callable[[], accuracy.Case], bool]] = [
        (subject, functools.partial(_case, make, shape), shape[1] > 3)
        for subject, (make, shape) in _SUBJECTS.items()
    ]
    if work is not None:
        subjects.append((*_model_subject(work), False))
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
            for subject, case, input_gradient in subjects:
                announce(f"{device}, {name}: {subject}")
                # cuDNN uses TF32 for some small shapes and not others, so it is no yardstick.
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    findings = accuracy.compare(
                        case,
                        precision,
                        str(device),
                        seeds=range(7),
                        input_gradient=input_gradient,
                    )
                if subject not in _SUBJECTS:  # see docs/accuracy.md
                    findings = [finding for finding in findings if "gradient" not in finding.name]
                worst = max(findings, key=lambda finding: finding.ratio)
                yield outcome(subject, worst.passed, f"{worst.ratio:.2f} ({worst.name})")
