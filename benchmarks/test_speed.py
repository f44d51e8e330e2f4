"""pytest-benchmark suites for each kernel, block and model: pytest benchmarks"""

import functools
from typing import Any

import pytest
from torchvision.models import densenet

import dense_kernels as dk
from benchmarks.roofline import BLOCKS, samples, step_of
from dense_kernels.kernels import devices
from dense_kernels.kernels.queue import Queue
from dense_kernels.tools import bench, catalog
from dense_kernels.tools.catalog import Workload
from dense_kernels.tools.contestants import CONTESTANTS, OURS, Field
from dense_kernels.tools.precision import PRECISIONS

DEVICE = catalog.find_device(None)
BATCH = 8 if DEVICE.type == "cpu" else 256
KERNELS = [
    f"{kind} {direction}"
    for kind in ("1x1", "3x3", "pool")
    for direction in ("forward", "backward")
]

pytestmark = pytest.mark.parametrize("precision", ["fp32", "bf16"])
each_block = pytest.mark.parametrize("block", BLOCKS, ids=lambda block: f"{block[0]}x{block[0]}")
each_mode = pytest.mark.parametrize("mode", ["train", "inference"])


def measure(benchmark: Any, group: str, step: Any) -> None:
    benchmark.group = group
    benchmark.pedantic(functools.partial(bench.timed, step, DEVICE), rounds=5, warmup_rounds=2)


@each_block
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel(benchmark: Any, precision: str, block: tuple[int, int, int], kernel: str) -> None:
    dtype = PRECISIONS[precision].compute
    own = devices.describe(DEVICE).kernels(Queue(DEVICE), dtype)
    case = samples(own, DEVICE, dtype, BATCH, block)[kernel]
    measure(benchmark, f"{kernel}, {precision}", step_of(case, own))


@each_block
@each_mode
@pytest.mark.parametrize("cls", [dk.DenseBlock, densenet._DenseBlock], ids=[OURS, "eager"])
def test_block(
    benchmark: Any, precision: str, block: tuple[int, int, int], mode: str, cls: Any
) -> None:
    side, middle, width = block
    work = Workload(
        "a block", BATCH, (side, side), 2 * middle - width, precision, str(DEVICE), mode
    )
    module = work.place(cls((width - work.channels) // 32, work.channels, 4, 32, 0.0), last=True)
    measure(benchmark, str(work), work.step(module, work.input(last=True)))


@each_mode
@pytest.mark.parametrize("model", ["densenet121", "bc-100-12", "basic-40-12"])
@pytest.mark.parametrize("contestant", [OURS, "eager-last"])
def test_model(benchmark: Any, precision: str, mode: str, model: str, contestant: str) -> None:
    work = Workload(
        model, BATCH, catalog.parse_size(None, 2, model), 3, precision, str(DEVICE), mode
    )
    measure(benchmark, str(work), CONTESTANTS[contestant](Field(work)).step)
