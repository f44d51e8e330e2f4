"""Times contestants side by side. The command line and benchmarks/ both measure through this."""

import dataclasses
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..profiling import peak_allocated, weight_bytes
from . import results
from .accuracy import relative_error
from .catalog import Workload
from .contestants import CONTESTANTS, OURS, Contestant, Field, Unsuited
from .limits import is_out_of_memory

_TURN_SECONDS = 0.25
_REST_SECONDS = 0.1  # a runtime's idle threads spin for a while, and would slow the next

# Deep stock models that take turns would evict each other's kernels from oneDNN's two caches.
for _capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "65536")


@dataclasses.dataclass
class Row:
    name: str
    median_ms: float | None = None
    spread: float | None = None  # the interquartile range over the median
    first_call_s: float | None = None  # with any export or compilation
    peak_mb: float | None = None
    note: str = ""


def timed(step: Callable[[], object], device: torch.device | str) -> float:
    """Seconds until the device has finished `step`."""
    card = torch.device(device).type != "cpu"
    if card:
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    step()
    if card:
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def alternate(
    steps: Mapping[str, Callable[[], object]],
    device: torch.device | str,
    rounds: int,
    announce: Callable[[str], None] = lambda _: None,
) -> dict[str, list[float]]:
    """Seconds per step in each round. Taking turns spreads a machine's slow spells over everyone."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for round_ in range(rounds):
        for name, step in steps.items():
            announce(f"round {round_ + 1} of {rounds}: {name}")
            time.sleep(_REST_SECONDS)
            turn = [timed(step, device)]
            while sum(turn) < _TURN_SECONDS:
                turn.append(timed(step, device))
            samples[name].append(statistics.median_low(turn))
    return samples


def _excuse(error: Exception) -> str:
    if is_out_of_memory(error):
        return "out of memory"
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error.name})"
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return reason if isinstance(error, Unsuited) else f"failed: {reason}"


def _enter(name: str, field: Field, row: Row) -> tuple[Contestant, Tensor]:
    work, device = field.work, field.work.input().device
    start = time.perf_counter()
    contestant = CONTESTANTS[name](field)
    if contestant.model is not None:  # building a PyTorch model is no part of its first call
        start = time.perf_counter()
    torch.manual_seed(0)
    output = contestant.step().double().cpu()
    row.first_call_s = time.perf_counter() - start
    if contestant.model is not None and name not in ("compile-graph", "compile-autotune"):
        held = weight_bytes(contestant.model, device) + work.input().nbytes
        row.peak_mb = (held + peak_allocated(contestant.step, device)) / 1e6
    return contestant, output


def run(
    work: Workload,
    names: Sequence[str],
    rounds: int = 5,
    announce: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """The contents of a result file. `names` starts with ours, which must run."""
    if rounds < 1:
        raise ValueError(f"expected at least 1 round, got {rounds}")
    torch.backends.cudnn.benchmark = True
    field, rows = Field(work), {name: Row(name) for name in names}
    steps: dict[str, Callable[[], object]] = {}
    # Half the digits must agree: this catches another function, and `check` judges accuracy.
    tf32 = work.device != "cpu" and work.precision == "fp32"
    tolerance = torch.finfo(torch.float16 if tf32 else work.dtypes.compute).eps ** 0.5
    expected = blocks = None
    for name, row in rows.items():
        announce(f"preparing {name}")
        try:
            contestant, output = _enter(name, field, row)
        except Exception as error:
            if name == OURS:
                raise
            row.note = _excuse(error)
            continue
        if name == OURS and contestant.model is not None:
            blocks = work.count_blocks(contestant.model)
        expected = output if expected is None else expected
        error_found = relative_error(output, expected) if contestant.same_function else 0
        if contestant.approximate:
            row.note = f"in 8 bits; its output differs from ours by {error_found:.1%}"
            steps[name] = contestant.step
        elif error_found > tolerance and not _is_random(contestant, output):
            row.note = f"not timed: its output differs from ours by {error_found:.1e}"
        else:
            steps[name] = contestant.step
    for name, samples in alternate(steps, work.device, rounds, announce).items():
        low, median, high = (
            statistics.quantiles(samples, method="inclusive") if rounds > 1 else samples * 3
        )
        rows[name].median_ms, rows[name].spread = median * 1e3, (high - low) / median
    return {
        "kind": "bench",
        "environment": results.environment(work.device),
        "workload": dataclasses.asdict(work),
        "rounds": rounds,
        "blocks": blocks,
        "rows": [dataclasses.asdict(row) for row in rows.values()],
    }


def read(path: Path) -> dict[str, Any]:
    """A result file that `run` made, with everything that its tables need."""
    result = results.load(path, "bench")
    try:
        Workload(**result["workload"])
        if not isinstance(result["environment"]["versions"], dict):
            raise ValueError("its versions are not names with values")
        for row in result["rows"]:
            for key, value in dataclasses.asdict(Row(**row)).items():
                number = value is None or (isinstance(value, int | float) and math.isfinite(value))
                if key not in ("name", "note") and not number:
                    raise ValueError(f"{row['name']}'s {key} is {value!r}, which is no number")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read {path}: {cause}") from None
    return result


def _is_random(contestant: Contestant, output: Tensor) -> bool:
    """A model with dropout does not even agree with itself."""
    torch.manual_seed(1)
    return relative_error(contestant.step().double().cpu(), output) > 1e-2
