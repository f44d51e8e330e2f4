import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import densenet

import dense_kernels as dk
from dense_kernels.kernels.protocol import channels_last
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import FLOAT64, PRECISIONS
from tests.support import (
    BF16,
    FP32,
    assert_accurate,
    assert_passes,
    assert_same,
    images,
    is_fused,
    state_after_step,
    twins,
)


def blocks(memory_efficient=False):
    return dk.DenseBlock(2, 20, 2, 12, 0.0, memory_efficient), densenet._DenseBlock(
        2, 20, 2, 12, 0.0
    )


@pytest.mark.parametrize("precision", [FLOAT64, *PRECISIONS.values()], ids=lambda p: p.name)
def test_a_block_is_accurate_in_every_precision(device, precision):
    assert_accurate(
        blocks,
        (2, 20, 4, 5),
        precision,
        device,
    )


@pytest.mark.parametrize("precision", [FP32, BF16], ids=lambda p: p.name)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: blocks(memory_efficient=True), (2, 20, 4, 5)),
        (lambda: tuple(block.eval() for block in blocks()), (2, 20, 4, 5)),
        (lambda: (dk.Transition(40, 20), densenet._Transition(40, 20)), (2, 40, 5, 7)),
        (lambda: (dk.DenseLayer(20, 12, 2), densenet._DenseLayer(20, 12, 2, 0)), (2, 20, 4, 5)),
        (lambda: dk.BNReLUConv(20, 24, 3, bias=True), (2, 20, 4, 5)),
        (lambda: dk.DenseBlock(2, 20, [1, 2.5], [7, 10]), (2, 20, 4, 5)),
        (lambda: dk.DenseBlock(2, 20, 4, 12, bottleneck=False, spatial_dims=1), (2, 20, 19)),
        (lambda: dk.DenseBlock(1, 20, 2, 8, spatial_dims=3), (2, 20, 3, 2, 4)),
    ],
    ids=["efficient", "eval", "transition", "layer", "biased", "pruned", "basic 1d", "3d"],
)
def test_each_module_is_accurate(device, precision, make, shape):
    assert_accurate(
        make,
        shape,
        precision,
        device,
        last=precision == BF16,
    )


@pytest.mark.parametrize("precision", [FP32, BF16], ids=lambda p: p.name)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: dk.DenseBlock(1, 64, 4, 32), (3, 64, 28, 28)),
        (lambda: dk.DenseBlock(1, 200, 4, 48).eval(), (2, 200, 17, 19)),
        (lambda: dk.DenseBlock(2, 16, 4, 4, bottleneck=False), (2, 16, 33, 35)),
        (lambda: dk.BNReLUConv(128, 32, 3), (2, 128, 32, 32)),
        (lambda: dk.BNReLUConv(3, 8, 3), (2, 3, 32, 32)),
        (lambda: dk.BNReLUConv(32, 32, 3, spatial_dims=3), (1, 32, 6, 21, 21)),
        (lambda: dk.Transition(512, 256), (2, 512, 14, 14)),
    ],
    ids=["layer", "eval", "basic", "wide unit", "narrow unit", "3d", "transition"],
)
def test_the_algorithms_for_real_sizes_are_accurate(precision, make, shape):
    assert_accurate(make, shape, precision)


def test_inference_is_accurate(device):
    ours, stock = (model.eval().to(device) for model in twins())
    x = images(device=device)
    with torch.inference_mode():
        exact = copy.deepcopy(stock).double()(x.double())
        runs = [
            (
                {"y": exact},
                {"y": ours(x).double()},
                [{"y": stock(each).double()} for each in (x, channels_last(x))],
            )
        ]
    assert_passes(accuracy.judge(runs))


