import copy
import math
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import dense_kernels as dk
from dense_kernels.kernels import cpu
from dense_kernels.kernels.protocol import Gradient, Moments
from dense_kernels.kernels.queue import Queue
from dense_kernels.tools.accuracy import as_stock
from tests.support import images, python, state_after_step, twins


@pytest.mark.parametrize("level", cpu.supported_levels())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_pytorchs_for_every_value(level, dtype, monkeypatch):
    monkeypatch.setenv("DENSE_KERNELS_CPU_LEVEL", level)
    kernels = cpu.CpuKernels(Queue(torch.device("cpu")), dtype)
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    wide = every.float()
    midpoints = (wide + wide.flatten().roll(1).view_as(wide)) / 2
    for source, to in ((every, torch.float32), (midpoints, dtype), (wide * 1.003, dtype)):
        source = source.where(~(source.float().abs() < 2**-126), 0)  # denormal floats are flushed
        out = torch.empty(source.shape, dtype=to)
        kernels.settle(Gradient(source), out)
        torch.testing.assert_close(out, source.to(to), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moments_of_narrow_values_survive_an_outlier_in_the_first_row(dtype):
    x = torch.full((200_000, 16), 100.3).to(dtype)
    x[0] = 0.123
    found = Moments(torch.empty(16), torch.empty(16))
    cpu.CpuKernels(Queue(torch.device("cpu")), dtype).moments(x, found)
    var, mean = torch.var_mean(x.double(), 0, correction=0)
    rtol = torch.finfo(dtype).eps / 8
    torch.testing.assert_close(found, Moments(mean.float(), var.float()), rtol=rtol, atol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_shut_relu_hides_no_nan_or_infinity(value):
    ours, x = dk.BNReLUConv(70, 128, 1).eval(), torch.randn(2, 70, 9, 9)
    upstream = torch.randn(2, 128, 9, 9)
    upstream[1, 5, 4, 4] = value
    with torch.no_grad():
        ours.norm.bias[66] = -100
        ours.conv.weight[9, 66] = value
    found = []
    for model in (ours, as_stock(ours)):
        y = model(x)
        y.backward(upstream)
        found.append((y.isfinite(), model.conv.weight.grad.isfinite()))
    torch.testing.assert_close(*found)
    assert not found[0][0][:, 9].any() and not found[0][1][5].any()


@pytest.mark.parametrize("column", range(8, 12))
def test_a_nan_in_a_wide_image_reaches_only_its_neighbours(column):
    unit = dk.BNReLUConv(16, 4, 3).eval()
    x, upstream = torch.rand(2, 16, 40, 40) + 1, torch.randn(2, 4, 40, 40)
    x[0, 3, 7, column] = upstream[1, 2, 20, column] = math.nan
    for _ in range(2):  # the NaN then meets a plan that has run without it
        unit(x.nan_to_num().requires_grad_())
    y = unit(x.requires_grad_())
    y.backward(upstream)
    assert y.isnan().any(1).sum() == x.grad.isnan().any(1).sum() == 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(4, 600, 14, 14), (3, 300, 40, 40)])
def test_results_do_not_depend_on_which_thread_does_what(dtype, shape, monkeypatch):
    """One thread runs three workers in turn. Three run them at once, and hand work over."""
    block, x = dk.DenseBlock(1, shape[1], 4, 32).to(dtype), torch.randn(shape).to(dtype)
    before = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def step(threads):
        torch.set_num_threads(threads)
        own = x.clone().requires_grad_()
        return state_after_step(copy.deepcopy(block), own), own.grad

    try:
        expected = step(1)
        for _ in range(6):
            torch.testing.assert_close(step(3), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("size", [(80, 96), (24, 24)])  # too few rows to skip zeros, when alone
def test_an_images_result_does_not_depend_on_its_batch(size):
    model, x = dk.DenseNet(32, (2, 2)).features.eval(), torch.randn(5, 3, *size)
    with torch.no_grad():
        assert torch.equal(model(x), torch.cat([model(image[None]) for image in x]))


def test_the_floating_point_mode_is_left_alone_in_threads_that_a_kernel_starts():
    script = """
import torch, dense_kernels as dk
torch.set_num_threads(3)
dk.BNReLUConv(16, 16).eval()(torch.ones(1, 16, 32, 32))
print(bool((torch.full((1 << 20,), 1e-39) * 2).min() > 0))
"""
    assert python("-c", script).stdout.strip() == "True"


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("DENSE_KERNELS_CPU_LEVEL", "sse9")
    with pytest.raises(ValueError, match=r"avx2.*sse9"):
        dk.BNReLUConv(3, 4)(images())


def test_threads_are_pytorchs():
    script = """
import psutil, torch, dense_kernels as dk
block, x = dk.DenseBlock(2, 32, 4, 32), torch.empty(4, 32, 32, 32)
for threads in (1, 5):
    torch.set_num_threads(threads)
    before = psutil.Process().num_threads()
    with torch.no_grad():
        block.eval()(x)
    print(psutil.Process().num_threads() - before)
"""
    assert python("-c", script).stdout.split() == ["0", "4"]


def test_other_python_threads_run_during_a_kernel():
    kernels, x = cpu.CpuKernels(Queue(torch.device("cpu")), torch.float32), torch.ones(1 << 19, 64)
    out, seen, done = torch.zeros_like(x), [], threading.Event()
    first, last = out[0].numpy(), out[-1].numpy()

    def watch():
        while not done.is_set():
            if first[0] and not last[-1]:
                seen.append(True)

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(20):
        if not seen:
            first[0] = last[-1] = 0
            kernels.settle(Gradient(x), out)
    done.set()
    watcher.join()
    assert seen


def test_a_forked_worker_can_run_a_model():
    model, x = twins()[0].eval().requires_grad_(False), images()
    expected = model(x)
    loader = DataLoader(
        [x],
        batch_size=None,
        num_workers=1,
        collate_fn=model,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(next(iter(loader)), expected)
