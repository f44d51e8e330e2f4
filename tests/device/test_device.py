"""The test device passes right code, and notices each kind of fault that is planted in it."""

import re

import pytest
import torch
import triton.language as tl

from dense_kernels.errors import LaunchError
from dense_kernels.kernels.gpu import convolutions
from dense_kernels.kernels.gpu.backend import TritonKernels
from dense_kernels.kernels.gpu.binaries import Kernel, Pointer
from dense_kernels.kernels.queue import Queue
from dense_kernels.kernels.trial import TRIALS, disagreements
from tests.device import emulated

pytestmark = [pytest.mark.compiled, pytest.mark.emulated]


def run(trial=TRIALS[0]):
    return disagreements(TritonKernels, torch.device("cpu"), torch.bfloat16, trial)


def without(pattern, kernel):
    def edit(ptx):
        if f".entry {kernel}" in ptx:
            ptx, count = re.subn(pattern, "", ptx)
            assert count
        return ptx

    return edit


def test_untouched_code_passes():
    with emulated(edit=lambda ptx: ptx) as device:
        assert run() == []
    assert {"pointwise_forward", "conv_backward"} <= {binary.name for binary in device.executed}


@pytest.mark.parametrize(
    ("pattern", "kernel", "fault"),
    [
        (r"bar\.sync\s+0;", "pointwise_forward", "no barrier since another warp's"),
        (r"cp\.async\.wait_group\s+\d+;", "pointwise_forward", "before its copy was waited for"),
        (r"wgmma\.wait_group\S+\s+\d+;", "pointwise_forward", "before its reader was waited for"),
        (r"\.acq_rel", "pointwise_forward", "a read of what another warp or program writes"),
        (r"(?s)mbarrier\.try_wait.*?waitLoop;", "conv_backward", "before its copy was waited for"),
    ],
    ids=["barrier", "copy's wait", "product's wait", "ticket's order", "bulk copy's wait"],
)
def test_it_notices_what_is_removed(pattern, kernel, fault):
    with emulated(edit=without(pattern, kernel)), pytest.raises(LaunchError, match=fault):
        run()


def test_it_notices_a_false_alignment_promise(monkeypatch):
    monkeypatch.setattr(convolutions, "alignment", lambda *_: 8)
    monkeypatch.setattr("dense_kernels.kernels.gpu.binaries._Example.data_ptr", lambda _: 0)
    with emulated(fresh=True), pytest.raises(RuntimeError, match="misaligned: 16 bytes of global"):
        run(TRIALS[0]._replace(offset=4))


@Kernel
def _fill(out: Pointer, step: tl.int32):
    tl.store(out + tl.program_id(0) * step + tl.arange(0, 32), tl.program_id(0) + 1)


@pytest.mark.parametrize(("step", "fault"), [(33, "out of bounds"), (31, "race: a write")])
def test_it_notices_stray_and_colliding_writes(step, fault):
    out = torch.zeros(64, dtype=torch.int32)
    with emulated():
        _fill(Queue(out.device), 2, out=out, step=32)
        assert out.tolist() == [1] * 32 + [2] * 32
        with pytest.raises(RuntimeError, match=fault):
            _fill(Queue(out.device), 2, out=out, step=step)
