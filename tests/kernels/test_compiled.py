"""The GPU kernels as compiled: real models' binaries, training on them, and their first use."""

import copy
import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import TensorDataset

import dense_kernels as dk
from benchmarks import compile_report, counts, launches, offline
from dense_kernels.errors import LaunchError
from dense_kernels.kernels import devices, routes
from dense_kernels.kernels.gpu import binaries, vetting
from dense_kernels.tools import accuracy, data, train
from dense_kernels.tools.precision import FLOAT64, PRECISIONS
from tests.device import emulated
from tests.support import BF16, assert_accurate, assert_passes, card, state_after_step, twins

pytestmark = pytest.mark.compiled
CPU = torch.device("cpu")
SETTINGS = [
    pytest.param(*setting, marks=[] if setting == (90, "bf16") else pytest.mark.full)
    for setting in itertools.product([80, 89, 90, 120], ["bf16", "fp16", "tf32", "fp32"])
]


@pytest.mark.emulated
@pytest.mark.parametrize("name", compile_report.SHAPES)
@pytest.mark.parametrize(("capability", "precision"), SETTINGS)
def test_each_convolution_binary_of_a_model_executes_and_is_right(name, capability, precision):
    model, (batch, *shape) = compile_report.model(name), compile_report.SHAPES[name]
    chosen = PRECISIONS["fp32" if precision == "tf32" else precision]
    with (
        emulated(capability, None, tf32=precision == "tf32", fresh=True) as device,
        dk.use_backend("triton"),
    ):
        steps = [
            launches.record(model, (images, *shape), chosen, training, vet=True)
            for images, training in ((batch, True), (batch, False), (1, False))
        ]
    for step in steps:
        used = [launch.binary for launch in step if launch.name in counts.CONVOLUTIONS]
        assert len(used) >= sum(
            isinstance(m, torch.nn.Conv2d | torch.nn.Conv3d) for m in model.modules()
        )
        assert not any("convolution" in launch.name for launch in step)
        assert set(used) <= set(device.executed)
        assert not any(vetting.faults[binary] for binary in used)


@pytest.mark.full
@pytest.mark.emulated
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("growth", [32, 48, 12])
@pytest.mark.parametrize("training", [True, False])
def test_a_t4_takes_the_library_route_and_is_right(precision, growth, training):
    def make():
        return dk.DenseNet(growth, (2, 2), 2 * growth, num_classes=20).train(training)

    with emulated(75):
        assert dk.backend_for("cpu", PRECISIONS[precision].compute)[0] == "library"
        assert_accurate(make, (3, 3, 20, 24), PRECISIONS[precision], input_gradient=False)


def test_twenty_steps_of_the_training_loop_track_the_stock_modules():
    digits = data._digits()
    digits = digits._replace(train=TensorDataset(*digits.train[: 20 * 32]))

    def losses(device, precision, stock):
        recipe = train.Recipe("bc-16-8", 1, 32, 0.1, precision, 0, stock)
        return torch.tensor(list(train.Trainer(recipe, digits, device, False).epoch())).double()

    with card() as device, dk.use_backend("triton"):
        ours = losses(device, "bf16", False)
    exact, stock = losses(CPU, "fp32", True), losses(device, "bf16", True)
    (finding,) = accuracy.judge([({"loss": exact}, {"loss": ours}, [{"loss": stock}])])
    assert len(ours) == 20 and finding.passed
    assert finding.allowed < accuracy.relative_error(
        ours[:1], exact
    )  # as a model that learns nothing


@pytest.mark.parametrize("device", ["triton", "library on a card"], indirect=True)
@pytest.mark.parametrize("side", [1, 3])
def test_rows_past_the_end_do_not_activate_to_infinity(device, side):
    ours, x = dk.BNReLUConv(16, 16, side), torch.randn(3, 16, 7, 7).half().float()
    x[:, 5] = -250
    stock = accuracy.as_stock(ours)

    def seen(model, precision):
        found = accuracy.observe(model, x, precision, device, last=True)
        return {"gradient": found["conv.weight gradient"]}

    half = PRECISIONS["pure-fp16"]
    assert_passes(accuracy.judge([(seen(stock, FLOAT64), seen(ours, half), [seen(stock, half)])]))


@pytest.mark.emulated
@pytest.mark.parametrize("switch", [None, "allow_tf32", "fp32_precision", "enabled", "override"])
def test_float32_follows_every_switch_that_turns_tf32_off(switch, monkeypatch):
    unit, x = dk.BNReLUConv(16, 16).eval(), torch.randn(1, 16, 4, 4)
    with (
        torch.backends.cudnn.flags(switch != "enabled", allow_tf32=switch != "allow_tf32"),
        emulated() as device,
        dk.use_backend("triton"),
    ):
        before = torch.backends.cudnn.conv.fp32_precision
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0" if switch == "override" else "1")
        torch.backends.cudnn.conv.fp32_precision = "ieee" if switch == "fp32_precision" else before
        try:
            unit(x)
        finally:
            torch.backends.cudnn.conv.fp32_precision = before
    assert ("tf32" in device.executed[-1].asm["ptx"]) == (switch is None)


