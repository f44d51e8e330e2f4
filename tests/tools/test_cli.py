import collections
import gzip
import json
import pickle
import re
import struct

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from dense_kernels.tools import cli, contestants, data, memory, results, train
from dense_kernels.tools.catalog import Workload
from tests.support import ROOT, python

TINY = ["--model", "bc-10-4", "--batch", "4", "--size", "12"]


def write_fashion(folder, compress=gzip.compress, suffix=".gz"):
    generator = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", 130), ("t10k", 33)):
        labels = generator.integers(0, 3, count, np.uint8)
        images = generator.integers(0, 60, (count, 8, 8), np.uint8) + 80 * labels[:, None, None]
        for name, array in (
            (f"{part}-images-idx3-ubyte", images),
            (f"{part}-labels-idx1-ubyte", labels),
        ):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{name}{suffix}").write_bytes(compress(header + array.tobytes()))
    return folder


def rows_of(folder):
    return {row["name"]: row for row in json.loads((folder / "bench.json").read_text())["rows"]}


def test_bench_writes_results_that_can_be_compared(run, tmp_path):
    table = run(
        "bench", *TINY, "--mode", "inference", "--rounds", "2", "--device", "cpu", "--out", tmp_path
    )
    rows = rows_of(tmp_path)
    assert all(
        rows[name]["median_ms"] > 0 and name in table
        for name in ("dense-kernels", "eager", "onnxruntime", "openvino", "resnet50")
    )
    assert rows["timm"]["median_ms"] is None and "timm does not have this model" in table
    assert Image.open(tmp_path / "bench.png").width > 500
    assert "+0%" in run("bench", "--compare", tmp_path / "bench.json", tmp_path / "bench.json")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda result: result.pop("rows"), "it has no 'rows'"),
        (lambda result: result["rows"][0].update(median_ms="N/A"), "median_ms is 'N/A'"),
        (lambda result: result.pop("environment"), "it has no 'environment'"),
        (lambda result: result["rows"][0].update(peak_mb=float("nan")), "peak_mb is nan"),
        (lambda result: result["workload"].pop("batch"), "'batch'"),
        (lambda result: result.update(format="1"), "has format '1'"),
    ],
)
def test_an_edited_result_is_refused_with_the_cause(run, tmp_path, edit, cause):
    original, edited = ROOT / "tests/stored/bench-0.1.json", tmp_path / "x.json"
    edit(result := json.loads(original.read_text()))
    edited.write_text(json.dumps(result), "utf-16")
    line = run("bench", "--compare", original, edited, status=1)
    assert "x.json" in line and cause in line


def test_bench_labels_peers_that_are_missing_too_large_or_wrong(run, tmp_path, monkeypatch):
    def another_function(field):
        step = field.fused(False).step
        return contestants.Contestant(lambda: step() * 1.01)

    monkeypatch.setitem(
        contestants.CONTESTANTS, "timm", lambda field: contestants.require("no_such_peer", "peers")
    )
    monkeypatch.setitem(contestants.CONTESTANTS, "resnet50", lambda field: torch.empty(1 << 46))
    monkeypatch.setitem(contestants.CONTESTANTS, "eager", another_function)
    run("bench", *TINY, "--batch", "128", "--rounds", "1", "--out", tmp_path)
    rows = rows_of(tmp_path)
    assert [rows[name]["note"] for name in ("timm", "resnet50")] == [
        "not installed (no_such_peer)",
        "out of memory",
    ]
    assert "differs" in rows["eager"]["note"] and rows["eager"]["median_ms"] is None
    assert rows["dense-kernels"]["peak_mb"] < rows["eager-last"]["peak_mb"]


@pytest.mark.parametrize(
    "options",
    [
        ["--model", "tests.convert.tutorials:Net", "--size", "8"],
        ["--model", "bc-10-4", "--size", "6x5x4", "--channels", "1"],
        [*TINY, "--mode", "input-gradient", "--precision", "pure-bf16"],
    ],
)
def test_bench_takes_a_users_model_volumes_and_other_modes(run, tmp_path, options):
    run("bench", *options, "--peers", "eager", "--rounds", "1", "--out", tmp_path)
    assert all(row["median_ms"] > 0 for row in rows_of(tmp_path).values())


