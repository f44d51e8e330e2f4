import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    from benchmarks import interpreter

    interpreter.install()

import dense_kernels as dk

if "PYTEST_XDIST_WORKER" in os.environ:  # workers already fill the cores
    torch.set_num_threads(1)
if importlib.util.find_spec("hypothesis"):  # the GPU tests also run where it is not installed
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # cuDNN uses TF32 for only some small shapes, which makes it no yardstick.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["reference", "cpu", "triton"])
def device(request):
    """Forces each backend in turn, and gives the device on which it runs."""
    with dk.use_backend(request.param):
        yield "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"
