"""Tools under which every block stays fused: a `SlowPathWarning` is an error in this suite."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from pytorch_grad_cam import AblationCAM, GradCAM
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import dense_kernels as dk
from dense_kernels.kernels import library
from tests.support import ROOT, images, is_fused, python, state_after_step, twins


def norms(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**4, False), (2.0**30, True)])
def test_grad_scaler_sees_an_overflow(kind, scale, overflows):
    model = twins(kind)[0]
    model.classifier = nn.Identity()  # so that the overflow happens inside the blocks
    optimiser, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale)
    before = model.features.conv0.weight.clone()
    with torch.autocast("cpu", torch.float16):
        loss = model(images()).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert (
        (scaler.get_scale() < scale)
        == overflows
        == torch.equal(model.features.conv0.weight, before)
    )


def test_gradient_accumulation_and_several_forwards_before_one_backward(same_as_stock):
    def use(model, x):
        (model(x).square().sum() + model(x[:2] + 1).sum() + model(x * 2).sum()).backward()
        return state_after_step(model, x)

    same_as_stock(use)


def test_frozen_layers_get_no_gradient_and_cost_no_backward(same_as_stock, monkeypatch):
    calls, original = [], library.LibraryKernels.conv_backward
    monkeypatch.setattr(
        library.LibraryKernels,
        "conv_backward",
        lambda *args: calls.append(args[-1] is not None) or original(*args),
    )
    dk.plan.cache._programs.clear()

    def use(model, x):
        model.requires_grad_(
            False
        ).features.denseblock2.denselayer2.requires_grad_().conv2.requires_grad_(False)
        return state_after_step(model, x)

    same_as_stock(use)
    assert calls == [False, True]


@pytest.mark.parametrize(
    "edit",
    [
        lambda norm: norm.eval(),
        lambda norm: setattr(norm, "momentum", None),
        lambda norm: setattr(norm, "track_running_stats", False),
        lambda norm: (
            norm.__init__(norm.num_features, track_running_stats=False, dtype=norm.weight.dtype)
            or norm.eval()
        ),
        lambda norm: norm.__init__(norm.num_features, affine=False, dtype=norm.weight.dtype),
    ],
    ids=["eval", "cumulative", "untracked", "no statistics", "not affine"],
)
def test_batch_norm_options(same_as_stock, edit):
    def use(model, x):
        for norm in norms(model)[::3]:
            edit(norm)
        return state_after_step(model, x)

    same_as_stock(use)


def test_detection_backbones_with_frozen_batch_norm(same_as_stock):
    def use(model, x):
        for parent in list(model.modules()):
            for name, norm in parent.named_children():
                if isinstance(norm, nn.BatchNorm2d):
                    setattr(
                        parent,
                        name,
                        torchvision.ops.FrozenBatchNorm2d(norm.num_features).to(x.dtype),
                    )
                    getattr(parent, name).load_state_dict(norm.state_dict())
        body = torchvision.models._utils.IntermediateLayerGetter(
            model.features, {"denseblock1": "a", "denseblock2": "b"}
        )
        found = body(x)
        sum(y.square().mean() for y in found.values()).backward()
        return dict(found), gradients(model)

    same_as_stock(use)


def test_inference_mode(same_as_stock):
    def use(model, x):
        with torch.inference_mode():
            outputs = [model.train(training)(x) for training in (True, False) for _ in range(3)]
        return outputs, state_after_step(model.train(), x)

    same_as_stock(use)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: checkpoint(model.features, x, use_reentrant=False),
        lambda model, x: checkpoint(model.features, x, use_reentrant=True),
        lambda model, x: checkpoint_sequential(model.features, 2, x, use_reentrant=False),
    ],
    ids=["non-reentrant", "reentrant", "sequential"],
)
def test_checkpointing(same_as_stock, run):
    def use(model, x):
        run(model, x.requires_grad_()).square().mean().backward()
        return x.grad, gradients(model), dict(model.named_buffers())

    same_as_stock(use)


def test_save_on_cpu(same_as_stock):
    def use(model, x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().mT.contiguous().mT if t.dim() == 2 else t.detach().clone(),
            lambda t: t,
        ):
            first = model(x).sum()
        with torch.autograd.graph.save_on_cpu():
            (first + model(x).square().sum()).backward()
        return gradients(model)

    same_as_stock(use)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("built", "train"), ("converted", "train"), ("built", "efficient"), ("built", "inference")],
)
def test_compile_with_fullgraph_and_dynamic_batches(kind, mode):
    torch.compiler.reset()
    model, targets = twins(kind, memory_efficient=mode == "efficient")[0], []
    model.train(mode != "inference").requires_grad_(mode != "inference")
    eager = copy.deepcopy(model)

    def backend(graph, inputs):
        targets.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, counts = torch.compile(model, fullgraph=True, dynamic=True, backend=backend), set()
    for batch in (4, 6, 7):
        x = images(batch)
        found, expected = compiled(x), eager(x)
        torch.testing.assert_close(found, expected)
        if mode != "inference":
            (found.square().sum() + expected.square().sum()).backward()
        counts.add(len(targets))
    torch.testing.assert_close(
        (gradients(model), model.state_dict()), (gradients(eager), eager.state_dict())
    )
    assert len(counts) == 1 and targets[0].count("dense_kernels.stage") == 3


def test_compile_with_inductor_and_autocast():
    torch.compiler.reset()
    model, x = twins(memory_efficient=True)[0].features[1:], torch.randn(3, 16, 10, 12)
    eager, compiled = copy.deepcopy(model), torch.compile(model[:-1], fullgraph=True)
    for run in (compiled, eager[:-1]):
        with torch.autocast("cpu"):
            y = run(x)
        y.backward(torch.ones_like(y))
    torch.testing.assert_close(
        (gradients(model), model.state_dict()), (gradients(eager), eager.state_dict())
    )


def test_opcheck_passes_on_each_operator(monkeypatch):
    calls = []
    for name in ("stage", "stage_forward", "stage_backward"):
        operator = getattr(torch.ops.dense_kernels, name)
        monkeypatch.setattr(
            torch.ops.dense_kernels,
            name,
            lambda *args, op=operator: calls.append((op.default, args)) or op(*args),
        )
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        twins(block_config=(1, 1), drop_rate=0.1)[0](images()).sum().backward()
    monkeypatch.undo()
    assert len(calls) == 9
    for operator, args in calls:
        differentiable = "ward" not in str(operator)
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, d=differentiable: t.detach().requires_grad_(d and t.requires_grad),
            args,
        )
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_ddp_fsdp2_and_sync_batch_norm_with_uneven_batches():
    done = python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "tests.compatibility.two_processes",
        PYTHONPATH=str(ROOT),
    )
    assert done.stdout.count("agreed") == 2


@pytest.mark.parametrize(
    "target", ["features", "features.denseblock2", "features.transition1", "features.norm5"]
)
def test_hooks_on_a_block_a_transition_norm5_or_features(same_as_stock, target):
    def use(model, x):
        seen = []
        module = model.get_submodule(target)
        module.register_forward_pre_hook(lambda _, args: (args[0] * 1.5,))
        module.register_forward_hook(lambda _, args, y: seen.append(y.clone()) or y + 0.1)
        if (
            "block" in target or "transition" in target
        ):  # stock's in-place ReLU forbids it on the others
            module.register_full_backward_hook(lambda _, dx, dy: seen.append(dy[0]))
        result = state_after_step(model, x.requires_grad_())
        return result, list(seen)

    assert is_fused(same_as_stock(use), images())


@pytest.mark.parametrize("cam", [GradCAM, AblationCAM])
@pytest.mark.parametrize("target", ["features", "features.norm5", "features.denseblock2"])
def test_grad_cam(same_as_stock, cam, target):
    def use(model, x):
        maps = cam(model, [model.get_submodule(target)])
        assert isinstance(model.features.denseblock1, dk.dispatch.descriptions.Dense) == is_fused(
            model, x
        )
        return torch.tensor(maps(x[:1], None))

    same_as_stock(use, float64=False)


def test_copies_pickles_and_averages(same_as_stock):
    def use(model, x):
        file = io.BytesIO()
        torch.save(model, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        average = swa_utils.AveragedModel(loaded, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        for _ in range(2):
            average.update_parameters(model)
            model.features.denseblock1.denselayer1.conv1.weight.data.add_(0.1)
        swa_utils.update_bn([x, x + 1], average)
        assert is_fused(average, x) == is_fused(model, x)
        return state_after_step(average, x)

    same_as_stock(use)


def test_moving_between_dtypes_and_meta_construction(kind):
    trained, x = twins(kind)[0].eval(), images()
    with torch.device("meta"):
        model = twins(kind)[0]
        assert model(images()).shape == (3, 5)
    model.to_empty(device="cpu").load_state_dict(trained.state_dict())
    expected = trained(x)
    assert torch.equal(model.eval()(x), expected)
    torch.testing.assert_close(model.double()(x.double()).float(), expected)
    assert torch.equal(model.float()(x), expected) and is_fused(model.bfloat16(), x.bfloat16())


def test_calls_from_several_threads(kind):
    model, inputs = twins(kind)[0].eval(), [images(2 + n % 2) for n in range(40)]

    def run(x):
        return torch.autograd.grad(
            model(x).square().sum(), model.features.denseblock1.denselayer1.conv1.weight
        )

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, inputs)), list(map(run, inputs)))


@pytest.mark.parametrize(
    "surgery",
    [
        lambda m: setattr(m.features, "conv0", nn.Conv2d(3, 16, 5, 2)),
        lambda m: setattr(m, "classifier", nn.Linear(32, 2)),
        lambda m: setattr(m.features.transition1, "pool", nn.MaxPool2d(2)),
        lambda m: setattr(m.features.transition1, "pool", nn.AvgPool2d((1, 2))),
        lambda m: setattr(m.features.transition1, "pool", nn.AvgPool2d(3, 2, 1)),
        lambda m: setattr(m.features.transition1.pool, "ceil_mode", True),
        lambda m: delattr(m.features.transition1, "pool"),
        lambda m: setattr(m.features, "pool0", nn.Identity()),
        lambda m: setattr(m, "features", nn.Sequential(*m.features.children())),
        lambda m: nn.SyncBatchNorm.convert_sync_batchnorm(m).eval(),
    ],
    ids=[
        "conv0",
        "classifier",
        "max",
        "anisotropic",
        "overlapping",
        "ceil",
        "no pool",
        "no pool0",
        "new parent",
        "sync",
    ],
)
def test_surgery_around_the_blocks(same_as_stock, surgery):
    def use(model, x):
        surgery(model)
        return state_after_step(model.to(x.dtype), x)

    assert is_fused(same_as_stock(use), images())


def test_second_derivatives(same_as_stock):
    def use(model, x):
        (slope,) = torch.autograd.grad(
            model(x.requires_grad_()).square().sum(), x, create_graph=True
        )
        slope.square().sum().backward()
        return x.grad, gradients(model), dict(model.named_buffers())

    same_as_stock(use)


def test_hessian_vector_products_and_batched_gradients(same_as_stock):
    def use(model, x):
        parameters, y = list(model.parameters()), model(x)
        batched = torch.autograd.grad(
            y,
            parameters,
            torch.randn(2, *y.shape, dtype=y.dtype),
            retain_graph=True,
            is_grads_batched=True,
        )
        first = torch.autograd.grad(y.square().mean(), parameters, create_graph=True)
        return batched, torch.autograd.grad(sum(g.square().mean() for g in first), parameters)

    same_as_stock(use)
