import copy
import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dense_kernels as dk
from dense_kernels.kernels import tape
from dense_kernels.kernels.playback import Step, Tape
from dense_kernels.kernels.protocol import channels_last
from tests.support import state_after_step


def _with_bias():
    block = dk.DenseBlock(1, 8, 2, 4)
    block.denselayer1.conv1 = torch.nn.Conv2d(8, 8, 1)
    block.denselayer1.norm2 = torch.nn.BatchNorm2d(8, affine=False)
    return block


@pytest.mark.parametrize("device", ["cpu", "library", "triton"], indirect=True)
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


@pytest.mark.parametrize("device", ["cpu", "library", "triton"], indirect=True)
@pytest.mark.parametrize("last", [False, True])
def test_inference_plays_all_stages_from_one_tape(device, last, monkeypatch):
    def infer(seed):
        torch.manual_seed(seed)
        model = dk.DenseNet(4, (2, 1), 8, 2).features[1:6].eval().to(device)
        x = torch.randn(2, 8, 9, 10, device=device)
        with torch.no_grad():
            return model(channels_last(x) if last else x)

    tape._passes.clear()
    expected = infer(1)
    infer(2)
    ((only,),) = tape._passes.values()
    assert dk.backend_for(device)[0] != "cpu" or sum(step.joined for step in only.tape.steps) == 1
    monkeypatch.setattr("dense_kernels.schedule._Pass.__init__", None)
    assert torch.equal(found := infer(1), expected) and found.stride() == expected.stride()


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 5)), min_size=1, max_size=12))
def test_pooled_temporaries_keep_their_values_while_they_live(temporaries):
    """Each has a size and a lifetime. It is filled at first, and read at last."""
    steps, seen = [], {}

    def read(slot, address, size):
        seen[slot] = ctypes.string_at(address, size)

    for now in range(len(temporaries) + 5):
        for slot, (size, life) in enumerate(temporaries):
            if now == slot:
                steps.append(Step(None, [], result=slot, allocates=size))
                steps.append(Step(ctypes.memset, [None, slot, size], [(0, slot, 0)]))
            if now == slot + life:
                steps.append(Step(read, [slot, None, size], [(1, slot, 0)]))
    Tape(steps, [], 0, len(temporaries), torch.device("cpu")).play([], [])
    assert seen == {slot: bytes([slot]) * size for slot, (size, _) in enumerate(temporaries)}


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
