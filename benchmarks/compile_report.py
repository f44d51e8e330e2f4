"""What the GPU path compiles to and launches, found without a GPU. All of it is counts.

python benchmarks/compile_report.py            DenseNet-121, bf16, batch 256, sm_90
python benchmarks/compile_report.py --json     the same, as five numbers
python benchmarks/compile_report.py --check    every model, precision and card; exits 1 on a fault
python benchmarks/compile_report.py --host     host time for a step, with launches stubbed
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torchvision
import triton
from torch import nn

import dense_kernels as dk
from benchmarks import counts
from benchmarks.offline import CARDS, Launch, offline_card, record
from dense_kernels.tools.precision import PRECISIONS

MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "densenet121": (dk.densenet121, (256, 3, 224, 224)),
    "densenet161": (dk.densenet161, (256, 3, 224, 224)),
    "bc-100-12": (dk.densenet_cifar, (64, 3, 32, 32)),
}
MOST_BINARIES = 40
MOST_LAUNCHES = {"training": 600, "inference": 140}


@functools.cache
def _model(name: str) -> nn.Module:
    return MODELS[name][0]()


def step(
    name: str, precision: str, card: int, shape: tuple[int, ...] | None = None
) -> dict[str, list[Launch]]:
    """The launches of training and of inference. With a `shape` of its own, nothing is compiled."""
    return {
        mode: record(
            _model(name),
            shape or MODELS[name][1],
            PRECISIONS[precision],
            mode == "training",
            card,
            shape is None,
        )
        for mode in MOST_LAUNCHES
    }


def _binaries(modes: dict[str, list[Launch]]) -> list[Launch]:
    """One launch of each binary."""
    return list(
        {
            each.binary: each for launches in modes.values() for each in launches if each.binary
        }.values()
    )


def summary() -> dict[str, float]:
    modes = step("densenet121", "bf16", 90)
    return {
        "traffic_mb_per_image": round(sum(map(counts.traffic, modes["training"])) / 256e6, 1),
        "training_launches": len(modes["training"]),
        "inference_launches": len(modes["inference"]),
        "binaries": len(_binaries(modes)),
        "spill_bytes": sum(counts.inspect(each.binary).spill_bytes for each in _binaries(modes)),
    }


def print_table() -> None:
    for mode, launches in step("densenet121", "bf16", 90).items():
        print(
            f"\n| {mode} | launches | MB per image | registers | issue time / roofline |\n|---|--:|--:|--:|--:|"
        )
        kinds = defaultdict(list)
        for each in launches:
            kinds["PyTorch's own" if each.name.startswith("torch") else counts.kind(each)].append(
                each
            )
        for kind, alike in kinds.items():
            registers = max(
                (counts.inspect(each.binary).registers for each in alike if each.binary), default=""
            )
            ratio = ""
            if alike[0].name in counts.HOT_KERNELS:
                ratio = f"{sum(map(counts.issue_seconds, alike)) / sum(map(counts.roofline_seconds, alike)):.2f}"
            print(
                f"| {kind} | {len(alike)} | {sum(map(counts.traffic, alike)) / 256e6:.1f} | {registers} | {ratio} |"
            )
    print(f"\nTriton {triton.__version__}: {summary()}")


def compile_faults(precision: str, card: int) -> list[str]:
    faults = []
    for name in MODELS:
        binaries = _binaries(step(name, precision, card))
        label = f"{name} {precision} sm_{card}"
        print(f"{label}: {len(binaries)} binaries", flush=True)
        if len(binaries) > MOST_BINARIES:
            faults.append(f"{label}: {len(binaries)} binaries")
        for each in binaries:
            if (shared := each.binary.metadata.shared) > CARDS[card][1]:
                faults.append(f"{label}: {counts.kind(each)} needs {shared} bytes of shared memory")
            if (precision, card) == ("bf16", 90) and each.name in counts.HOT_KERNELS:
                code = counts.inspect(each.binary)
                if (
                    code.spill_bytes
                    or not code.tensor_cores
                    or not ((code.wide_loads and code.wide_stores) or name == "bc-100-12")
                ):
                    faults.append(f"{label}: {counts.kind(each)} has {code}")
    return faults


def launch_faults() -> Iterator[str]:
    for mode, launches in step("densenet121", "bf16", 90, MODELS["densenet121"][1]).items():
        if len(launches) > MOST_LAUNCHES[mode]:
            yield f"{len(launches)} launches in {mode}"
    for launches in step("densenet121", "bf16", 90, (32, 3, 224, 224)).values():
        for each in launches:
            in_block = each.name in counts.HOT_KERNELS and each.arguments["width"] in (7, 14)
            if in_block and each.grid[0] < CARDS[90][0]:
                yield f"{counts.kind(each)} has {each.grid[0]} programs at batch 32"
    for shape in ((4096, 3, 224, 224), (1, 3, 4096, 4096)):
        for launches in step("densenet121", "bf16", 90, shape).values():
            for each in launches:
                if each.grid[0] >= 2**31 or any(axis > 65535 for axis in each.grid[1:]):
                    yield f"{each.name} has a grid of {each.grid} for {shape}"
                for key, value in each.arguments.items():
                    if isinstance(value, int) and not key.startswith("by_") and value >= 2**31:
                        yield f"{each.name} has a 32-bit {key} of {value} for {shape}"


def check(precisions: list[str], cards: list[int]) -> int:
    jobs = [(precision, card) for precision in precisions for card in cards]
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, len(jobs)), multiprocessing.get_context("spawn")
    ) as pool:
        faults = [
            fault for found in pool.map(compile_faults, *zip(*jobs, strict=True)) for fault in found
        ]
    faults += launch_faults()
    print("\n".join(faults) or f"Triton {triton.__version__}: no faults")
    return 1 if faults else 0


def print_host_time() -> None:
    """Both run DenseNet-121's 58 layers one channel wide, so that eager's arithmetic hardly counts."""
    torch.set_num_threads(1)
    x = torch.randn(2, 3, 32, 32).contiguous(memory_format=torch.channels_last)

    def train(model: nn.Module, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.grad = None
        with PRECISIONS["bf16"].autocast("cpu"):
            y = model(x)
        y.sum().backward()

    steps = {}
    for name, cls in (("dense-kernels", dk.DenseNet), ("eager", torchvision.models.DenseNet)):
        model = cls(1, num_init_features=2, bn_size=1, num_classes=2)
        steps[name] = functools.partial(train, model, list(model.parameters()))
    with offline_card(90), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        rounds = [
            {name: timeit.timeit(run, number=1) for name, run in steps.items()} for _ in range(40)
        ]
    for name in steps:
        print(f"{name}: {min(times[name] for times in rounds) * 1e3:.1f} ms")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag in ("--json", "--check", "--host"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument(
        "--precisions", nargs="+", default=["bf16", "fp16", "fp32"], choices=PRECISIONS
    )
    parser.add_argument("--cards", nargs="+", type=int, default=list(CARDS), choices=CARDS)
    options = parser.parse_args()
    if options.check:
        return check(options.precisions, options.cards)
    if options.json:
        print(json.dumps(summary()))
    elif options.host:
        print_host_time()
    else:
        print_table()
    return 0


if __name__ == "__main__":
    sys.exit(main())
