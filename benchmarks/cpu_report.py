"""Measures the CPU path: python -m benchmarks.cpu_report PART [NAME ...]

targets   `dense-kernels bench` beside the fastest peers; about half an hour
sweep     models, modules, batches, sizes, layouts and modes, beside eager
scaling   time per image at ten times the batch, and per pixel at ten times the pixels
avx2      training and inference beside eager, with both held to AVX2
trained   trained weights, which hold denormal numbers, beside random ones
monai     MONAI's 3D DenseNet121, beside eager
memory    memory per image in a training step, and the plot of `dense-kernels memory`
family    each DenseNet and ResNet: parameters, FLOPs, time and memory
"""

import argparse
import copy
import dataclasses
import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import dense_kernels as dk
from dense_kernels.tools import accuracy, bench, catalog, results
from dense_kernels.tools.catalog import Workload

RESULTS = Path(__file__).parent / "results/cpu"
_TRAINING = "eager,eager-last,compile-last"
TARGETS = {
    "train-16": f"--batch 16 --peers dense-kernels-efficient,efficient-last,{_TRAINING}",
    "bc-100-12": f"--model bc-100-12 --batch 64 --peers {_TRAINING}",
    "basic-40-12": f"--model basic-40-12 --batch 64 --peers {_TRAINING}",
}
_ONLY_AVX2 = {
    "DENSE_KERNELS_CPU_LEVEL": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def _bench(name: str, options: str, **environment: str) -> None:
    command = [sys.executable, "-m", "dense_kernels", "bench", "--device", "cpu", "--rounds", "9"]
    command += [*options.split(), "--out", str(RESULTS / name)]
    subprocess.run(command, env=os.environ | environment, check=True)


def targets(names: list[str]) -> None:
    every = [f"{row}-{precision}" for row in TARGETS for precision in ("fp32", "bf16")]
    for name in names or every:
        row, _, precision = name.rpartition("-")
        _bench(name, f"{TARGETS[row]} --precision {precision}")


def avx2(_: list[str]) -> None:
    for mode in ("train", "inference"):
        _bench(f"avx2-{mode}", f"--mode {mode} --peers eager,eager-last", **_ONLY_AVX2)


def monai(_: list[str]) -> None:
    volumes = "--size 96 --dims 3 --channels 1 --batch 2"
    _bench("monai-3d", f"--model benchmarks.monai_net:make {volumes} --peers eager,eager-last")


def memory(_: list[str]) -> list[dict[str, Any]]:
    """Per image: how much the peak grows when the batch doubles, over the images added."""
    from benchmarks import monai_net

    def per_image(model: nn.Module, batch: int, *shape: int, bf16: bool = False) -> float:
        with torch.autocast("cpu", enabled=bf16):
            low, high = (
                dk.profile_memory(model, torch.randn(n, *shape)).peak_bytes
                for n in (batch, 2 * batch)
            )
        return round((high - low) / batch / 1e6, 1)

    rows = []
    for ours, efficient in itertools.product((False, True), repeat=2):
        build = dk.densenet121 if ours else torchvision.models.densenet121
        row: dict[str, Any] = {"ours": ours, "memory_efficient": efficient}
        for name, bf16 in (("fp32_mb", False), ("bf16_mb", True)):
            row[name] = per_image(build(memory_efficient=efficient), 8, 3, 224, 224, bf16=bf16)
        if ours or not efficient:  # MONAI has no such option
            net = (
                dk.fuse(monai_net.make(), memory_efficient=efficient) if ours else monai_net.make()
            )
            row["monai_mb"] = per_image(net, 2, 1, 96, 96, 96)
        rows.append(row)
        print(row, flush=True)
    command = [sys.executable, "-m", "dense_kernels", "memory", "--device", "cpu", "--batch", "8"]
    subprocess.run([*command, "--out", str(RESULTS / "memory")], check=True)
    return rows


def _milliseconds(steps: dict[str, Callable[[], Tensor]], rounds: int = 3) -> dict[str, float]:
    for step in steps.values():
        step(), step()
    return {
        name: statistics.median(times) * 1e3
        for name, times in bench.alternate(steps, "cpu", rounds).items()
    }


class _Functional(nn.Module):
    def __init__(self, unit: Any) -> None:
        super().__init__()
        self.norm, self.conv = unit.norm, unit.conv

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        return dk.bn_relu_conv(
            x,
            norm.running_mean,
            norm.running_var,
            norm.weight,
            norm.bias,
            self.conv.weight,
            training=self.training,
        )


def _cells() -> Iterator[tuple[Workload, nn.Module, nn.Module]]:
    """Each model or module in every mode. Shapes and precisions take turns, so that all mixes occur."""
    shapes = {
        "densenet121": [(1, 512, 512), (64, 32, 32), (3, 97, 131), (1, 32, 32)],
        "densenet161": [(2, 161, 99), (1, 224, 224), (5, 64, 64), (1, 75, 300)],
        "densenet169": [(4, 65, 65), (2, 127, 255), (1, 190, 150), (24, 48, 40)],
        "densenet201": [(7, 50, 90), (1, 321, 321), (2, 128, 128), (1, 100, 100)],
        "densenet264": [(2, 96, 96), (6, 71, 71), (1, 200, 120), (1, 64, 64)],
        "basic-100-12": [(3, 32, 32), (1, 33, 47), (2, 40, 24), (1, 32, 32)],
        "b-40-24": [(9, 32, 32), (16, 35, 35), (1, 64, 64), (2, 32, 45)],
        "c-40-12": [(1, 32, 32), (33, 32, 32), (4, 63, 33), (1, 128, 96)],
        "bc-190-40": [(2, 32, 32), (1, 37, 41), (1, 32, 32), (3, 32, 32)],
        "DenseBlock": [(1, 33, 35), (6, 56, 40), (64, 7, 7), (1, 160, 160)],
        "bn_relu_conv 1x1": [(1, 32, 32), (16, 57, 31), (3, 130, 130), (64, 14, 14)],
        "bn_relu_conv 3x3": [(8, 45, 45), (1, 32, 32), (1, 256, 200), (2, 33, 33)],
    }
    for row, (name, four) in enumerate(shapes.items()):
        for column, (mode, (batch, *size)) in enumerate(zip(catalog.MODES, four, strict=True)):
            work = Workload(
                name, batch, tuple(size), 3, ("fp32", "bf16")[(row + column) % 2], "cpu", mode
            )
            if name == "DenseBlock":
                ours: nn.Module = dk.DenseBlock(5, 72, 4, 20)
                yield dataclasses.replace(work, channels=72), ours, accuracy.as_stock(ours)
            elif name.startswith("bn_relu_conv"):
                unit = dk.BNReLUConv(144, 80 if "1x1" in name else 40, int(name[-1]))
                yield (
                    dataclasses.replace(work, channels=144),
                    _Functional(unit),
                    accuracy.as_stock(unit),
                )
            else:
                ours = work.build()
                yield work, ours, catalog.stock_twin(name, ours)


def sweep(names: list[str]) -> list[dict[str, Any]]:
    """For each input layout, eager has the layout of its weights to match."""
    rows = []
    for work, ours, stock in _cells():
        if names and work.model not in names:
            continue
        steps = {
            f"{who} {layout}": work.step(
                work.place(copy.deepcopy(model), last and who == "eager"), work.input(last)
            )
            for who, model in (("ours", ours), ("eager", stock))
            for layout, last in (("contiguous", False), ("channels-last", True))
        }
        times = _milliseconds(steps)
        ratios = {
            layout: times[f"eager {layout}"] / times[f"ours {layout}"]
            for layout in ("contiguous", "channels-last")
        }
        rows.append({"workload": str(work), "ms": times, "speed_up": ratios})
        print(
            work,
            *(f"{ratio:.2f}x" for ratio in ratios.values()),
            f"{times['ours contiguous']:.1f} ms",
            flush=True,
        )
    return rows


def scaling(_: list[str]) -> list[dict[str, Any]]:
    rows = []
    for mode in ("train", "inference"):
        usual = Workload("densenet121", 4, (224, 224), mode=mode)
        works = [
            usual,
            dataclasses.replace(usual, batch=40),
            dataclasses.replace(usual, size=(708, 708)),
        ]
        times = _milliseconds(
            {str(work): work.step(work.place(work.build()), work.input()) for work in works}, 5
        )
        per_pixel = [times[str(work)] / work.input().numel() for work in works]
        rows.append(
            {
                "ms": times,
                "batch": per_pixel[1] / per_pixel[0],
                "pixels": per_pixel[2] / per_pixel[0],
            }
        )
        print(rows[-1], flush=True)
    return rows


def trained(_: list[str]) -> list[dict[str, Any]]:
    rows = []
    sources = {"random": None} | {n: f"timm/densenet121.{n}" for n in ("tv_in1k", "ra_in1k")}
    for mode, precision in itertools.product(("train", "inference"), ("fp32", "bf16")):
        work = Workload("densenet121", 4, (224, 224), precision=precision, mode=mode)
        models = {name: work.place(dk.densenet121(weights)) for name, weights in sources.items()}
        steps = {name: work.step(model, work.input()) for name, model in models.items()}
        rows.append({"workload": str(work), "ms": _milliseconds(steps, 9)})
        print(rows[-1], flush=True)
    return rows


def family(_: list[str]) -> list[dict[str, Any]]:
    """ResNets are torchvision's, channels-last."""
    names, rows = [*catalog.IMAGENET, "resnet34", "resnet50", "resnet101", "resnet152"], []
    work = Workload("densenet121", 8, (224, 224))
    models = {
        n: work.place(
            torchvision.models.get_model(n) if "resnet" in n else catalog.build(n), "resnet" in n
        )
        for n in names
    }
    times = _milliseconds(
        {name: work.step(model, work.input(True)) for name, model in models.items()}
    )
    for name, model in models.items():
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(work.input()[:1])
        rows.append({
            "model": name, "parameters": sum(p.numel() for p in model.parameters()),
            "forward_flops": counter.get_total_flops(),
            "step_ms": times[name], "peak_bytes": dk.profile_memory(model, work.input(True)).peak_bytes,
        })  # fmt: skip
        print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    parts: dict[str, Callable[[list[str]], Any]] = {
        part.__name__: part
        for part in (targets, sweep, scaling, avx2, trained, monai, memory, family)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help="only these targets, or these models of the sweep")
    options = parser.parse_args()
    found = parts[options.part](options.names)
    if found and not options.names:
        results.save(
            {"kind": options.part, "environment": results.environment("cpu"), "rows": found},
            RESULTS / f"{options.part}.json",
        )
