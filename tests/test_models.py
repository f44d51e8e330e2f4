import copy
import functools

import pytest
import torch
import torchvision
from torch.nn import functional

import dense_kernels as dk
from dense_kernels.kernels.protocol import channels_last
from dense_kernels.tools import accuracy, catalog
from dense_kernels.tools.precision import FLOAT64
from tests.support import BF16, FP32, assert_accurate, assert_passes, is_fused, twins


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "basic-40-12": 1_019_722,
        "basic-100-12": 6_979_642,
        "basic-100-24": 27_249_082,
        "bc-100-12": 769_162,
        "bc-250-24": 15_324_406,
        "bc-190-40": 25_624_430,
        "densenet121": 7_978_856,
        "densenet169": 14_149_480,
        "densenet201": 20_013_928,
        "densenet264": 33_337_704,
        "densenet161": 28_681_000,
    }.items(),
)
def test_parameter_counts(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in catalog.build(name).parameters()) == count


def test_one_seed_gives_torchvisions_weights_and_checkpoints_load_both_ways():
    torch.manual_seed(3)
    stock = torchvision.models.densenet121()
    torch.manual_seed(3)
    ours = dk.densenet121()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert [name for name, _ in ours.named_modules()] == [name for name, _ in stock.named_modules()]
    ours.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(ours.state_dict(), strict=True)


@pytest.mark.parametrize("name", ["basic-10-6", "b-10-6", "c-10-6", "bc-10-6"])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_family_is_fused_and_exact(name, axes):
    def make():
        return catalog.build(name, in_channels=2, spatial_dims=axes)

    assert is_fused(make(), torch.randn(2, 2, *[5] * axes))
    assert_accurate(make, (2, 2, *[5] * axes), FLOAT64, seeds=[0])


def three_steps(make, shape, precision, device, seed, input_gradient=True):
    """Each step starts from the float64 model's state, so that it has an exact result of its own."""
    torch.manual_seed(seed)
    ours, stock = make()
    stock.double()
    observe = functools.partial(accuracy.observe, input_gradient=input_gradient)
    optimiser = torch.optim.SGD(stock.parameters(), 0.01, 0.9, nesterov=True)
    for _ in range(3):
        case = accuracy.Case(ours.double(), stock, torch.randn(shape).double())
        accuracy.round_values(case, precision)
        accuracy.clear_relu_inputs(case, precision)
        ours.load_state_dict(stock.state_dict())
        layouts = () if precision == FLOAT64 else (False, True)
        yield (
            observe(stock, case.x, FLOAT64),
            observe(ours, case.x, precision, device),
            [observe(stock, case.x, precision, device, last) for last in layouts],
        )
        optimiser.zero_grad()
        functional.cross_entropy(stock(case.x), torch.arange(shape[0])).backward()
        optimiser.step()


@pytest.mark.parametrize("precision", [FP32, BF16], ids=lambda p: p.name)
def test_three_steps_of_a_small_model(device, precision):
    runs = three_steps(
        lambda: twins(block_config=(1, 1), num_classes=20), (3, 3, 16, 20), precision, device, 0
    )
    assert_passes(
        accuracy.judge(
            (accuracy.by_kind(e), accuracy.by_kind(o), list(map(accuracy.by_kind, s)))
            for e, o, s in runs
        )
    )


@pytest.mark.parametrize(
    ("device", "precision"),
    [("reference", FP32), ("cpu", FP32), ("cpu", BF16), ("library", FP32), ("library", BF16)],
    indirect=["device"],
)
def test_three_steps_of_densenet121_tensor_by_tensor(device, precision):
    def make():
        return dk.densenet121(), torchvision.models.densenet121()

    assert_passes(accuracy.judge(three_steps(make, (4, 3, 64, 64), precision, device, 0, False)))


def test_densenet121_trains_as_torchvisions_in_float64():
    stock = torchvision.models.densenet121(num_classes=4).double()
    ours = dk.densenet121(stock.state_dict()).double()
    batches = torch.randn(3, 4, 3, 64, 64).double()
    for model in (ours, stock):
        optimiser = torch.optim.SGD(model.parameters(), 1e-3, 0.9, nesterov=True)
        for x in batches:
            optimiser.zero_grad()
            functional.cross_entropy(model(x), torch.arange(4)).backward()
            optimiser.step()
    for found, expected in zip(
        ours.state_dict().values(), stock.state_dict().values(), strict=True
    ):
        assert (
            accuracy.relative_error(found.double(), expected.double()) < accuracy.FLOAT64_TOLERANCE
        )


