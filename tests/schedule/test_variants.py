"""Other activations and geometries, which a library multiplies in the same buffer."""

import copy

import monai
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import dense_kernels as dk
from dense_kernels.dispatch.stock_modules import ACTIVATIONS, CONVS
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import PRECISIONS
from tests.support import assert_accurate, assert_same, is_fused, state_after_step


def block(activation=nn.ReLU, axes=2, layers=2, **geometry):
    made = dk.DenseBlock(layers, 8, 2, 8, 0, activation is not nn.ReLU, spatial_dims=axes)
    for layer in made.values():
        layer.relu1, layer.relu2 = activation(), activation()
        options = {"kernel_size": 3, "padding": "same", "bias": False} | geometry
        layer.conv2 = CONVS[axes - 1](16, 8, **options)
    return made


VARIANTS = {
    "leaky": lambda **more: block(lambda: nn.LeakyReLU(0.2, True), **more),
    "silu": lambda **more: block(nn.SiLU, **more),
    "dilated": lambda **more: block(dilation=2, padding=2, **more),
    "grouped 5x5": lambda **more: block(kernel_size=5, groups=4, **more),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_form_meets_the_accuracy_rule(device, variant, precision):
    assert_accurate(VARIANTS[variant], (3, 8, 7, 9), PRECISIONS[precision], device, seeds=range(5))


@settings(max_examples=60)
@given(
    activation=st.sampled_from(list(ACTIVATIONS)), axes=st.integers(1, 3), training=st.booleans(),
    side=st.sampled_from([1, 3, 5]), dilation=st.integers(1, 3), groups=st.sampled_from([1, 2, 8]),
    backend=st.sampled_from(["cpu", "reference"]), last=st.booleans(),
)  # fmt: skip
def test_any_mix_gives_stocks_step(
    activation, axes, training, side, dilation, groups, backend, last
):
    ours = block(activation, axes, kernel_size=side, dilation=dilation, groups=groups).train(
        training
    )
    accuracy.randomise(ours)
    x = torch.randn(2, *[5] * axes, 8).movedim(-1, 1)
    x = x if last else x.contiguous()
    if backend == "reference":
        ours, x = ours.double(), x.double()
    stock, served = accuracy.as_stock(ours), dk.freeze(ours)
    close = assert_same if backend == "reference" else assert_near
    close(served(x), copy.deepcopy(stock).eval()(x).detach())
    assert is_fused(ours, x) == (training or activation is nn.ReLU)
    found, expected = state_after_step(ours, x), state_after_step(stock, x)
    close(found, expected)
    assert found[0].stride() == expected[0].stride()


def assert_near(found, expected):
    """Half of float32's digits: enough to tell another function. The rule above judges rounding."""
    for ours, stock in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        assert accuracy.relative_error(ours.double(), stock.double()) < torch.finfo().eps ** 0.5


@pytest.mark.parametrize("variant", VARIANTS)
def test_second_derivatives_and_compile(variant):
    ours, x = VARIANTS[variant]().double(), torch.randn(2, 8, 5, 5).double().requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(ours), fullgraph=True, backend="aot_eager")
    stock, results = accuracy.as_stock(ours), []
    for model in (ours, stock):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    assert_same(*results)
    assert_same(*[torch.autograd.grad(model(x).square().sum(), x) for model in (compiled, stock)])


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_activations_are_linear_in_depth_and_two_fifths_of_stocks(variant):
    def saved(model):
        return sum(dk.profile_memory(model, torch.randn(4, 8, 16, 16)).saved_by_module.values())

    six, twelve = (VARIANTS[variant](layers=layers) for layers in (6, 12))
    assert saved(twelve) <= 2 * saved(six)
    assert saved(twelve) <= 0.4 * saved(accuracy.as_stock(twelve))


class Functional(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm, self.conv = (
            function,
            nn.BatchNorm2d(3),
            nn.Conv2d(3, 4, 3, 1, 2, 2),
        )

    def forward(self, x):
        return torch.cat([x, self.conv(self.function(self.norm(x)))], 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: monai.networks.nets.DenseNet(2, 3, 4, 8, 4, (2, 2), act=("leakyrelu", {})),
        lambda: timm.models.DenseNet(8, (2, 2), act_layer="silu"),
        lambda: Functional(lambda x: functional.leaky_relu(x, 0.1)),
        lambda: Functional(lambda x: functional.elu(x, inplace=True)),
        lambda: Functional(functional.gelu),
    ],
)
def test_other_libraries_options_are_converted(make):
    stock, x = make().double(), torch.randn(2, 3, 33, 33).double()
    assert "memory_efficient=True" in dk.explain(dk.fuse(copy.deepcopy(stock)), x)[0].reason
    ours = dk.fuse(copy.deepcopy(stock), memory_efficient=True)
    assert is_fused(ours, x) and "library's convolutions" in dk.explain(ours, x)[0].reason
    assert_same(state_after_step(ours, x), state_after_step(stock, x))