def test_memory_agrees_with_resident_memory_and_confirms_the_largest_batch(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "DEPTHS", (2, 4))
    run(
        "memory",
        "--model",
        "bc-40-12",
        "--batch",
        "32",
        "--budget",
        "40MB",
        "--device",
        "cpu",
        "--out",
        tmp_path,
    )
    result = results.load(tmp_path / "memory.json", "memory")
    added = result["peak_bytes"] - result["peak"]["parameters"] - result["peak"]["input"]
    assert result["independent_growth_bytes"] == pytest.approx(added, rel=0.1)
    works = [
        Workload("bc-40-12", result["largest_batch"]["batch"] + more, (32, 32)) for more in (0, 1)
    ]
    assert [memory.profile(work, work.build()).peak_bytes <= 40e6 for work in works] == [
        True,
        False,
    ]
    assert Image.open(tmp_path / "memory.png").width > 500


def test_check_passes_and_can_fail(run, monkeypatch):
    assert "checks passed" in run("check")
    monkeypatch.setattr(
        "dense_kernels.kernels.interface.norm",
        lambda norm, real=cli.check.cpu.c.norm: real(norm and norm._replace(eps=norm.eps * 2)),
    )
    monkeypatch.setattr("dense_kernels.plan.cache._programs", collections.OrderedDict())
    assert re.search(r"\d+ of \d+ checks failed", run("check", status=1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "--model", "densnet121"], "did you mean densenet121"),
        (["bench", "--model", "bc-41-12"], "such as 40 or 46"),
        (["bench", "--model", "nowhere:net"], "No module named 'nowhere'"),
        (["bench", "--size", "16"], "height of at least 29"),
        (["bench", "--size", "large"], "expected a size"),
        (["bench", "--model", "bc-10-4", "--size", "400000", "--device", "cpu"], "out of memory"),
        (["bench", "--batch", "0"], "positive batch"),
        (["bench", "--batch", "many"], "--batch"),
        (["bench", "--peers", "tensorflow"], "unknown peer"),
        (
            ["bench", "--compare", "README.md", "README.md"],
            "README.md: it is truncated or not JSON",
        ),
        (["memory", "--device", "cuda:9"], "'cuda:9' is not available"),
        (["memory", "--budget", "lots"], "expected a budget"),
        (["memory", *TINY, "--no-depth", "--budget", "1kB"], "not even a batch of 1"),
        (["train", "--data", "nowhere"], "no data folder at nowhere"),
        (["train", "--data", "tests"], "holds no Fashion-MNIST"),
        (["train", "--resume"], "--resume needs --out"),
        (["train", "--weights", "DEFAULT"], "--model bc-40-12: torchvision has no weights"),
        (["train", "--size", "400000"], "out of memory"),
        (["trian"], "No such command"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(run, arguments, cause):
    line = run(*arguments, status=1)
    assert line.startswith("error: ") and cause in line


class TestTrain:
    def options(self, folder):
        return ["train", "--model", "bc-10-4", "--batch", "16", "--data", folder]

    def test_without_data_it_trains_on_digits_and_says_so(self, run, monkeypatch, tmp_path):
        monkeypatch.setattr(data, "SYSTEM_FASHION_MNIST", tmp_path / "absent")
        lines = run("train").splitlines()
        assert "scikit-learn's digits" in lines[0]
        assert float(re.fullmatch(r"test accuracy: (\d+\.\d)%", lines[-1])[1]) > 90

    def test_the_loss_tracks_stock_modules(self, run, tmp_path):
        losses = []
        for name, flags in (("ours", []), ("stock", ["--stock"])):
            run(
                *self.options(write_fashion(tmp_path)),
                "--epochs",
                "1",
                "--out",
                tmp_path / name,
                *flags,
            )
            losses.append(results.load(tmp_path / name / "train.json", "train")["losses"][0])
        assert losses[0] == pytest.approx(losses[1], rel=1e-3) and losses[0][-1] < losses[0][0]

    def test_a_resumed_run_equals_the_uninterrupted_one(self, run, tmp_path, monkeypatch):
        options = self.options(write_fashion(tmp_path))
        monkeypatch.setattr(
            data, "load", lambda *args, real=data.load: real(*args)._replace(augmented=True)
        )
        run(*options, "--out", tmp_path / "whole")
        with monkeypatch.context() as patch:
            saves = iter([torch.save, torch.save, lambda state, file: file.write(b"half") / 0])
            patch.setattr(torch, "save", lambda *args: next(saves)(*args))
            with pytest.raises(ZeroDivisionError):
                run(*options, "--out", tmp_path / "cut")
        assert [path.name for path in (tmp_path / "cut").iterdir()] == ["checkpoint.pt"]
        assert "exists; pass --resume" in run(*options, "--out", tmp_path / "cut", status=1)
        assert "with seed 0, and this one has 1" in run(
            *options, "--out", tmp_path / "cut", "--resume", "--seed", "1", status=1
        )
        assert "epoch 2/4: mean" not in run(*options, "--out", tmp_path / "cut", "--resume")
        whole, cut = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "cut"))
        torch.testing.assert_close(
            (cut["model"], cut["losses"]), (whole["model"], whole["losses"]), rtol=0, atol=0
        )

    def test_torchrun_equals_one_process_and_leaves_no_thread(self, run, tmp_path):
        options = [
            *self.options(write_fashion(tmp_path)),
            "--epochs",
            "1",
            "--batch",
            "15",
            "--device",
            "cpu",
            "--out",
        ]
        run(*options, tmp_path / "one")
        # A thread of the group that is still running at exit aborts the process, now and then.
        script = tmp_path / "command.py"
        script.write_text(
            "import pathlib, dense_kernels.tools.cli\n"
            "assert dense_kernels.tools.cli.run() == 0\n"
            "names = pathlib.Path('/proc/self/task').glob('*/comm')\n"
            "print('threads: ', [name.read_text() for name in names])"
        )
        done = python(
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            script,
            *options,
            tmp_path / "two",
            PYTHONPATH=str(ROOT),
        )
        assert done.stdout.count("threads: ") == 2 and "gloo" not in done.stdout
        assert done.stdout.count("test accuracy") == 1
        one, two = (
            results.load(tmp_path / name / "train.json", "train")["losses"][0]
            for name in ("one", "two")
        )
        assert two == pytest.approx(one, rel=1e-3)

    def test_truncated_files_are_named(self, run, tmp_path):
        options = [*self.options(write_fashion(tmp_path)), "--epochs", "1", "--out", tmp_path]
        run(*options)
        for name in ("t10k-images-idx3-ubyte.gz", "checkpoint.pt"):
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
            assert f"{name}: it is truncated" in run(*options, "--resume", status=1)

    def test_fashion_mnist_as_torchvision_leaves_it(self, tmp_path):
        packed = data.load(write_fashion(tmp_path / "a"), ())
        write_fashion(tmp_path / "b/FashionMNIST/raw", bytes, "")
        torch.testing.assert_close(
            data.load(tmp_path / "b", ()).train.tensors, packed.train.tensors
        )

    @pytest.mark.parametrize(("classes", "key"), [(10, "labels"), (100, "fine_labels")])
    def test_cifar(self, run, tmp_path, monkeypatch, classes, key):
        reader = getattr(torchvision.datasets, f"CIFAR{classes}")
        (folder := tmp_path / reader.base_folder).mkdir()
        pixels = np.random.default_rng(0).integers(0, 255, (4, 3072), np.uint8)
        for name, _ in reader.train_list + reader.test_list:
            (folder / name).write_bytes(pickle.dumps({"data": pixels, key: [0, 1, 2, 3]}))
        (folder / reader.meta["filename"]).write_bytes(
            pickle.dumps({reader.meta["key"]: list(range(classes))})
        )
        assert "missing, truncated or damaged" in run(*self.options(tmp_path), status=1)
        monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
        assert torch.equal(
            data.load(folder, ()).test[1][0], torch.tensor(pixels[1]).view(3, 32, 32)
        )
        assert f"CIFAR-{classes}" in run(*self.options(tmp_path), "--epochs", "1")

    def test_the_rate_falls_tenfold_at_a_half_and_three_quarters(self):
        recipe = train.Recipe("bc-10-4", 4, 64, 0.1, "fp32", 0, False)
        assert [recipe.rate_at(at) for at in (0, 0.49, 0.5, 0.74, 0.75)] == pytest.approx(
            [0.1, 0.1, 0.01, 0.01, 0.001]
        )


def test_committed_results_still_open(run):
    files = sorted((ROOT / "benchmarks/results").rglob("bench.json"))
    assert files
    assert all("dense-kernels" in run("bench", "--compare", file, file) for file in files)
