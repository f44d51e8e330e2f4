import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dense_kernels as dk
from dense_kernels.kernels.protocol import channels_last
from tests.support import assert_same, state_after_step


class Rrdb(nn.Module):
    """Biased convolutions and LeakyReLU, without BN; or `BNReLUConv`s."""

    def __init__(self, buffered, unit=None):
        super().__init__()
        unit = unit or (
            lambda inputs: nn.Sequential(
                nn.Conv2d(inputs, 8, 3, padding=1), nn.LeakyReLU(0.2, True)
            )
        )
        torch.manual_seed(0)
        self.units, self.buffered = nn.ModuleList(unit(16 + 8 * n) for n in range(12)), buffered

    def forward(self, x):
        if self.buffered:
            buffer = dk.ConcatBuffer(x, 16 + 8 * 12)
            for unit in self.units:
                buffer.append(unit(buffer.view()))
            return buffer.view() * 0.2
        for unit in self.units:
            x = torch.cat([x, unit(x)], 1)
        return x * 0.2


@pytest.mark.parametrize(
    "unit", [None, lambda inputs: dk.BNReLUConv(inputs, 8, 3)], ids=["rrdb", "BNReLUConv"]
)
def test_same_results_in_less_memory(unit):
    x = channels_last(torch.randn(4, 16, 32, 32))
    assert_same(
        *(state_after_step(Rrdb(buffered, unit).double(), x.double()) for buffered in (True, False))
    )
    ours, stock = (
        dk.profile_memory(Rrdb(buffered, unit), x).peak_bytes for buffered in (True, False)
    )
    assert ours < 0.7 * stock


@pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
@given(
    widths=st.lists(st.integers(0, 40), min_size=1, max_size=4),
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    last=st.booleans(),
)
def test_a_view_is_the_concatenation(device, widths, sizes, dtype, last):
    parts = [torch.randn(2, width, *sizes).to(dtype) for width in widths]
    buffer = dk.ConcatBuffer(parts[0], sum(widths) + 3)
    first = buffer.view()
    for part in parts[1:]:
        buffer.append(channels_last(part) if last else part)
    assert torch.equal(buffer.view(), torch.cat(parts, 1)) and buffer.channels == sum(widths)
    assert buffer.view().untyped_storage().data_ptr() == first.untyped_storage().data_ptr()


@pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("shape", [(2, 70, 300), (3, 19, 31, 33), (1, 9, 17, 16, 15)])
def test_large_features_of_any_layout_and_a_narrower_dtype_are_concatenated(device, shape):
    x = torch.randn(shape)
    parts = [x, channels_last(-x), (2 * x).bfloat16(), x[:, :1].expand(shape)]
    buffer = dk.ConcatBuffer(parts[0], 4 * shape[1] + 1)
    for part in parts[1:]:
        buffer.append(part)
    assert torch.equal(buffer.view(), torch.cat(parts, 1))


def _grown(x):
    buffer = dk.ConcatBuffer(x, 8)
    for _ in range(2):
        buffer.append(buffer.view().sin())
    return buffer.view().square()


def test_first_second_and_forward_derivatives():
    x = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        _grown, x, check_forward_ad=True
    ) and torch.autograd.gradgradcheck(_grown, x)


def test_tracing_compiling_and_inference_mode():
    x = torch.randn(2, 2, 3)
    expected = _grown(x)
    for run in (
        torch.fx.symbolic_trace(_grown),
        torch.compile(_grown, fullgraph=True, backend="aot_eager"),
        torch.inference_mode()(_grown),
    ):
        torch.testing.assert_close(run(x), expected)


def test_a_write_into_a_view_raises():
    with pytest.raises(RuntimeError, match="view"):
        dk.ConcatBuffer(torch.randn(2, 2, 3, requires_grad=True), 4).view().relu_()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (torch.ones(2, 3, 3), "at most 4 channels in all, got 5"),
        (torch.ones(2, 1, 4), r"shape \(2, channels, 3\)"),
        (torch.ones(2, 1, 3).double(), "got torch.float64"),
        (torch.ones(2, 1, 3, device="meta"), "on cpu, got features on meta"),
    ],
)
def test_bad_features_are_refused_and_change_nothing(features, message):
    buffer = dk.ConcatBuffer(torch.zeros(2, 2, 3), 4)
    with pytest.raises(dk.InputError, match=message):
        buffer.append(features)
    assert torch.equal(buffer.view(), torch.zeros(2, 2, 3))
