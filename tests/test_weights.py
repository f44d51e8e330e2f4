import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import os
import pathlib
import re

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_sample_images

import dense_kernels as dk
from dense_kernels.kernels.protocol import channels_last
from dense_kernels.tools import accuracy
from tests.support import BF16, FP32, SMALL, assert_passes, twins

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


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
    "a member of a module": lambda state: {
        **{f"net.backbone.{key}": value for key, value in state.items()},
        "criterion.pos_weight": torch.ones(5),
    },
    "dropout before the head": _renamed(lambda key: key.replace("classifier", "classifier.1")),
    "checkpointed blocks": _renamed(lambda key: re.sub(r"(block\d)", r"\1._wrapped", key)),
    "under a list": lambda state: [state, 7],
    "under no key, with the optimiser": lambda state: {
        **state,
        "epoch": 3,
        "optimiser": {"state": {0: {"momentum": torch.ones(2)}}},
    },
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


@settings(max_examples=30)
@given(
    st.lists(st.text("abc_01", min_size=1, max_size=3), max_size=3),
    st.lists(st.sampled_from(["features", "classifier", "module", "0", "ema"]), max_size=3),
)
def test_any_nesting_and_prefix_gives_the_same_tensors(nesting, prefix):
    state, model = twins()[1].state_dict(), dk.DenseNet(**SMALL)
    saved = {".".join([*prefix, key]): value for key, value in state.items()}
    for key in nesting:
        saved = {key: saved, "steps": torch.tensor(3)}
    dk.load_weights(model, saved)
    assert_equal(model.state_dict(), state)


def test_a_wrapped_model_takes_plain_keys():
    state, model = twins()[1].state_dict(), dk.DenseNet(**SMALL)
    dk.load_weights(torch.nn.DataParallel(model), state)
    assert_equal(model.state_dict(), state)


def test_two_sets_that_fit_are_both_named_and_one_can_be_chosen(tmp_path):
    model, path = dk.DenseNet(**SMALL), tmp_path / "both.pt"
    before, live, mean = copy.deepcopy(model.state_dict()), *(twins()[1].state_dict() for _ in "ab")
    teacher = twins(growth_rate=4)[1].state_dict()
    torch.save({"live": live, "ema": HABITS["DataParallel"](mean), "teacher": teacher}, path)
    with pytest.raises(dk.CheckpointError, match=r"2 sets .* under 'live' and 'ema\.module';"):
        dk.load_weights(model, path)
    with pytest.raises(dk.CheckpointError, match="none of the model's keys under 'best'"):
        dk.load_weights(model, f"{path}#best")
    assert_equal(model.state_dict(), before)
    for weights, state in (
        (f"{path}#ema", mean),
        (f"{path}#live", live),
        ({"teacher": teacher, "student": mean}, mean),
    ):
        dk.load_weights(model, weights)
        assert_equal(model.state_dict(), state)


class TestFineTuning:
    make = staticmethod(functools.partial(dk.densenet_cifar, 10, 4))

    @pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
    def test_the_backbone_is_kept_and_the_first_convolution_is_timms(self, channels):
        trained = self.make(num_classes=6)
        accuracy.randomise(trained)
        state = trained.state_dict()
        untouched = copy.deepcopy(state)
        found = self.make(weights=state, num_classes=14, in_channels=channels).state_dict()
        assert found.pop("classifier.weight").shape == (14, trained.classifier.in_features)
        assert not found.pop("classifier.bias").any()
        first = timm.models.adapt_input_conv(channels, untouched["features.conv0.weight"].clone())
        torch.testing.assert_close(found.pop("features.conv0.weight"), first)
        assert_equal(found, {key: untouched[key] for key in found})
        assert_equal(state, untouched)

    def test_a_grey_model_for_colour_answers_grey_pictures_as_before(self):
        grey, x = self.make(in_channels=1).eval(), torch.randn(2, 1, 8, 8)
        colour = self.make(weights=grey.state_dict(), in_channels=3, num_classes=10).eval()
        torch.testing.assert_close(colour(x.expand(-1, 3, -1, -1)), grey(x))

    @pytest.mark.parametrize("make", [make, dk.densenet121], ids=["cifar", "imagenet"])
    def test_without_arguments_the_checkpoint_decides(self, make):
        state = make(num_classes=3, in_channels=2).state_dict()
        assert_equal(make(weights=state).state_dict(), state)

    def test_a_backbone_alone_needs_num_classes(self):
        state = {k: v for k, v in self.make().state_dict().items() if "classifier" not in k}
        assert_equal(
            self.make(weights=state, num_classes=2).features.conv0.weight.detach(),
            state["features.conv0.weight"],
        )
        with pytest.raises(dk.CheckpointError, match=r"missing: classifier\.weight"):
            self.make(weights=state)

    def test_nothing_else_is_adapted_and_load_weights_adapts_nothing(self):
        state = self.make().state_dict()
        for options in ({"num_classes": 2}, {"in_channels": 1}):
            with pytest.raises(dk.CheckpointError, match="wrong shape"):
                dk.load_weights(self.make(**options), state)
        with pytest.raises(dk.CheckpointError, match="wrong shape"):
            dk.densenet_cifar(10, 6, weights=state, num_classes=2, in_channels=1)


