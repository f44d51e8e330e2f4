import copy
import ctypes
import re
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dense_kernels as dk
from dense_kernels.kernels import interface
from dense_kernels.kernels.protocol import channels_last
from dense_kernels.plan import cache
from dense_kernels.plan.builder import Plan
from dense_kernels.plan.program import Program
from dense_kernels.schedule import buffers
from tests.support import ROOT, state_after_step


def _with_bias():
    block = dk.DenseBlock(1, 8, 2, 4)
    block.denselayer1.conv1 = torch.nn.Conv2d(8, 8, 1)
    block.denselayer1.norm2 = torch.nn.BatchNorm2d(8, affine=False)
    return block


@pytest.mark.parametrize("device", ["reference", "cpu", "library", "triton"], indirect=True)
@pytest.mark.parametrize(
    "make",
    [
        lambda: dk.DenseNet(4, (1, 1), 8, 2, num_classes=3, in_channels=8),
        lambda: dk.DenseBlock(2, 8, 1, 4, 0.3, True, paper_dropout=True),
        _with_bias,
    ],
)
def test_a_kept_program_equals_a_fresh_pass_bit_for_bit(device, make, monkeypatch):
    def step(seed):
        torch.manual_seed(seed)
        x = torch.randn(2, 8, 6, 7, device=device, requires_grad=True)
        return state_after_step(make().to(device), x), x.grad

    cache._programs.clear()
    expected = step(1)
    step(2)
    monkeypatch.setattr("dense_kernels.schedule.buffers.Pass.__init__", None)
    torch.testing.assert_close(step(1), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["reference", "cpu", "library", "triton"], indirect=True)
@pytest.mark.parametrize("last", [False, True])
def test_inference_runs_all_stages_from_one_program(device, last, monkeypatch):
    def infer(seed):
        torch.manual_seed(seed)
        model = dk.DenseNet(4, (2, 1), 8, 2).features[1:6].eval().to(device)
        x = torch.randn(2, 8, 9, 10, device=device)
        with torch.no_grad():
            return model(channels_last(x) if last else x)

    cache._programs.clear()
    expected = infer(1)
    infer(2)
    (((*_, only),),) = cache._programs.values()
    assert dk.backend_for(device)[0] != "cpu" or sum(call.joined for call in only.calls) == 1
    monkeypatch.setattr("dense_kernels.schedule.buffers.Pass.__init__", None)
    assert torch.equal(found := infer(1), expected) and found.stride() == expected.stride()


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 5)), min_size=1, max_size=12))
def test_pooled_temporaries_keep_their_values_while_they_live(temporaries):
    """Each has a size and a lifetime. It is filled at first, and read at last."""
    plan, symbols, seen = Plan(torch.device("cpu")), {}, {}

    def read(slot, address, size):
        seen[slot] = ctypes.string_at(address, size)

    for now in range(len(temporaries) + 5):
        for slot, (size, life) in enumerate(temporaries):
            if now == slot:
                symbols[slot] = plan.empty([size], torch.uint8)
                plan.launch(ctypes.memset, symbols[slot], slot, size)
            if now == slot + life:
                plan.launch(read, slot, symbols[slot], size)
    Program(plan, 0, []).run([], [])
    assert seen == {slot: bytes([slot]) * size for slot, (size, _) in enumerate(temporaries)}


def test_a_program_made_with_tied_weights_is_not_used_for_untied_ones():
    untied, x = dk.DenseBlock(2, 8, 2, 4).eval(), torch.randn(2, 8, 4, 4)
    tied = copy.deepcopy(untied)
    tied.denselayer2.conv2.weight = tied.denselayer1.conv2.weight
    cache._programs.clear()
    expected = untied(x)
    tied(x), tied(x)
    assert torch.equal(untied(x), expected)


def test_values_changed_behind_autograds_back_are_seen():
    layer, x = dk.BNReLUConv(4, 4).eval(), torch.randn(2, 4, 3, 3)
    before = [layer(x) for _ in range(3)][-1]
    layer.conv.weight.detach().numpy()[...] *= 2
    assert torch.equal(layer(x), 2 * before)