def random_model(seed):
    """Draws from `seed` alone, so that the statistical rule judges the same cases on every run."""
    draw = random.Random(seed)
    axes, stem = draw.randint(1, 3), draw.choice(["imagenet", "cifar"])
    options = {
        "growth_rate": draw.randint(6, 14),
        "block_config": [draw.randint(1, 3) for _ in range(draw.randint(1, 2))],
        "num_init_features": draw.randint(12, 30),
        "bn_size": draw.randint(1, 3),
        "num_classes": 30,
        "memory_efficient": draw.random() < 0.5,
        "in_channels": draw.randint(1, 3),
        "spatial_dims": axes,
        "bottleneck": draw.random() < 0.5,
        "compression": draw.choice([0.5, 0.7, 1]),
        "stem": stem,
    }
    least = 9 if stem == "imagenet" else 3
    sizes = [draw.randint(least, least + 12 // axes) for _ in range(axes)]

    def make():
        edits, model = random.Random(seed), dk.DenseNet(**options)
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.train(edits.random() < 0.7)
                norm.eps, norm.momentum = edits.choice([1e-5, 1e-3]), edits.choice([0.1, 0.3, None])
                if edits.random() < 0.15:
                    norm.track_running_stats, norm.running_mean, norm.running_var = (
                        False,
                        None,
                        None,
                    )
                if edits.random() < 0.15:
                    norm.affine, norm.weight = False, None
        for parameter in model.parameters():
            parameter.requires_grad_(edits.random() < 0.8)
        return model

    return make, (draw.randint(2, 3), options["in_channels"], *sizes)


@pytest.mark.parametrize(
    ("device", "precision", "seed"),
    [("reference", FLOAT64, seed) for seed in range(25)]
    + [("cpu", FP32, seed) for seed in range(25)]
    + [("library", FP32, seed) for seed in range(10)]
    + [("triton", FP32, seed) for seed in range(2)],
    indirect=["device"],
)
def test_random_models_modes_and_frozen_subsets(device, precision, seed):
    # A BN over a handful of values has a heavy-tailed error, for stock modules too.
    seeds = range({"reference": 1, "triton": 5}.get(dk.backend_for(device)[0], 15))
    assert_accurate(*random_model(seed), precision, device, last=seed % 2 == 1, seeds=seeds)


def _judged(ours, stock, x, precision, device, only=None):
    def seen(model, chosen, last=False):
        found = accuracy.by_kind(accuracy.observe(model, x, chosen, device, last))
        return {name: value for name, value in found.items() if only is None or only(name)}

    return accuracy.judge(
        [
            (
                seen(stock, FLOAT64),
                seen(ours, precision),
                [seen(stock, precision, last) for last in (False, True)],
            )
        ]
    )


@pytest.mark.parametrize("precision", [FP32, BF16], ids=lambda p: p.name)
def test_a_mean_that_dwarfs_the_spread(device, precision):
    ours, stock = blocks()
    case = accuracy.Case(ours, stock.double(), (torch.randn(2, 20, 5, 6) + 1000).double())
    accuracy.round_values(case, precision)
    accuracy.clear_relu_inputs(case, precision)
    ours.load_state_dict(stock.state_dict())
    assert_passes(_judged(ours, stock, case.x, precision, device))


@pytest.mark.parametrize("value", [0.0, 0.1, -1234.567])
def test_a_constant_channel_leaves_its_relu_shut(device, value):
    block = dk.DenseBlock(1, 4, 2, 4).to(device)
    x = torch.randn(3, 4, 7, 9, device=device).index_fill_(1, torch.tensor(2, device=device), value)
    block(x)[:, 4:].square().sum().backward()
    layer = block.denselayer1
    assert layer.norm1.bias.grad[2] == 0 and not layer.conv1.weight.grad[:, 2].any()
    assert layer.norm1.bias.grad[1] != 0


def test_gamma_zero_tiny_or_negative(device):
    ours, stock = blocks()
    accuracy.randomise(stock)
    for name, parameter in stock.named_parameters():
        if "norm" in name and "weight" in name:
            parameter.data[:3] = torch.tensor([0, 1e-11, -1])
    ours.load_state_dict(stock.state_dict())
    assert_passes(_judged(ours, stock, torch.randn(2, 20, 3, 4), FP32, device))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("training", [True, False])
def test_nan_and_infinity_reach_the_same_outputs(device, value, training):
    ours, stock = (block.train(training).to(device) for block in blocks())
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 20, 7, 8, device=device)
    x[0, 3, 2, 2] = value
    found, expected = ours(x).isfinite(), stock(x).isfinite()
    assert torch.equal(found, expected) and not expected.all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, ::2, 1::3],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x.transpose(2, 3),
        lambda x: channels_last(torch.cat([x, x], 1))[:, 3:23],
        lambda x: x[1:],
        lambda x: x[:, :1].expand(-1, 20, -1, -1),
    ],
    ids=["strided", "expanded", "transposed", "offset channels", "offset", "expanded channels"],
)
@pytest.mark.parametrize(
    "make",
    [lambda: dk.DenseBlock(1, 20, 1, 4), lambda: dk.BNReLUConv(20, 4, 3)],
    ids=["block", "unit"],
)
def test_any_strides_give_the_contiguous_result(device, view, make):
    module, x = make().to(device), view(torch.randn(3, 20, 4, 5, device=device))
    torch.testing.assert_close(
        state_after_step(copy.deepcopy(module), x),
        state_after_step(module, x.contiguous()),
        rtol=1e-4,
        atol=1e-4,
    )


