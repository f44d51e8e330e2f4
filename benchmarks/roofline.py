"""Times each kernel against this machine's measured limits: python -m benchmarks.roofline"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.layers import BLOCKS, layers
from dense_kernels.kernels import cpu
from dense_kernels.tools import bench, catalog, results
from dense_kernels.tools.precision import PRECISIONS


def seconds(
    steps: dict[str, Callable[[], object]], device: torch.device, rounds: int = 3
) -> dict[str, float]:
    if device.type == "cuda":
        from triton.testing import do_bench_cudagraph  # which leaves out the host's time

        return {
            name: do_bench_cudagraph(step, return_mode="median") / 1e3
            for name, step in steps.items()
        }
    return {
        name: statistics.median(samples)
        for name, samples in bench.alternate(steps, device, rounds).items()
    }


def _limits(
    device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, Callable[[], object]], int, int]:
    """A step that only multiplies and one that only copies, with their FLOPs and bytes."""
    source = torch.ones(1 << 26, device=device)
    target = source.clone()
    steps: dict[str, Callable[[], object]] = {"copy": lambda: target.copy_(source)}
    if device.type == "cuda":
        square = torch.randn(8192, 8192, device=device, dtype=dtype)
        return steps | {"multiply": lambda: square @ square}, 2 * 8192**3, 2 * source.nbytes
    return steps | {"multiply": lambda: cpu.spin(dtype)}, cpu.spin(dtype), 2 * source.nbytes


def measure(
    device: torch.device, precision: str, batch: int, blocks: Any = BLOCKS, rounds: int = 3
) -> dict[str, Any]:
    """The limits are timed in turn with each block's kernels, so a slow spell hits both."""
    dtype, rows = PRECISIONS[precision].compute, []
    limits, limit_flops, limit_bytes = _limits(device, dtype)
    print(
        "| kernel | image | ms | GFLOP/s | peak GFLOP/s | share of peak | share of roofline |\n"
        "|---|--:|--:|--:|--:|--:|--:|"
    )
    for block in blocks:
        cases = list(layers(device, dtype, batch, block))
        times = seconds(limits | {case.kernel: case.run for case in cases}, device, rounds)
        peak, bandwidth = limit_flops / times["multiply"], limit_bytes / times["copy"]
        for case in cases:
            time = times[case.kernel]
            roofline = max(case.flops / peak, case.bytes / bandwidth)
            rows.append({
                "kernel": case.kernel, "side": case.side, "ms": time * 1e3, "gflops": case.flops / time / 1e9,
                "peak_gflops": peak / 1e9, "copy_gb_per_s": bandwidth / 1e9, "share_of_roofline": roofline / time,
            })  # fmt: skip
            print(
                f"| {case.kernel} | {case.side} | {time * 1e3:.3f} | {case.flops / time / 1e9:.0f} | {peak / 1e9:.0f} "
                f"| {case.flops / time / peak:.0%} | {roofline / time:.0%} |",
                flush=True,
            )
    return {
        "kind": "roofline",
        "environment": results.environment(str(device)),
        "precision": precision,
        "batch": batch,
        "rows": rows,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--precision", default="fp32", choices=PRECISIONS)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--out", type=Path, help="a JSON file to write")
    options = parser.parse_args()
    found = measure(catalog.find_device(options.device), options.precision, options.batch)
    if options.out:
        results.save(found, options.out)
