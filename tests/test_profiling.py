import copy
import gc
import weakref

import psutil
import pytest
import torch
from torch import nn

import dense_kernels as dk
from dense_kernels.kernels import cpu
from tests.support import BF16, FP32, images, per_extra_image, state_after_step, twins


@pytest.mark.parametrize(
    ("precision", "efficient", "megabytes"),
    [(FP32, False, 31), (BF16, False, 16), (FP32, True, 16), (BF16, True, 8)],
)
def test_densenet121_memory_per_extra_image(precision, efficient, megabytes):
    assert (
        per_extra_image(dk.densenet121(memory_efficient=efficient), (3, 224, 224), precision)
        <= megabytes * 1e6
    )


@pytest.mark.parametrize("device", ["reference", "cpu", "library"], indirect=True)
@pytest.mark.parametrize("efficient", [False, True])
def test_memory_is_linear_in_depth(device, efficient):
    shallow, deep = (
        per_extra_image(dk.DenseBlock(layers, 64, 4, 8, 0, efficient), (64, 24, 24))
        for layers in (24, 96)
    )
    assert deep <= 4.2 * shallow


def test_the_profile_of_a_model_whose_memory_is_known():
    model, x = (
        nn.Sequential(
            nn.Linear(100, 300, bias=False), nn.Sigmoid(), nn.Linear(300, 10, bias=False)
        ),
        torch.randn(1000, 100),
    )
    profile, hidden = dk.profile_memory(model, x), 4 * 1000 * 300
    assert profile.saved_by_module == {"1": hidden}  # the second Linear saves the same storage
    assert (profile.peak.parameters, profile.peak.input, profile.peak.saved_activations) == (
        4 * 33000,
        4 * 100_000,
        hidden,
    )
    assert profile.timeline[-1].gradients == 4 * 33000
    # The sigmoid's output, its gradient, the gradient of its input, and the last weight's gradient.
    assert profile.peak_bytes == pytest.approx(
        4 * 33000 + 4 * 100_000 + 3 * hidden + 4 * 3000, abs=64
    )


def test_profiling_leaves_the_model_as_it_was_and_fused():
    model, x = twins(drop_rate=0.2)[0].eval(), images()
    model.features.norm0.train()
    model.classifier.bias.grad = gradient = torch.ones(5)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    profile = dk.profile_memory(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [name for name, module in model.named_modules() if module.training] == ["features.norm0"]
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert "features.denseblock1 + features.transition1" in profile.saved_by_module


def test_memory_is_flat_over_a_thousand_steps_of_changing_shape():
    block = dk.DenseBlock(2, 8, 2, 4)

    def resident_after(steps):
        for step in range(steps):
            block(torch.randn(2 + step % 3, 8, 2 + step % 17, 2 + step % 7)).sum().backward()
        gc.collect()
        return psutil.Process().memory_info().rss, sum(
            type(each) is torch.Tensor for each in gc.get_objects()
        )

    (before, tensors_before), (after, tensors_after) = resident_after(1000), resident_after(1000)
    assert tensors_after == tensors_before and after - before < 8e6


@pytest.mark.parametrize("kind", ["built", "converted", "block"])
def test_a_deleted_model_is_freed_at_once(kind):
    model = dk.DenseBlock(2, 3, 2, 4) if kind == "block" else twins(kind)[0]
    for _ in range(3):
        state_after_step(model, images())
    for _ in range(3):
        torch.no_grad()(model.eval())(images())
    gc.collect()
    weight = weakref.ref(next(model.parameters()))
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("calls", [0, 2, 4])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_the_step_after_an_interruption_works(error, calls, earlier_steps, monkeypatch):
    model, x, countdown = twins()[0].eval(), images(), iter(range(calls, -1, -1))
    expected = state_after_step(copy.deepcopy(model), x)
    dk.plan.cache._programs.clear()
    for _ in range(earlier_steps):
        state_after_step(copy.deepcopy(model), x)
    run = cpu._library().dk_run

    def failing(*arguments):
        if next(countdown, None) == 0:
            raise error
        return run(*arguments)

    monkeypatch.setattr(cpu._library(), "dk_run", failing)
    with pytest.raises(error):
        state_after_step(model, x)
    for _ in range(2):
        model.zero_grad()
        torch.testing.assert_close(state_after_step(model, x), expected, rtol=0, atol=0)


@torch.no_grad()
def test_pytorchs_profiler_sees_a_pass_from_a_kept_program():
    model, x = twins()[0].eval(), images()
    for _ in range(3):
        model(x)
    with torch.profiler.profile() as profile:
        model(x)
    assert [event.name for event in profile.events()].count("dense_kernels::pass") == 1


def test_profiling_memory_inside_a_profiler_is_refused_and_leaves_it_running():
    with torch.profiler.profile() as profile:
        torch.ones(1).cos()
        with pytest.raises(RuntimeError, match="inside another profiler"):
            dk.profile_memory(twins()[0], images())
        torch.ones(1).sin()
    assert {"aten::cos", "aten::sin"} <= {event.name for event in profile.events()}
