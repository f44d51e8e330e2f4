"""The DenseNet's relatives as their libraries write them, and what `explain` says of the rest."""

import copy
import pickle
import warnings

import pytest
import timm
import torch
from monai.networks import blocks, nets
from pytorchcv.model_provider import get_model
from spandrel.architectures.ESRGAN import ESRGAN
from torch import nn
from torch.nn import functional

import dense_kernels as dk
from benchmarks import relatives
from tests.convert import tutorials
from tests.support import assert_same, is_fused, state_after_step, twins


def _monai(axes=2, **options):
    return nets.DenseNet(axes, 3, 4, 8, 4, (2, 2), **options)


class Grown(nn.Module):
    """A layer of RDN, which concatenates by itself."""

    def __init__(self, inputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, 4, 3, padding=1)

    def forward(self, x):
        return torch.cat((x, functional.relu(self.conv(x))), 1)


class Closed(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layers = nn.Sequential(Grown(3), Grown(7))
        self.fusion, self.ending, self.scale = nn.Conv2d(11, 3, 1), ending, 0.1

    def forward(self, x):
        return self.ending(self, self.fusion(self.layers(x)), x)


def _added_in_place(self, y, x):
    y += x
    return y


SOURCES = {
    "spandrel's ESRGAN": lambda: ESRGAN(num_blocks=1, num_filters=8, scale=2),
    "with BN and PReLU": lambda: ESRGAN(num_blocks=1, num_filters=8, scale=2, norm="batch", act="prelu"),
    "Real-ESRGAN": lambda: relatives.Esrgan(8, 4, 1),
    "Tiramisu": lambda: relatives.Tiramisu((2, 2), 2, 4, 0.0),
    "RDN": lambda: Closed(lambda self, y, x: y + x),
    "no residual": lambda: Closed(lambda self, y, x: y),
    "scaled first": lambda: Closed(lambda self, y, x: x + self.scale * y),
    "scaled by alpha": lambda: Closed(lambda self, y, x: torch.add(x, y.mul_(2), alpha=0.3)),
    "added in place": lambda: Closed(_added_in_place),
    "MONAI's ConvDenseBlock": lambda: blocks.ConvDenseBlock(2, 3, [4, 4], dilations=[1, 2]),
    **{f"MONAI {act}": lambda act=act: _monai(act=act) for act in ("leakyrelu", "prelu", "swish")},
    "MONAI instance": lambda: _monai(norm="instance"),
    "MONAI group": lambda: _monai(norm=("group", {"num_groups": 2}), act="gelu"),
    **{
        f"timm {act}": lambda act=act: timm.models.DenseNet(8, (2, 2), act_layer=act)
        for act in ("silu", "gelu", "gelu_tanh", "prelu", "sigmoid", "tanh")
    },
    "timm groupnorm": lambda: timm.models.DenseNet(32, (2, 1), norm_layer="groupnorm"),
}  # fmt: skip


@pytest.mark.parametrize("source", SOURCES)
def test_each_is_fused_whole_and_gives_stocks_step(source):
    stock, x = SOURCES[source]().double(), torch.randn(2, 3, 32, 32).double() / 8
    with warnings.catch_warnings(action="error"):
        ours = dk.fuse(copy.deepcopy(stock))
    assert is_fused(ours, x) and dk.explain(ours, x).others == []
    assert_same(state_after_step(ours, x), state_after_step(stock, x))
    assert_same(dk.freeze(ours)(x), stock.eval()(x).detach())


def test_pytorchcvs_stages_are_fused():
    stock, x = (
        get_model("densenet40_k12_bc_cifar10").double().eval(),
        torch.randn(2, 3, 32, 32).double(),
    )
    ours = dk.fuse(copy.deepcopy(stock))
    assert is_fused(ours, x)
    assert_same(ours(x), stock(x))


def test_an_edited_scale_is_obeyed_and_a_pickle_stays_fused():
    stock, x = SOURCES["scaled first"]().double(), torch.randn(2, 3, 5, 5).double()
    ours = dk.fuse(copy.deepcopy(stock))
    ours(x)
    ours.scale = stock.scale = 3
    assert is_fused(ours, x)
    assert_same(ours(x), stock(x))
    assert is_fused(pickle.loads(pickle.dumps(dk.fuse(relatives.Esrgan(8, 4, 1)))), x.float())


def _added_into_input(self, y, x):
    x += y
    return x


class Overwriting(Grown):
    def forward(self, x):
        return torch.cat((x, self.conv(functional.relu(x, inplace=True))), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Closed(_added_into_input),
        lambda: Closed(lambda self, y, x: torch.add(y, x, alpha=2)),
        lambda: Closed(lambda self, y, x: y + 1),
        lambda: Closed(lambda self, y, x: y * x),
        lambda: Closed(lambda self, y, x: y * 2 + y),
        lambda: nn.Sequential(Overwriting(3), Overwriting(7)),
        lambda: ESRGAN(num_blocks=1, num_filters=8, scale=2, plus=True),
    ],
)
@pytest.mark.filterwarnings("ignore:fuse")
def test_what_only_resembles_a_residual_block_stays_right(make):
    stock, x = make().double(), torch.randn(2, 3, 5, 5).double()
    ours, inputs = dk.fuse(copy.deepcopy(stock)), [x.clone(), x.clone()]
    with torch.no_grad():
        assert_same((ours(inputs[0]), inputs[0]), (stock(inputs[1]), inputs[1]))