class Stage(enum.Enum):
    FIT = 1


class Hyperparameters(dict):
    pass


@dataclasses.dataclass
class Options:
    rate: float = 0.1


@pytest.mark.parametrize("zipped", [True, False])
def test_harmless_values_beside_the_weights_do_not_stop_a_load(tmp_path, zipped):
    state, model = twins()[1].state_dict(), dk.DenseNet(**SMALL)
    beside = {
        "args": argparse.Namespace(out=pathlib.Path("runs"), stage=Stage.FIT),
        "scores": {np.int64(3): np.float32(0.8), "all": np.arange(4.0)},
        "generator": (np.random.get_state(), np.random.default_rng(0)),
        "history": collections.defaultdict(list, loss=[1.0], last=collections.deque([1, 2])),
        "hyperparameters": Hyperparameters(rate=0.1, steps=range(3)),
        "options": Options(),
        "when": datetime.datetime(2020, 1, 1),
    }
    allowed = set(torch.serialization.get_safe_globals())
    torch.save({**beside, "net": state}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    dk.load_weights(model, tmp_path / "a.pt")
    assert_equal(model.state_dict(), state)
    assert set(torch.serialization.get_safe_globals()) == allowed


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def touch(path):
    pathlib.Path(path).touch()


def test_pickled_code_never_runs(tmp_path):
    state, model, path = twins()[1].state_dict(), dk.DenseNet(**SMALL), tmp_path / "weights.pth"
    mark = tmp_path / "ran"
    calls = Call(mark.touch), Call(os.mkdir, str(mark)), Call(exec, f"open({str(mark)!r}, 'w')")
    for content in (
        *({"model": state, "x": call} for call in calls),
        twins()[1],
        Call(touch, mark),
    ):
        torch.save(content, path)
        with pytest.raises(dk.CheckpointError, match="could run code"):
            dk.load_weights(model, path)
    torch.save({"model": state, "x": Call(touch, str(mark))}, path)
    dk.load_weights(model, path)
    assert not mark.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda state, path: torch.save(state, path, pickle_protocol=4), "pickle_protocol"),
        (lambda _, path: torch.jit.script(torch.nn.ReLU()).save(path), "TorchScript"),
        (lambda state, path: np.savez(path, a=[1]), "not one of torch.save"),
        (lambda _, path: path.write_text("version 1 of a Git LFS pointer"), "begins b'version 1"),
        (lambda _, path: path.touch(), "it is empty"),
    ],
)
def test_an_intact_file_is_never_called_damaged(tmp_path, save, cause):
    save(twins()[1].state_dict(), path := tmp_path / "weights.npz")
    with pytest.raises(dk.CheckpointError, match=cause) as refusal:
        dk.load_weights(dk.DenseNet(**SMALL), path)
    assert not re.search("damaged|truncated", str(refusal.value).replace(str(path), ""))


def test_misnamed_files_and_those_without_checksums_load(tmp_path):
    state = twins()[1].state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.bin")
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(state, tmp_path / "b.safetensors")
    for path in (tmp_path / "a.bin", tmp_path / "b.safetensors"):
        dk.load_weights(model := dk.DenseNet(**SMALL), path)
        assert_equal(model.state_dict(), state)


def test_one_flipped_bit_in_a_tensor_is_refused(tmp_path):
    torch.save(state := twins()[1].state_dict(), path := tmp_path / "weights.pth")
    content = bytearray(path.read_bytes())
    content[content.index(state["classifier.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(dk.CheckpointError, match="damaged: the checksum"):
        dk.load_weights(dk.DenseNet(**SMALL), path)


def test_a_hub_revision_can_be_pinned(tmp_path, monkeypatch):
    states = {None: twins()[1].state_dict(), "refs/pr/1": twins()[1].state_dict()}

    def download(name, file, revision=None):
        if (name, file) != ("lab/net.v1", "pytorch_model.bin") or revision not in states:
            raise huggingface_hub.errors.EntryNotFoundError(file)
        torch.save(states[revision], tmp_path / file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    model = dk.DenseNet(**SMALL)
    for name, revision in (("lab/net.v1@refs/pr/1", "refs/pr/1"), ("lab/net.v1", None)):
        dk.load_weights(model, name)
        assert_equal(model.state_dict(), states[revision])
    with pytest.raises(dk.CheckpointError, match="at revision 'v9'"):
        dk.load_weights(model, "lab/net.v1@v9")


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        (".pth", torch.save),
        (".pt", functools.partial(torch.save, _use_new_zipfile_serialization=False)),
        (".safetensors", safetensors.torch.save_file),
    ],
)
def test_a_truncated_or_missing_file_is_named(suffix, save, tmp_path):
    path = tmp_path / f"weights{suffix}"
    with pytest.raises(FileNotFoundError, match=path.name):
        dk.densenet121(path)
    save(twins()[1].state_dict(), path)
    whole = path.read_bytes()
    for length in (*range(300, 5000, 117), len(whole) - 9):
        path.write_bytes(whole[:length])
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
