"""Counts of what a convolution's launch multiplies and issues, from its arguments and its binary."""

import functools
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

from .launches import Launch

# An H100 SXM: memory, dense bfloat16 tensor cores, and 4 warp instructions a cycle on 132 SMs.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = 800e12
INSTRUCTIONS_PER_SECOND = 4 * 132 * 1.755e9

CONVOLUTIONS = (
    "pointwise_forward",
    "spatial_forward",
    "walk_forward",
    "conv_backward",
    "pair_backward",
)

_PRODUCT = r"\b(HMMA|HGMMA|UTC\w*MMA)"


class Code(NamedTuple):
    loop_spill_bytes: int  # the stack, if the innermost loop that multiplies uses it
    tensor_cores: bool
    narrow_accesses: int  # loads and stores of under 128 bits in that loop, but for vectors' loads
    depths: tuple[int, ...]  # instructions outside the loops that multiply, within one, and so on
    epilogue: int  # those of the innermost that a branch skips


def _dump(binary: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


@functools.cache
def resources(binary: Any) -> dict[str, int]:
    """REG, the registers, and STACK, the bytes spilled."""
    return {
        name: int(n) for name, n in re.findall(r"(REG|STACK):(\d+)", _dump(binary, "-res-usage"))
    }


@functools.cache
def inspect(binary: Any) -> Code:
    usage, text = resources(binary), _dump(binary, "-sass")
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)
    listing = {int(at, 16): line for at, line in found if "NOP" not in line}
    products = [at for at, line in listing.items() if re.search(_PRODUCT, line)]
    branches = {
        at: int(branch[1], 16)
        for at, line in listing.items()
        if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", line))
    }
    # Waiting for a bulk copy jumps to a stub after the program's end, and back.
    stubs = {at + 32 for at, line in listing.items() if "PHASECHK" in line and at + 16 in branches}
    loops = {
        to: at
        for at, to in branches.items()
        if at not in stubs and any(to <= p <= at for p in products)
    }
    depths = {at: sum(first <= at <= last for first, last in loops.items()) for at in listing}
    inner = {at: listing[at] for at, depth in depths.items() if depth == max(depths.values()) > 0}
    skips = [(at, to) for at, to in branches.items() if at in inner and to in inner and at < to]
    skips = [(at, to) for at, to in skips if not any(at < p < to for p in products)]
    accesses = [line for line in inner.values() if re.search(r"\b(LDG|STG|LDGSTS)\.", line)]
    return Code(
        usage["STACK"] * any(re.search(r"\b(LDL|STL)", line) for line in inner.values()),
        bool(products),
        sum(bool(re.search(r"\.[US]16|STG(?!.*\.128)", line)) for line in accesses),
        tuple(list(depths.values()).count(depth) for depth in range(max(depths.values()) + 1)),
        sum(any(first < at < last for first, last in skips) for at in inner),
    )


@functools.cache
def is_serialised(binary: Any) -> bool:
    """Whether ptxas makes each wgmma wait for the one before. Triton hides its warning."""
    if "wgmma" not in binary.asm["ptx"]:
        return False
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(binary.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, text=True, capture_output=True, check=True)
    return bool(re.search(r"C751\d", done.stderr))


def _taps(launch: Launch) -> int:
    a = launch.arguments
    if launch.name == "spatial_forward":
        return int(3 * a["side_depth"] * a["side_height"])
    return 9 if launch.name == "walk_forward" else int(a.get("taps", 1))


def flops(launch: Launch) -> int:
    a = launch.arguments
    products = bool(a["partial"]) + bool(a["shares"]) if "shares" in a else 1
    products *= 2 if launch.name == "pair_backward" else 1
    return int(2 * products * a["pixels"] * a["inputs"] * a["outputs"] * _taps(launch))


def roofline_seconds(launch: Launch) -> float:
    return max(launch.bytes / BYTES_PER_SECOND, flops(launch) / FLOPS_PER_SECOND)


def issue_seconds(launch: Launch) -> float:
    """How long a convolution's instructions take to issue, if every scheduler is always busy."""
    a, code = launch.arguments, inspect(launch.binary)
    steps = math.ceil(a["inputs"] / a["TERMS"])
    if launch.name == "walk_forward":
        trips = [a["height"] / math.ceil(a["height"] / a["run"]) + 2]
    else:
        rows = a["ROWS"] - 2 * (launch.name == "spatial_forward")
        trips = [math.ceil(a["pixels"] / rows) / math.ceil(a["pixels"] / a["run"])]
    skipped = 0.0
    if launch.name == "pointwise_forward":  # one loop, whose epilogue runs once for each tile
        skipped, trips = code.epilogue * trips[0] * (steps - 1), [trips[0] * steps]
    elif launch.name == "spatial_forward":
        trips.append(trips[0] * steps * _taps(launch) / 3)
    elif launch.name == "conv_backward":
        trips.append(trips[0] * math.ceil(a["taps"] * a["outputs"] / a["TERMS"]))
    per_warp = sum(count * n for count, n in zip(code.depths, [1, *trips], strict=False)) - skipped
    warps = launch.binary.metadata.num_warps * launch.programs
    return float(per_warp * warps / INSTRUCTIONS_PER_SECOND)


def kind(launch: Launch) -> str:
    """A launch's row in a table."""
    if launch.name not in CONVOLUTIONS:
        return "PyTorch's own" if launch.name.startswith("torch") else launch.name
    a = launch.arguments
    shape = "stem" if a.get("UNFOLDED") else "3x3" if _taps(launch) > 1 else "1x1"
    plain = a["mean"] is None and shape != "stem"
    return f"{shape} {launch.name.rpartition('_')[2]}" + ", no BN" * plain
