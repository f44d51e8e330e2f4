import copy
import gc
import io
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import dense_kernels as dk
from benchmarks import monai_net, relatives, serving
from dense_kernels.kernels import cpu
from dense_kernels.plan import cache
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import AUTOCAST, PRECISIONS
from tests.support import FP32, assert_passes, assert_same, images, is_fused, twins


@torch.no_grad()
def assert_meets_the_rule(make, shape, precision=FP32, device="cpu"):
    """`make` returns the model to freeze and its stock twin."""
    runs = []
    for seed in range(3):
        torch.manual_seed(seed)
        (model, stock), x = make(), torch.randn(shape)
        served = dk.freeze(model.to(device), precision.compute)
        exact, stock = copy.deepcopy(stock).double().eval()(x.double()), stock.to(device).eval()
        x = x.to(device)
        with precision.autocast(device):
            stocks = [stock(each) for each in (x, dk.kernels.protocol.channels_last(x))]
        found = [{"output": y.cpu().double()} for y in (served(x), *stocks)]
        assert served(x).dtype == stocks[0].dtype
        runs.append(({"output": exact}, found[0], found[1:]))
    assert_passes(accuracy.judge(runs))


def plans_of(model, x):
    plans = []
    with cache.observing(plans.append):
        model(x)
    return plans


@pytest.mark.parametrize("precision", AUTOCAST)
def test_it_meets_the_accuracy_rule(device, precision):
    assert_meets_the_rule(
        lambda: twins(num_classes=200), (3, 3, 20, 24), PRECISIONS[precision], device
    )


@pytest.mark.parametrize("level", cpu.supported_levels())
@settings(max_examples=12)
@given(
    channels=st.integers(1, 300), growth=st.integers(1, 70), bottleneck=st.booleans(),
    sizes=st.lists(st.integers(1, 19), min_size=1, max_size=3), threads=st.integers(1, 70),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)  # fmt: skip
def test_packed_weights_give_the_live_models_bits(
    level, channels, growth, bottleneck, sizes, threads, dtype
):
    block = dk.DenseBlock(2, channels, 4, growth, bottleneck=bottleneck, spatial_dims=len(sizes))
    accuracy.randomise(block)
    x, served = torch.randn(2, channels, *sizes).to(dtype), dk.freeze(block.to(dtype))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("DENSE_KERNELS_CPU_LEVEL", level)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        with dk.use_backend("cpu"):
            assert torch.equal(served(x), block.eval()(x))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: torchvision.models.DenseNet(8, (2, 2), 16), (2, 3, 33, 40)),
        (lambda: timm.models.DenseNet(8, (2, 2), stem_type="deep"), (2, 3, 33, 40)),
        (monai_net.make, (1, 1, 32, 32, 32)),
    ],
)
def test_a_model_that_is_not_converted_is_frozen_and_left_alone(make, shape):
    model, x = make().double(), torch.randn(shape).double()
    accuracy.randomise(model)
    classes, state = [type(m) for m in model.modules()], copy.deepcopy(model.state_dict())
    served = dk.freeze(model)
    assert is_fused(served, x) and not served.training and model.training
    assert classes == [type(m) for m in model.modules()] and next(model.parameters()).requires_grad
    assert_same(served.state_dict(), state)
    assert_same(found := served(x), model.eval()(x).detach())
    accuracy.randomise(model)
    assert torch.equal(served(x), found) and not found.requires_grad


def test_all_up_to_the_classifier_is_one_native_call_on_weights_packed_once(monkeypatch):
    served, calls, run = dk.freeze(twins()[0]), [], cpu._library().dk_run
    served(images())
    monkeypatch.setattr(cpu._library(), "dk_run", lambda *args: calls.append(1) or run(*args))
    served(images())
    assert calls == [1]
    (constants,) = {plan.constants for plan in plans_of(served, images())}
    packed = dict(constants._made)
    served(images(5))
    assert constants._made.keys() == packed.keys() and len(packed) == 10


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_card_packs_nothing_in_a_call(device):
    (plan,) = plans_of(dk.freeze(twins()[0].to(device)), images(device=device))
    names = {each.source.kernel.name for each in plan.instructions if each.source}
    assert "pointwise_forward" in names and "pack_weights" not in names


@torch.no_grad()
def test_biases_are_folded_and_channels_that_never_open_are_left_out():
    block = dk.DenseBlock(2, 8, 4, 4).double()
    layer = block.denselayer1
    layer.conv1 = nn.Conv2d(8, 16, 1).double()
    block.denselayer2.norm1 = nn.BatchNorm2d(12, affine=False).double()
    accuracy.randomise(block)
    layer.norm2.weight[:6], layer.norm2.bias[:6] = 0, torch.tensor([0, -1, -1, -1, -1, 1])
    served, x = dk.freeze(block), torch.randn(2, 8, 5, 5).double()
    assert_same(served(x), accuracy.as_stock(block).eval()(x))
    (plan,) = plans_of(served, x)
    assert "[11x8x1x1]" in str(plan) and "add_" not in str(plan) and "fill_" not in str(plan)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.relu2.register_forward_hook(lambda _, args, y: y * 2),
        lambda layer: prune.l1_unstructured(layer.conv1, "weight", 0.5),
        lambda layer: setattr(layer, "relu1", nn.Tanh()),
        lambda layer: setattr(layer, "norm2", nn.BatchNorm2d(32, track_running_stats=False)),
        lambda layer: layer.conv1.weight.data[3, 4].fill_(math.inf),
    ],
    ids=["hook", "pruned", "other activation", "batch statistics", "infinite weight"],
)
def test_what_cannot_be_packed_runs_as_it_is(edit):
    (ours, stock), x = twins(), images().double()
    for model in (ours, stock):
        edit(model.double().features.denseblock2.denselayer1)
    found, expected = dk.freeze(ours.double())(x), stock.double().eval()(x)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10, equal_nan=True)


