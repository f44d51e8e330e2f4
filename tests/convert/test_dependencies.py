"""A converted `forward` may read state anywhere. A change to it is obeyed, and then fused again."""

import copy
import dataclasses
import enum
import os
import pickle
import time
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import dense_kernels as dk
from dense_kernels.convert.conversion import COMPILES_ATTRIBUTE_LOOPS
from tests.convert import tutorials
from tests.support import assert_same, is_fused, state_after_step

pytestmark = pytest.mark.filterwarnings("ignore::dense_kernels.SlowPathWarning")
NEW_FIRST = False
LOG = []


@dataclasses.dataclass(slots=True)
class Slotted:
    first: bool = False


class Order(enum.Enum):
    OLD = 0
    NEW = 1


def block_asking(question, **members):
    """Each layer puts its new channels first if `question(layer)`."""

    def forward(self, x):
        return torch.cat([self.new(x), x] if question(self) else [x, self.new(x)], 1)

    cls = type("Layer", (tutorials.Layer,), {"forward": forward, **members})
    block = tutorials.block(layer=cls).double()
    for layer in block:
        layer.config, layer.slotted = types.SimpleNamespace(inner={"first": False}), Slotted()
        layer.options, layer.order, layer.ask = [False], Order.OLD, lambda: False
    return block


def closure():
    cell = types.CellType(False)
    first = None
    question = types.FunctionType((lambda _: first).__code__, globals(), closure=(cell,))
    return question, lambda _, __: setattr(cell, "cell_contents", True)


def assign(name, value):
    return lambda layer, _: setattr(layer, name, value)


STATES = {
    "attribute": (lambda self: self.new_first, assign("new_first", True)),
    "new attribute": (lambda self: getattr(self, "first", False), assign("first", True)),
    "computed name": (lambda self: hasattr(self, "fir" + self.order.name), assign("firOLD", 1)),
    "class default": (
        lambda self: self.default,
        lambda layer, _: setattr(type(layer), "default", True),
    ),
    "overridden default": (lambda self: self.default, assign("default", True)),
    "property": (lambda self: self.computed, assign("new_first", True)),
    "method": (
        lambda self: self.method(),
        lambda layer, _: setattr(type(layer), "method", lambda _: True),
    ),
    "function": (lambda self: self.ask(), assign("ask", lambda: True)),
    "list": (lambda self: self.options[0], lambda layer, _: layer.options.insert(0, True)),
    "config": (
        lambda self: self.config.inner["first"],
        lambda layer, _: layer.config.inner.update(first=True),
    ),
    "slots": (
        lambda self: self.slotted.first,
        lambda layer, _: setattr(layer.slotted, "first", True),
    ),
    "enum": (lambda self: self.order is Order.NEW, assign("order", Order.NEW)),
    "global": (lambda _: NEW_FIRST, lambda _, patch: patch.setitem(globals(), "NEW_FIRST", True)),
    "module": (
        lambda _: getattr(tutorials, "FIRST", False),
        lambda _, patch: patch.setattr(tutorials, "FIRST", True, raising=False),
    ),
    "environment": (
        lambda _: "NEW_FIRST" in os.environ,
        lambda _, patch: patch.setenv("NEW_FIRST", "1"),
    ),
    "closure": closure(),
    "a leaf's attribute": (
        lambda self: self.bn1.eps > 0.1,
        lambda layer, _: setattr(layer.bn1, "eps", 0.2),
    ),
    "a leaf's parameter": (
        lambda self: self.bn1.bias is None,
        lambda layer, _: setattr(layer.bn1, "bias", None),
    ),
    "a leaf's class": (
        lambda self: isinstance(self.bn1, nn.SyncBatchNorm),
        lambda layer, _: setattr(layer.bn1, "__class__", nn.SyncBatchNorm),
    ),
    "a flag that is not for checkpoints": (lambda self: self.efficient, assign("efficient", True)),
}
MEMBERS = {
    "default": False,
    "efficient": False,
    "computed": property(lambda self: self.new_first),
    "method": lambda _: False,
}


def pair(question):
    stock = block_asking(question, **MEMBERS)
    ours = dk.fuse(nn.Sequential(copy.deepcopy(stock), nn.Identity()))
    return ours, nn.Sequential(stock, nn.Identity()), torch.randn(2, 8, 4, 4).double()


@pytest.mark.parametrize("state", STATES)
def test_a_change_is_obeyed_and_fused_again(state, monkeypatch):
    question, edit = STATES[state]
    ours, stock, x = pair(question)
    before = [ours(x) for _ in range(3)][-1]
    stock.load_state_dict(ours.state_dict())
    assert is_fused(ours, x)
    for layer in (*ours[0], *stock[0]):
        edit(layer, monkeypatch)
    expected = stock(x)
    assert not torch.equal(expected, before)
    assert_same(ours(x), expected)
    assert_same(state_after_step(ours, x), state_after_step(stock, x))
    assert is_fused(ours, x)


def test_a_change_that_an_inner_block_sees_first_reaches_the_outer_model(monkeypatch):
    ours, stock, x = pair(STATES["global"][0])
    for _ in range(3):
        ours(x)
    monkeypatch.setitem(globals(), "NEW_FIRST", True)
    ours[0](x)
    assert_same(ours(x), stock(x))


