import copy
import io
import pickle
import random
import warnings

import monai
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
import torchxrayvision
from torch import nn
from torch.nn import functional

import dense_kernels as dk
from benchmarks import monai_net
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import FLOAT64
from tests.convert import tutorials
from tests.support import (
    FP32,
    ROOT,
    SMALL,
    assert_accurate,
    assert_passes,
    assert_same,
    images,
    is_fused,
    per_extra_image,
    twins,
)


def _monai(axes, **options):
    return monai.networks.nets.DenseNet(axes, 1, 20, 16, 8, (2, 2), **options)


def _timm(**options):
    return timm.models.DenseNet(8, (2, 2), num_classes=20, **options)


def _flat():
    layers = tutorials.block(8)
    return nn.Sequential(nn.Conv2d(3, 8, 3), *layers, tutorials.Transition(26, 13), nn.Flatten())


SMALL_SOURCES = {
    "torchvision": (
        lambda: torchvision.models.DenseNet(**SMALL | {"num_classes": 20}),
        (3, 3, 20, 24),
    ),
    "timm": (_timm, (3, 3, 20, 24)),
    "timm deep stem and blur": (
        lambda: _timm(stem_type="deep", aa_layer=timm.layers.BlurPool2d, aa_stem_only=False),
        (3, 3, 20, 24),
    ),
    "monai 1d": (lambda: _monai(1), (3, 1, 60)),
    "monai 2d": (lambda: _monai(2), (3, 1, 20, 24)),
    "monai 3d": (lambda: _monai(3), (3, 1, 9, 12, 14)),
    "torchxrayvision": (lambda: torchxrayvision.models.DenseNet(8, (2, 2), 16), (3, 1, 20, 20)),
    "own, cat([x, new])": (tutorials.Net, (3, 3, 6, 6)),
    "own, cat([new, x])": (lambda: tutorials.Net(new_first=True), (3, 3, 6, 6)),
    "own, biased": (lambda: tutorials.Net(bias=True), (3, 3, 6, 6)),
    "own, one flat Sequential": (_flat, (3, 3, 8, 8)),
}


def converted(make, training=True):
    stock = make().train(training)
    return dk.fuse(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("source", SMALL_SOURCES)
@pytest.mark.parametrize("training", [True, False])
def test_each_source_is_fused_and_accurate(source, training):
    make, shape = SMALL_SOURCES[source]
    assert is_fused(converted(make, training)[0], torch.randn(shape))
    for precision, seeds in ((FLOAT64, 1), (FP32, 5)):
        assert_accurate(lambda: converted(make, training), shape, precision, seeds=range(seeds))


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_prepending_and_biases_on_triton(device):
    assert_accurate(
        lambda: converted(lambda: tutorials.block(new_first=True, bias=True)),
        (2, 8, 4, 5),
        FP32,
        device,
        seeds=[0],
    )


FULL_SOURCES = {
    **{
        name: lambda name=name: timm.create_model(name)
        for name in (
            "densenet121",
            "densenet161",
            "densenet169",
            "densenet201",
            "densenet264d",
            "densenetblur121d",
        )
    },
    "features_only": lambda: timm.create_model("densenet121", features_only=True),
    "smp": lambda: smp.Unet("densenet121", encoder_weights=None),
}


@pytest.mark.parametrize("source", FULL_SOURCES)
def test_full_size_models_give_their_own_outputs_and_statistics(source):
    ours, stock = converted(FULL_SOURCES[source])
    x = torch.randn(2, 3, 64, 64).double()
    assert is_fused(ours, x.float())

    @torch.no_grad()
    def seen(model, dtype):
        found, model = {}, copy.deepcopy(model).to(dtype)
        for training in (False, True):
            y = model.train(training)(x.to(dtype))
            found[f"output {training}"] = torch.cat([part.flatten() for part in y])
        return accuracy.by_kind(
            {name: value.double() for name, value in (found | dict(model.named_buffers())).items()}
        )

    stocks = [
        seen(stock, torch.float32),
        seen(stock.to(memory_format=torch.channels_last), torch.float32),
    ]
    assert_passes(accuracy.judge([(seen(stock, torch.float64), seen(ours, torch.float32), stocks)]))


def test_xray_inputs_of_a_thousand():
    ours, stock = (model.double() for model in converted(SMALL_SOURCES["torchxrayvision"][0]))
    x = torch.rand(3, 1, 20, 20).double() * 2048 - 1024
    found, expected = (functional.relu(model.features(x), inplace=True) for model in (ours, stock))
    assert_same(
        *(
            (y, torch.autograd.grad(y.sum(), list(m.features.parameters())))
            for y, m in ((found, ours), (expected, stock))
        )
    )


@pytest.mark.parametrize("source", ["torchvision", "timm", "monai 2d"])
def test_a_converted_model_has_the_memory_of_our_own(source):
    make, shape = SMALL_SOURCES[source]
    x = torch.randn(8, shape[1], 64, 64)
    own = dk.DenseNet(**SMALL | {"num_classes": 20}, in_channels=shape[1])
    assert dk.profile_memory(dk.fuse(make()), x).peak_bytes == pytest.approx(
        dk.profile_memory(own, x).peak_bytes, rel=0.01
    )


def test_monai_3d_densenet121_trains_in_a_quarter_of_the_memory():
    ours, stock = (
        per_extra_image(model, (1, 64, 64, 64), batches=(3, 5))
        for model in (dk.fuse(monai_net.make()), monai_net.make())
    )
    assert ours <= stock / 4


def test_blocks_called_one_by_one_take_half_the_memory():
    ours, stock = (
        dk.profile_memory(model, torch.randn(8, 3, 160, 160))
        for model in converted(FULL_SOURCES["features_only"])
    )
    assert ours.peak_bytes <= stock.peak_bytes / 2


def test_only_classes_change_and_unfuse_restores_them():
    model = twins(drop_rate=0.1)[1]
    parameters, classes = (
        list(model.parameters()),
        [(name, type(module)) for name, module in model.named_modules()],
    )
    state, random_state, text = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        repr(model),
    )
    attributes = [set(vars(module)) for module in model.modules()]
    assert (
        dk.fuse(dk.fuse(model)) is model
        and isinstance(model, torchvision.models.DenseNet)
        and repr(model) == text
    )
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and is_fused(model, images())
    assert dk.unfuse(model) is model
    assert [(name, type(module)) for name, module in model.named_modules()] == classes
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_a_metatensor_stays_one_on_the_fused_path():
    ours, stock = (model.double() for model in converted(lambda: _monai(2)))
    x = monai.data.MetaTensor(torch.randn(3, 1, 20, 24).double(), meta={"patient": 7})
    y = ours(x)
    assert type(y) is monai.data.MetaTensor and y.meta["patient"] == 7 and is_fused(ours, x)
    gradients = [
        torch.autograd.grad(m(x).square().sum(), list(m.parameters())) for m in (ours, stock)
    ]
    assert_same(*gradients)


