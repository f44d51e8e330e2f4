"""A PyTorch that lacks one of the private names still gives stock's results."""

import re

import pytest

from tests.support import ROOT, python

# Each name is hidden in turn while the package is imported afresh, as PyTorch itself needs it.
SCRIPT = """
import copy, operator, sys, warnings, torch, torchvision
from unittest import mock

stock = torchvision.models.DenseNet(4, (1, 1), 8, num_classes=3).double()
x, real = torch.randn(2, 3, 32, 32).double(), operator.attrgetter

def step(model):
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), [*model.parameters()]), model.state_dict()

for name in sys.argv[1:]:
    with warnings.catch_warnings(record=True) as caught, mock.patch.dict(sys.modules):
        warnings.simplefilter("always")
        with (
            mock.patch.object(operator, "attrgetter", lambda *p: real(*[n + "?" * (n == name) for n in p])),
            mock.patch.multiple(torch.library, define=mock.DEFAULT, impl=mock.DEFAULT,
                                register_fake=mock.DEFAULT),
        ):
            import dense_kernels as dk
        assert name in str(caught[0].message) and caught[0].category is dk.BackendWarning
        built = dk.DenseNet(4, (1, 1), 8, num_classes=3).double()
        built.load_state_dict(stock.state_dict())
        for model in (built, dk.fuse(copy.deepcopy(stock))):
            twin = copy.deepcopy(stock)
            for _ in range(2):
                torch.testing.assert_close(step(model), step(twin), rtol=1e-9, atol=1e-9)
        print(name, all(path.fused for path in dk.explain(built, x)))
"""
OPTIONAL = [
    "_C._dynamo.guards.TensorGuards",
    "_foreach_mul_",
    "_C._dynamo.guards._empty_strided_cpu",
    "autograd._profiler_enabled",
]


@pytest.mark.parametrize("fused", [True, False])
def test_a_missing_name_costs_speed_and_a_warning(fused):
    source = (ROOT / "dense_kernels/torch_internals.py").read_text()
    essential = re.findall(r'_find\("([\w.]+)"(?:, contextlib.nullcontext)?\)', source)
    names = OPTIONAL if fused else essential
    assert len(essential) > 10
    assert python("-c", SCRIPT, *names).stdout.split() == [
        word for name in names for word in (name, str(fused))
    ]
