"""`bench`, `memory`, `check` and `explain` on a user's model, and within a user's machine."""

import functools
import json
import os
import re
import sys

import pytest
import torch
from matplotlib.container import BarContainer

import dense_kernels as dk
from dense_kernels.dispatch import dispatcher, reports
from dense_kernels.tools import catalog, check, limits, memory, plots, results, tables
from dense_kernels.tools.catalog import Workload
from tests.support import ROOT, SMALL, assert_same, python, state_after_step

NETS = """
import torch
import dense_kernels as dk
from sibling_of_nets import CLASSES

class Heads(torch.nn.Module):
    def __init__(self, pack, drop_rate=0.0):
        super().__init__()
        self.net, self.pack = dk.DenseNet(4, (2, 2), 8, 2, drop_rate, CLASSES, stem="cifar"), pack

    def forward(self, x):
        maps = self.net.features(x)
        return self.pack(self.net.classifier(maps.mean((2, 3))), maps)

def pair(): return Heads(lambda scores, maps: (scores, [maps, None]))
def named(): return Heads(lambda scores, maps: {"top": scores.argmax(1), "a": scores, "b": maps})
def dropping(): return Heads(lambda scores, maps: scores, 0.5)
def wordy(): return Heads(lambda scores, maps: "cat")
def plain(): return torch.nn.Conv2d(1, 2, 1)
def broken(): return {}["depth"]

def hooked():
    model = pair()
    model.net.features.denseblock2.denselayer1.conv1.register_forward_hook(lambda *_: None)
    return model
"""
SIZES = ["--size", "8", "--batch", "4"]
BENCH = ["bench", *SIZES, "--peers", "eager", "--rounds", "1"]


@pytest.fixture
def nets(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (folder := tmp_path / "my nets").mkdir()
    (folder / "sibling_of_nets.py").write_text("CLASSES = 20")
    (folder / "test.py").write_text(NETS)  # the name of a module of Python's own
    return folder / "test.py"


class Doubled(dk.DenseNet):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (lambda: dk.DenseNet(**SMALL, memory_efficient=True), 2),
        (lambda: dk.DenseNet(**SMALL, spatial_dims=3, bottleneck=False), 3),
        (lambda: Doubled(**SMALL), 2),
        (lambda: torch.nn.Sequential(dk.BNReLUConv(3, 8), dk.DenseBlock(2, 8, 2, 4)), 2),
    ],
)
def test_the_stock_twin_of_a_built_model_runs_none_of_our_kernels(make, axes):
    ours, x = make().double(), torch.randn(2, 3, *[16] * axes, dtype=torch.float64)
    twin = catalog.stock_twin("nets:make", ours)
    for module in twin.modules():
        assert not type(module).__module__.startswith(("dense_kernels.mod", "dense_kernels.conv"))
    with dk.use_backend("reference"):
        with reports.recording() as decisions, torch.profiler.profile() as profiler:
            found = state_after_step(twin, x)
        assert_same(state_after_step(ours, x), found)
    called = [event.name for event in profiler.events()]
    norms = sum(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in twin.modules())
    assert not decisions and called.count("aten::batch_norm") == norms


@pytest.mark.parametrize(("function", "mode"), [("pair", "train"), ("named", "inference")])
def test_bench_and_explain_take_a_file_with_several_outputs(run, nets, tmp_path, function, mode):
    model = ["--model", f"{nets}:{function}"]
    assert "2 of 2 dense blocks were fused" in run(
        *BENCH, *model, "--mode", mode, "--out", tmp_path
    )
    rows = results.load(tmp_path / "bench.json", "bench")["rows"]
    assert [row["median_ms"] > 0 for row in rows] == [True, True]
    assert run("explain", *SIZES, *model).count(": fused") == 2


def test_a_step_goes_backward_from_every_output():
    x, reached = torch.ones(1, 1, 1, requires_grad=True), []
    outputs = {"a": x * 2, "b": (x * 3, x.detach())}
    for y in (outputs["a"], outputs["b"][0]):
        y.register_hook(reached.append)
    assert Workload("any", 1, (1,)).step(lambda _: outputs, x)() == 2 and len(reached) == 2


@pytest.mark.filterwarnings("ignore::dense_kernels.SlowPathWarning")
def test_a_block_that_is_not_fused_is_counted(run, nets):
    assert "1 of 2 dense blocks were fused; `dense" in run(*BENCH, "--model", f"{nets}:hooked")


def test_memory_takes_a_file_and_shows_a_gain_over_stock(run, nets, tmp_path):
    arguments = ["--model", f"{nets}:named", "--size", 32, "--no-depth", "--out", tmp_path]
    assert "2 of 2 dense blocks were fused" in run("memory", *arguments)
    result = results.load(tmp_path / "memory.json", "memory")
    assert result["peak_bytes"] < result["stock_peak_bytes"]


