"""`train` on a user's own pictures and weights, and what can go wrong with a run."""

import errno
import json
import os
import pathlib
import re
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import dense_kernels as dk
from dense_kernels.tools import checkpoints, results, train
from tests.support import ROOT

STORED = ROOT / "tests/stored"


def write_scans(folder, dtype="uint16", scale=1, offset=1000):
    """Noise, and in one class a band that is a few grey levels brighter."""
    scans, generator = {}, np.random.default_rng(0)
    for part, count in (("train", 32), ("test", 10)):
        for name in ("banded", "clear"):
            (folder / part / name).mkdir(parents=True)
            for index in range(count):
                values = generator.integers(0, 12, (12, 12))
                values[4:8] += 20 * (name == "banded")
                path = folder / part / name / f"{index}.tif"
                scans[path] = (values * scale + offset).astype(dtype)
                tifffile.imwrite(path, scans[path])
    return scans


def options(folder, epochs=1, model="bc-10-4"):
    sizes = ["--size", 12, "--batch", 8, "--epochs", epochs, "--device", "cpu"]
    return ["train", "--model", model, "--data", folder, "--out", folder / "run", *sizes]


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [("uint16", 1, 1030), ("int16", 1, -900), ("float32", 1e-5, 0)]
)
def test_a_faint_band_is_learnt_from_the_training_sets_statistics(
    run, tmp_path, dtype, scale, offset
):
    scans = write_scans(tmp_path, dtype, scale, offset)
    assert "test accuracy: 100.0%" in run(*options(tmp_path, 6))
    saved = torch.load(tmp_path / "run/checkpoint.pt")
    values = np.array([scan for path, scan in scans.items() if "train" in path.parts[-3]], float)
    assert saved["normalisation"]["mean"].tolist() == pytest.approx([values.mean()], rel=1e-6)
    assert saved["normalisation"]["std"].tolist() == pytest.approx([values.std()], rel=1e-6)
    assert saved["model"]["features.conv0.weight"].shape[1] == 1
    assert saved["classes"] == ["banded", "clear"]


def test_weights_are_fine_tuned_and_need_not_stay_for_a_resume(run, tmp_path):
    write_scans(tmp_path)
    torch.save(start := dk.densenet_cifar(10, 4).state_dict(), path := tmp_path / "start.pth")
    arguments = [*options(tmp_path), "--weights", path, "--rate", 1e-12]
    run(*arguments)
    tuned = dk.densenet_cifar(10, 4, weights=tmp_path / "run/checkpoint.pt")
    assert tuned.classifier.out_features == 2
    for name, expected in (
        ("conv0", start["features.conv0.weight"].sum(1, True)),
        ("transition1.conv", start["features.transition1.conv.weight"]),
    ):
        torch.testing.assert_close(tuned.features.get_submodule(name).weight.detach(), expected)
    path.unlink()
    assert "test accuracy" in run(*arguments, "--resume")


