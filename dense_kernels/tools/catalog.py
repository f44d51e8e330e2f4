"""Models by name, and the work to do with them."""

import copy
import difflib
import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dense_kernels as dk

from ..extras import require
from ..kernels.protocol import channels_last
from .accuracy import as_stock
from .precision import PRECISIONS, Precision

IMAGENET = ("densenet121", "densenet161", "densenet169", "densenet201", "densenet264")
MODES = ("train", "inference", "frozen-bn", "input-gradient")
_CIFAR = re.compile(r"(basic|b|c|bc)-(\d+)-(\d+)")


def choose(kind: str, name: str, choices: Any) -> str:
    if name not in choices:
        raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")
    return name


def find_device(name: str | None) -> torch.device:
    """The named device, or the best one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device {name!r} is not available: {str(error).splitlines()[0].split('. ')[0]}"
        ) from None


def is_custom(name: str) -> bool:
    return ":" in name


def build(name: str, memory_efficient: bool = False, **options: Any) -> nn.Module:
    """Our model of that name. A user's own is built without `options`, and converted."""
    if is_custom(name):
        return dk.fuse(_custom(name), memory_efficient=memory_efficient)
    if name in IMAGENET:
        factory: Callable[..., nn.Module] = getattr(dk, name)
        return factory(memory_efficient=memory_efficient, **options)
    if match := _CIFAR.fullmatch(name):
        return dk.densenet_cifar(
            int(match[2]),
            int(match[3]),
            bottleneck=match[1] in ("b", "bc"),
            compression=0.5 if match[1] in ("c", "bc") else 1.0,
            memory_efficient=memory_efficient,
            **options,
        )
    close = difflib.get_close_matches(name, [*IMAGENET, "bc-100-12", "basic-40-12"], 1)
    raise ValueError(
        f"unknown model {name!r}{f' (did you mean {close[0]}?)' if close else ''}; choose from "
        f"{', '.join(IMAGENET)}, {{basic,b,c,bc}}-DEPTH-GROWTH or package.module:factory"
    )


def _custom(name: str) -> nn.Module:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:  # as `python -m` would have it
        sys.path.append(os.getcwd())
    try:
        model = getattr(importlib.import_module(module), attribute)()
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot build model {name!r}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"expected {name} to return a torch.nn.Module, got a {type(model).__name__}"
        )
    return model


def stock_twin(name: str, ours: nn.Module) -> nn.Module:
    """The same model and state in stock modules: torchvision's own, where it has one."""
    if is_custom(name):
        return dk.unfuse(copy.deepcopy(ours))
    state = ours.state_dict()
    if name in IMAGENET[:4] and state["features.conv0.weight"].shape[1:] == (3, 7, 7):
        twin: nn.Module = require("torchvision.models", "cli").get_model(
            name, num_classes=len(state["classifier.bias"])
        )
        twin.load_state_dict(state)
        return twin
    return as_stock(ours)


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    size: tuple[int, ...]
    channels: int = 3
    precision: str = "fp32"
    device: str = "cpu"
    mode: str = "train"

    def __post_init__(self) -> None:
        choose("precision", self.precision, PRECISIONS)
        choose("mode", self.mode, MODES)
        if min(self.batch, self.channels, *self.size) < 1 or not 1 <= len(self.size) <= 3:
            raise ValueError(
                f"expected a positive batch, channels and one to three sizes, got {self.shape}"
            )

    def __str__(self) -> str:
        return f"{self.model}, {self.mode}, {'x'.join(map(str, self.shape))}, {self.precision}, {self.device}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.channels, *self.size

    @property
    def dtypes(self) -> Precision:
        return PRECISIONS[self.precision]

    def build(self, memory_efficient: bool = False) -> nn.Module:
        torch.manual_seed(0)
        return build(
            self.model, memory_efficient, in_channels=self.channels, spatial_dims=len(self.size)
        )

    def input(self, last: bool = False) -> Tensor:
        x = torch.randn(self.shape, generator=torch.Generator().manual_seed(0))
        return (channels_last(x) if last else x).to(self.device, self.dtypes.parameters)

    def place(self, model: nn.Module, last: bool = False) -> nn.Module:
        """Puts `model` on the device, and in the dtype, layout and mode."""
        model.to(self.device, self.dtypes.parameters).train(self.mode == "train")
        if last and len(self.size) > 1:
            model.to(
                memory_format=(torch.channels_last, torch.channels_last_3d)[len(self.size) - 2]
            )
        return model.requires_grad_(self.mode != "input-gradient")

    def step(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """One forward pass and, unless this is inference, one backward pass. No loss or optimiser."""
        x = x.detach().requires_grad_(self.mode == "input-gradient")
        leaves = [x, *(model.parameters() if isinstance(model, nn.Module) else ())]

        upstream: list[Tensor] = []

        def run() -> Tensor:
            with (
                self.dtypes.autocast(self.device),
                torch.set_grad_enabled(self.mode != "inference"),
            ):
                y = model(x)
            if not isinstance(y, Tensor):
                raise ValueError(
                    f"expected the model to return one tensor, got a {type(y).__name__}"
                )
            if self.mode != "inference":
                if not upstream:  # no loss is timed: on a lone layer it would outweigh the layer
                    upstream.append(torch.randn_like(y) / y.numel() ** 0.5)
                y.backward(upstream[0])
                for leaf in leaves:
                    leaf.grad = None
            return y.detach()

        return run


def parse_size(text: str | None, dims: int | None, model: str) -> tuple[int, ...]:
    """From "224" or "64x48x32". The default is the size that the model was designed for."""
    if text is None:
        text = "32" if _CIFAR.fullmatch(model) else {1: "4096", 3: "96"}.get(dims or 2, "224")
    if not re.fullmatch(r"\d+(x\d+){0,2}", text):
        raise ValueError(f"expected a size such as 224 or 96x96x64, got {text!r}")
    sizes = tuple(map(int, text.split("x")))
    if len(sizes) > 1 and dims not in (None, len(sizes)):
        raise ValueError(f"size {text} does not have {dims} dimensions")
    return sizes * (dims or 2) if len(sizes) == 1 else sizes