def test_check_takes_a_users_model_and_can_fail_it(run, nets, monkeypatch):
    monkeypatch.setattr(check, "_SUBJECTS", {})
    monkeypatch.setattr(check, "outcomes", functools.partial(check.outcomes, precisions=["fp32"]))
    monkeypatch.setenv("COLUMNS", "400")
    assert re.search(r":named +ok", run("check", *SIZES, "--model", f"{nets}:named"))
    dropping = ["check", *SIZES, "--model", f"{nets}:dropping"]
    assert re.search(r"random in training +ok", run(*dropping))
    real = dispatcher.run_composite
    monkeypatch.setattr(dispatcher, "run_composite", lambda *arguments: real(*arguments) * 1.001)
    assert "checks failed" in run(*dropping, status=1)


@pytest.mark.filterwarnings("ignore:fuse.. converted nothing")
@pytest.mark.parametrize(
    ("command", "model", "cause"),
    [
        ("explain", "{}:absent", "no attribute 'absent'"),
        ("explain", "{}x.py:pair", "No such file"),
        ("memory", "{}:broken", "KeyError: 'depth'"),
        ("bench", "{}:wordy", "got a str"),
        *((each, "{}:plain", "see --channels") for each in ("bench", "memory", "check", "explain")),
    ],
)
def test_a_mistake_in_a_users_model_is_one_line(run, nets, command, model, cause):
    assert cause in run(command, *SIZES, "--model", model.format(nets), status=1)


def test_compare_says_when_the_machines_differ(run, tmp_path):
    old = ROOT / "tests/stored/bench-0.1.json"
    assert "differ" not in run("bench", "--compare", old, old)
    result = json.loads(old.read_text())
    result["environment"]["gpu"], result["environment"]["versions"]["torch"] = "[b]Card", "9"
    (tmp_path / "new.json").write_text(json.dumps(result))
    printed = " ".join(run("bench", "--compare", old, tmp_path / "new.json").split())
    assert "the machines differ: gpu none before, [b]Card after" in printed
    assert re.search(r"the software differs: torch \S+ before, 9 after", printed)


def test_the_plot_shows_the_spread(monkeypatch, tmp_path):
    result, figures = (
        results.load(ROOT / "benchmarks/results/cpu/avx2-train/bench.json", "bench"),
        [],
    )
    monkeypatch.setattr(plots, "_save", lambda figure, _: figures.append(figure))
    plots.bench_plot(result, tmp_path)
    (bars,) = (each for each in figures[0].axes[0].containers if isinstance(each, BarContainer))
    widths = [right[0] - left[0] for left, right in bars.errorbar.lines[2][0].get_segments()]
    rows = [row for row in result["rows"] if row["median_ms"]][::-1]
    assert widths == pytest.approx([row["spread"] * row["median_ms"] for row in rows])


def test_the_depth_curve_stops_within_its_share_of_free_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "free_bytes", lambda device="cpu": 600 * 10**6)
    monkeypatch.setattr(memory, "independent_growth", lambda *_: None)
    result = memory.run(Workload("bc-10-4", 2, (8, 8)), False, None, True, lambda _: None)
    curves = result["against_depth"]["peak_mb"]
    run = {name: [peak for peak in curve if peak] for name, curve in curves.items()}
    assert all(peaks and max(peaks) <= 150 for peaks in run.values())
    assert len(run["torchvision"]) < len(run["dense-kernels, memory_efficient"]) < 5
    assert "lack of free memory" in tables.memory_tables(result)[-1].caption
    plots.memory_plot(result, tmp_path / "memory.png")


@pytest.mark.parametrize("command", ["bench", "memory", "check", "explain"])
@pytest.mark.parametrize(
    ("arguments", "subject"),
    [
        (["--size", "9" * 30], "the input"),
        (["--batch", 10**12], "the input"),
        (["--model", "bc-600004-12"], "the weights"),
        (["--size", 1500, "--batch", 8], "a step"),
    ],
)
def test_an_absurd_size_is_refused_before_memory_is_taken(
    run, monkeypatch, command, arguments, subject
):
    if torch.cuda.is_available() and subject == "a step":
        pytest.skip("a card refuses by itself")
    monkeypatch.setattr(limits, "free_bytes", lambda device="cpu": 10**9)
    line = run(command, "--model", "bc-10-4", *arguments, status=1)
    assert f"out of memory: {subject} of" in line


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert limits.free_bytes() == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert limits.free_bytes() > 10**6


def test_telemetry_is_off_before_the_peers_are_imported_unless_the_user_chose(monkeypatch):
    switches = ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY")
    assert all(switch in os.environ for switch in switches)  # for the tests too
    script = (
        "import os, sys, dense_kernels.tools\n"
        "assert not {'openvino', 'onnxruntime'} & sys.modules.keys()\n"
        f"print(*map(os.environ.get, {switches}))"
    )
    for switch in switches:
        monkeypatch.delenv(switch)
    assert python("-c", script).stdout == "1 1\n"
    assert python("-c", script, ORT_DISABLE_TELEMETRY="0").stdout == "1 0\n"
