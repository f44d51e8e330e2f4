"""Measures frozen models on a CPU: python -m benchmarks.serving PART

targets   DenseNet-121 beside the runtimes, on random weights and on trained ones with photographs
shapes    other models, sizes and batches, beside the runtimes
threads   how evenly the convolutions' task lists divide among many threads; counts, not times
"""

import argparse
import itertools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torchvision.transforms import functional

import dense_kernels as dk
from benchmarks.cpu_report import RESULTS
from dense_kernels.kernels import cpu
from dense_kernels.kernels.interface import Operation, Purpose
from dense_kernels.plan import cache
from dense_kernels.tools import bench, results
from dense_kernels.tools.catalog import Workload
from dense_kernels.tools.contestants import OURS

WEIGHTS = "timm/densenet121.tv_in1k"
_FROZEN, _RUNTIMES = f"{OURS}-frozen", ["onnxruntime", "openvino", "openvino-throughput"]
_SHAPES = [
    ("densenet121", 64, (64, 64)), ("densenet121", 1, (97, 131)), ("densenet161", 1, (224, 224)),
    ("densenet169", 3, (161, 99)), ("densenet201", 2, (321, 255)), ("densenet264", 1, (128, 128)),
    ("bc-100-12", 64, (32, 32)), ("bc-100-12", 1, (32, 32)), ("basic-40-12", 7, (33, 47)),
    ("b-40-24", 5, (32, 32)), ("c-40-12", 1, (63, 33)), ("bc-190-40", 1, (32, 32)),
    ("benchmarks.monai_net:make", 1, (64, 64, 48)),
]  # fmt: skip


def photographs(count: int) -> Tensor:
    """Crops of scikit-learn's two sample photographs, normalised as for ImageNet."""
    whole = torch.stack(
        [functional.to_tensor(image.copy()) for image in load_sample_images().images]
    )
    crops = [
        functional.resized_crop(whole[n % 2], 5 * (n // 2), 100 + 9 * (n // 2), 380, 380, [224] * 2)
        for n in range(count)
    ]
    return functional.normalize(torch.stack(crops), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


class _Trained(Workload):
    def build(self, memory_efficient: bool = False) -> nn.Module:
        return dk.densenet121(WEIGHTS)

    def input(self, last: bool = False) -> Tensor:
        layout = torch.channels_last if last else torch.contiguous_format
        return photographs(self.batch).contiguous(memory_format=layout)


def _row(work: Workload, rounds: int, *others: str) -> dict[str, Any]:
    result = bench.run(work, [OURS, _FROZEN, *_RUNTIMES, *others], rounds)
    times = {row["name"]: row["median_ms"] for row in result["rows"] if row["median_ms"]}
    peer = min(times.keys() - {OURS, _FROZEN, "openvino-int8"}, key=times.__getitem__)
    shown = ", ".join(f"{name} {ms:.1f}" for name, ms in times.items())
    trained = isinstance(work, _Trained)
    print(f"{work}{', trained' * trained}: {times[peer] / times[_FROZEN]:.2f}x {peer} ({shown})")
    return {"trained": trained, "workload": result["workload"], "contestants": result["rows"]}


def targets() -> list[dict[str, Any]]:
    cells = itertools.product((1, 16), ("fp32", "bf16"), (Workload, _Trained))
    return [
        _row(
            kind("densenet121", batch, (224, 224), 3, precision, "cpu", "inference"),
            9,
            *["compile-last"] * (kind is Workload),
            *["openvino-int8"] * (kind is _Trained and precision == "bf16"),
        )
        for batch, precision, kind in cells
    ]


def shapes() -> list[dict[str, Any]]:
    return [
        _row(
            Workload(name, batch, size, 3 if len(size) == 2 else 1, precision, "cpu", "inference"),
            3,
        )
        for (name, batch, size), precision in itertools.product(_SHAPES, ("fp32", "bf16"))
    ]


def division(model: nn.Module, x: Tensor, count: int) -> dict[str, float]:
    """The share of `count` threads that is busy over all convolutions' products, and the scratch."""
    work, waited, scratch, run = [], [], [0], cpu.CpuKernels._run

    def counting(kernels: cpu.CpuKernels, operation: int, call: Any) -> None:
        run(kernels, operation, call)
        scratch.append(kernels._workspace_bytes)
        if operation in (Operation.CONV, Operation.ENTER):
            conv = getattr(call, "conv", call)._replace(purpose=Purpose.COUNT_BUSIEST)
            asked = conv if operation == Operation.CONV else call._replace(conv=conv)
            work.append(conv.weight.data.numel() * conv.grid.batch * math.prod(conv.grid.size))
            waited.append(work[-1] * kernels.ask(operation, asked) / 1e6 * count)

    with (
        mock.patch.object(torch, "get_num_threads", lambda: count),
        mock.patch.object(cpu.CpuKernels, "_run", counting),
        cache.observing(id),
        dk.use_backend("cpu"),
    ):
        model(x)
    return {"busy": sum(work) / sum(waited), "scratch_mb": max(scratch) / 1e6}


def threads() -> list[dict[str, Any]]:
    rows = []
    for dtype, batch, count in itertools.product((None, torch.bfloat16), (1, 16), (2, 16, 64)):
        found = division(dk.freeze(dk.densenet121(), dtype), torch.randn(batch, 3, 224, 224), count)
        rows.append(
            {"dtype": str(dtype or torch.float32), "batch": batch, "threads": count, **found}
        )
        print(rows[-1])
    return rows


if __name__ == "__main__":
    parts: dict[str, Callable[[], Any]] = {p.__name__: p for p in (targets, shapes, threads)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    kind = f"serving-{(part := parser.parse_args().part)}"
    found = {"kind": kind, "environment": results.environment("cpu"), "rows": parts[part]()}
    results.save(found, RESULTS / f"{kind}.json")