def test_an_empty_batch():
    ours, stock = (model.double() for model in twins())
    assert_same(*(state_after_step(model, images(0).double()) for model in (ours, stock)))


@pytest.mark.parametrize("last", [False, True])
def test_outputs_and_gradients_keep_the_layouts_of_stock(last):
    ours, stock = twins()
    x = (channels_last(images()) if last else images()).requires_grad_()
    for part in (lambda m: m.features, lambda m: m.features[:5], lambda m: m.features[:6]):
        found, expected = part(ours)(x), part(stock)(x)
        assert found.stride() == expected.stride()
        assert (
            torch.autograd.grad(found.sum(), x)[0].stride()
            == torch.autograd.grad(expected.sum(), x)[0].stride()
        )
    ours(x).sum().backward()
    assert nn.utils.parameters_to_vector(p.grad for p in ours.parameters()).isfinite().all()


def test_channels_last_weights():
    assert_accurate(
        lambda: tuple(m.to(memory_format=torch.channels_last) for m in twins()), (3, 3, 20, 24)
    )


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_the_output_may_be_written_and_the_gradient_have_zero_strides(checkpointed, last):
    ours, stock = (block.double() for block in blocks())
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 20, 4, 5).double()
    x = (channels_last(x) if last else x).requires_grad_()

    def gradients(block):
        def run(x):
            return block(x).relu_()

        y = (
            torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False)
            if checkpointed
            else run(x)
        )
        return torch.autograd.grad(y.sum() + block(x).sum(), [x, *block.parameters()]), dict(
            block.named_buffers()
        )

    assert_same(gradients(ours), gradients(stock))


def test_backward_twice_leaves_the_incoming_gradient_alone(device):
    block, x = (
        blocks()[0].to(device),
        channels_last(torch.randn(2, 20, 3, 3, device=device)).requires_grad_(),
    )
    y = block(x)
    upstream = torch.randn_like(y)
    kept = upstream.clone()
    first, second = (torch.autograd.grad(y, x, upstream, retain_graph=True) for _ in range(2))
    assert torch.equal(first[0], second[0]) and torch.equal(upstream, kept)


def test_autocast_keeps_a_float32_input_exact():
    x = torch.randn(2, 20, 4, 5) + 100
    with BF16.autocast("cpu"):
        y = blocks()[0](x)
    assert y.dtype == torch.float32 and torch.equal(y[:, :20], x)


