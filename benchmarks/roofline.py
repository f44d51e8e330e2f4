"""Times each kernel against this machine's measured limits: python -m benchmarks.roofline"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from dense_kernels.kernels import cpu, devices
from dense_kernels.kernels.library import KINDS
from dense_kernels.kernels.protocol import Grid, Kernels, Window
from dense_kernels.kernels.queue import Queue
from dense_kernels.kernels.samples import Draws, Layer, Sample, sample
from dense_kernels.tools import bench, catalog, results
from dense_kernels.tools.precision import PRECISIONS

# Each block's image side, its middle layer's input channels, and its buffer's width.
BLOCKS = ((56, 160, 256), (28, 320, 512), (14, 640, 1024), (7, 768, 1024))


def samples(
    own: Kernels, device: torch.device, dtype: torch.dtype, batch: int, block: Any
) -> dict[str, Sample]:
    """The kernels of one of DenseNet-121's blocks."""
    side, channels, width = block
    layer, grid = Layer(batch, side, channels, width + 32 - channels), Grid(batch, (side, side))
    found = {kind: sample(kind, layer, own, dtype) for kind in KINDS if "stem" not in kind}
    window, values = Window(False, (2, 2), (2, 2), (0, 0)), Draws(device, dtype, grid.pixels)
    x, norm = values.matrix(width, 32), values.norm(width)
    y, sink = (
        values.draw(window.pooled(grid).pixels, width, dtype=dtype),
        values.sink(norm, 32, False),
    )
    return found | {
        "pool forward": Sample(
            lambda k: k.pool(x, norm, grid, window, y, None), x.nbytes + y.nbytes, 0
        ),
        "pool backward": Sample(
            lambda k: k.pool_backward(x, norm, grid, window, y, None, sink),
            2 * x.nbytes + y.nbytes,
            0,
        ),
    }


def step_of(case: Sample, own: Kernels) -> Callable[[], None]:
    def step() -> None:
        case.run(own)
        own.finish()

    return step


def seconds(
    steps: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 3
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
        own = devices.describe(device).kernels(Queue(device), dtype)
        cases = samples(own, device, dtype, batch, block)
        times = seconds(
            limits | {k: step_of(case, own) for k, case in cases.items()}, device, rounds
        )
        peak, bandwidth = limit_flops / times["multiply"], limit_bytes / times["copy"]
        for kernel, case in cases.items():
            time = times[kernel]
            roofline = max(case.flops / peak, case.bytes / bandwidth)
            rows.append({
                "kernel": kernel, "side": block[0], "ms": time * 1e3, "gflops": case.flops / time / 1e9,
                "peak_gflops": peak / 1e9, "copy_gb_per_s": bandwidth / 1e9, "share_of_roofline": roofline / time,
            })  # fmt: skip
            print(
                f"| {kernel} | {block[0]} | {time * 1e3:.3f} | {case.flops / time / 1e9:.0f} | {peak / 1e9:.0f} "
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
