import copy
import ctypes
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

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


def _after_a_tape(layer, recorded, then):
    """The result of `then` once a tape of `recorded` exists, and with none."""
    found = []
    for calls in (3, 0):
        tape._passes.clear()
        with torch.no_grad():
            for _ in range(calls):
                recorded(layer)
            found.append(then(layer))
    return found


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_tape_is_not_played_on_an_address_of_another_alignment(device):
    memory = torch.randn(2 * 16 * 4 * 4 + 1, device=device)
    aligned, shifted = (part.view(2, 4, 4, 16).movedim(-1, 1) for part in (memory[:-1], memory[1:]))
    layer = dk.BNReLUConv(16, 16).eval().to(device)
    assert torch.equal(*_after_a_tape(layer, lambda m: m(aligned), lambda m: m(shifted)))


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_tape_is_not_played_after_the_tf32_switch_has_moved(device):
    layer, x = dk.BNReLUConv(16, 16).eval().to(device), torch.randn(2, 16, 4, 4, device=device)
    rounding = torch.backends.cudnn.flags(True, allow_tf32=True)(lambda layer: layer(x))
    found, exact = _after_a_tape(layer, rounding, lambda layer: layer(x))
    assert torch.equal(found, exact) and not torch.equal(rounding(layer), exact)


def test_recordings_that_overlap_leave_pytorchs_mode_flag_clear():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def record(entered, wait_for):
        tape.record([torch.ones(1)], lambda: entered.set() or (wait_for.wait(30) and []))

    first = threading.Thread(target=record, args=(first_in, second_in))
    second = threading.Thread(target=record, args=(second_in, first_out))
    first.start(), first_in.wait(), second.start(), first.join(), first_out.set(), second.join()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_child_forked_while_another_thread_looks_up_a_tape_can_run():
    held, layer = threading.Event(), dk.BNReLUConv(4, 4).eval()

    def look_up():
        with tape._lock:
            held.set()
            time.sleep(0.5)

    threading.Thread(target=look_up).start()
    held.wait()
    loader = DataLoader(
        [torch.ones(1, 4, 2, 2)], batch_size=None, num_workers=1, multiprocessing_context="fork",
        timeout=60, collate_fn=torch.no_grad()(layer),
    )  # fmt: skip
    assert next(iter(loader)).shape == (1, 4, 2, 2)
