"""The `memory` command's measurements."""

import dataclasses
import multiprocessing
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import psutil
import torch
from torch import nn

import dense_kernels as dk

from ..extras import require
from . import catalog, limits
from .catalog import Workload
from .results import environment

DEPTHS = (6, 12, 24, 48, 96)
_DEPTH_SHARE = 0.25  # of free memory: nobody asked for the curve
_UNITS = {
    "": 1,
    "k": 1e3,
    "m": 1e6,
    "g": 1e9,
    "t": 1e12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", text.lower())
    if not match:
        raise ValueError(f"expected a budget such as 500MB or 8GiB, got {text!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def profile(work: Workload, model: nn.Module) -> dk.MemoryProfile:
    with work.dtypes.autocast(work.device):
        return dk.profile_memory(work.place(model), work.input())


def _peak_or_none(work: Workload, model: nn.Module) -> int | None:
    try:
        return profile(work, model).peak_bytes
    except (RuntimeError, MemoryError) as error:
        if limits.is_out_of_memory(error):
            return None
        raise


def against_depth(work: Workload, announce: Callable[[str], None]) -> dict[str, list[float | None]]:
    """Peak MB of one block (64 input channels, growth 32, batch 8, 28x28) with each of `DEPTHS` layers.

    A curve has None from where it might outgrow its share of free memory.
    """
    stock = require("torchvision.models.densenet", "cli")._DenseBlock
    work = dataclasses.replace(work, batch=8, channels=64, size=(28, 28))
    blocks = {
        "torchvision": (stock, False),
        "torchvision, memory_efficient": (stock, True),
        "dense-kernels": (dk.DenseBlock, False),
        "dense-kernels, memory_efficient": (dk.DenseBlock, True),
    }
    curves: dict[str, list[float | None]] = {name: [] for name in blocks}
    room = _DEPTH_SHARE * limits.free_bytes(work.device) / 1e6
    for index, depth in enumerate(DEPTHS):
        announce(f"a block of {depth} layers")
        for name, (cls, efficient) in blocks.items():
            last, peak = curves[name][-1] if index else None, None
            # No block's memory grows faster than the square of its depth.
            if not index or (last and last * (depth / DEPTHS[index - 1]) ** 2 <= room):
                peak = _peak_or_none(work, cls(depth, 64, 4, 32, 0.0, efficient))
            curves[name].append(peak and peak / 1e6)
    return curves


def largest_batch(
    work: Workload, model: nn.Module, budget: int, announce: Callable[[str], None]
) -> tuple[int, int]:
    """The largest batch whose step was seen to fit, one more having been seen not to; and its peak."""
    peaks: dict[int, int | None] = {}
    fits, too_large, batch = 0, None, 2
    while too_large != fits + 1:
        announce(f"trying a batch of {batch}")
        peak = peaks[batch] = _peak_or_none(dataclasses.replace(work, batch=batch), model)
        if peak is not None and peak <= budget:
            fits = batch
        else:
            too_large = batch
        known = [(size, found) for size, found in peaks.items() if found is not None][-2:]
        if peak is None:
            batch = (fits + batch) // 2
        elif len(known) == 2 and known[0][1] != peak:  # the peak is close to linear in the batch
            batch += (budget - peak) * (batch - known[0][0]) // (peak - known[0][1])
        else:
            batch *= 4
        batch = max(fits + 1, min(batch, too_large - 1 if too_large else 16 * fits))
    if not fits:
        raise ValueError(f"not even a batch of 1 fits in {budget / 1e6:.0f} MB")
    return fits, peaks[fits] or 0


def _resident_growth(work: Workload, memory_efficient: bool) -> int:
    step = work.step(work.place(work.build(memory_efficient)), work.input())
    step()  # loads code, and starts threads
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(2e-4):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        step()
    finally:
        done.set()
        sampler.join()
    return int(max(samples) - samples[0])


def independent_growth(work: Workload, memory_efficient: bool) -> int:
    """What a step adds, by a count that owes nothing to the profiler.

    On a CPU that is the resident memory of a new process whose `malloc` returns what is freed.
    """
    if torch.device(work.device).type == "cuda":
        step = work.step(work.place(work.build(memory_efficient)), work.input())
        torch.cuda.reset_peak_memory_stats(work.device)
        before = torch.cuda.memory_allocated(work.device)
        step()
        return torch.cuda.max_memory_allocated(work.device) - before
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="4096", MALLOC_TRIM_THRESHOLD_="0"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_resident_growth, work, memory_efficient).result()


def run(
    work: Workload,
    memory_efficient: bool,
    budget: int | None,
    depth: bool,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    """The contents of a result file."""
    announce("profiling a step")
    model = work.build(memory_efficient)
    found = profile(work, model)
    announce("profiling the stock model")
    stock_peak = _peak_or_none(work, catalog.stock_twin(work.model, model))
    announce("cross-checking")
    stride = max(1, len(found.timeline) // 300)
    turns = (found.timeline[at : at + stride] for at in range(0, len(found.timeline), stride))
    result = {
        "kind": "memory",
        "environment": environment(work.device),
        "workload": dataclasses.asdict(work),
        "memory_efficient": memory_efficient,
        "blocks": work.count_blocks(model),
        "peak_bytes": found.peak_bytes,
        "peak": found.peak._asdict(),
        "stock_peak_bytes": stock_peak,
        "independent_growth_bytes": independent_growth(work, memory_efficient),
        "saved_by_module": found.saved_by_module,
        "backward_starts": found.backward_starts,
        "timeline": [max(turn, key=lambda usage: usage.total) for turn in turns],
    }
    if depth:
        result["against_depth"] = {"layers": DEPTHS, "peak_mb": against_depth(work, announce)}
    if budget is not None:
        batch, peak = largest_batch(work, model, budget, announce)
        result["largest_batch"] = {"budget_bytes": budget, "batch": batch, "peak_bytes": peak}
    return result
