"""Running statistics at the edges are stock's."""

import pytest
import torch
from torch import nn

import dense_kernels as dk
from dense_kernels.tools import accuracy
from tests.support import assert_same


def buffers_after(ours, x, steps=3):
    models = ours, accuracy.as_stock(ours)
    for model in models:
        for _ in range(steps):
            model(x)
    return [dict(model.named_buffers()) for model in models]


@pytest.mark.parametrize("momentum", [0.1, 0.9, None])
@pytest.mark.parametrize("buffer", ["running_mean", "running_var"])
def test_an_infinite_statistic_stays_infinite(momentum, buffer):
    unit = dk.BNReLUConv(4, 4).double()
    unit.norm.momentum = momentum
    unit.norm.num_batches_tracked.fill_(2)
    getattr(unit.norm, buffer)[1] = torch.inf
    found, expected = buffers_after(unit, torch.randn(2, 4, 3, 3).double())
    assert expected[f"norm.{buffer}"][1] == torch.inf
    assert_same(found, expected)


@pytest.mark.parametrize("scale", [500, 5000])
def test_a_variance_beyond_fp16_overflows_only_where_stocks_does(scale):
    found, expected = buffers_after(
        dk.BNReLUConv(4, 4).half(), (torch.randn(8, 4, 5, 5) * scale).half(), 2
    )
    assert expected["norm.running_var"].isinf().all() == (scale == 5000)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_batch_norm_that_is_used_twice_is_updated_twice(momentum):
    block = dk.DenseBlock(2, 4, 2, 3).double()
    block.denselayer2.norm2 = block.denselayer1.norm2 = nn.BatchNorm2d(
        6, momentum=momentum
    ).double()
    found, expected = buffers_after(block, x := torch.randn(2, 4, 3, 3).double())
    assert expected["denselayer1.norm2.num_batches_tracked"] == 6 and dk.explain(block, x)[0].fused
    assert_same(found, expected)
