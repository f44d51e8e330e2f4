"""The choice between fused and library kernels, and what runs where there are neither."""

import json
import os
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import dense_kernels as dk
from benchmarks import offline
from dense_kernels.kernels import cpu, devices, locks, race, routes, verdicts
from dense_kernels.kernels.gpu import cards
from dense_kernels.kernels.library import KINDS
from dense_kernels.kernels.race import Times
from dense_kernels.tools import cli
from tests.support import assert_accurate, images, per_extra_image, state_after_step, twins

CPU = torch.device("cpu")
FUSED_WINS, LIBRARY_WINS = Times((1, 1), (2, 2)), Times((2, 2), (1, 1))


@pytest.fixture(autouse=True)
def new_process(monkeypatch, tmp_path):
    """Starts with no verdict, and gives a function that forgets what is only in memory."""
    monkeypatch.setenv("DENSE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(routes, "_routes", {})
    monkeypatch.setattr(routes, "_faults", {})
    return routes._routes.clear


@pytest.fixture
def races(monkeypatch):
    """Each race that is run. The library wins the 3x3s."""
    held = []
    times = {kind: LIBRARY_WINS if "3x3" in kind else FUSED_WINS for kind in KINDS}
    monkeypatch.setattr(race, "race", lambda *args: held.append(args) or times)
    return held


@pytest.mark.parametrize(
    ("fused", "library", "from_fused", "from_library"),
    [
        ((1, 1), (0.89, 0.89), True, True),
        ((1, 1), (0.91, 0.5), False, True),
        ((1, 1), (0.5, 1.2), False, True),
        ((0.91, 0.5), (1, 1), False, True),
        ((0.89, 0.89), (1, 1), False, False),
    ],
)
def test_only_a_clear_win_in_both_halves_overturns_the_rule(
    fused, library, from_fused, from_library
):
    times = Times(fused, library)
    assert (times.prefers_library(False), times.prefers_library(True)) == (from_fused, from_library)


def test_a_race_times_both_candidates_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    route, times = routes.tune(CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), before)
    assert tuple(times) == KINDS and all(min(min(each)) > 0 for each in times.values())
    assert route.library == tuple(kind for kind in KINDS if times[kind].prefers_library(False))


def test_a_mixed_verdict_is_followed_shown_and_accurate(races, monkeypatch):
    model, x = twins()[0], images()
    path = dk.explain(model, x)[0]
    assert (path.fused, path.backend) == (True, "cpu")
    assert "library's convolutions serve 3x3 forward, 3x3 backward" in str(path)
    sides, convolution = [], torch.convolution
    with monkeypatch.context() as patch:
        patch.setattr(
            torch,
            "convolution",
            lambda x, w, *rest: sides.append(w.shape[-1]) or convolution(x, w, *rest),
        )
        model(x)
    assert sides == [3] * 4
    assert_accurate(twins, (3, 3, 20, 24))
    assert len(races) == 1


