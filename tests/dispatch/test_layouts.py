"""Results have stock's strides, and tensors are read by their value and not by their memory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dense_kernels as dk
from dense_kernels.tools import accuracy
from tests.support import assert_same, images, twins

pytestmark = pytest.mark.filterwarnings("ignore::dense_kernels.SlowPathWarning")


@st.composite
def inputs(draw, channels, axes, sizes, dtype):
    """Any order of the axes in memory, with gaps, and with any stride on an axis of one."""
    shape = [draw(st.sampled_from([1, 2])), channels, *[draw(sizes) for _ in range(axes)]]
    usual = [list(range(axes + 2)), [0, *range(2, axes + 2), 1]]
    order = draw(st.sampled_from(usual) | st.permutations(usual[0]))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 2]))
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    if shape[0] == 1:
        strides[0] = draw(st.sampled_from([strides[0], channels, 1]))
    return torch.randn(step, dtype=dtype).as_strided(shape, strides)


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


PARTS = {
    "block": lambda c, axes: dk.DenseBlock(2, c, 2, 3, spatial_dims=axes),
    "basic block": lambda c, axes: dk.DenseBlock(2, c, 2, 1, bottleneck=False, spatial_dims=axes),
    "transition": lambda c, axes: dk.Transition(c, 4, spatial_dims=axes),
    "unit": lambda c, axes: dk.BNReLUConv(c, 4, 3, spatial_dims=axes),
    "features": lambda c, axes: (
        dk.DenseNet(4, (1, 1), 8, in_channels=c, spatial_dims=axes).features
    ),
}


@settings(max_examples=300)
@given(
    st.data(),
    st.sampled_from(list(PARTS)),
    st.sampled_from([1, 3]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_outputs_have_stocks_strides_and_gradients_their_parameters(
    data, part, channels, axes, last, create_graph
):
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))  # libraries differ by it
    ours = PARTS[part](channels, axes).to(dtype).eval()
    if last and axes > 1:
        ours.to(memory_format=torch.channels_last if axes == 2 else torch.channels_last_3d)
    sizes = {"features": [8, 16], "transition": [2, 4]}.get(part, [1, 3])
    x = data.draw(inputs(channels, axes, st.sampled_from(sizes), dtype)).requires_grad_(
        data.draw(st.booleans())
    )
    y, expected = ours(x), accuracy.as_stock(ours)(x)
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)
    assert y.stride() == expected.stride()
    parameters = list(ours.parameters())
    gradients = torch.autograd.grad(y.square().sum(), parameters, create_graph=create_graph)
    assert list(map(strides, gradients)) == list(map(strides, parameters))


def negated(tensor):
    return torch._neg_view(-tensor)


def zero(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)


@pytest.mark.parametrize("lazy", [negated, zero])
@pytest.mark.parametrize(
    "place",
    [
        "input",
        "gradient",
        "conv0.weight",
        "norm0.running_mean",
        "denseblock2.denselayer1.norm2.weight",
        "denseblock2.denselayer1.conv2.weight",
    ],
)
def test_a_lazy_tensor_counts_by_its_value(lazy, place):
    x, found = images().double(), []
    for model in twins():
        features = model.features.double().eval()
        for _ in range(3):
            features(x).sum().backward()
        owner, _, name = place.rpartition(".")
        if owner:
            module = features.get_submodule(owner)
            store = module._parameters if name == "weight" else module._buffers
            store[name] = lazy(store[name].detach())
        y = features(lazy(x) if place == "input" else x)
        dy = (lazy if place == "gradient" else torch.clone)(y.detach())
        found.append([y, *torch.autograd.grad(y, features.norm0.weight, dy)])
    assert_same(*found)


class Listening(torch.Tensor):
    heard: list  # the names of the functions that it was given to

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.heard.append(
            getattr(func, "__self__", func).__name__
            if func.__name__ == "__get__"
            else func.__name__
        )
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("kind", ["built", "converted"])
@pytest.mark.parametrize(
    "place", ["input", "features.conv0", "features.denseblock1.denselayer2.conv2", "features.norm5"]
)
def test_a_subclass_is_asked_only_what_stock_asks(kind, place):
    heard, x = [], images()
    for model in twins(kind):
        model.eval()
        if place != "input":
            parameters = model.get_submodule(place)._parameters
            parameters["weight"] = parameters["weight"].detach().as_subclass(Listening)
        Listening.heard = []
        assert type(model(x.as_subclass(Listening) if place == "input" else x)) is Listening
        heard.append(set(Listening.heard))
    assert heard[0] <= heard[1]