def test_memory_efficient_changes_no_result_and_counts_one_batch():
    plain, x = twins()[0], images()
    efficient = dk.fuse(copy.deepcopy(plain), memory_efficient=True)
    for model in (plain, efficient):
        with BF16.autocast("cpu"):
            y = model(x)
        y.sum().backward()
    torch.testing.assert_close(
        [p.grad for p in efficient.parameters()],
        [p.grad for p in plain.parameters()],
        rtol=0,
        atol=0,
    )
    assert {int(b) for name, b in efficient.named_buffers() if "tracked" in name} == {1}


def test_a_layer_takes_a_list_and_returns_its_new_channels():
    layer, x = dk.DenseLayer(20, 12, 2).eval(), torch.randn(2, 20, 4, 5)
    assert layer(x).shape == (2, 12, 4, 5) and torch.equal(
        layer(list(x.split([8, 12], 1))), layer(x)
    )


class TestDropout:
    def test_rate_and_scale(self, device):
        block, x = (
            dk.DenseBlock(1, 4, 1, 16, 0.25).to(device).eval(),
            torch.randn(4, 4, 8, 8, device=device),
        )
        whole = block(x)[:, 4:]
        block.denselayer1.training = True  # Monte Carlo dropout: the BNs stay frozen
        dropped = block(x)[:, 4:]
        kept = dropped != 0
        assert abs(kept.float().mean() - 0.75) < 4 * math.sqrt(0.75 * 0.25 / kept.numel())
        torch.testing.assert_close(dropped[kept], whole[kept] / 0.75)
        assert is_fused(block, x)

    def test_the_seed_decides_the_mask_with_or_without_recomputation(self):
        def step(seed, efficient):
            torch.manual_seed(0)
            model, x = dk.densenet_cifar(10, 4, drop_rate=0.3, memory_efficient=efficient), images()
            torch.manual_seed(seed)
            return state_after_step(model, x)

        torch.testing.assert_close(step(1, True), step(1, False), rtol=0, atol=0)
        assert not torch.equal(step(1, False)[0], step(2, False)[0])

    @pytest.mark.parametrize("efficient", [False, True])
    def test_backward_uses_the_forward_mask(self, efficient):
        model = dk.DenseNet(
            2, (1, 1), 2, 1, 0.3, 2, efficient, stem="cifar", paper_dropout=True, in_channels=1
        ).double()

        def run(x):
            torch.manual_seed(1)
            return model(x)

        x = torch.randn(2, 1, 4, 4, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(
            run, x, check_batched_grad=True
        ) and torch.autograd.gradgradcheck(run, x)

    def test_everything_dropped(self):
        assert not dk.DenseBlock(1, 4, 1, 4, 1.0)(torch.randn(2, 4, 3, 3))[:, 4:].any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("sides", [(1,), (3, 3), (3, 1, 3), (5, 5)])
def test_bn_relu_conv_is_its_three_functions(training, sides):
    x, weight = torch.randn(2, 5, *[4] * len(sides)).double(), torch.randn(3, 5, *sides).double()
    mean, var, gamma, beta = torch.rand(4, 5).double().unbind()
    leaves = [tensor.clone().requires_grad_() for tensor in (x, gamma, beta, weight)]
    ours, stock = (mean.clone(), var.clone()), (mean.clone(), var.clone())
    found = dk.bn_relu_conv(
        leaves[0], *ours, *leaves[1:], training=training, momentum=0.2, eps=1e-3
    )
    activated = functional.batch_norm(leaves[0], *stock, *leaves[1:3], training, 0.2, 1e-3).relu()
    expected = getattr(functional, f"conv{len(sides)}d")(activated, leaves[3], padding="same")
    assert_same(
        *(
            (y, torch.autograd.grad(y.square().sum(), leaves), buffers)
            for y, buffers in ((found, ours), (expected, stock))
        )
    )
