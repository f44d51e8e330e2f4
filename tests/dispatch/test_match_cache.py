"""Whatever changes between two calls is seen, however late in the model it lies."""

import copy
import weakref

import pytest
import torch
from torch import nn

import dense_kernels as dk
from dense_kernels.dispatch import dispatcher, sync_batch_norm
from dense_kernels.kernels import native
from dense_kernels.plan import passes
from dense_kernels.schedule import exchange
from tests.support import assert_same, images, twins


def layer(model):
    return model.features.denseblock2.denselayer2


def _swap_data(model):
    weight = layer(model).conv2.weight
    weight.data = weight.data.transpose(2, 3)


def _narrow_kernel(model):
    conv = layer(model).conv2
    conv.weight.data, conv.padding = conv.weight.data[:, :, :1].clone(), (0, 1)


EDITS = {
    "eps": lambda m: setattr(layer(m).norm2, "eps", 0.5),
    "training": lambda m: m.features.norm5.train(),
    "hook": lambda m: layer(m).relu2.register_forward_hook(lambda _, args, y: y * 2),
    "hook between stages": lambda m: m.features.transition1.register_forward_hook(
        lambda _, args, y: y * 2
    ),
    "forward": lambda m: setattr(m.features.transition1.relu, "forward", torch.tanh),
    "class": lambda m: setattr(layer(m).relu1, "__class__", nn.Tanh),
    "child": lambda m: setattr(m.features.transition1, "pool", nn.MaxPool2d(2)),
    "parameter": lambda m: setattr(
        layer(m).norm1, "bias", nn.Parameter(layer(m).norm1.bias.detach() + 1)
    ),
    "last step": lambda m: m.features.add_module("extra", nn.Tanh()),
    "dilation": lambda m: vars(layer(m).conv2).update(dilation=(2, 2), padding=(2, 2)),
    "strides": _swap_data,
    "shape": _narrow_kernel,
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edit_after_several_calls_is_seen(edit):
    ours, stock = (model.eval() for model in twins())
    x = images()
    before = [ours(x) for _ in range(3)][-1]
    for model in (ours, stock):
        EDITS[edit](model)
    fresh = copy.deepcopy(ours)
    assert torch.equal(found := ours(x), fresh(x)) and not torch.equal(found, before)
    assert_same(ours.double()(x.double()), stock.double()(x.double()))


@pytest.mark.parametrize("library", [True, False])
def test_an_unchanged_model_is_read_once_if_the_library_is_there(library, monkeypatch):
    model, x, readings, read = twins()[0].double(), images().double(), [], dispatcher._read_run
    monkeypatch.setattr(dispatcher, "_read_run", lambda *args: readings.append(1) or read(*args))
    if not library:
        monkeypatch.setattr(native, "library", lambda _: native.Library(None, "not built"))
    assert torch.equal(model(x), model(x))
    assert len(readings) == (1 if library else 2)


def test_a_stems_input_is_freed_before_the_blocks_run(monkeypatch):
    model, outputs, alive, infer = twins()[0].eval(), [], [], passes.infer
    model.features.conv0.register_forward_hook(lambda _, args, y: outputs.append(weakref.ref(y)))
    monkeypatch.setattr(
        passes, "infer", lambda *args: alive.append(outputs[0]() is not None) or infer(*args)
    )
    with torch.no_grad():
        model(images())
    assert alive == [True, False]


@torch.no_grad()
def test_a_list_that_is_edited_in_place_is_seen():
    ours, stock = (model.double().eval() for model in twins())
    x = images().double()
    for model in (ours, stock):
        model.features.transition1.pool.stride = [2, 2]
        model.features.transition1.pool.kernel_size = [2, 2]
    before = [ours(x) for _ in range(3)][-1]
    for model in (ours, stock):
        model.features.transition1.pool.kernel_size[0] = 1
    assert not torch.equal(ours(x), before)
    assert_same(ours(x), stock(x))


def test_a_process_group_that_appears_between_calls_is_seen(monkeypatch):
    block, x = nn.SyncBatchNorm.convert_sync_batchnorm(dk.DenseBlock(1, 3, 2, 4)), images()
    for _ in range(3):
        block(x)
    group, exchanges = object(), []
    monkeypatch.setattr(sync_batch_norm, "group_of", lambda _: group)
    monkeypatch.setattr(
        exchange,
        "merged_moments",
        lambda local, pixels, *_: exchanges.append(1) or (local, torch.tensor(pixels)),
    )
    block(x)
    assert len(exchanges) == 2


@pytest.mark.parametrize("kind", ["built", "converted"])
def test_no_cache_keeps_replaced_weights_alive(kind):
    model = twins(kind)[0]
    for training in (True, False) * 3:
        with torch.set_grad_enabled(training):
            model.train(training)(images())
    tensors = [weakref.ref(tensor) for tensor in (*model.parameters(), *model.buffers())]
    model.to("meta")
    assert not any(tensor() is not None for tensor in tensors)


@pytest.mark.parametrize("training", [False, True])
def test_other_sizes_and_layouts_need_no_new_reading(training, monkeypatch):
    model, readings, read = twins(drop_rate=0.2)[0].train(training), [], dispatcher._read_run
    monkeypatch.setattr(dispatcher, "_read_run", lambda *args: readings.append(1) or read(*args))
    for shape in ((2, 3, 20, 24), (3, 3, 31, 18), (2, 40, 22, 3)):
        x, results = torch.randn(shape).movedim(shape.index(3, 1), 1), []
        for each in (copy.deepcopy(model), model):
            torch.manual_seed(0)
            results.append((each(x), each.state_dict()))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(readings) == 3 + 1
    with pytest.raises(dk.InputError, match="too small"):
        model(torch.randn(2, 3, 2, 2))
