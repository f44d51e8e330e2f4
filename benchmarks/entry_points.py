"""Times each public name on a small and a large input, beside what users would do without it:
python -m benchmarks.entry_points
"""

import copy
import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import densenet

import dense_kernels as dk
from benchmarks.cpu_report import RESULTS
from dense_kernels.tools import accuracy, bench, results
from dense_kernels.tools.catalog import Workload

Step = Callable[[], object]
Case = tuple[str, Step, Step]  # what is timed, ours, and its yardstick


class _ResidualDense(nn.Module):
    def __init__(self, buffered: bool) -> None:
        super().__init__()
        self.buffered = buffered
        self.convs = nn.ModuleList(nn.Conv2d(n, 24, 3, padding=1) for n in range(40, 160, 24))

    def forward(self, x: Tensor) -> Tensor:
        buffer = dk.ConcatBuffer(x, 160) if self.buffered else None
        for conv in self.convs:
            new = functional.leaky_relu(conv(x), 0.2)
            if buffer is None:
                x = torch.cat([x, new], 1)
            else:
                buffer.append(new)
                x = buffer.view()
        return x


def _training(model: nn.Module, batch: int, channels: int, size: tuple[int, int]) -> Step:
    work = Workload("", batch, size, channels)
    return work.step(model, work.input())


def _layers() -> Iterator[Case]:
    unit = dk.BNReLUConv(88, 56, 3)
    modules = {
        "BNReLUConv": (unit, accuracy.as_stock(unit)),
        "DenseLayer": (dk.DenseLayer(88, 20, 4), densenet._DenseLayer(88, 20, 4, 0)),
        "Transition": (dk.Transition(88, 44), densenet._Transition(88, 44)),
        "DenseBlock": (dk.DenseBlock(7, 88, 4, 20), densenet._DenseBlock(7, 88, 4, 20, 0)),
    }
    for batch, size in ((3, (9, 14)), (6, (75, 101))):
        shape = f"{batch}x{size[0]}x{size[1]}"
        for name, pair in modules.items():
            ours, stock = (_training(module, batch, 88, size) for module in pair)
            yield f"{name}, a step on {shape}, beside stock modules", ours, stock
        ours, stock = (_training(_ResidualDense(flag), batch, 40, size) for flag in (True, False))
        yield f"ConcatBuffer, a step on {shape}, beside torch.cat", ours, stock


def _with_new_shapes(model: nn.Module, side: int) -> Step:
    """Inference on a size that does not return for a long while."""
    sizes = itertools.cycle(itertools.product(range(side, side + 24), repeat=2))
    model = copy.deepcopy(model).eval().requires_grad_(False)
    return lambda: model(torch.empty(1, 3, *next(sizes)).fill_(0.5))


def _models(name: str, batch: int, side: int, folder: Path) -> Iterator[Case]:
    build, build_stock = getattr(dk, name), functools.partial(torchvision.models.get_model, name)
    ours, stock, path = build(), build_stock(), folder / f"{name}.pth"
    torch.save(stock.state_dict(), path)
    x, converted = torch.randn(batch, 3, side, side), build_stock()
    step = _training(stock, batch, 3, (side, side))
    yield f"{name}(), beside torchvision's", build, build_stock
    yield (
        f"load_weights, {name}, beside load_state_dict",
        lambda: dk.load_weights(ours, path),
        lambda: stock.load_state_dict(torch.load(path)),
    )
    yield (
        f"fuse and unfuse, {name}, beside building it",
        lambda: dk.unfuse(dk.fuse(converted)),
        build_stock,
    )
    yield (
        f"freeze, {name}, beside copying it",
        lambda: dk.freeze(ours),
        lambda: copy.deepcopy(stock),
    )
    shape = f"{name} on {batch}x{side}x{side}"
    yield f"explain, {shape}, beside a stock step", lambda: dk.explain(ours, x), step
    yield f"profile_memory, {shape}, beside a stock step", lambda: dk.profile_memory(ours, x), step
    yield (
        f"{name}, a new size near {side} in each call, beside torchvision's",
        _with_new_shapes(ours, side),
        _with_new_shapes(stock, side),
    )


def measure() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        models = (("densenet121", 2, 40), ("densenet201", 3, 250))
        cases = itertools.chain(_layers(), *(_models(*model, Path(folder)) for model in models))
        for name, ours, yardstick in cases:
            ours(), ours(), yardstick()
            samples = bench.alternate({"ours": ours, "yardstick": yardstick}, "cpu", 3)
            own, other = (statistics.median(times) * 1e3 for times in samples.values())
            print(f"| {name} | {own:.1f} | {other:.1f} | {other / own:.2f}x |", flush=True)
            yield {"case": name, "ms": own, "yardstick_ms": other}


if __name__ == "__main__":
    found = {"kind": "entry points", "environment": results.environment("cpu")}
    results.save(found | {"rows": list(measure())}, RESULTS / "entry_points.json")