def _after_a_program(layer, recorded, then):
    """The result of `then` once a program for `recorded` exists, and with none."""
    found = []
    for calls in (3, 0):
        cache._programs.clear()
        with torch.no_grad():
            for _ in range(calls):
                recorded(layer)
            found.append(then(layer))
    return found


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_program_is_not_run_on_an_address_of_another_alignment(device):
    memory = torch.randn(2 * 16 * 4 * 4 + 1, device=device)
    aligned, shifted = (part.view(2, 4, 4, 16).movedim(-1, 1) for part in (memory[:-1], memory[1:]))
    layer = dk.BNReLUConv(16, 16).eval().to(device)
    assert torch.equal(*_after_a_program(layer, lambda m: m(aligned), lambda m: m(shifted)))


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_program_is_not_run_after_the_tf32_switch_has_moved(device):
    layer, x = dk.BNReLUConv(16, 16).eval().to(device), torch.randn(2, 16, 4, 4, device=device)
    rounding = torch.backends.cudnn.flags(True, allow_tf32=True)(lambda layer: layer(x))
    found, exact = _after_a_program(layer, rounding, lambda layer: layer(x))
    assert torch.equal(found, exact) and not torch.equal(rounding(layer), exact)


@pytest.mark.parametrize(
    "stray", [lambda x: torch.add(x, x, out=x), lambda x: x.zero_(), lambda x: torch.ones(1) + x]
)
def test_a_stray_pytorch_call_in_the_schedule_raises_at_once(stray, monkeypatch):
    cache._programs.clear()
    monkeypatch.setattr(buffers.Pass, "fill", lambda self, buffer, *_: stray(buffer))
    block = dk.DenseBlock(1, 4, 2, 4)
    with pytest.raises((TypeError, AttributeError), match=r"Symbol|no step of the plan"):
        block(torch.randn(2, 4, 3, 3))
    assert block.denselayer1.norm1.num_batches_tracked == 0


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.randoms(use_true_random=False))
def test_a_symbols_views_are_a_tensors(shape, chance):
    tensor = torch.arange(float(torch.Size(shape).numel())).view(shape)
    symbol, values = Plan(tensor.device).input(tensor), tensor
    for _ in range(4):
        axis = chance.randrange(tensor.dim())
        size, sizes = tensor.shape[axis], list(tensor.shape)
        start, part = chance.randrange(size), chance.choice([n for n in (1, 2, 3) if size % n == 0])
        name, *args = chance.choice([
            ("narrow", axis, start, size - start), ("movedim", axis, -1), ("view", *sizes[:axis], -1),
            ("view", *sizes[:axis], part, -1, *sizes[axis + 1 :]),
        ])  # fmt: skip
        try:
            tensor = getattr(tensor, name)(*args)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="has no view"):
                getattr(symbol, name)(*args)
            continue
        symbol = getattr(symbol, name)(*args)
        assert torch.equal(values.as_strided(symbol.shape, symbol.strides, symbol.offset), tensor)
        assert symbol.is_contiguous() == tensor.is_contiguous()


def test_the_manual_shows_a_real_plan():
    plans = []
    with cache.observing(plans.append):
        dk.DenseBlock(1, 64, 4, 32)(torch.randn(2, 64, 8, 8))
    shown = re.findall(r"```text\n(.*?)```", (ROOT / "docs/how-it-works.md").read_text(), re.S)[-1]
    pieces = [re.escape("".join(piece.split())) for piece in shown.split("...")]
    assert re.fullmatch(".*".join(pieces), "".join(str(plans[0]).split()))


def test_each_struct_has_the_fields_of_the_header():
    header = "".join(
        (ROOT / "csrc" / name).read_text() for name in ("interface.h", "cuda/layout.cuh")
    )
    header = re.sub(r"//.*|\[3\]|Host host;", "", header)
    structs = {
        name: tuple(re.findall(r"(\w+)\s*[,;]", body))
        for name, body in re.findall(r"struct (\w+) \{(.*?)\};", header, re.S)
    }
    structs["BackwardCall"] = structs["PoolBackwardCall"]
    ours = {
        name: each._fields for name, each in vars(interface).items() if hasattr(each, "_fields")
    }
    assert {name: structs[name] for name in ours if name[1].islower()} == {
        name: fields for name, fields in ours.items() if name[1].islower()
    }
    operations = re.findall(r"\bk(\w+)", re.search(r"enum Operation.*?\}", header, re.S)[0])
    assert [name.upper() for name in operations] == [
        each.name.replace("_", "") for each in interface.Operation
    ]


def test_a_child_forked_while_another_thread_looks_up_a_program_can_run():
    held, layer = threading.Event(), dk.BNReLUConv(4, 4).eval()

    def look_up():
        with cache._lock:
            held.set()
            time.sleep(0.5)

    threading.Thread(target=look_up).start()
    held.wait()
    loader = DataLoader(
        [torch.ones(1, 4, 2, 2)], batch_size=None, num_workers=1, multiprocessing_context="fork",
        timeout=60, collate_fn=torch.no_grad()(layer),
    )  # fmt: skip
    assert next(iter(loader)).shape == (1, 4, 2, 2)
