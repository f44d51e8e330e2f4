import threading

import pytest
import torch
from torch.utils.data import DataLoader

import dense_kernels as dk
from dense_kernels.kernels import cpu
from dense_kernels.kernels.protocol import Gradient
from tests.support import images, python, state_after_step, twins


@pytest.mark.parametrize("level", cpu.supported_levels())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_pytorchs_for_every_value(level, dtype, monkeypatch):
    monkeypatch.setenv("DENSE_KERNELS_CPU_LEVEL", level)
    kernels = cpu.CpuKernels(torch.device("cpu"), dtype)
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    wide = every.float()
    midpoints = (wide + wide.flatten().roll(1).view_as(wide)) / 2
    for source, to in ((every, torch.float32), (midpoints, dtype), (wide * 1.003, dtype)):
        source = source.where(~(source.float().abs() < 2**-126), 0)  # denormal floats are flushed
        out = torch.empty(source.shape, dtype=to)
        kernels.settle(Gradient(source), out)
        torch.testing.assert_close(out, source.to(to), rtol=0, atol=0, equal_nan=True)


def test_the_floating_point_mode_is_left_alone():
    state_after_step(twins()[0], images())
    assert (torch.full((1 << 20,), 1e-39) * 2).min() > 0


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
    kernels, x = cpu.CpuKernels(torch.device("cpu"), torch.float32), torch.ones(1 << 19, 64)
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
