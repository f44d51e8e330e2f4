import ctypes
import shutil
import subprocess
from array import array
from pathlib import Path

import pytest
import torch

from dense_kernels.kernels import native
from dense_kernels.kernels.gpu import copies
from dense_kernels.kernels.gpu.backend import TritonKernels
from dense_kernels.kernels.interface import Operation
from dense_kernels.kernels.protocol import Grid
from dense_kernels.kernels.trial import Trial, disagreements
from tests.device import emulated

pytestmark = pytest.mark.skipif(
    not shutil.which("nvcc") or torch.cuda.is_available(),
    reason="needs nvcc, and stands in for a card",
)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    library, source = (
        tmp_path_factory.mktemp("cuda") / "emulator.so",
        Path(__file__).with_name("cuda_on_cpu.cpp"),
    )
    subprocess.run(
        ["nvcc", "-std=c++20", "-O1", "-shared", "-Xcompiler", "-fPIC", source, "-o", library],
        check=True,
    )
    return ctypes.CDLL(str(library)).emulate


def test_nvcc_built_the_library():
    assert native.library("cuda").fault == ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.compiled
def test_the_cuda_copies_equal_the_reference(emulator, dtype, monkeypatch):
    calls = []

    def submit(operation, device, *fields):
        calls.append(operation)
        emulator(ctypes.c_int64(operation), array("q", fields).tobytes())

    monkeypatch.setattr(copies, "fault", lambda _: "")
    monkeypatch.setattr(copies, "run_length", lambda *_: 64)
    monkeypatch.setattr(copies, "submit", submit)
    trial = Trial(Grid(3, (5, 7)), 37, 2, (), offset=3)
    with emulated():
        assert disagreements(TritonKernels, torch.device("cpu"), dtype, trial) == []
    assert calls == [Operation.APPEND, Operation.EXPORT]
