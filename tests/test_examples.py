"""The programs in examples/, at a small size."""

import json
import re
import runpy
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch
from monai.networks.nets import DenseNet121
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.models import DenseNet121_Weights

import dense_kernels as dk
from tests.support import ROOT


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Gives a program's names and what it printed."""

    def run(name, options):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path), *options.split()])
        names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return names, capsys.readouterr().out

    return run


@pytest.mark.network
def test_fine_tuning_learns_each_finding_and_grad_cam_points_at_it(run, tmp_path):
    names, printed = run("finetune_multilabel.py", "--size 96 --count 160 --batch 8 --epochs 2")
    aurocs = dict(re.findall(r"AUROC of (\w+): (\S+)", printed))
    assert list(aurocs) == ["disc", "ring", "cross"] and min(map(float, aurocs.values())) > 0.9
    assert Image.open(tmp_path / "gradcam.png").size == (1200, 330)

    saved = torch.load(tmp_path / "model.pt", map_location="cpu")
    model, axis = dk.densenet121(saved).eval(), torch.linspace(0, 1, 96)
    for top, left in ((0.2, 0.8), (0.8, 0.2)):
        disc = torch.hypot(axis[:, None] - top, axis - left) < 0.09
        picture = 65535 * (0.33 + 0.04 * torch.randn(1, 96, 96) + 0.3 * disc)
        heat = names["grad_cam"](model, (picture - saved["mean"]) / saved["std"], 0)
        assert heat[disc].mean() > 2 * heat[disc.flip(0, 1)].mean()


def test_monai_in_3d_learns_in_less_memory_and_saves_monais_own_weights(run, tmp_path):
    _, printed = run("monai_3d.py", "--size 32 --count 48 --batch 4 --epochs 3")
    assert printed.count(": fused, on") == 4
    before, after = map(int, re.search(r"(\d+) MB before, (\d+) MB after", printed).groups())
    assert after < before and int(re.search(r"accuracy: (\d+)%", printed)[1]) > 80
    stock = DenseNet121(spatial_dims=3, in_channels=1, out_channels=2)
    stock.load_state_dict(torch.load(tmp_path / "model.pt", map_location="cpu"))


@pytest.mark.network
def test_the_server_gives_timms_classes_to_several_clients_and_refuses_other_files():
    photographs, imagenet = load_sample_images().filenames, DenseNet121_Weights.IMAGENET1K_V1
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, ROOT / "examples/serve.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]

            def ask(path):
                return json.load(client.open(address, Path(path).read_bytes(), timeout=60))

            with pytest.raises(urllib.error.HTTPError, match="400: expected a picture"):
                ask(__file__)
            with ThreadPoolExecutor(4) as clients:
                answers = list(clients.map(ask, photographs * 2))
        finally:
            server.terminate()
    stock = timm.create_model("densenet121.tv_in1k", pretrained=True).eval()
    for path, answer in zip(photographs * 2, answers, strict=True):
        best = stock(imagenet.transforms()(Image.open(path))[None])[0].topk(5).indices
        assert list(answer) == [imagenet.meta["categories"][index] for index in best]
