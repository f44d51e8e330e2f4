"""What only a card can show."""

import copy

import pytest
import torch

import dense_kernels as dk
from dense_kernels.kernels.gpu import copies
from dense_kernels.tools import accuracy
from dense_kernels.tools.precision import FLOAT64, PRECISIONS
from tests.support import BF16, assert_passes, images, state_after_step, twins

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton", "library"])
def backend(request):
    """cuDNN's own choices are fixed, so that they repeat."""
    with dk.use_backend(request.param), torch.backends.cudnn.flags(True, deterministic=True):
        yield request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_card_has_kernels(dtype):
    assert dk.backend_for("cuda", dtype)[0] in ("triton", "library")
    assert copies.fault(torch.device("cuda", 0)) == ""


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_a_real_stem_and_block_are_accurate_on_the_tiles_that_training_uses(backend, precision):
    """Float32 has TF32 here, as by default. Deeper models are no test: stock's own error nears 1."""
    ours, x = dk.DenseNet(block_config=(3, 1)).features[:6], torch.randn(32, 3, 224, 224)
    stock, chosen = accuracy.as_stock(ours), PRECISIONS[precision]

    def seen(model, precision, last=True):
        return accuracy.by_kind(accuracy.observe(model, x, precision, "cuda", last, False))

    run = (
        seen(stock, FLOAT64),
        seen(ours, chosen),
        [seen(stock, chosen, last) for last in (False, True)],
    )
    findings = accuracy.judge([run])
    assert_passes(findings)
    assert max(finding.allowed for finding in findings) < 1  # which a gradient of zeros would have


def test_steps_repeat_bit_for_bit(backend):
    block, x = dk.DenseBlock(6, 64, 4, 32).cuda(), torch.randn(32, 64, 56, 56, device="cuda")
    with BF16.autocast("cuda"):
        first, *others = (state_after_step(copy.deepcopy(block), x.bfloat16()) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_step_can_be_captured_in_a_cuda_graph(backend):
    block, x = dk.DenseBlock(3, 16, 4, 8).cuda(), torch.randn(4, 16, 9, 9, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        state_after_step(copy.deepcopy(block), x)
    torch.cuda.synchronize()
    plain, graph = copy.deepcopy(block), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = state_after_step(block, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, state_after_step(plain, x), rtol=0, atol=0)


def test_a_frozen_model_can_be_captured_in_a_cuda_graph(backend):
    served, x = dk.freeze(twins()[0].cuda(), torch.bfloat16), images(device="cuda")
    served(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = served(x)
    x.normal_()
    graph.replay()
    assert torch.equal(captured, served(x))


def test_a_step_never_waits_for_the_device(backend):
    model, x = twins()[0].cuda(), images(device="cuda")
    state_after_step(model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [state_after_step(model, x)[0] for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outputs[-1].isfinite().all()


def test_kernels_run_on_the_current_stream(backend):
    block, x = dk.DenseBlock(2, 16, 4, 8).cuda().eval(), torch.randn(4, 16, 9, 9, device="cuda")
    expected = [block(x) for _ in range(3)][-1]
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        found = block(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_model_on_the_second_card_leaves_the_first_alone():
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.max_memory_allocated(0)
    state_after_step(twins()[0].to("cuda:1"), images(device="cuda:1"))
    assert torch.cuda.max_memory_allocated(0) == before
