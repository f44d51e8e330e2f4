import copy

import pytest
import torch

import dense_kernels as dk
from dense_kernels.kernels import tape
from tests.support import state_after_step


def _with_bias():
    block = dk.DenseBlock(1, 8, 2, 4)
    block.denselayer1.conv1 = torch.nn.Conv2d(8, 8, 1)
    block.denselayer1.norm2 = torch.nn.BatchNorm2d(8, affine=False)
    return block


@pytest.mark.parametrize("device", ["cpu", "triton"], indirect=True)
@pytest.mark.parametrize(
    "make",
    [
        lambda: dk.DenseNet(4, (1, 1), 8, 2, num_classes=3, in_channels=8),
        lambda: dk.DenseBlock(2, 8, 1, 4, 0.3, True, paper_dropout=True),
        _with_bias,
    ],
)
def test_playback_equals_a_fresh_pass_bit_for_bit(device, make, monkeypatch):
    def step(seed):
        torch.manual_seed(seed)
        x = torch.randn(2, 8, 6, 7, device=device, requires_grad=True)
        return state_after_step(make().to(device), x), x.grad

    tape._passes.clear()
    expected = step(1)
    step(2)
    assert tape._passes and all(each.tape for alike in tape._passes.values() for each in alike)
    monkeypatch.setattr("dense_kernels.schedule._Pass.__init__", None)
    torch.testing.assert_close(step(1), expected, rtol=0, atol=0)


def test_a_tape_recorded_with_tied_weights_is_not_used_for_untied_ones():
    untied, x = dk.DenseBlock(2, 8, 2, 4).eval(), torch.randn(2, 8, 4, 4)
    tied = copy.deepcopy(untied)
    tied.denselayer2.conv2.weight = tied.denselayer1.conv2.weight
    tape._passes.clear()
    expected = untied(x)
    tied(x), tied(x)
    assert torch.equal(untied(x), expected)


def test_values_changed_behind_autograds_back_are_seen():
    layer, x = dk.BNReLUConv(4, 4).eval(), torch.randn(2, 4, 3, 3)
    before = [layer(x) for _ in range(3)][-1]
    layer.conv.weight.detach().numpy()[...] *= 2
    assert torch.equal(layer(x), 2 * before)
