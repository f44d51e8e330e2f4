"""Tools that look inside a block, which then runs module by module."""

import copy
import io
import warnings

import captum.attr
import onnxruntime
import peft
import pytest
import torch
import torchinfo
from pytorch_grad_cam import FullGrad, GuidedBackpropReLUModel
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import dense_kernels as dk
from tests.support import assert_same, images, is_fused, python, state_after_step, twins

pytestmark = pytest.mark.filterwarnings("ignore::dense_kernels.SlowPathWarning")


def layer(model):
    return model.features.denseblock1.denselayer2


EDITS = {
    "layer hook": lambda m: layer(m).register_forward_hook(lambda _, args, y: y * 2),
    "conv hook": lambda m: layer(m).conv2.register_forward_hook(lambda _, args, y: y * 2),
    "relu pre-hook": lambda m: layer(m).relu1.register_forward_pre_hook(
        lambda _, args: args[0] - 0.1
    ),
    "backward hook": lambda m: layer(m).conv1.register_full_backward_hook(
        lambda _, dx, dy: (dx[0] * 2,)
    ),
    "patched forward": lambda m: setattr(layer(m).relu2, "forward", torch.tanh),
    "pruning": lambda m: prune.l1_unstructured(layer(m).conv1, "weight", 0.5),
    "spectral norm": lambda m: parametrizations.spectral_norm(layer(m).conv2),
    "group norm": lambda m: setattr(layer(m), "norm2", nn.GroupNorm(2, 32)),
    "another activation": lambda m: layer(m)._modules.update(relu1=nn.Softmax(1)),
    "reflection": lambda m: setattr(layer(m).conv2, "padding_mode", "reflect"),
    "LoRA": lambda m: peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=r".*block1.*conv1", init_lora_weights=False), m
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_inside_a_block_gives_stocks_result_and_unfuses_only_that_block(
    same_as_stock, edit
):
    def use(model, x):
        EDITS[edit](model)
        return state_after_step(model.to(x.dtype), x)

    first, second = dk.explain(same_as_stock(use), images())
    assert not first.fused and first.reason and second.fused


def test_the_slow_path_warns_once_in_training_with_the_cause(kind):
    model = twins(kind)[0]
    handle = EDITS["conv hook"](model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.eval()(images())
        assert not caught
        for _ in range(3):
            model.train()(images())
    (warning,) = caught
    assert warning.category is dk.SlowPathWarning and "Conv2d inside has a hook" in str(
        warning.message
    )
    handle.remove()
    assert is_fused(model, images())


@pytest.mark.parametrize("edit", ["conv hook", "spectral norm"])
def test_memory_efficient_still_saves_memory_and_updates_statistics_once(kind, edit):
    plain, stock = (model.double() for model in twins(kind, block_config=(6, 6, 6)))
    efficient, x = (
        dk.fuse(copy.deepcopy(plain), memory_efficient=True),
        torch.randn(4, 3, 64, 64).double(),
    )
    for model in (plain, efficient, stock):
        torch.manual_seed(0)
        EDITS[edit](model)
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)
    saved = [
        sum(dk.profile_memory(model, x).saved_by_module.values()) for model in (efficient, plain)
    ]
    assert saved[0] < saved[1] / 2
    assert_same(state_after_step(efficient, x), state_after_step(stock, x))


def test_global_hooks(same_as_stock):
    def use(model, x):
        names = []
        with nn.modules.module.register_module_forward_hook(
            lambda module, *_: names.append(type(module).__name__)
        ):
            result = state_after_step(model, x)
        return result, names.count("ReLU"), len(names)

    assert is_fused(same_as_stock(use), images())


@pytest.mark.parametrize("method", ["DeepLift", "GuidedBackprop", "LRP", "IntegratedGradients"])
def test_captum(same_as_stock, kind, method):
    if method == "LRP" and kind.endswith("tier"):
        pytest.skip("LRP has no rule for these modules")

    def use(model, x):
        return getattr(captum.attr, method)(model.eval()).attribute(x.requires_grad_(), target=1)

    assert is_fused(same_as_stock(use), images())