@torch.no_grad()
def test_a_nan_in_a_wide_image_reaches_only_its_neighbours():
    x = torch.rand(1, 16, 40, 40) + 1
    x[0, 3, 7, 9] = math.nan
    assert dk.freeze(dk.BNReLUConv(16, 4, 3))(x).isnan().any(1).sum() == 9


def test_units_that_share_their_tensors_keep_their_own_eps():
    first, second, x = dk.BNReLUConv(4, 4), dk.BNReLUConv(4, 4), torch.randn(2, 4, 5, 5)
    second.conv, second.norm = first.conv, copy.copy(first.norm)
    second.norm.eps = 0.5
    model = nn.Sequential(first, nn.Tanh(), second).eval().requires_grad_(False)
    assert torch.equal(dk.freeze(model)(x), model(x))


def test_a_later_patch_to_a_class_is_obeyed(monkeypatch):
    (ours, stock), x = [model.double().eval() for model in twins()], images().double()
    (served := dk.freeze(ours))(x)
    for cls in (nn.Linear, nn.AvgPool2d):
        monkeypatch.setattr(cls, "forward", lambda *args, real=cls.forward: real(*args) * 2)
        assert_same(served(x), stock(x).detach())


def test_threads_serve_any_sizes_at_once():
    model = twins()[0].eval().requires_grad_(False)
    served, inputs = (
        dk.freeze(model),
        [torch.randn(1 + n % 3, 3, 20 + n % 5, 33) for n in range(40)],
    )
    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(list(pool.map(served, inputs)), inputs, strict=True):
            assert torch.equal(found, model(x))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda served: served.train(), "cannot be trained"),
        (lambda served: nn.Sequential(served).train(), "cannot be trained"),
        (lambda served: served.requires_grad_(), "cannot be trained"),
        (lambda served: served(images(requires_grad=True)), "gives no gradients"),
        (lambda served: served.load_state_dict(served.state_dict()), "cannot change"),
        (lambda served: served(torch.ones(1, 4, 20, 20)), "expected 3 input channels"),
        (lambda served: dk.freeze(served, torch.int8), "expected dtype to be one of"),
        (lambda served: dk.freeze(served.state_dict()), "expected a torch.nn.Module"),
    ],
)
def test_a_mistake_is_named(use, cause):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=cause):
        use(dk.freeze(twins()[0]))


@pytest.mark.parametrize("kind", ["built", "converted"])
def test_it_pickles_as_ordinary_weights(kind):
    model, x, sizes = twins(kind)[0], images(), []
    served = dk.freeze(model, torch.bfloat16)
    expected = served(x)
    for each in (model, served):
        torch.save(each, file := io.BytesIO())
        sizes.append(file.tell())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), expected) and torch.equal(copy.deepcopy(served)(x), expected)
    assert sizes[1] < 1.05 * sizes[0]


def test_moving_it_packs_again_and_deleting_it_frees_its_weights():
    (ours, stock), x = twins(), images()
    (served := dk.freeze(ours))(x)
    assert_same(served.double()(x.double()), stock.double().eval()(x.double()).detach())
    weight = weakref.ref(next(served.parameters()))
    del served
    gc.collect()
    assert weight() is None


def test_it_compiles():
    served, x = dk.freeze(twins()[0]), images()
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(served, backend="aot_eager")(x), served(x))


def test_work_divides_among_many_threads_at_batch_1():
    served, x = dk.freeze(dk.densenet121()), torch.randn(1, 3, 224, 224)
    assert 0.8 < serving.division(served, x, 16)["busy"] <= 1


@pytest.mark.network
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_pretrained_weights_give_stocks_top_five_on_photographs(dtype):
    model, stock, x = (
        dk.densenet121(serving.WEIGHTS),
        torchvision.models.densenet121(),
        serving.photographs(2),
    )
    stock.load_state_dict(model.state_dict())
    found, expected = (y.topk(5).indices for y in (dk.freeze(model, dtype)(x), stock.eval()(x)))
    assert torch.equal(found[:, 0], expected[:, 0])
    assert torch.equal(found.sort().values, expected.sort().values)


def test_many_blocks_of_one_shape_are_each_planned_once():
    served, x = dk.freeze(relatives.Esrgan(8, 4, 7)), torch.randn(1, 3, 4, 4)
    served(x)
    with mock.patch.object(cache, "Program", side_effect=AssertionError("planned again")):
        served(x)
