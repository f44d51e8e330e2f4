import contextlib
import importlib.util
import os
import tempfile

import pytest
import torch

import dense_kernels as dk
import dense_kernels.tools
from dense_kernels.kernels import devices, native, verdicts
from tests.support import card

# The tests, and the programs that they start, get the fused kernels whatever a busy machine's race
# would say. Those of the race itself take a folder of their own.
_verdicts = tempfile.TemporaryDirectory()
os.environ["DENSE_KERNELS_CACHE_DIR"] = _verdicts.name
for _dtype in native.DTYPES:
    verdicts.save(devices.describe(torch.device("cpu")).identity(_dtype), ())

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


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(items):
    for item in items:
        if getattr(item, "callspec", None) and item.callspec.params.get("device") in _ON_A_CARD:
            item.add_marker(pytest.mark.compiled)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("emulated") and torch.cuda.is_available():
        pytest.skip("the test device cannot share a process with a real one")
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("needs --full")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


_ON_A_CARD = {"triton": ("triton", 90), "library on a card": ("library", 75)}


@pytest.fixture(params=["reference", "cpu", "library", *_ON_A_CARD])
def device(request):
    """Forces each backend in turn, and gives the device on which it runs."""
    backend, capability = _ON_A_CARD.get(request.param, (request.param, None))
    place = card(capability) if capability else contextlib.nullcontext(torch.device("cpu"))
    # cuDNN uses TF32 for only some small shapes, which makes it no yardstick on those.
    with (
        place as found,
        dk.use_backend(backend),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        yield found.type
