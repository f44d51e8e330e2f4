"""The project's own rules: imports point one way, and the manual's examples run."""

import ast
import json
import re

import pytest
import torch

from benchmarks import compile_report, sweep_tiles
from dense_kernels.kernels.gpu.tiles import Table
from tests.device import emulated
from tests.support import ROOT, python

# A module may import from its own entry and from those before it.
LAYERS = [
    "errors", "extras", "files", "torch_internals", "kernels", "schedule", "plan", "autograd",
    "dispatch", "functional", "concat_buffer", "modules", "weights", "models", "convert", "profiling",
    "__init__", "tools", "__main__",
]  # fmt: skip


def test_few_modules_lie_loose_and_none_spies_on_pytorch():
    package = ROOT / "dense_kernels"
    assert len(list(package.glob("*.py"))) <= 12
    for path in set(package.rglob("*.py")) - {package / "torch_internals.py"}:
        assert not re.search(
            r"TorchDispatchMode|(?<!\")\btorch(\.\w+)*\._(?!_|assert)", path.read_text()
        )


def test_imports_point_down():
    upward = []
    for path in (ROOT / "dense_kernels").rglob("*.py"):
        parts = path.relative_to(ROOT / "dense_kernels").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            targets = []
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                targets = (
                    [node.module.split(".")[0]]
                    if node.module
                    else [alias.name for alias in node.names]
                )
            elif isinstance(node, (ast.Import, ast.ImportFrom)) and re.search(
                r"^\w+ dense_kernels", ast.unparse(node)
            ):
                targets = ["__init__"]
            upward += [
                (parts, target)
                for target in targets
                if LAYERS.index(target) > LAYERS.index(parts[0])
            ]
    assert upward == []


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/converting.md", "docs/memory.md", "docs/serving.md"]
)
def test_the_examples_in_the_manual_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "__main__"})


def test_every_row_of_the_compatibility_table_names_a_test():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    rows = [
        line
        for line in (ROOT / "docs/compatibility.md").read_text().splitlines()
        if line.startswith("| ")
    ][1:]
    assert rows
    for row in rows:
        names = re.findall(r"`(test_\w+)`", row)
        assert names and all(f"def {name}" in sources for name in names), row


@pytest.mark.compiled
def test_the_compile_report_for_densenet121():
    report = json.loads(python("benchmarks/compile_report.py", "--json").stdout)
    assert report["route"] == "triton" and compile_report.faults_in(report) == []
    assert f"| {report['traffic_mb_per_image']} |" in (ROOT / "docs/gpu.md").read_text()
    for key, most, *_ in compile_report.LIMITS:
        assert f"{key} is" in compile_report.faults_in(report | {key: most + 1})[0]


@pytest.mark.compiled
@pytest.mark.emulated
def test_the_gpu_suite_and_the_tile_sweep_rehearse(tmp_path):
    stages = ["first", "roofline", "small-cases", "first-steps", "train-256-compile-graph"]
    python("benchmarks/gpu_suite.py", "--rehearse", "--inside", "--out", tmp_path, *stages)
    assert (
        "(target 3x)" in (tmp_path / "summary.txt").read_text()
        and (tmp_path / "roofline.json").exists()
    )
    with emulated():
        assert isinstance(
            sweep_tiles.sweep(
                torch.device("cpu"), torch.bfloat16, ["spatial"], 1, [(4, 16, 16)], most=1
            ),
            Table,
        )