def test_the_manuals_example_predicts_with_a_fine_tuned_checkpoint(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scans(tmp_path)
    torch.save(dk.densenet_cifar(10, 4).state_dict(), "start.pth")
    run(*options(tmp_path, 12), "--weights", "start.pth")
    assert results.load(tmp_path / "run/train.json", "train")["recipe"]["rate"] == 0.01
    manual = (ROOT / "docs/command-line.md").read_text()
    (predict,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.setattr(
        dk, "densenet121", lambda weights: dk.densenet_cifar(10, 4, weights=weights)
    )
    for name in ("banded", "clear"):
        shutil.copy(f"test/{name}/0.tif", "scan.tif")
        exec(predict, found := {})
        assert found["answer"] == name


def test_a_users_colour_model_trains_on_grey_pictures(run, tmp_path):
    write_scans(tmp_path)
    arguments = options(tmp_path, model="tests.convert.tutorials:Net")
    run(*arguments)
    assert len(torch.load(tmp_path / "run/checkpoint.pt")["normalisation"]["mean"]) == 3
    assert "test accuracy" in run(*arguments, "--resume")


def write_photographs(folder):
    """What tests/stored/checkpoint-0.1.pt was trained on: colour, grey and 16-bit pictures."""
    ramp = np.arange(20 * 16).reshape(20, 16)
    for part in ("train", "test"):
        for label, name in enumerate(("cat", "dog")):
            (folder / part / name).mkdir(parents=True)
            for index in range(9):
                grey = (ramp * (index + 1) % 101 + 90 * label).astype(np.uint8)
                forms = grey, np.dstack([grey, grey // 2, 255 - grey]), grey.astype(np.uint16) * 200
                Image.fromarray(forms[index % 3]).save(folder / part / name / f"{index}.png")


def test_a_checkpoint_of_the_first_release_loads_and_resumes(run, tmp_path):
    """That release wrote the checkpoint after the first of two epochs, and the result after both."""
    write_photographs(tmp_path)
    (tmp_path / "run").mkdir()
    path = shutil.copy(STORED / "checkpoint-0.1.pt", tmp_path / "run/checkpoint.pt")
    loaded = dk.densenet_cifar(10, 4, weights=path).state_dict()
    torch.testing.assert_close(loaded, torch.load(path)["model"], rtol=0, atol=0)
    assert "epoch 1/2: mean" not in run(*options(tmp_path, 2), "--resume")
    then, now = (
        results.load(file, "train")["losses"]
        for file in (STORED / "train-0.1.json", tmp_path / "run/train.json")
    )
    assert now[0] == then[0] and now[1] == pytest.approx(then[1], rel=1e-3)
    assert "8-bit RGB" in run(*options(tmp_path, 2), "--resume")
    Image.new("L", (9, 9), 255).save(tmp_path / "train/cat/0.png")
    assert "from a run with mean" in run(*options(tmp_path, 2), "--resume", status=1)


def test_resume_refuses_other_classes_and_a_failed_checksum(run, tmp_path):
    write_scans(tmp_path)
    run(*options(tmp_path))
    for part in ("train", "test"):
        (tmp_path / part / "clear").rename(tmp_path / part / "normal")
    assert "with classes ['banded', 'clear']" in run(*options(tmp_path), "--resume", status=1)
    path = tmp_path / "run/checkpoint.pt"
    head = torch.load(path)["model"]["classifier.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(head, head[::-1]))
    assert "checksum" in run(*options(tmp_path), "--resume", status=1)


def test_an_unreadable_test_picture_is_named_before_training(run, tmp_path, monkeypatch):
    write_scans(tmp_path)
    (tmp_path / "test/clear/9.tif").write_text("no picture")
    monkeypatch.setattr(train.Trainer, "epoch", lambda _: pytest.fail("training began"))
    assert "test/clear/9.tif" in run(*options(tmp_path), status=1)
    assert not (tmp_path / "run").exists()


def test_a_run_that_diverges_stops_and_saves_nothing(run, tmp_path, monkeypatch):
    write_scans(tmp_path)
    assert "diverged: the loss is" in run(*options(tmp_path), "--rate", 1e30, status=1)
    monkeypatch.setattr(train.Recipe, "rate_at", lambda *_: float("nan"))
    assert "not finite after epoch 1" in run(*options(tmp_path), "--batch", 64, status=1)
    assert not (tmp_path / "run").exists()


def test_a_failed_write_is_named_and_leaves_no_part(run, tmp_path, monkeypatch):
    def full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_scans(tmp_path)
    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    assert re.search(r"cannot write .*checkpoint\.pt: No space", run(*options(tmp_path), status=1))
    assert not (tmp_path / "run").exists()


def test_a_second_run_on_the_same_folder_is_refused_while_the_first_lasts(run, tmp_path):
    write_scans(tmp_path)
    with checkpoints.claimed(tmp_path / "run", resume=False):
        for more in ([], ["--resume"]):
            assert "another run is writing" in run(*options(tmp_path), *more, status=1)
    assert "test accuracy" in run(*options(tmp_path))


def test_result_files_are_valid_json(tmp_path):
    results.save({"values": [(1.5, float("nan")), {"a": -float("inf")}]}, tmp_path / "a.json")
    found = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert found["values"] == [[1.5, None], {"a": None}]