@pytest.mark.parametrize(
    "state", ["attribute", "new attribute", "class default", "config", "global"]
)
def test_a_compiled_model_obeys_a_change(state, monkeypatch):
    question, edit = STATES[state]
    ours, stock, x = pair(question)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        ours, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True
    )
    assert_same(compiled(x), stock(x))
    assert ("dense_kernels" in graphs[0]) == (state != "new attribute" or COMPILES_ATTRIBUTE_LOOPS)
    for layer in (*ours[0], *stock[0]):
        edit(layer, monkeypatch)
    assert_same(compiled(x), stock(x))


class Guided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


OUTSIDER = nn.Identity()


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        (lambda _: time.time() < 0, "reads time"),
        (lambda _: print("called"), "reads print"),
        (lambda _: LOG.append(1), "stores something"),
        (lambda self: self.config.inner.update({len(self.config.inner): 0}), "stores something"),
        (lambda self: setattr(self, "seen", True), "stores something"),
        (lambda self: self.bn1.eval() is None, "stores something"),
        (lambda _: torch.is_autocast_enabled("cpu"), "is_autocast_enabled"),
        (lambda _: not torch.backends.cudnn.enabled, "cannot be watched"),
        (lambda _: not torch.is_grad_enabled(), "gradients are enabled"),
        (lambda _: Guided.apply is None, "reads Guided"),
        (lambda _: OUTSIDER is None, "reads OUTSIDER"),
        (torch.no_grad()(lambda _: False), "cannot be watched"),
        (lambda self: bool(self._forward_hooks), "_forward_hooks"),
    ],
)
def test_what_cannot_be_watched_is_left_alone_and_untouched(question, reason, capsys):
    block = block_asking(question)
    with pytest.warns(UserWarning, match="converted nothing"):
        dk.fuse(block)
    assert not LOG and not capsys.readouterr().out
    assert all(layer.config.inner == {"first": False} and layer.bn1.training for layer in block)
    (path,) = dk.explain(block, torch.randn(2, 8, 4, 4).double())
    LOG.clear()
    assert reason in path.reason


def test_a_tool_that_wraps_a_layers_forward_sees_only_real_calls(monkeypatch):
    block, x, seen = dk.fuse(tutorials.block()), torch.randn(2, 8, 4, 4), []
    forward = tutorials.Layer.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            tutorials.Layer, "forward", lambda self, x: seen.append(x) or forward(self, x)
        )
        block(x), block(x)
    assert [tensor.shape[1] for tensor in seen] == [8, 14, 20] * 2 and is_fused(block, x)


def test_a_block_that_stops_qualifying_says_why_and_comes_back():
    def forward(self, x):
        return torch.cat([x, self.conv2(self.act(self.bn2(self.conv1(self.bn1(x).relu()))))], 1)

    layer = type(
        "Layer", (tutorials.Layer,), {"forward": forward, "act": staticmethod(functional.relu)}
    )
    block, x = dk.fuse(tutorials.block(layer=layer)), torch.randn(2, 8, 4, 4)
    block[1].act = functional.softplus
    assert "uses softplus" in dk.explain(block, x)[0].reason
    del block[1].act
    assert is_fused(block, x)
    block.append(layer(26, 6))
    assert is_fused(block, x) and block(x).shape[1] == 32


@pytest.mark.parametrize("owner", ["layer", "norm"])
def test_dropout_follows_the_mode_that_the_forward_asks_for(owner):
    def forward(self, x):
        training = self.training if owner == "layer" else self.bn1.training
        return torch.cat([x, functional.dropout(self.new(x), 1.0, training)], 1)

    stock = tutorials.block(layer=type("Layer", (tutorials.Layer,), {"forward": forward})).double()
    ours, x = dk.fuse(copy.deepcopy(stock)), torch.randn(2, 8, 4, 4).double()
    for name in ("0.bn1", "1", "", "2.bn2"):
        for model in (ours, stock):
            model.train().get_submodule(name).eval()
        assert_same(ours(x), stock(x))
        assert is_fused(ours, x) == (owner == "layer" or name != "0.bn1")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm, self.fc = tutorials.block(), nn.BatchNorm2d(26), nn.Linear(26, 2)

    def forward(self, x):
        return self.fc(
            functional.adaptive_avg_pool2d(self.norm(self.block(x)).relu(), 1).flatten(1)
        )


def test_the_type_of_a_converted_module_builds_the_same_network():
    stock, x = Net().double(), torch.randn(2, 8, 4, 4).double()
    ours = dk.fuse(copy.deepcopy(stock))
    twin = type(ours)().double()
    twin.load_state_dict(stock.state_dict())
    assert type(twin) is not Net
    assert_same(twin(x), stock(x))
    assert_same(ours.block[:2](x), stock.block[:2](x))
    assert is_fused(ours.block[:2], x) and is_fused(dk.fuse(twin), x)


def test_a_model_whose_child_names_its_parent_can_be_copied():
    model, x = dk.fuse(Net()).eval(), torch.randn(2, 8, 4, 4)
    vars(model.block[0])["owner"] = model
    for copied in (copy.deepcopy(model.block[0]), pickle.loads(pickle.dumps(model.block[0]))):
        assert torch.equal(copied.owner(x), model(x)) and is_fused(copied.owner, x)
