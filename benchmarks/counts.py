"""Counts of what a launch moves, multiplies and issues, from its arguments and its binary."""

import functools
import math
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from .offline import Footprint, Launch

# An H100 SXM: memory, dense bfloat16 tensor cores, and 4 warp instructions a cycle on 132 SMs.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = 800e12
INSTRUCTIONS_PER_SECOND = 4 * 132 * 1.755e9

HOT_KERNELS = ("conv_forward", "conv_backward")


class Code(NamedTuple):
    registers: int
    spill_bytes: int
    tensor_cores: bool
    wide_loads: bool  # every load of a 16-bit matrix is 128 bits wide
    wide_stores: bool
    depths: tuple[int, ...]  # instructions outside the loops that multiply, within one, and so on


@functools.cache
def inspect(binary: Any) -> Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", text)}
    listing = [
        (int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)
    ]
    products = [at for at, line in listing if re.search(r"\b(HMMA|HGMMA|UTC\w*MMA)", line)]
    loops: dict[int, int] = {}
    for at, line in listing:
        if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", line)) and any(
            int(branch[1], 16) <= product <= at for product in products
        ):
            loops[int(branch[1], 16)] = at
    depths = [0] * (len(loops) + 1)
    for at, line in listing:
        depths[sum(first <= at <= last for first, last in loops.items())] += "NOP" not in line
    loads = [line for _, line in listing if re.search(r"\bLDG", line) and "LDGDEPBAR" not in line]
    wide = any(".128" in line for line in loads) and not any(
        re.search(r"\.[US]16", line) for line in loads
    )
    return Code(
        usage["REG"], usage["STACK"], bool(products), wide, "STG.E.128" in text, tuple(depths)
    )


def traffic(launch: Launch) -> int:
    """Bytes to and from device memory: each tensor once, or twice if it is read and written.

    Programs that share rows have adjacent numbers, so their repeated reads are taken to hit L2.
    Nothing is taken to stay there between launches.
    """
    sizes = {
        name: value.bytes
        for name, value in launch.arguments.items()
        if isinstance(value, Footprint)
    }
    if launch.name == "pack_weights":  # reads float32 through addresses
        return 3 * sizes["packed"]
    return sum(sizes.values()) + (sizes["partial"] if launch.arguments.get("ACCUMULATE") else 0)


def flops(launch: Launch) -> int:
    a = launch.arguments
    if launch.name not in HOT_KERNELS:
        return 0
    taps = a["side_depth"] * a["side_height"] * (a.get("side_width") or 1 + 2 * a["SHIFT"])
    products = (
        1
        if launch.name == "conv_forward"
        else (a["partial"] is not None) + (a["dweights"] is not None)
    )
    return int(2 * products * a["pixels"] * a["inputs"] * a["outputs"] * taps)


def roofline_seconds(launch: Launch) -> float:
    return max(traffic(launch) / BYTES_PER_SECOND, flops(launch) / FLOPS_PER_SECOND)


def issue_seconds(launch: Launch) -> float:
    """How long a hot kernel's instructions take to issue, if every scheduler is always busy."""
    a = launch.arguments
    rows = a["ROWS"] - 2 * a.get("SHIFT", 0)
    tiles = a["pixels"] / math.ceil(a["pixels"] / a["run"]) / rows
    if launch.name == "conv_forward":
        steps = a["side_depth"] * a["side_height"] * math.ceil(a["inputs"] / a["TERMS"])
    else:
        steps = math.ceil(
            a["side_depth"] * a["side_height"] * a["side_width"] * a["outputs"] / a["TERMS"]
        )
    trips = (1, max(tiles, 1), max(tiles, 1) * steps)
    per_warp = sum(
        count * times for count, times in zip(inspect(launch.binary).depths, trips, strict=False)
    )
    return float(
        per_warp * launch.binary.metadata.num_warps * launch.grid[0] / INSTRUCTIONS_PER_SECOND
    )


def kind(launch: Launch) -> str:
    """A launch's row in a table."""
    if launch.name not in HOT_KERNELS:
        return launch.name
    a = launch.arguments
    shape = "3x3" if a["side_height"] == 3 else "1x1"
    return f"{launch.name} {shape}" + (" plain" if a["mean"] is None else "")
