"""A stage's entry, and inference that takes the batch in parts."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn

import dense_kernels as dk
from dense_kernels.kernels import cpu
from dense_kernels.kernels.protocol import channels_last
from dense_kernels.plan import cache, passes
from dense_kernels.schedule import forward
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import FLOAT64, PRECISIONS
from tests.support import assert_accurate, assert_same, images, state_after_step, twins


@pytest.fixture
def entries(monkeypatch):
    """For each stage that runs, whether it has an entry."""
    seen, real = [], passes.forward
    monkeypatch.setattr(
        passes, "forward", lambda *args: seen.append(args[0].entry is not None) or real(*args)
    )
    return seen


@pytest.mark.parametrize("precision", [FLOAT64, *PRECISIONS.values()], ids=lambda p: p.name)
@pytest.mark.parametrize(
    ("stem", "shape"),
    [("imagenet", (3, 3, 21, 26)), ("cifar", (3, 3, 7, 8)), ("imagenet", (3, 1, 9, 10, 11))],
)
def test_the_first_convolution_is_ours_and_accurate(precision, stem, shape, entries):
    def make():
        options = {"in_channels": shape[1], "spatial_dims": len(shape) - 2, "stem": stem}
        return dk.DenseNet(8, (1,), 24, **options).features

    last = precision.compute == torch.bfloat16
    assert_accurate(make, shape, precision, seeds=range(5), last=last, input_gradient=False)
    assert entries[0]


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({"kernel_size": (5, 2), "stride": (1, 3), "padding": (4, 0)}, True),
        ({"bias": True}, False),
        ({"dilation": 2}, False),
        ({"groups": 3}, False),
        ({"padding": 1, "padding_mode": "reflect"}, False),
        ({"padding": "same"}, False),
    ],
)
def test_any_first_convolution_gives_the_stock_result(options, ours, entries):
    model = dk.DenseNet(4, (1,), 6).double()
    model.features.conv0 = nn.Conv2d(3, 6, **{"kernel_size": 3, "bias": False} | options).double()
    stock, x = accuracy.as_stock(model), images().double()
    assert_same(state_after_step(model, x), state_after_step(stock, x))
    assert entries[0] == ours


@pytest.mark.parametrize("weight_last", [False, True])
@pytest.mark.parametrize("view", [torch.clone, channels_last, lambda x: x.mT[:, :, ::2]])
def test_any_layout_of_the_image_and_the_first_weight(view, weight_last):
    pair, x = twins(), view(images())
    for model in pair if weight_last else ():
        model.to(memory_format=torch.channels_last)
    for _ in range(3):
        ours, stock = (state_after_step(model.features, x) for model in pair)
    torch.testing.assert_close(ours, stock, rtol=3e-4, atol=3e-3)
    assert ours[0].stride() == stock[0].stride()
    weight = pair[0].features.conv0.weight
    assert torch.autograd.grad(pair[0](x).sum(), weight)[0].stride() == weight.stride()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_nan_in_the_image_reaches_only_its_own_windows(precision):
    pair, x = [model.features[:4].eval() for model in twins()], images()
    x[1, 2, 9, 8] = math.nan
    with PRECISIONS[precision].autocast("cpu"):
        found = pair[0](x).isnan()
    assert torch.equal(found, pair[1](x).isnan()) and found.any()


def test_under_autocast_the_image_may_change_before_backward():
    def gradient(x, later):
        with torch.autocast("cpu"):
            y = model(x)
        later(x)
        return torch.autograd.grad(y.sum(), model.features.conv0.weight)[0]

    model, x = twins()[0], images()
    with torch.inference_mode():
        unsaveable = x.clone()
    assert torch.equal(gradient(unsaveable, len), gradient(x, torch.Tensor.zero_))


@pytest.mark.parametrize("kind", ["built", "converted"])
@pytest.mark.parametrize("device", ["cpu", "triton"], indirect=True)
def test_with_memory_efficient_a_2d_stem_saves_no_output_of_its_convolution(kind, device):
    model, x = twins(kind)[0].to(device), images(device=device)
    stem_outputs, found = model.features.conv0(x).numel(), []
    for flag in (False, True):
        model.features.denseblock1.denselayer1.memory_efficient, saved = flag, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            y = model(x)
        found.append(torch.autograd.grad(y.sum(), model.features.conv0.weight))
        assert (stem_outputs in [tensor.numel() for tensor in saved]) != flag
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_3d_stem_saves_no_output_of_its_convolution():
    stem = dk.DenseNet(4, (1,), 16, in_channels=1, spatial_dims=3).features[:4]
    x, saved = torch.randn(2, 1, 16, 16, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), print):
        stem(x)
    assert max(saved) == x.numel() < stem.conv0(x).numel()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("part", [slice(None), slice(5)])
def test_inference_in_parts_equals_each_image_alone(last, part, monkeypatch):
    monkeypatch.setattr(cpu, "_CACHE_PER_THREAD", 0)
    model, x = twins()[0].features[part].eval(), torch.randn(7, 3, 100, 120)
    x = channels_last(x) if last else x
    with torch.no_grad():
        cache._programs.clear()
        with mock.patch.object(forward, "_Forward", wraps=forward._Forward) as made:
            results = [model(x) for _ in range(3)]
        assert {1, 3} <= {call.args[1].grid.batch for call in made.call_args_list}
        for found in results:
            assert torch.equal(found, torch.cat([model(image[None]) for image in x]))


def test_batch_statistics_and_dropout_keep_the_batch_whole(monkeypatch):
    block, x = dk.DenseBlock(2, 4, 2, 4, 0.5).eval(), torch.randn(6, 4, 50, 50)
    for module in (block.denselayer2.norm2, block.denselayer1):
        block.eval()
        module.training, results = True, []
        for room in (2**40, 0):
            monkeypatch.setattr(cpu, "_CACHE_PER_THREAD", room)
            torch.manual_seed(0)
            with torch.no_grad():
                results.append(copy.deepcopy(block)(x))
        assert torch.equal(*results)