@pytest.mark.parametrize(
    "name", ["ese_vovnet19b_dw", "dpn68", "rdnet_tiny", "hardnet39ds", "peleenet"]
)
def test_other_topologies_are_left_alone(name):
    model = timm.create_model(name) if timm.is_model(name) else get_model(name)
    classes = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="converted nothing"):
        dk.fuse(model)
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize(
    "norm", [nn.InstanceNorm2d(8, track_running_stats=True), nn.GroupNorm(2, 8)]
)
def test_norms_that_cannot_share_a_buffer_run_as_modules(norm):
    stock, x = tutorials.block().double(), torch.randn(2, 8, 5, 5).double()
    stock[0].bn1 = norm.double()
    ours = dk.fuse(copy.deepcopy(stock))
    with pytest.warns(dk.SlowPathWarning, match="statistics"):
        assert_same(state_after_step(ours, x), state_after_step(stock, x))


def test_explain_finds_hover_nets_blocks():
    decoder = nets.hovernet._DecoderBlock(4, 8, 16, 4)
    (path,) = dk.explain(nn.Sequential(nn.Identity(), decoder), torch.randn(1, 16, 14, 14))
    assert path.name == "1" and not path.fused and "uses shape" in path.reason


def test_explain_blames_the_forward_that_calls_a_list_of_layers():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Grown(3), Grown(7)])

        def forward(self, x):
            return self.layers[1](self.layers[0](x)).mean()

    (path,) = dk.explain(Net(), torch.randn(1, 3, 4, 4))
    assert (
        path.name == "layers" and "the Net that calls" in path.reason and "uses mean" in path.reason
    )


def test_explain_names_the_stems_and_transitions_that_are_not_fused():
    model, x = twins("converted")[0], torch.randn(2, 3, 32, 32)
    assert dk.explain(model, x).others == []
    model.features.pool0.ceil_mode = True
    model.features.transition1.norm.register_forward_hook(lambda *_: None)
    stem, transition = (found := dk.explain(model, x)).others
    assert (stem.name, transition.name) == ("features.norm0", "features.transition1")
    assert "MaxPool2d" in stem.reason and "hook" in transition.reason and str(stem) in repr(found)
    (head,) = dk.explain(dk.fuse(tutorials.Net()), x).others
    assert head.name == "bn" and "uses size" in head.reason


def test_fuse_warns_when_it_converts_only_some_blocks():
    model = tutorials.Net()
    model.dense2[1].conv2.padding_mode = "reflect"
    with pytest.warns(UserWarning, match=r"left 1 of this Net's.*dense2.*not padded with zeros"):
        dk.fuse(model)
    assert [path.fused for path in dk.explain(model, torch.randn(2, 3, 6, 6))] == [True, False]


def test_lazy_modules_are_fused_from_their_second_call():
    model, x = tutorials.Net(), torch.randn(2, 3, 6, 6).double()
    for layer in model.dense1:
        layer.bn1, layer.conv1 = nn.LazyBatchNorm2d(), nn.LazyConv2d(12, 1)
    model.trans1.bn, model.linear = nn.LazyBatchNorm2d(), nn.LazyLinear(3)
    with warnings.catch_warnings(action="error"):
        dk.fuse(model.double())
        state = torch.get_rng_state()
        assert is_fused(model, x) and torch.equal(torch.get_rng_state(), state)
        assert model.linear.has_uninitialized_params()
        model(x)
    assert is_fused(model, x) and [each.name for each in dk.explain(model, x).others] == ["bn"]
    stock = dk.unfuse(copy.deepcopy(model))
    assert_same(state_after_step(model, x), state_after_step(stock, x))
