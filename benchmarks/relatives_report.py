"""Times the nets of relatives.py on a CPU, in fp32: python -m benchmarks.relatives_report [NET ...]

With no names it times them all, and saves the result.
"""

import sys
from typing import Any

from benchmarks.cpu_report import RESULTS
from dense_kernels.tools import bench, results
from dense_kernels.tools.catalog import Workload
from dense_kernels.tools.contestants import OURS

_INPUTS = {
    "esrgan": (2, 3, 48, 48), "fc_densenet103": (2, 3, 224, 224), "dilated": (4, 3, 224, 224),
    "leaky": (8, 3, 224, 224), "instance_norm_3d": (2, 1, 96, 96, 96),
    "instance_norm": (8, 3, 224, 224), "group_norm": (8, 3, 224, 224), "gelu": (8, 3, 224, 224),
    "prelu": (8, 3, 224, 224), "grouped": (8, 3, 224, 224),
}  # fmt: skip


def row(net: str, mode: str) -> dict[str, Any]:
    batch, channels, *size = _INPUTS[net]
    work = Workload(f"benchmarks.relatives:{net}", batch, tuple(size), channels, mode=mode)
    served = [f"{OURS}-frozen", "openvino", "openvino-throughput"]
    names = [OURS, "eager", "eager-last", *served * (net == "esrgan" and mode == "inference")]
    result = bench.run(work, names, 5)
    times = {each["name"]: each["median_ms"] for each in result["rows"]}
    ratio = min(times["eager"], times["eager-last"]) / times[OURS]
    print(
        f"{work}: {ratio:.2f}x eager", {name: round(ms) for name, ms in times.items()}, flush=True
    )
    return {
        "workload": result["workload"],
        "blocks": result["blocks"],
        "contestants": result["rows"],
    }


if __name__ == "__main__":
    rows = [row(net, mode) for net in sys.argv[1:] or _INPUTS for mode in ("train", "inference")]
    if not sys.argv[1:]:
        found = {"kind": "relatives", "environment": results.environment("cpu"), "rows": rows}
        results.save(found, RESULTS / "relatives.json")