def test_a_verdict_outlives_the_process_but_not_its_conditions(races, new_process, monkeypatch):
    first = dk.backend_for("cpu")
    new_process()
    assert dk.backend_for("cpu") == first and len(races) == 1
    changes = [
        lambda: monkeypatch.setattr(torch, "__version__", "9.0"),
        lambda: monkeypatch.setattr(verdicts, "_own_version", lambda: "other"),
        lambda: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "other"}),
    ]
    for count, change in enumerate(changes, 2):
        change(), new_process(), dk.backend_for("cpu")
        assert len(races) == count
    dk.backend_for("cpu", torch.float16)
    assert len(races) == 5


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\xfe{", b"[]", b"null", b'{"choices": {}}', b'{"choices": 3}', b"[" * 10**5],
)
def test_a_damaged_verdict_costs_only_the_race(content, races, new_process):
    first = dk.backend_for("cpu")
    (path,) = verdicts.folder().iterdir()
    path.write_bytes(content)
    new_process()
    assert dk.backend_for("cpu") == first and len(races) == 2
    assert json.loads(path.read_text())["choices"]["3x3 forward"] == "library"


def test_a_folder_that_cannot_be_written_costs_only_the_race(races):
    verdicts.folder().write_text("a file")
    assert dk.backend_for("cpu") == dk.backend_for("cpu") and len(races) == 1


def test_a_candidate_that_disagrees_with_the_reference_does_not_race(races, monkeypatch):
    monkeypatch.setattr(cpu.CpuKernels, "conv", lambda *_, **__: None)
    assert dk.backend_for("cpu")[0] == "library" and not races


def test_the_rule_decides_in_deterministic_mode_and_use_backend_overrules_all(races):
    measured = dk.backend_for("cpu")
    torch.use_deterministic_algorithms(True)
    try:
        assert dk.backend_for("cpu") == ("cpu", "") != measured
        assert dk.backend_for("cpu", torch.float16) == ("cpu", "")
        with dk.use_backend("library"):
            assert dk.backend_for("cpu") == ("library", "it was asked for")
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(races) == 1


def test_nothing_races_during_compilation_or_capture(races, monkeypatch):
    during = []
    model = torch.compile(
        dk.DenseBlock(1, 3, 2, 4), backend=lambda graph, _: during.append(len(races)) or graph
    )
    model(images())
    assert during == [0]
    monkeypatch.setattr(devices, "is_capturing", lambda _: True)
    assert dk.backend_for("cpu", torch.float16)[0] == "stock"
    routes.fault_of(CPU, torch.float16)
    assert dk.backend_for("cpu", torch.float16) == ("cpu", "") and len(races) == 1


AVX2 = ["avx2", "fma3", "f16c", "bmi", "popcnt"]
AVX512 = [*AVX2, "avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"]


@pytest.mark.parametrize(
    ("name", "features", "level", "in_bfloat16"),
    [
        ("Hygon C86", AVX2, "avx2", "cpu"),
        ("Intel, with F16C hidden", [f for f in AVX512 if f != "f16c"], "baseline", "cpu"),
        ("Knights Landing", [*AVX2, "avx512_f"], "avx2", "cpu"),
        ("Zen 4", [*AVX512, "avx512_bf16"], "avx512_bf16", "cpu"),
        ("Sapphire Rapids", [*AVX512, "avx512_bf16", "amx_bf16"], "avx512_bf16", "library"),
        ("Graviton 3", ["neon", "bf16"], "baseline", "library"),
    ],
)
def test_chips_are_told_apart_by_their_features(name, features, level, in_bfloat16, monkeypatch):
    chip = {"cpu_name": name, **dict.fromkeys(features, True)}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: chip)
    assert cpu.supported_levels.__wrapped__()[-1] == level
    assert routes.by_rule(CPU, torch.bfloat16).name == in_bfloat16
    assert routes.by_rule(CPU, torch.float32).name == "cpu"


@pytest.mark.parametrize(
    ("card", "half", "single"),
    [
        (offline.CARDS[70], "library", "library"),
        (offline.CARDS[75], "library", "library"),
        (offline.CARDS[80], "triton", "triton"),
        (cards.Card("MI300X", 0, 304, 64 << 10), "library", "library"),
    ],
)
def test_the_rule_for_cards(card, half, single, monkeypatch):
    monkeypatch.setattr(cards, "card_of", lambda _: card)
    device = torch.device("cuda", 0)
    assert routes.by_rule(device, torch.float16).name == half
    assert routes.by_rule(device, torch.float32).name == single
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        assert routes.by_rule(device, torch.float32).name == "library"


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "fault", lambda *_: "there are no kernels for this test")
    with pytest.warns(
        dk.BackendWarning, match="stock modules run on cpu.*no kernels for this test"
    ):
        assert dk.backend_for("cpu")[0] == "stock"


@pytest.mark.parametrize("kind", ["built", "converted"])
def test_without_kernels_the_stock_modules_run(no_kernels, kind):
    (ours, stock), x = twins(kind), images()
    torch.testing.assert_close(
        state_after_step(ours, x), state_after_step(stock, x), rtol=0, atol=0
    )
    assert all(not path.fused and "no kernels" in path.reason for path in dk.explain(ours, x))
    with pytest.raises(dk.InputError, match="3 input channels"):
        ours(x[:, :2])


def test_without_kernels_memory_efficient_still_saves_memory(no_kernels):
    plain, efficient = (
        per_extra_image(dk.DenseBlock(24, 64, 4, 8, 0, flag), (64, 24, 24))
        for flag in (False, True)
    )
    assert efficient < plain / 4
    assert_accurate(lambda: twins(memory_efficient=True)[0], (3, 3, 20, 24))


def test_tune_and_explain_print_the_verdict(races, capsys):
    assert cli.run(["tune", "--device", "cpu", "--precision", "fp32"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["3x3", "forward", "2000.000", "1000.000", "library"] in lines
    assert ["1x1", "backward", "1000.000", "2000.000", "fused"] in lines
    assert cli.run(["explain", "--model", "bc-10-4", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("fused, on the cpu backend (the library's") == 3
    assert cli.run(["tune", "--device", "cpu", "--precision", "fp32"]) == 0 and len(races) == 2
    assert cli.run(["tune", "--precision", "int8"]) == 1


def test_a_child_forked_during_a_first_use_can_run():
    held, parent = threading.Event(), os.getpid()

    def first_use():
        with locks.first_use:
            held.set()
            time.sleep(0.5)

    threading.Thread(target=first_use).start()
    held.wait()
    loader = DataLoader(
        [0], batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=60,
        collate_fn=lambda _: os.getpid() != parent and locks.first_use.acquire(timeout=5),
    )  # fmt: skip
    assert next(iter(loader)) is True