def test_runs_repeat_bit_for_bit():
    model, x = dk.densenet_cifar(16, 12), channels_last(torch.randn(16, 3, 32, 32))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, *others = (accuracy.observe(model, x, FP32, input_gradient=False) for _ in range(4))
    finally:
        torch.set_num_threads(threads)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


class TestBadInput:
    @pytest.mark.parametrize("kind", ["built", "converted"])
    @pytest.mark.parametrize(
        ("x", "message"),
        [
            (
                torch.randn(2, 1, 32, 32),
                r"expected 3 input channels, got 1 \(input shape \(2, 1, 32, 32\)\)",
            ),
            (torch.randn(3, 32, 32), "expected 4D input"),
            (torch.randn(2, 3, 32, 32, 32), "expected 4D input"),
            (torch.randn(2, 3, 32, 32).double(), "dtype, torch.float32, got torch.float64"),
            (torch.ones(2, 3, 32, 32, dtype=torch.uint8), "got torch.uint8"),
            (torch.randn(2, 3, 64, 28), "width of at least 29, got 28"),
            (torch.randn(1, 3, 32, 32), "more than 1 value per channel"),
        ],
    )
    def test_a_model_names_the_cause_and_changes_nothing(self, kind, x, message):
        model = twins(kind, block_config=(1, 1, 1, 1))[0]
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(dk.InputError, match=message):
            model(x)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    @pytest.mark.parametrize(
        "make",
        [
            lambda: dk.DenseBlock(2, 8, 2, 4),
            lambda: dk.Transition(8, 4),
            lambda: dk.BNReLUConv(8, 4),
            lambda: dk.DenseLayer(8, 4, 2),
        ],
    )
    @pytest.mark.parametrize(
        ("x", "where", "message"),
        [
            (torch.randn(2, 3, 4, 4), "cpu", "expected 8 input channels, got 3"),
            (torch.randn(2, 8, 4), "cpu", "expected 4D input"),
            (torch.randn(8), "cpu", "expected 4D input"),
            (torch.randn(2, 8, 4, 4).bfloat16(), "cpu", "got torch.bfloat16"),
            (torch.ones(2, 8, 4, 4).long(), "cpu", "got torch.int64"),
            (torch.randn(2, 8, 4, 4), "meta", "device, meta, got input on cpu"),
            (torch.randn(1, 8, 1, 1), "cpu", "more than 1 value per channel|too small"),
        ],
    )
    def test_a_module_names_the_cause(self, make, x, where, message):
        module = make().to(where)
        with pytest.raises(dk.InputError, match=message):
            module(x)
        assert where == "meta" or not any(
            b for name, b in module.named_buffers() if "tracked" in name
        )

    def test_the_least_size_works_and_a_thin_volume_names_its_axis(self):
        assert twins(block_config=(1, 1, 1, 1))[0](torch.randn(2, 3, 29, 75)).shape == (2, 5)
        with pytest.raises(ValueError, match="width of at least 29, got 11"):
            dk.DenseNet(4, (1, 1, 1, 1), 4, in_channels=1, spatial_dims=3)(
                torch.randn(2, 1, 64, 64, 11)
            )

    def test_a_weight_that_shrinks_after_many_calls_never_reaches_native_code(self):
        block, x = dk.DenseBlock(2, 8, 2, 4), torch.randn(2, 8, 4, 4)
        y = [block(x) for _ in range(3)][-1]
        weight = block.denselayer2.conv1.weight
        weight.data = weight.data[:, :5]
        with pytest.raises(dk.InputError, match="changed its shape"):
            y.sum().backward()
        with pytest.raises(dk.InputError, match="expected 5 input channels, got 12"):
            block(x)

    def test_freed_storage_never_reaches_native_code(self):
        layer = dk.BNReLUConv(8, 4)
        layer.conv.weight.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="no memory behind it"):
            layer(torch.randn(2, 8, 4, 4))

    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: dk.densenet_cifar(41, 12), "6n \\+ 4, such as 40 or 46"),
            (lambda: dk.DenseNet(0), "growth_rate to be a positive integer"),
            (lambda: dk.DenseNet(compression=1.5), "compression"),
            (lambda: dk.DenseNet(drop_rate=2), "drop_rate"),
            (lambda: dk.DenseNet(spatial_dims=4), "spatial_dims"),
            (lambda: dk.DenseNet(stem="deep"), "stem"),
            (lambda: dk.DenseBlock(3, 8, 4, [1, 2]), "one value or 3 values"),
            (lambda: dk.BNReLUConv(4, 4, 2), "odd kernel_size"),
        ],
    )
    def test_a_bad_argument_is_named(self, make, message):
        with pytest.raises(ValueError, match=message):
            make()
