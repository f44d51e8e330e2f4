"""What the GPU path compiles to and launches, found without a GPU. All of it is counts.

python benchmarks/compile_report.py            a table for each kind of kernel
python benchmarks/compile_report.py --json     a line for each card, precision and model
python benchmarks/compile_report.py --check    exits 1 on a fault
python benchmarks/compile_report.py --host     host time for a step, through Triton's launcher

Each card takes the route that the fixed rule gives it.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the stand-in cannot share a process with a driver

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import dense_kernels as dk
from benchmarks import counts, host_time
from benchmarks.launches import Launch, record
from benchmarks.offline import CARDS, offline_card
from dense_kernels.tools import catalog
from dense_kernels.tools.precision import AUTOCAST, PRECISIONS

SHAPES = {
    "densenet121": (256, 3, 224, 224),
    "densenet161": (256, 3, 224, 224),
    "bc-100-12": (64, 3, 32, 32),
    "monai-3d": (4, 1, 96, 96, 96),
}
MODES = ("training", "inference")
Step = dict[str, list[Launch]]

# The most that DenseNet-121's summary may give, on these cards and in these precisions.
LIMITS = [
    ("binaries", 40, CARDS, AUTOCAST),
    ("serialised_binaries", 0, [90], ["bf16"]),
    ("second_waves", 0, [80, 89, 90], ["bf16"]),
    ("loop_spill_bytes", 0, [80, 89, 90], ["bf16"]),
    ("narrow_accesses", 0, [80, 89, 90], ["bf16"]),
    ("worst_issue_ratio", 1, [90], ["bf16"]),
    ("traffic_mb_per_image", 165, [90], ["bf16"]),
    ("traffic_mb_per_image", 365, [90], ["fp32"]),
    ("training_launches", 400, [90], ["bf16"]),
    ("inference_launches", 140, [90], ["bf16"]),
]
AMD_CARDS = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}  # and their lanes to a warp
MOST_OF_EAGERS_TRAFFIC = 0.65


@functools.cache
def model(name: str) -> nn.Module:
    return catalog.build("benchmarks.monai_net:make" if name == "monai-3d" else name)


def step(name: str, precision: str, card: int, shape: tuple[int, ...] | None = None) -> Step:
    with offline_card(CARDS[card]):
        return _modes(model(name), shape or SHAPES[name], precision)


def _modes(net: nn.Module, shape: tuple[int, ...], precision: str) -> Step:
    return {mode: record(net, shape, PRECISIONS[precision], mode == "training") for mode in MODES}


@functools.cache
def eager_step(name: str, precision: str) -> Step:
    stock = catalog.stock_twin(":" if name == "monai-3d" else name, model(name))
    layout = torch.channels_last_3d if name == "monai-3d" else torch.channels_last
    return _modes(stock.to(memory_format=layout), SHAPES[name], precision)


def _by_kind(launches: list[Launch]) -> dict[str, list[Launch]]:
    kinds = defaultdict(list)
    for each in launches:
        kinds[counts.kind(each)].append(each)
    return kinds


def _issue_ratio(alike: list[Launch]) -> float:
    return sum(map(counts.issue_seconds, alike)) / sum(map(counts.roofline_seconds, alike))


def _megabytes(launches: list[Launch], name: str) -> float:
    return round(sum(each.bytes for each in launches) / SHAPES[name][0] / 1e6, 1)


def summary(name: str, precision: str, card: int) -> dict[str, Any]:
    modes = step(name, precision, card)
    with offline_card(CARDS[card]):
        route, _ = dk.backend_for("cpu", PRECISIONS[precision].compute)
    found: dict[str, Any] = {"model": name, "card": card, "precision": precision, "route": route}
    for prefix, (training, inference) in (
        ("", modes.values()),
        ("eager_", eager_step(name, precision).values()),
    ):
        found |= {
            f"{prefix}traffic_mb_per_image": _megabytes(training, name),
            f"{prefix}inference_traffic_mb_per_image": _megabytes(inference, name),
            f"{prefix}training_launches": len(training),
            f"{prefix}inference_launches": len(inference),
        }
    convolutions = [
        [each for each in launches if each.name in counts.CONVOLUTIONS]
        for launches in modes.values()
    ]
    every = {each.binary for launches in modes.values() for each in launches if each.binary}
    binaries = {each.binary for launches in convolutions for each in launches}
    codes = list(map(counts.inspect, binaries))
    ratios = [
        _issue_ratio(alike) for launches in convolutions for alike in _by_kind(launches).values()
    ]
    return found | {
        "binaries": len(every),
        "spill_bytes": sum(counts.resources(binary)["STACK"] for binary in every),
        "loop_spill_bytes": sum(code.loop_spill_bytes for code in codes),
        "narrow_accesses": sum(code.narrow_accesses for code in codes),
        "without_tensor_cores": sum(not code.tensor_cores for code in codes),
        "serialised_binaries": sum(map(counts.is_serialised, binaries)),
        "second_waves": sum(
            each.wave < each.programs < 1.25 * each.wave for each in itertools.chain(*convolutions)
        ),
        "worst_issue_ratio": round(max(ratios), 2) if ratios and card == 90 else None,
    }


def print_table(name: str, precision: str, card: int) -> None:
    for mode, launches in step(name, precision, card).items():
        print(f"\n| {mode} | launches | MB per image | registers | issue time / roofline |")
        print("|---|--:|--:|--:|--:|")
        for kind, alike in _by_kind(launches).items():
            registers = max(
                (counts.resources(each.binary)["REG"] for each in alike if each.binary), default=""
            )
            ratio = (
                f"{_issue_ratio(alike):.2f}"
                if alike[0].name in counts.CONVOLUTIONS and card == 90
                else ""
            )
            print(f"| {kind} | {len(alike)} | {_megabytes(alike, name)} | {registers} | {ratio} |")
    print(f"\nTriton {triton.__version__}: {summary(name, precision, card)}")


def faults_in(found: dict[str, Any]) -> list[str]:
    limits = {"without_tensor_cores": 0.0, "binaries": 40}
    if found["model"] == "densenet121":
        limits |= {
            key: most for key, most, cards, precisions in LIMITS
            if found["card"] in cards and found["precision"] in precisions
        }  # fmt: skip
        for key in ("traffic_mb_per_image", "inference_traffic_mb_per_image"):
            limits.setdefault(key, round(MOST_OF_EAGERS_TRAFFIC * found[f"eager_{key}"], 1))
    for key in ("training_launches", "inference_launches"):
        limits.setdefault(key, found[f"eager_{key}"] - 1)
    label = f"{found['model']} {found['precision']} sm_{found['card']}"
    return [
        f"{label}: {key} is {found[key]}, over {most}"
        for key, most in limits.items()
        if found[key] > most
    ]


def _checked(name: str, precision: str, card: int) -> list[str]:
    """A binary that does not compile, or does not fit the card, raises."""
    with offline_card(CARDS[card]):
        route, _ = dk.backend_for("cpu", PRECISIONS[precision].compute)
    with dk.use_backend(route):
        found = summary(name, precision, card)
    print(json.dumps(found), flush=True)
    return faults_in(found)


def size_faults() -> Iterator[str]:
    for each in step("densenet121", "bf16", 90, (32, 3, 224, 224))["training"]:
        if each.name in counts.CONVOLUTIONS and each.programs < 0.35 * CARDS[90].processors:
            yield f"{counts.kind(each)} has {each.programs} programs at batch 32"
    for shape in ((4096, 3, 224, 224), (1, 3, 4096, 4096)):
        for each in itertools.chain(*step("densenet121", "bf16", 90, shape).values()):
            narrow = (
                [key for key, kind in each.binary.src.signature.items() if kind == "i32"]
                if each.binary
                else []
            )
            if max([each.programs, *map(each.arguments.__getitem__, narrow)]) >= 2**31:
                yield f"{each.name} has a number beyond 32 bits for {shape}"


def amd_faults(precision: str) -> list[str]:
    """Compiles the library route's kernels for AMD's cards. One that does not compile raises."""
    launches = itertools.chain(*step("densenet121", precision, 75).values())
    sources = {each.binary.src for each in launches if each.binary}
    return [
        f"{source.name} {precision} {name}: it needs more shared memory than the card has"
        for name, lanes in AMD_CARDS.items()
        for source in sources
        if triton.compile(source, GPUTarget("hip", name, lanes)).metadata.shared > 64 << 10
    ]


def check(jobs: list[tuple[str, str, int]]) -> int:
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, len(jobs)), multiprocessing.get_context("spawn")
    ) as pool:
        nvidia = pool.map(_checked, *zip(*jobs, strict=True))
        amd = pool.map(amd_faults, {precision for _, precision, _ in jobs})
        faults = [*itertools.chain(*nvidia, *amd), *size_faults()]
    print("\n".join(faults) or f"Triton {triton.__version__}: no faults")
    return 1 if faults else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag in ("--json", "--check", "--host"):
        parser.add_argument(flag, action="store_true")
    usual = "default: every one with --check, and otherwise"
    parser.add_argument("--models", nargs="+", choices=SHAPES, help=f"{usual} densenet121")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, help=f"{usual} bf16")
    parser.add_argument("--cards", nargs="+", type=int, choices=CARDS, help=f"{usual} 90")
    options = parser.parse_args()
    defaults: Any = (
        (SHAPES, AUTOCAST, CARDS) if options.check else (["densenet121"], ["bf16"], [90])
    )
    chosen = options.models, options.precisions, options.cards
    jobs: Any = list(itertools.product(*[a or b for a, b in zip(chosen, defaults, strict=True)]))
    if options.check:
        return check(jobs)
    if options.host:
        host_time.report()
    for job in [] if options.host else jobs:
        print(json.dumps(summary(*job))) if options.json else print_table(*job)
    return 0


if __name__ == "__main__":
    sys.exit(main())
