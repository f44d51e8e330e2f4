"""Models by name, and the work to do with them."""

import difflib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import dense_kernels as dk

from ..convert.explaining import Explanation
from ..extras import require
from ..kernels.protocol import channels_last
from ..profiling import peak_allocated
from ..weights import Weights
from . import factories, limits, stock
from .accuracy import as_stock, tensors_in
from .precision import PRECISIONS, Precision

IMAGENET = ("densenet121", "densenet161", "densenet169", "densenet201", "densenet264")
MODES = ("train", "inference", "frozen-bn", "input-gradient")
_CIFAR = re.compile(r"(basic|b|c|bc)-(\d+)-(\d+)")
_TRIAL_SIDES = (4096, 128, 32)  # of the small step from which a large one is estimated, by axes
_MOST_BYTES_PER_VALUE = 2000  # of the input; where even that fits, nothing is estimated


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


def build(
    name: str, memory_efficient: bool = False, weights: Weights = None, **options: Any
) -> nn.Module:
    """Our model of that name. A user's own is built without `options`, and converted."""
    if is_custom(name):
        model = factories.call(name)
        if weights is not None:
            dk.load_weights(model, weights)
        return dk.fuse(model, memory_efficient=memory_efficient)
    if name in IMAGENET:
        factory: Callable[..., nn.Module] = getattr(dk, name)
        return factory(weights, memory_efficient=memory_efficient, **options)
    if match := _CIFAR.fullmatch(name):
        # Each of three blocks has at least depth / 6 layers, whose inputs grow by `growth` each.
        layers, growth = int(match[2]) // 6, int(match[3])
        limits.require_room(f"the weights of {name}", 24 * (layers * growth) ** 2)
        return dk.densenet_cifar(
            int(match[2]),
            int(match[3]),
            bottleneck=match[1] in ("b", "bc"),
            compression=0.5 if match[1] in ("c", "bc") else 1.0,
            weights=weights,
            memory_efficient=memory_efficient,
            **options,
        )
    close = difflib.get_close_matches(name, [*IMAGENET, "bc-100-12", "basic-40-12"], 1)
    raise ValueError(
        f"unknown model {name!r}{f' (did you mean {close[0]}?)' if close else ''}; choose from "
        f"{', '.join(IMAGENET)}, {{basic,b,c,bc}}-DEPTH-GROWTH, file.py:function or package.module:function"
    )


def stock_twin(name: str, ours: nn.Module) -> nn.Module:
    """The same model and state in stock modules: torchvision's own, where it has one."""
    if is_custom(name):
        return stock.copy_of(ours)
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

    def explain(self, model: nn.Module) -> Explanation:
        """The path that each dense block of a placed model takes in this work."""
        with self.dtypes.autocast(self.device), torch.set_grad_enabled(self.mode != "inference"):
            return dk.explain(model, self.input().requires_grad_(self.mode == "input-gradient"))

    def count_blocks(self, model: nn.Module) -> dict[str, int]:
        paths = self.explain(model)
        return {"fused": sum(path.fused for path in paths), "found": len(paths)}

    def require_room(self) -> None:
        """Refuses work that is far beyond free memory, before any of that is taken."""
        values = math.prod(self.shape)
        limits.require_room(f"the input of {self}", 4 * values)
        side = _TRIAL_SIDES[len(self.size) - 1]
        small = replace(self, batch=2, size=tuple(min(size, side) for size in self.size))
        if (
            self.device != "cpu"  # a card refuses at once by itself
            or values < 8 * math.prod(small.shape)
            or values * _MOST_BYTES_PER_VALUE < limits.free_bytes()
        ):
            return
        model, peaks = self.place(self.build(memory_efficient=True)), []
        for work in (small, replace(small, batch=4)):
            step = work.step(model, work.input())
            try:
                step()
            except Exception:  # a user's model may take only one size
                return
            peaks.append(peak_allocated(step, torch.device("cpu")))
        # A fifth is taken off, so that a rough estimate refuses nothing that would run.
        needed = 0.8 * (peaks[1] - peaks[0]) * values / math.prod(small.shape)
        limits.require_room(f"a step of {self}", int(needed))

    def step(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """One forward pass and, unless this is inference, one backward pass. No loss or optimiser.

        Backward starts from all the model's results, and the step returns the first.
        """
        x = x.detach().requires_grad_(self.mode == "input-gradient")
        leaves = [x, *(model.parameters() if isinstance(model, nn.Module) else ())]

        upstream: list[Tensor] = []

        def run() -> Tensor:
            with (
                self.dtypes.autocast(self.device),
                torch.set_grad_enabled(self.mode != "inference"),
            ):
                outputs = tensors_in(model(x))
            if self.mode != "inference":
                roots = [y for y in outputs if y.requires_grad]
                if not upstream:  # no loss is timed: on a lone layer it would outweigh the layer
                    upstream.extend(torch.randn_like(y) / y.numel() ** 0.5 for y in roots)
                torch.autograd.backward(roots, upstream)
                for leaf in leaves:
                    leaf.grad = None
            return outputs[0].detach()

        return run


def parse_size(
    text: str | None, dims: int | None, model: str, small: bool = False
) -> tuple[int, ...]:
    """From "224" or "64x48x32". The default is the size that the model was designed for, or `small`."""
    if text is None:
        sides = (16, 256, 64, 32) if small else (32, 4096, 224, 96)
        text = str(sides[0 if _CIFAR.fullmatch(model) else dims or 2])
    if not re.fullmatch(r"\d+(x\d+){0,2}", text):
        raise ValueError(f"expected a size such as 224 or 96x96x64, got {text!r}")
    sizes = tuple(map(int, text.split("x")))
    if len(sizes) > 1 and dims not in (None, len(sizes)):
        raise ValueError(f"size {text} does not have {dims} dimensions")
    return sizes * (dims or 2) if len(sizes) == 1 else sizes
