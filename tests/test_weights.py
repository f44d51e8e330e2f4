import argparse
import copy
import re

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from sklearn.datasets import load_sample_images

import dense_kernels as dk
from dense_kernels.kernels.protocol import channels_last
from dense_kernels.tools import accuracy
from tests.support import BF16, FP32, SMALL, assert_passes, twins


def _renamed(rename):
    return lambda state: {rename(key): value for key, value in state.items()}


HABITS = {
    "plain": lambda state: state,
    "old keys": _renamed(
        lambda key: re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key)
    ),
    "DataParallel": _renamed(lambda key: f"module.{key}"),
    "compiled, in DDP": _renamed(lambda key: f"module._orig_mod.{key}"),
    "parallel features": _renamed(lambda key: key.replace("features.", "features.module.")),
    "under state_dict": lambda state: {"epoch": 3, "state_dict": state},
    "under model": lambda state: {"model": {"state_dict": state}},
    "half": lambda state: {key: value.half() for key, value in state.items()},
    "no counters": lambda state: {
        key: value for key, value in state.items() if "tracked" not in key
    },
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_checkpoints_load_as_people_save_them(habit, suffix, tmp_path):
    state = {key: value.half().to(value.dtype) for key, value in twins()[1].state_dict().items()}
    path, saved = tmp_path / f"weights{suffix}", HABITS[habit](state)
    if suffix == ".pth":
        torch.save(saved, path)
    else:
        safetensors.torch.save_file(state if "under" in habit else saved, path)
    model = dk.DenseNet(**SMALL)
    dk.load_weights(model, str(path))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_mismatch_names_the_keys_and_loads_nothing():
    model, state = dk.DenseNet(**SMALL), twins()[1].state_dict()
    before = copy.deepcopy(model.state_dict())
    state["extra"] = state.pop("features.norm5.bias")
    state["classifier.bias"] = torch.zeros(7)
    with pytest.raises(
        dk.CheckpointError,
        match=r"missing: features.norm5.bias; unexpected: extra; wrong shape: classifier.bias is \(7,\)",
    ):
        dk.load_weights(model, state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_pickled_code_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    for content in (Trap(), {"args": argparse.Namespace()}):
        torch.save(content, tmp_path / "weights.pth")
        with pytest.raises(dk.CheckpointError, match="could run code"):
            dk.load_weights(dk.DenseNet(**SMALL), tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("suffix", "save"), [(".pth", torch.save), (".safetensors", safetensors.torch.save_file)]
)
def test_a_truncated_or_missing_file_is_named(suffix, save, tmp_path):
    path = tmp_path / f"weights{suffix}"
    with pytest.raises(FileNotFoundError, match=path.name):
        dk.densenet121(path)
    save(twins()[1].state_dict(), path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(dk.CheckpointError, match=f"{path.name}: it is truncated"):
        dk.densenet121(path)


def test_torchvisions_names_and_enums(monkeypatch):
    enum, urls = torchvision.models.DenseNet121_Weights.IMAGENET1K_V1, []
    state = HABITS["old keys"](dk.densenet121().state_dict())
    monkeypatch.setattr(
        torch.hub, "load_state_dict_from_url", lambda url, **_: urls.append(url) or state
    )
    for weights in (enum, "DEFAULT", "DenseNet121_Weights.IMAGENET1K_V1"):
        assert torch.equal(
            dk.densenet121(weights=weights).classifier.weight, state["classifier.weight"]
        )
    assert urls == [enum.url] * 3
    with pytest.raises(
        dk.CheckpointError, match="no weights 'IMAGENET1K_V9'; it has IMAGENET1K_V1"
    ):
        dk.densenet121(weights="IMAGENET1K_V9")


@pytest.mark.network
@pytest.mark.parametrize("name", ["densenet121.tv_in1k", "densenet121.ra_in1k"])
@pytest.mark.parametrize("precision", [FP32, BF16], ids=lambda p: p.name)
@torch.no_grad()
def test_pretrained_weights_give_timms_logits_on_photographs(name, precision):
    stock = timm.create_model(name, pretrained=True).eval()
    photographs = torch.stack(
        [torch.tensor(image) for image in load_sample_images().images]
    ).permute(0, 3, 1, 2)
    x = torch.nn.functional.interpolate(
        (photographs / 255 - 0.45) / 0.225, 224, mode="bilinear", antialias=True
    ).contiguous()
    exact = {"logits": copy.deepcopy(stock).double()(x.double())}
    with precision.autocast("cpu"):
        stocks = [{"logits": stock(each).double()} for each in (x, channels_last(x))]
        for ours in (dk.densenet121(f"timm/{name}").eval(), dk.fuse(copy.deepcopy(stock))):
            assert_passes(accuracy.judge([(exact, {"logits": ours(x).double()}, stocks)]))
