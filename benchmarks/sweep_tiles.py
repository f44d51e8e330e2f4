"""Times other tiles on this card, and prints the entries for dense_kernels/kernels/gpu/tiles.py.

    python -m benchmarks.sweep_tiles [--precision bf16] [--fields pointwise spatial ...]

Each field takes a few minutes. A tile must agree with the reference before it is timed.
"""

import argparse
import itertools
import math
from typing import Any
from unittest import mock

import torch

from benchmarks.roofline import BLOCKS, samples, seconds, step_of
from dense_kernels.errors import LaunchError
from dense_kernels.kernels.gpu import cards, tiles
from dense_kernels.kernels.gpu.backend import TritonKernels
from dense_kernels.kernels.gpu.tiles import Table, Tile
from dense_kernels.kernels.queue import Queue
from dense_kernels.tools.precision import PRECISIONS

# For each field: the kernel that it tiles; and rows, columns, terms, warps and stages to try.
FIELDS: dict[str, tuple[str, tuple[tuple[int, ...], ...]]] = {
    "pointwise": ("1x1 forward", ((64, 128, 256), (64, 128), (32, 64), (4, 8), (3, 4))),
    "spatial": ("3x3 forward", ((64, 128, 256), (32,), (32, 64, 128), (4, 8), (2, 3))),
    "walk": ("3x3 forward", ((64, 128), (16, 32), (128,), (4, 8), (2, 3, 4))),
    "fused_pointwise": ("1x1 backward", ((16, 32, 64), (64, 128), (0, 192), (4, 8), (2, 3))),
    "fused_spatial": ("3x3 backward", ((16, 32, 64), (64, 128), (0, 288), (4, 8), (2, 3))),
}


def _with(table: Table, field: str, tile: Tile) -> Table:
    old = getattr(table, field)
    changes: dict[str, Any] = {field: tile if isinstance(old, Tile) else (tile, *old[1:])}
    return table._replace(**changes)


def sweep(
    device: torch.device,
    dtype: torch.dtype,
    fields: list[str],
    batch: int,
    blocks: Any = BLOCKS[:3],
    most: int = 99,
) -> Table:
    card, own = cards.card_of(device), TritonKernels(Queue(device), dtype)
    best, cases = (
        tiles.table_for(card, own.space.precision, dtype),
        [samples(own, device, dtype, batch, block) for block in blocks],
    )

    def time_of(table: Table, kernel: str) -> float:
        steps = {str(index): step_of(each[kernel], own) for index, each in enumerate(cases)}
        with mock.patch.object(tiles, "table_for", lambda *_: table):
            try:
                return sum(seconds(steps, device, 1).values())
            except LaunchError:
                return math.inf

    for field in fields:
        kernel, choices = FIELDS[field]
        times = {best: time_of(best, kernel)}
        for tile in itertools.islice(itertools.starmap(Tile, itertools.product(*choices)), most):
            table = _with(best, field, tile)
            times[table] = time_of(table, kernel)
            print(
                f"{field} {tuple(tile)}: {times[table] * 1e3:.3f} ms, against {times[best] * 1e3:.3f}",
                flush=True,
            )
        best = min(times, key=times.__getitem__)
    print(f"\n# For compute capability {card.capability} in {dtype}:\n{best}")
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--precision", default="bf16", choices=PRECISIONS)
    parser.add_argument("--fields", nargs="+", default=list(FIELDS), choices=FIELDS)
    options = parser.parse_args()
    sweep(torch.device("cuda", 0), PRECISIONS[options.precision].compute, options.fields, 256)