class Prepending(torch.nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = torch.cat([layer(x), x], 1)
        return x


def _prepending():
    def unit(inputs, outputs, side):
        conv = torch.nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
        return torch.nn.BatchNorm2d(inputs), torch.nn.ReLU(), conv

    stock = Prepending(torch.nn.Sequential(*unit(n, 16, 1), *unit(16, 8, 3)) for n in (24, 32))
    return dk.fuse(copy.deepcopy(stock)), stock


def _block(edit=lambda _: None, layers=2, bn_size=2, **options):
    def make():
        edit(block := dk.DenseBlock(layers, 24, bn_size, 8, **options))
        return block

    return make


# Each block, and how many pairs it has.
PAIRS = {
    "two pairs and a lone layer": (_block(layers=5), 2),
    "running statistics": (_block(lambda block: block.eval()), 1),
    "new channels first": (_prepending, 1),
    "unlike bottlenecks": (_block(bn_size=(1, 2)), 0),
    "unlike norms": (_block(lambda block: block.denselayer1.norm1.eval()), 0),
    "memory efficient": (_block(memory_efficient=True), 0),
}


@pytest.mark.emulated
@pytest.mark.parametrize("case", PAIRS)
def test_layers_that_are_alike_share_a_pass_over_their_inputs(case):
    make, pairs = PAIRS[case]
    with emulated() as device, dk.use_backend("triton"):
        assert_accurate(make, (3, 24, 7, 9), PRECISIONS["pure-bf16"])
        device.executed.clear()
        block = made[0] if isinstance(made := make(), tuple) else made
        state_after_step(block.bfloat16(), torch.randn(3, 24, 7, 9).bfloat16())
    assert [binary.name for binary in device.executed].count("pair_backward") == pairs


@pytest.mark.emulated
@pytest.mark.parametrize("frozen", [(1, 2), (1,), (2,)])
def test_a_pair_with_frozen_weights_gives_the_other_gradients(frozen):
    block, x = _block()().bfloat16(), torch.randn(3, 24, 7, 9).bfloat16()
    accuracy.randomise(block)
    with emulated(), dk.use_backend("triton"):
        _, expected, _ = state_after_step(copy.deepcopy(block), x)
        for number in frozen:
            block[f"denselayer{number}"].conv1.requires_grad_(False)
            expected[f"denselayer{number}.conv1.weight"] = None
        _, found, _ = state_after_step(block, x)
    assert [name for name in found if found[name] is None] == [
        name for name in found if expected[name] is None
    ]
    for name in [name for name in found if found[name] is not None]:
        error = accuracy.relative_error(found[name].double(), expected[name].double())
        assert error <= 2 * torch.finfo(torch.bfloat16).eps, name


def _adds_the_mean(kernel):
    """One kernel adds where it should subtract."""

    def edit(ptx):
        return ptx.replace("sub.f32", "add.f32") if f".entry {kernel}" in ptx else ptx

    return edit


@pytest.mark.emulated
@pytest.mark.parametrize("kernel", counts.CONVOLUTIONS)
def test_a_binary_that_disagrees_gives_way_to_the_library(kernel):
    def make():
        return dk.DenseNet(8, (2, 1), 16, 2, num_classes=20, stem="cifar")

    with (
        emulated(edit=_adds_the_mean(kernel)),
        pytest.warns(dk.BackendWarning, match=f"library backend: {kernel} disagrees"),
    ):
        assert_accurate(make, (3, 3, 8, 8), BF16)


@pytest.mark.emulated
def test_a_binary_that_fails_is_an_error_where_triton_was_asked_for():
    with (
        emulated(edit=_adds_the_mean("pointwise_forward")),
        dk.use_backend("triton"),
        pytest.raises(LaunchError, match="pointwise_forward disagrees"),
    ):
        dk.BNReLUConv(16, 16).bfloat16()(torch.randn(2, 16, 4, 4).bfloat16())


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kernel", "warning"),
    [("conv_backward", "gives way to the library"), ("pool_backward", "the stock modules run")],
)
def test_a_kernel_that_will_not_compile_in_mid_step_does_not_stop_it(kernel, warning, monkeypatch):
    compile_ = binaries.Kernel._compile
    monkeypatch.setattr(routes, "_faults", {})
    monkeypatch.setattr(
        binaries.Kernel,
        "_compile",
        lambda self, key: "no room" if self.name == kernel else compile_(self, key),
    )
    with emulated(fresh=True), pytest.warns(dk.BackendWarning, match=f"{warning}.*no room"):
        assert_accurate(twins, (3, 3, 20, 24), BF16)


@pytest.mark.emulated
def test_a_card_whose_small_kernels_are_wrong_is_not_used():
    with emulated():
        assert devices.Gpu(CPU).fault(torch.bfloat16) == ""
    with emulated(edit=_adds_the_mean("activate(")):
        assert devices.Gpu(CPU).fault(torch.bfloat16).endswith("reference in: activate")


@pytest.mark.emulated
def test_two_threads_can_make_their_first_calls_together(monkeypatch):
    block, x = dk.DenseBlock(1, 16, 2, 8).bfloat16(), torch.randn(2, 16, 4, 4).bfloat16()
    checked, gate = [], threading.Barrier(2)
    monkeypatch.setattr(
        vetting, "fault_of", lambda binaries, *_: checked.append(binaries[-1]) or ""
    )
    delay = ctypes.c_int.in_dll(offline.stand_in_driver(), "load_microseconds")

    def first_call(model):
        gate.wait()
        state_after_step(model, x)

    for number in range(-10, 0):
        with offline.offline_card(offline.CARDS[90], number), ThreadPoolExecutor(2) as pool:
            delay.value = 2000
            try:
                list(pool.map(first_call, [block, copy.deepcopy(block)]))
            finally:
                delay.value = 0
    assert len(checked) == len(set(checked)) == 40
