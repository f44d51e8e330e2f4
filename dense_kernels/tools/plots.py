"""Results as pictures."""

import io
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import dense_kernels as dk

from . import results
from .contestants import OURS
from .tables import Result, title_of

_OURS, _PEER = "#0072b2", "#999999"


def _figure(result: Result, panels: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((5.2 * panels + 0.6, 3.9), layout="constrained")
    found = result["environment"]
    hardware = found["gpu"] or f"{found['cpu']}, {found['threads']} threads"
    figure.suptitle(f"{title_of(result)}\n{hardware}", fontsize=10, parse_math=False)
    axes = figure.subplots(1, panels, squeeze=False, **options)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    results.write(content.getvalue(), path)


def bench_plot(result: Result, path: Path) -> None:
    rows = [row for row in result["rows"] if row["median_ms"] is not None][::-1]
    colours = [_OURS if row["name"].startswith(OURS) else _PEER for row in rows]
    figure, axes = _figure(result, 2, sharey=True)
    whiskers = [row["median_ms"] * row["spread"] / 2 for row in rows]
    for panel, key, label, xerr in (
        (axes[0], "median_ms", "step time, ms; the whisker is its interquartile range", whiskers),
        (axes[1], "peak_mb", "peak memory, MB", None),
    ):
        sizes = [row[key] or 0 for row in rows]
        bars = panel.barh([row["name"] for row in rows], sizes, color=colours, xerr=xerr, capsize=3)
        panel.bar_label(
            bars,
            [f"{row[key]:.{int(row[key] < 100)}f}" if row[key] else "not measured" for row in rows],
            padding=3,
        )
        panel.set_xlabel(f"{label}\n(less is better)")
        panel.margins(x=0.15)
    _save(figure, path)


def memory_plot(result: Result, path: Path) -> None:
    depth = result.get("against_depth")
    figure, axes = _figure(result, 2 if depth else 1)
    seconds, *parts = zip(*result["timeline"], strict=True)
    names = [name.replace("_", " ") for name in dk.MemoryUsage._fields[1:]]
    colours = ("#666666", "#bbbbbb", "#009e73", _OURS, "#e69f00")
    axes[0].stackplot(
        seconds,
        *([size / 1e6 for size in part] for part in parts),
        labels=names,
        colors=colours,
        step="post",
    )
    axes[0].axvline(
        result["backward_starts"], ymax=0.82, color="black", linestyle=":", label="backward starts"
    )
    axes[0].set(xlabel="seconds, under the profiler", ylabel="MB", title="One training step")
    axes[0].set_ylim(0, result["peak_bytes"] / 1e6 * 1.3)
    axes[0].legend(fontsize=8, ncols=3, loc="upper center", frameon=False)
    if depth:
        for name, curve in depth["peak_mb"].items():
            style = "--" if "efficient" in name else "-"
            axes[1].plot(
                depth["layers"],
                curve,
                style,
                marker="o",
                color=_OURS if name.startswith(OURS) else _PEER,
                label=name,
            )
        axes[1].set(xlabel="layers", ylabel="peak MB", title="One block: batch 8, 28x28, growth 32")
        axes[1].legend(fontsize=8, frameon=False, handlelength=4)
    _save(figure, path)
