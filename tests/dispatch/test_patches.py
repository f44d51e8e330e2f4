"""Whatever a stock call passes through may be replaced, at any time, and is then obeyed."""

import contextlib
import random
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import dense_kernels as dk
from dense_kernels.dispatch import patches
from dense_kernels.dispatch.stock_modules import ACTIVATIONS
from tests.support import assert_same, images, is_fused, python, state_after_step, twins

pytestmark = pytest.mark.filterwarnings("ignore::dense_kernels.SlowPathWarning")
KINDS = ["built", "converted"]


def bent(function):
    """The function, with another result wherever that is an image."""

    def call(*args, **kwargs):
        y = function(*args, **kwargs)
        return y * 0.9 + 0.05 if isinstance(y, torch.Tensor) and y.dim() == 4 else y

    return call


def patched(owner, name):
    return mock.patch.object(owner, name, bent(getattr(owner, name)))


PLACES = [
    (nn.BatchNorm2d, "forward"), (nn.modules.batchnorm._BatchNorm, "forward"),
    (nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward"), (nn.ReLU, "forward"),
    (nn.ReLU, "__call__"), (nn.Module, "_call_impl"), (nn.AvgPool2d, "forward"),
    (nn.MaxPool2d, "forward"), (nn.Sequential, "forward"), (functional, "relu"),
    (functional, "batch_norm"), (functional, "conv2d"), (functional, "avg_pool2d"),
    (functional, "max_pool2d"), (functional, "adaptive_avg_pool2d"), (torch, "relu_"),
    (torch, "batch_norm"), (torch, "max_pool2d"), (torch, "cat"),
]  # fmt: skip


def warm(kind):
    ours, stock = (model.double().eval() for model in twins(kind))
    x = images().double()
    for _ in range(3):
        ours(x)
    return ours, stock, x


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_a_patch_is_obeyed_and_the_model_is_fused_again_after_it(kind, owner, name):
    ours, stock, x = warm(kind)
    before = stock(x)
    with patched(owner, name):
        expected = stock(x)
        assert not torch.equal(expected, before)
        assert_same(ours(x), expected)
    assert_same(ours(x), before)
    assert is_fused(ours, x)


@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_a_patch_from_before_the_conversion_is_obeyed(owner, name):
    with patched(owner, name):
        ours, stock, x = warm("converted")
        assert_same(ours(x), stock(x))
    assert_same(ours(x), stock(x))


def test_a_patch_from_before_the_import_is_obeyed():
    program = """
import functools, torch, torchvision
relu = torch.nn.ReLU.forward
torch.nn.ReLU.forward = functools.wraps(relu)(lambda self, x: relu(self, x) * 2)
import dense_kernels as dk
stock = torchvision.models.DenseNet(8, (2, 2), 16).eval()
ours, x = dk.DenseNet(8, (2, 2), 16).eval(), torch.randn(2, 3, 20, 20)
ours.load_state_dict(stock.state_dict())
torch.testing.assert_close(ours(x), stock(x))
print(dk.explain(ours, x))
"""
    assert "patched ReLU.forward" in python("-c", program).stdout


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_model_obeys_an_earlier_patch(kind):
    ours, stock, x = warm(kind)
    torch.compiler.reset()
    with patched(nn.BatchNorm2d, "forward"):
        assert_same(torch.compile(ours, backend="eager", fullgraph=True)(x), stock(x))


@pytest.mark.parametrize(
    "module",
    [
        nn.BatchNorm2d(2), nn.BatchNorm2d(2).eval(), nn.Conv2d(2, 2, 1), nn.ReLU(), nn.ReLU(True),
        nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Dropout(), nn.Dropout2d(),
        nn.Dropout(inplace=True), nn.Flatten(), nn.Identity(), nn.Sequential(nn.Identity()),
        *[cls() for cls in ACTIVATIONS], nn.LeakyReLU(0.1, True), nn.ELU(1, True), nn.SiLU(True),
        nn.Mish(True), nn.Hardswish(True), nn.SELU(True), nn.ReLU6(True), nn.GroupNorm(1, 2),
        nn.InstanceNorm2d(2),
    ],
    ids=str,
)  # fmt: skip
def test_all_that_a_stock_call_computes_with_is_watched(module):
    """The reference is a profile of the call, so a new release of torch cannot add a way round."""
    methods, operators, x = set(), set(), torch.randn(2, 2, 4, 4)

    def note(frame, event, function):
        if event == "call" and frame.f_locals.get("self") is module:
            methods.add(frame.f_code.co_name.replace("_wrapped_call_impl", "__call__"))
        if event == "c_call" and hasattr(torch.ops.aten, function.__name__):
            operators.add(function.__name__)

    sys.setprofile(note)
    try:
        module(x)
    finally:
        sys.setprofile(None)
    assert "forward" in methods and methods <= {*patches.CALLS, *patches.METHODS}
    watched = {name for _, _, name in patches._functions_of(type(module))}
    assert operators - watched <= {
        "size",
        "dim",
        "len",
        "values",
        "any",
        "all",
        "_get_tracing_state",
    }


def _edits(chance, models):
    """Context managers, each of which makes one change to all the models alike."""
    name, module = chance.choice(list(models[1].named_modules())[1:])
    targets = [model.get_submodule(name) for model in models]

    @contextlib.contextmanager
    def each(change):
        with contextlib.ExitStack() as stack:
            for target in targets:
                stack.enter_context(change(target))
            yield

    yield patched(*chance.choice(PLACES))
    yield each(lambda target: patched(target, "forward"))
    yield each(lambda target: target.register_forward_hook(lambda _, args, y: y * 1.1))
    yield each(lambda target: mock.patch.object(target, "training", not target.training))
    for attribute, value in {"eps": 0.3, "momentum": None, "drop_rate": 1.0}.items():
        if hasattr(module, attribute):
            yield each(lambda target, a=attribute, v=value: mock.patch.object(target, a, v))
    if hasattr(module, "relu2"):
        yield each(lambda target: mock.patch.dict(target._modules, relu2=nn.Softplus()))

        @contextlib.contextmanager
        def classes():
            with patched(type(targets[0]), "forward"), contextlib.ExitStack() as stack:
                if type(targets[0]) is not type(module):
                    stack.enter_context(patched(type(module), "forward"))
                yield

        yield classes()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_random_edits_and_patches_between_calls(kind, seed):
    chance, (*models, x) = random.Random(seed), warm(kind)
    for model in models:
        model.train(seed % 2 == 0)
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            if chance.random() < 0.3:
                stack.close()
            else:
                stack.enter_context(chance.choice(list(_edits(chance, models))))
            for _ in range(chance.choice([1, 3])):
                for model in models:
                    model.zero_grad()
                assert_same(*(state_after_step(model, x) for model in models))
    assert is_fused(models[0], x)


def test_explain_names_the_patch():
    ours, _, x = warm("built")
    with patched(functional, "conv2d"):
        assert all("torch.nn.functional.conv2d" in path.reason for path in dk.explain(ours, x))