def test_full_grad_and_guided_backprop(same_as_stock):
    def use(model, x):
        with FullGrad(model, []) as cam:
            heat = cam(x[:1], None)
        return torch.tensor(heat), torch.tensor(GuidedBackpropReLUModel(model, "cpu")(x[:1]))

    assert is_fused(same_as_stock(use, float64=False), images())


def test_torchinfo_and_the_flop_counter(same_as_stock):
    def use(model, x):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return torchinfo.summary(
            model, input_data=x, verbose=0
        ).total_mult_adds, counter.get_total_flops()

    assert is_fused(same_as_stock(use), images())


def test_forward_mode_and_torch_func(same_as_stock):
    def use(model, x):
        parameters, tangent = dict(model.eval().named_parameters()), torch.randn_like(x)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.unpack_dual(
                model(torch.autograd.forward_ad.make_dual(x, tangent))
            ).tangent

        def loss(parameters, image):
            return torch.func.functional_call(model, parameters, image[None]).square().sum()

        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        doubled = torch.func.functional_call(
            model, {name: 2 * p for name, p in parameters.items()}, x
        )
        return (
            dual,
            torch.func.jvp(model, (x,), (tangent,)),
            torch.func.jacrev(model)(x[:1]),
            per_sample,
            doubled,
            model(x),
        )

    same_as_stock(use)


def test_fx_feature_extraction_has_stocks_node_names(same_as_stock, kind):
    nodes = [
        "features.denseblock1.denselayer2.cat",
        "features.transition1.relu",
        "adaptive_avg_pool2d",
    ]
    same_as_stock(lambda model, x: create_feature_extractor(model, nodes)(x))
    ours, stock = twins(kind)
    assert get_graph_node_names(ours) == get_graph_node_names(stock)


def test_fx_int8_quantisation(kind):
    def use(model, x):
        prepared = quantize_fx.prepare_fx(model.eval(), get_default_qconfig_mapping(), (x,))
        prepared(x)
        return quantize_fx.convert_fx(prepared)(x)

    ours, stock = (
        use(model, images(generator=torch.Generator().manual_seed(0))) for model in twins(kind)
    )
    assert torch.equal(ours, stock)


def test_export_trace_and_script_load_without_this_package(kind, tmp_path):
    ours, stock = (model.eval() for model in twins(kind))
    x = images()
    ours(x)
    for name, strict in (("loose", False), ("strict", True)):
        torch.export.save(torch.export.export(ours, (x,), strict=strict), tmp_path / f"{name}.pt2")
    torch.jit.trace(ours, x).save(tmp_path / "traced.pt")
    torch.jit.script(ours).save(tmp_path / "scripted.pt")
    torch.save((x, stock(x)), tmp_path / "expected.pt")
    script = """
import sys, torch
sys.modules["dense_kernels"] = None
x, y = torch.load("expected.pt")
exported = [torch.export.load(f"{n}.pt2").module() for n in ("loose", "strict")]
for model in exported + [torch.jit.load(f"{n}.pt") for n in ("traced", "scripted")]:
    torch.testing.assert_close(model(x), y)
"""
    python("-c", script, cwd=tmp_path)
    assert is_fused(ours, x)


@pytest.mark.parametrize(
    "options",
    [
        {"bottleneck": False, "spatial_dims": 1},
        {"spatial_dims": 3, "drop_rate": 0.1, "paper_dropout": True},
    ],
)
def test_every_variant_scripts(options):
    model, x = (
        dk.DenseNet(4, (1, 1), 4, **options).eval(),
        torch.randn(2, 3, *[9] * options["spatial_dims"]),
    )
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runs_in_onnx_runtime(kind, dynamo):
    ours, stock = (model.eval() for model in twins(kind))
    x, file = images(), io.BytesIO()
    program = torch.onnx.export(
        ours, (x,), None if dynamo else file, input_names=["x"], dynamo=dynamo
    )
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString() if dynamo else file.getvalue()
    )
    torch.testing.assert_close(torch.tensor(session.run(None, {"x": x.numpy()})[0]), stock(x))
