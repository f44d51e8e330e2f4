import copy

import pytest
import torch

import dense_kernels as dk
from tests.support import assert_same, images, twins


@pytest.fixture(params=["built", "converted", "library", "first tier", "second tier"])
def kind(request, monkeypatch):
    """How the model came about. "library" is a built one on that backend."""
    if request.param != "library":
        yield request.param
        return
    monkeypatch.setenv("DENSE_KERNELS_BACKEND", "library")  # for the programs that a test starts
    with dk.use_backend("library"):
        yield "built"


@pytest.fixture
def same_as_stock(kind):
    """Checks that `use(model, x)` gives stock's result, and returns our float32 model after it.

    In float64 the two must agree to rounding. Float32 then runs the same use on the native kernels,
    where anything but rounding would be far beyond half the digits.
    """

    def check(use, float64=True, **options):
        pair, x = twins(kind, **options), images()
        for dtype in (torch.float64, torch.float32)[not float64 :]:
            results, models = [], [copy.deepcopy(model).to(dtype) for model in pair]
            for model in models:
                with torch.no_grad():  # so that whatever is remembered between calls is in play
                    for _ in range(2):
                        model(x.to(dtype))
                torch.manual_seed(1)
                results.append(use(model, x.to(dtype, copy=True)))
            if dtype == torch.float64:
                assert_same(*results)
            else:
                half_the_digits = torch.finfo(dtype).eps ** 0.5
                torch.testing.assert_close(*results, rtol=half_the_digits, atol=half_the_digits)
        return models[0]

    return check
