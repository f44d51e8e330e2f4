"""Blocks whose layers are not BN, ReLU and a plain convolution."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dense_kernels as dk
from benchmarks import relatives
from dense_kernels.dispatch.matcher import Matcher, why_not_per_image
from dense_kernels.dispatch.stock_modules import ACTIVATIONS, CONVS, NORMS
from dense_kernels.schedule.stage import Signature
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import PRECISIONS
from tests.support import assert_accurate, assert_same, is_fused, state_after_step

INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
NORM_MAKERS = {
    "batch": lambda width, axes: NORMS[axes - 1](width),
    "instance": lambda width, axes: INSTANCE_NORMS[axes - 1](width),
    "affine instance": lambda width, axes: INSTANCE_NORMS[axes - 1](width, affine=True),
    "group": lambda width, axes: nn.GroupNorm(2, width),
    "none": lambda width, axes: nn.Identity(),
}


class Block(nn.Module):
    """`order` spells a layer: Norm, Activation, Pointwise or wider Convolution, Dropout."""

    def __init__(
        self, order="NAPNAC", norm="batch", activation=nn.ReLU, ending="all", axes=2, layers=2,
        prepend=False, bias=False, **geometry,
    ):  # fmt: skip
        super().__init__()
        self.ending, self.prepend = ending, prepend
        geometry = {"kernel_size": 3, "padding": "same", "bias": bias} | geometry

        def chain(width):
            steps = nn.Sequential()
            for letter in order:
                make = {
                    "N": lambda: NORM_MAKERS[norm](width, axes),  # noqa: B023
                    "A": activation,
                    "D": lambda: nn.Dropout(0.5),
                    "P": lambda: CONVS[axes - 1](width, 16, 1, bias=bias),  # noqa: B023
                    "C": lambda: CONVS[axes - 1](width, 8, **geometry),  # noqa: B023
                }
                width = getattr(steps.append(make[letter]())[-1], "out_channels", width)
            return steps

        self.layers = nn.ModuleList(chain(8 + 8 * n) for n in range(layers))
        self.closing = None if ending in ("all", "new") else chain(8 + 8 * layers)

    def forward(self, x):
        seen, step = [x], -1 if self.prepend else 1
        for layer in self.layers:
            seen.append(layer(torch.cat(seen[::step], 1)))
        y = torch.cat(seen[self.ending == "new" :][::step], 1)
        y = y if self.closing is None else self.closing(y)
        if self.ending == "scaled":
            return y * 0.2 + x
        return x + y if self.ending == "added" else y


def leaky():
    return nn.LeakyReLU(0.2)


FIRST_TIER = {
    "leaky": lambda **more: Block(activation=leaky, **more),
    "no activation": lambda **more: Block("NPNC", **more),
    "no norm": lambda **more: Block("APAC", **more),
    "convolution first": lambda **more: Block("PNACNA", activation=leaky, **more),
    "dilated": lambda **more: Block(dilation=2, **more),
    "tiramisu": lambda layers=2: relatives.TiramisuBlock(8, 8, layers, True, 0.0),
    "rrdb": lambda layers=2: relatives.ResidualDenseBlock(8, 8, layers),
}
SECOND_TIER = {
    "silu": lambda **more: Block(activation=nn.SiLU, **more),
    "prelu": lambda **more: Block(activation=nn.PReLU, **more),
    "instance norm": lambda **more: Block(norm="instance", activation=nn.Tanh, **more),
    "group norm": lambda **more: Block(norm="group", activation=nn.ELU, **more),
    "grouped 5x5": lambda **more: Block(kernel_size=5, groups=4, **more),
}
VARIANTS = FIRST_TIER | SECOND_TIER


def pair(make):
    stock = make()
    return dk.fuse(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_form_meets_the_accuracy_rule(device, variant, precision):
    make, shape = VARIANTS[variant], (2, 8, 7, 9)
    assert_accurate(lambda: pair(make), shape, PRECISIONS[precision], device, seeds=range(5))


@pytest.mark.parametrize("order", ["C", "NC"])
@pytest.mark.parametrize("dilation", [1, 2])
def test_wide_images_meet_the_accuracy_rule(order, dilation):
    """They take the larger Winograd tiles. With no activation, no kink hides their rounding."""

    def make():
        return Block(order, ending="scaled", bias=True, layers=4, dilation=dilation).eval()

    assert_accurate(lambda: pair(make), (2, 8, 33, 40))


@pytest.mark.parametrize("variant", VARIANTS)
def test_explain_says_which_tier_runs(variant):
    (path,) = dk.explain(dk.fuse(VARIANTS[variant]()), torch.randn(2, 8, 5, 5))
    assert path.fused and path.backend == "cpu" and bool(path.reason) == (variant in SECOND_TIER)


@settings(max_examples=250)
@given(
    order=st.sampled_from(["NAPNAC", "NAC", "CA", "CNA", "PNACNA", "PACAN", "APAC", "NPC", "C"]),
    norm=st.sampled_from(list(NORM_MAKERS)), activation=st.sampled_from(list(ACTIVATIONS)),
    ending=st.sampled_from(["all", "new", "closed", "scaled", "added"]), prepend=st.booleans(),
    axes=st.integers(1, 3), side=st.sampled_from([1, 3, 3, 5]), dilation=st.integers(1, 3),
    groups=st.sampled_from([1, 1, 2]), bias=st.booleans(), batch=st.integers(1, 3),
    training=st.booleans(), efficient=st.booleans(), last=st.booleans(), exact=st.booleans(),
)  # fmt: skip
def test_any_mix_gives_stocks_step(
    order, norm, activation, ending, prepend, axes, side, dilation, groups, bias, batch, training,
    efficient, last, exact,
):  # fmt: skip
    geometry = {"kernel_size": side, "dilation": dilation if side > 1 else 1, "groups": groups}
    stock = Block(order, norm, activation, ending, axes, 2, prepend, bias, **geometry).train(
        training
    )
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    x = torch.randn(batch, *[5] * axes, 8).movedim(-1, 1)
    x = x if last else x.contiguous()
    stock, x = (stock.double(), x.double()) if exact else (stock, x)
    ours = dk.fuse(copy.deepcopy(stock), memory_efficient=efficient)
    assert_near(dk.freeze(ours)(x), copy.deepcopy(stock).eval()(x).detach())
    assert is_fused(ours, x)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    found, expected = map(state_after_step, (ours, stock), inputs)
    assert_near((found, inputs[0].grad), (expected, inputs[1].grad))
    # PyTorch has no channels-last format for one axis, though a sum follows its first term.
    assert found[0].stride() == (expected[0] if axes > 1 else expected[0].contiguous()).stride()


def assert_near(*results):
    """In float32, half the digits: enough to tell another function. The rule above judges rounding.

    A bias before a norm has a gradient of zero, so all is measured against the largest.
    """
    found, expected = map(torch.utils._pytree.tree_leaves, results)
    least = max(float(each.double().norm()) for each in expected) / 10
    for ours, stock in zip(found, expected, strict=True):
        error = (ours.double() - stock.double()).norm() / stock.double().norm().clamp_min(least)
        exact = stock.dtype == torch.float64
        assert error < (accuracy.FLOAT64_TOLERANCE if exact else torch.finfo().eps ** 0.5)


@pytest.mark.parametrize("order", ["CAD", "CNDA", "NAPDNAC"])
def test_dropout_anywhere_has_the_gradient_of_the_mask_that_it_drew(order):
    block, x = dk.fuse(Block(order, activation=leaky, bias=True).double()), torch.randn(2, 8, 3, 3)

    def seeded(x, *_):
        torch.manual_seed(0)
        return block(x)

    biases = [p for name, p in block.named_parameters() if name.endswith("bias")]
    assert is_fused(block, x := x.double().requires_grad_()) and not torch.equal(block(x), block(x))
    assert torch.autograd.gradcheck(seeded, (x, *biases), fast_mode=True)


@pytest.mark.parametrize(
    ("norm", "shape", "efficient", "fused"),
    [
        ("instance", (3, 8, 5, 5), False, True),
        ("instance", (4, 8, 5, 5), False, False),
        ("group", (1, 8, 5, 5), False, False),
        ("group", (4, 8, 5, 5), True, True),
        ("group", (4, 8, 128, 256), False, True),
    ],
)
def test_a_card_takes_images_one_by_one_only_where_that_pays(norm, shape, efficient, fused):
    block, x = dk.fuse(Block(norm=norm), memory_efficient=efficient), torch.empty(shape)
    stage = Matcher(x).block(block._layers(), []).stage
    assert (why_not_per_image(stage, Signature.of(x), on_cpu=False) == "") == fused


@pytest.mark.parametrize("variant", VARIANTS)
def test_autocast_gives_stocks_dtype(variant):
    x = torch.randn(2, 8, 5, 5)
    with torch.autocast("cpu"):
        found, expected = (model(x) for model in pair(VARIANTS[variant]))
    assert found.dtype == expected.dtype


@pytest.mark.parametrize("variant", VARIANTS)
def test_second_derivatives_and_compile(variant):
    ours, stock = (model.double() for model in pair(VARIANTS[variant]))
    x, results = torch.randn(2, 8, 5, 5).double().requires_grad_(), []
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(ours), fullgraph=True, backend="aot_eager")
    for model in (ours, stock):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    assert_same(*results)
    assert_same(
        *[
            torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
            for model in (compiled, stock)
        ]
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_activations_are_linear_in_depth_and_two_fifths_of_stocks(variant):
    def saved(model):
        return sum(dk.profile_memory(model, torch.randn(4, 8, 16, 16)).saved_by_module.values())

    six, twelve = (dk.fuse(VARIANTS[variant](layers=layers)) for layers in (6, 12))
    assert saved(twelve) <= 2 * saved(six)
    assert saved(twelve) <= 0.4 * saved(VARIANTS[variant](layers=12))