def test_monai_drops_whole_channels():
    block = dk.fuse(monai.networks.nets.densenet._DenseBlock(2, 1, 4, 2, 64, 0.5))
    x = torch.randn(8, 4, 5, 5)
    zeros = (block(x)[:, 4:] == 0).flatten(2)
    assert (
        is_fused(block, x)
        and torch.equal(zeros.all(2), zeros.any(2))
        and 0.4 < zeros.float().mean() < 0.6
    )


def test_dropout_behind_an_if_follows_the_mode():
    block, x = dk.fuse(tutorials.block(drop_rate=0.5)), torch.randn(4, 8, 5, 5)
    assert is_fused(block, x) and 0.4 < (block(x)[:, 8:] == 0).float().mean() < 0.6
    assert block.eval()(x).ne(0).all()


def _layer(forward):
    return lambda: tutorials.block(layer=type("Layer", (tutorials.Layer,), {"forward": forward}))


def _storing(self, x):
    self.last = self.new(x)
    return torch.cat([x, self.last], 1)


def _with_layer_norm():
    block = tutorials.block()
    block[1].bn2 = nn.LayerNorm([12, 4, 4])
    return block


class Doubling(torchvision.models.densenet._DenseBlock):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(2, 8, 2, 4, 0), "uses mul"),
        (_with_layer_norm, "LayerNorm"),
        (
            lambda: monai.networks.nets.densenet._DenseBlock(
                2, 2, 8, 2, 4, 0, act=("softmax", {"dim": 1})
            ),
            "Softmax",
        ),
        (_layer(_storing), "stores something"),
        (
            _layer(lambda self, x: torch.cat([x, self.new(x)], 1) if x.shape[2] > 2 else x),
            "uses shape",
        ),
        (
            _layer(lambda self, x: torch.cat([x, self.new(x)], 1) if random.random() < 2 else x),
            "random numbers",
        ),
        (
            _layer(lambda self, x: torch.cat([x, self.new(x)][:: 1 if self.training else -1], 1)),
            "differs between training",
        ),
        (
            lambda: nn.Sequential(tutorials.Layer(8, 6), tutorials.Layer(14, 6, new_first=True)),
            "one order",
        ),
    ],
)
def test_what_cannot_be_established_is_left_alone_with_the_reason(make, reason):
    block = make()
    classes = [type(module) for module in block.modules()]
    with pytest.warns(UserWarning, match="converted nothing"):
        dk.fuse(block)
    assert [type(module) for module in block.modules()] == classes
    (path,) = dk.explain(block, torch.randn(2, 8, 4, 4))
    assert not path.fused and reason in path.reason


def test_a_model_without_dense_blocks_warns():
    with pytest.warns(UserWarning, match="converted nothing in this ResNet"):
        dk.fuse(torchvision.models.resnet18())


@pytest.mark.parametrize(
    "source", ["torchvision", "timm", "monai 2d", "torchxrayvision", "own, cat([new, x])"]
)
def test_a_converted_model_pickles_whole(source):
    make, shape = SMALL_SOURCES[source]
    model, x = dk.fuse(make()).eval(), torch.randn(shape)
    expected = model(x)
    restored = pickle.loads(pickle.dumps(model))
    assert is_fused(restored, x) and torch.equal(restored(x), expected)


def test_whole_models_pickled_by_the_first_release_still_open():
    with warnings.catch_warnings(action="error"):
        stored = torch.load(
            io.BytesIO((ROOT / "tests/stored/models-0.1.pt").read_bytes()), weights_only=False
        )
    for model in stored["models"]:
        assert is_fused(model, stored["x"])
        torch.testing.assert_close(model(stored["x"]), stored["y"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kernel_size": 2, "dilation": 2, "padding": 1}, "even size"),
        ({"padding": 1, "padding_mode": "reflect"}, "not padded with zeros"),
    ],
)
def test_fuse_refuses_a_layer_for_the_reason_that_the_matcher_gives(options, reason):
    stock, built = torchvision.models.densenet._DenseBlock(2, 4, 2, 4, 0), dk.DenseBlock(2, 4, 2, 4)
    for block in (stock, built):
        block.denselayer2.conv2 = nn.Conv2d(8, 4, **{"kernel_size": 3} | options)
    with pytest.warns(UserWarning, match="converted nothing"):
        dk.fuse(stock)
    for block in (stock, built):
        assert reason in dk.explain(block, torch.randn(2, 4, 6, 6))[0].reason
