"""Results as terminal tables."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from .catalog import Workload

Result = dict[str, Any]
_HARDWARE = ("cpu", "cpu_capability", "threads", "gpu")


def table(
    title: str, headers: Iterable[str], rows: Iterable[Iterable[object]], notes: Iterable[str] = ()
) -> Table:
    made = Table(
        title=Text(title),
        box=box.SIMPLE_HEAD,
        title_justify="left",
        caption=Text("\n".join(notes)),
        caption_justify="left",
        pad_edge=False,
        min_width=min(len(title), 80),
    )
    for index, header in enumerate(headers):
        made.add_column(header, justify="right" if index and header else "left", overflow="fold")
    for row in rows:
        made.add_row(*(Text(str(cell)) for cell in row))
    return made


def _shown(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def title_of(result: Result) -> str:
    return str(Workload(**result["workload"]))


def _fused(result: Result) -> list[str]:
    if (blocks := result.get("blocks")) is None:
        return []
    hint = "; `dense-kernels explain` says why" * (not 0 < blocks["fused"] == blocks["found"])
    return [f"{blocks['fused']} of {blocks['found']} dense blocks were fused{hint}"]


def _differences(what: str, before: Result, after: Result, keys: Iterable[str]) -> list[str]:
    changes = [
        f"{key} {before.get(key) or 'none'} before, {after.get(key) or 'none'} after"
        for key in keys
        if before.get(key) != after.get(key)
    ]
    return [f"{what}: {'; '.join(changes)}"] if changes else []


def bench_table(result: Result) -> Table:
    ours, batch = result["rows"][0]["median_ms"], result["workload"]["batch"]
    rows = [
        (
            row["name"],
            _shown(row["median_ms"], "{:.1f}"),
            _shown(row["median_ms"] and row["median_ms"] / batch, "{:.2f}"),
            _shown(row["spread"], "{:.0%}"),
            _shown(row["median_ms"] and row["median_ms"] / ours, "{:.2f}x"),
            _shown(row["first_call_s"], "{:.1f}"),
            _shown(row["peak_mb"], "{:.0f}"),
        )
        for row in result["rows"]
    ]
    made = table(
        title_of(result),
        ("", "step ms", "ms per image", "spread", "time / ours", "first call s", "peak MB"),
        rows,
        _fused(result) + [f"{row['name']}: {row['note']}" for row in result["rows"] if row["note"]],
    )
    made.columns[0].no_wrap = True
    return made


def comparison_table(before: Result, after: Result) -> Table:
    old, new = ({row["name"]: row for row in result["rows"]} for result in (before, after))
    rows = []
    for name in old | new:
        times, peaks = (
            [side.get(name, {}).get(key) for side in (old, new)] for key in ("median_ms", "peak_mb")
        )
        change = times[1] / times[0] - 1 if all(times) else None
        rows.append(
            (
                name,
                *(_shown(t, "{:.1f}") for t in times),
                _shown(change, "{:+.0%}"),
                *(_shown(p, "{:.0f}") for p in peaks),
            )
        )
    alike = before["workload"] == after["workload"]
    machines = before["environment"], after["environment"]
    software = [{"backend": each.get("backend"), **each["versions"]} for each in machines]
    return table(
        "\nagainst another workload: ".join(map(title_of, [before] if alike else [before, after])),
        ("", "ms before", "ms after", "change", "MB before", "MB after"),
        rows,
        _differences("the machines differ", *machines, _HARDWARE)
        + _differences("the software differs", software[0], software[1], software[0] | software[1]),
    )


def memory_tables(result: Result) -> list[Table]:
    peak = {name: size for name, size in result["peak"].items() if name != "seconds"}
    growth = result["peak_bytes"] - peak["parameters"] - peak["input"]
    source = "CUDA's allocator" if result["environment"]["gpu"] else "resident memory"
    sizes = {
        "peak": result["peak_bytes"],
        **{f"  {name.replace('_', ' ')}": size for name, size in peak.items()},
        "peak of the stock model": result["stock_peak_bytes"],
        "added by the step": growth,
        f"added by the step, from {source}": result["independent_growth_bytes"],
    }
    if found := result.get("largest_batch"):
        sizes[f"largest batch within {found['budget_bytes'] / 1e6:.0f} MB: {found['batch']}"] = (
            found["peak_bytes"]
        )
    largest = sorted(result["saved_by_module"].items(), key=lambda item: -item[1])[:10]
    made = [
        table(
            title_of(result),
            ("", "MB"),
            ((name, _shown(size and size / 1e6, "{:.1f}")) for name, size in sizes.items()),
            _fused(result),
        ),
        table(
            "Saved for backward (the largest ten)",
            ("module", "MB"),
            ((name, f"{size / 1e6:.1f}") for name, size in largest),
        ),
    ]
    if depth := result.get("against_depth"):
        rows = (
            (name, *(_shown(size, "{:.0f}") for size in curve))
            for name, curve in depth["peak_mb"].items()
        )
        cut = any(None in curve for curve in depth["peak_mb"].values())
        made.append(
            table(
                "Peak MB of one block, by its layers",
                ("", *map(str, depth["layers"])),
                rows,
                ["-: not run, for lack of free memory"] * cut,
            )
        )
    return made
