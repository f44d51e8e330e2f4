"""Every backend's kernels against the reference, on ragged shapes between guard bands."""

import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dense_kernels.kernels import cpu
from dense_kernels.kernels.activations import IDENTITY, RELU, Activation
from dense_kernels.kernels.gpu import cards
from dense_kernels.kernels.gpu.backend import TritonKernels
from dense_kernels.kernels.gpu.primitives import divisor
from dense_kernels.kernels.library import KINDS, LibraryKernels
from dense_kernels.kernels.protocol import Conv, Gradient, Grid, Moments, Norm, Sink, Window
from dense_kernels.kernels.queue import Queue
from dense_kernels.kernels.trial import TRIALS, Trial, disagreements
from tests.support import card

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@st.composite
def trials(draw, most_inputs=200, most_outputs=70, longest=(150, 17, 7)):
    axes = draw(st.integers(1, 3))
    sizes = tuple(draw(st.integers(1, longest[axes - 1])) for _ in range(axes))
    side = draw(st.sampled_from([1, 3, 3, None]))
    sides = tuple(side or draw(st.sampled_from([1, 3])) for _ in range(axes))
    size = tuple(draw(st.integers(1, min(n, 3))) for n in sizes)
    stride = tuple(draw(st.integers(1, 3)) for _ in size)
    window = draw(
        st.sampled_from(
            [
                Window(False, size, size, (0,) * axes),
                Window(False, sizes, sizes, (0,) * axes),
                Window(True, size, stride, tuple(k // 2 for k in size)),
            ]
        )
    )
    flags = {
        name: draw(st.booleans())
        for name in (
            "norm",
            "accumulate",
            "corrected",
            "dweight",
            "channels_last",
            "float32_buffer",
            "after_bottleneck",
        )
    }
    grid, offset = Grid(draw(st.integers(1, 3)), sizes), draw(st.sampled_from([0, 0, 3, 8, 12]))
    return Trial(
        grid,
        draw(st.integers(1, most_inputs)),
        draw(st.integers(1, most_outputs)),
        sides,
        window,
        offset=offset,
        activation=draw(st.sampled_from([RELU, RELU, IDENTITY, Activation("leaky_relu", (0.5,))])),
        dilation=draw(st.none() | st.tuples(*[st.integers(1, 4)] * axes)),
        **flags,
    )


@st.composite
def entries(draw):
    trial = draw(trials(most_inputs=8, longest=(400, 45, 12)))
    size = tuple(draw(st.integers(1, 7)) for _ in trial.sides)
    stride = tuple(draw(st.integers(1, 4)) for _ in size)
    padding = tuple(
        draw(st.integers(max(k - n + 1, 0) // 2, k))
        for k, n in zip(size, trial.grid.sizes, strict=True)
    )
    return trial._replace(entry=Window(False, size, stride, padding))


@st.composite
def bottlenecks(draw):
    """Pointwise, and to as many outputs as the sparse kernels take, or more."""
    trial = draw(trials(most_inputs=300, longest=(500, 27, 8)))
    outputs = draw(st.one_of(st.integers(60, 200), st.integers(200, 400)))
    return trial._replace(outputs=outputs, sides=(1,) * len(trial.sides), window=None)


@st.composite
def wide_images(draw):
    trial = draw(trials(most_inputs=140, most_outputs=40))
    sizes = draw(st.sampled_from([(), (3,)])) + draw(st.tuples(*[st.integers(16, 43)] * 2))
    grid = Grid(-(-2048 // math.prod(sizes)), sizes)
    dilation = draw(st.none() | st.tuples(*[st.integers(1, 2)] * len(sizes)))
    return trial._replace(grid=grid, sides=(3,) * len(sizes), window=None, dilation=dilation)


def cpu_disagreements(level, threads, dtype, trial):
    with (
        mock.patch.dict(os.environ, DENSE_KERNELS_CPU_LEVEL=level),
        mock.patch.object(torch, "get_num_threads", lambda: threads),
    ):
        assert cpu.current_level() == level
        return disagreements(cpu.CpuKernels, CPU, dtype, trial)


@pytest.mark.parametrize("level", cpu.supported_levels())
@settings(max_examples=180)
@given(
    trial=st.one_of(trials(), trials(), entries()),
    dtype=DTYPES,
    threads=st.sampled_from([1, 2, 3, 16]),
)
def test_cpu_kernels_equal_the_reference(level, trial, dtype, threads):
    assert cpu_disagreements(level, threads, dtype, trial) == []


@pytest.mark.parametrize("level", cpu.supported_levels())
@settings(max_examples=60)
@given(
    trial=st.one_of(bottlenecks(), bottlenecks(), wide_images()),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    threads=st.sampled_from([1, 2, 3, 16]),
)
def test_cpu_kernels_for_particular_shapes_equal_the_reference(level, trial, dtype, threads):
    assert cpu_disagreements(level, threads, dtype, trial) == []


@pytest.mark.parametrize("level", cpu.supported_levels())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("sizes", "side"),
    [((75, 90), 1), ((75, 90), 3), ((9, 21, 40), 3), ((3, 1500), 3), ((900, 2), 3)],
)
def test_cpu_kernels_over_many_chunks_and_tasks(level, dtype, sizes, side):
    trial = Trial(Grid(2, sizes), 20, 5, (side,) * len(sizes))
    for after_bottleneck in {False, dtype == torch.bfloat16 and side == 3}:
        assert (
            cpu_disagreements(level, 2, dtype, trial._replace(after_bottleneck=after_bottleneck))
            == []
        )


@settings(max_examples=120)
@given(trial=st.one_of(trials(), trials(), entries()), dtype=DTYPES)
def test_the_library_route_on_a_cpu_equals_the_reference(trial, dtype):
    def library(queue, dtype):
        return LibraryKernels(cpu.CpuKernels(queue, dtype), dtype, KINDS)

    assert disagreements(library, CPU, dtype, trial) == []


def card_disagreements(dtype, trial, kinds=(), capability=90):
    def kernels(queue, dtype):
        return LibraryKernels(TritonKernels(queue, dtype), dtype, kinds, strict=True)

    with card(capability) as device, torch.backends.cudnn.flags(True, allow_tf32=True):
        return disagreements(kernels, device, dtype, trial)


@pytest.mark.compiled
@settings(max_examples=24)
@given(trial=st.one_of(*[trials(140, 40, (70, 19, 5))] * 3, entries()), dtype=DTYPES)
def test_triton_kernels_equal_the_reference(trial, dtype):
    assert card_disagreements(dtype, trial) == []


@pytest.mark.compiled
@settings(max_examples=8)
@given(trial=trials(140, 40, (70, 9, 4)), dtype=st.sampled_from([torch.float16, torch.bfloat16]))
def test_the_library_route_on_a_card_equals_the_reference(trial, dtype):
    assert card_disagreements(dtype, trial, KINDS, 75) == []


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("capability", "inputs", "outputs"), [(90, 48, 16), (90, 168, 40), (80, 48, 24)]
)
@settings(max_examples=12)
@given(batch=st.integers(1, 9), sizes=st.tuples(st.integers(6, 13), st.integers(1, 150)))
def test_the_walk_down_images_of_any_size_equals_the_reference(
    capability, inputs, outputs, batch, sizes, monkeypatch
):
    monkeypatch.setattr("dense_kernels.kernels.gpu.convolutions._LEAST_WALK", 0)
    trial = Trial(Grid(batch, sizes), inputs, outputs, (3, 3))
    assert card_disagreements(torch.bfloat16, trial, (), capability) == []


@pytest.mark.compiled
def test_tf32_operands_are_rounded_and_keep_nan(monkeypatch):
    all_ones = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32).item()
    monkeypatch.setattr(cards, "allows_tf32", lambda: True)
    with card() as device:
        weight = torch.tensor([1 + 3 * 2**-12, 1 + 2**-12, all_ones], device=device).view(1, 3, 1)
        (packed,) = TritonKernels(Queue(device), torch.float32).prepare([weight])
    torch.testing.assert_close(
        packed.flatten().cpu(),
        torch.tensor([1 + 2**-10, 1, math.nan]),
        rtol=0,
        atol=0,
        equal_nan=True,
    )


@pytest.mark.parametrize("fault", ["wrong value", "stray write"])
def test_the_comparison_notices_a_fault(fault):
    class Faulty(cpu.CpuKernels):
        def settle(self, gradient, out):
            super().settle(gradient, out)
            out.as_strided(
                (1,), (1,), out.storage_offset() + (out.shape[1] if fault == "stray write" else 0)
            ).fill_(99)

    assert disagreements(Faulty, CPU, torch.bfloat16, TRIALS[0]) == ["settle"]


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**30))
def test_division_by_multiplying_is_exact(n, value):
    packed = divisor(value)
    assert packed >> 6 < 2**32
    for dividend in (n, 2**31 - 1, max(n // value * value - 1, 0)):
        assert 2 * dividend * (packed >> 6) >> 32 >> (packed & 63) == dividend // value


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_triton_offsets_pass_two_to_the_31(device, monkeypatch):
    """Rows lie so far apart that the last are beyond 2**31 elements. Only they are touched."""
    rows, stride, dtype = 600, 2**22, torch.bfloat16
    kernels, grid = TritonKernels(Queue(torch.device(device)), dtype), Grid(1, (30, 20))
    spread = torch.empty(rows * stride, dtype=dtype, device=device).view(rows, stride)

    def results(matrix):
        torch.manual_seed(0)
        x, y, partial, pooled = (
            matrix[:, at : at + 16].copy_(torch.randn(rows, 16)) for at in (0, 16, 32, 48)
        )
        vectors = torch.rand(8, 16, device=device)
        norm, raw = Norm(*vectors[:4], 1e-5), torch.randn(16, 16, 3, 3, device=device)
        (weight,), dweight = kernels.prepare([raw]), torch.empty_like(raw)
        window = Window(False, (1, 1), (1, 1), (0, 0))
        kernels.conv(x, norm, Conv.keeping_size(weight, grid), y, None)
        kernels.moments(y, Moments(*vectors[4:6]))
        kernels.pool(y, norm, grid, window, pooled, None)
        kernels.pool_backward(
            x, norm, grid, window, pooled, None, Sink(partial, False, *vectors[6:])
        )
        kernels.conv_backward(
            x,
            norm,
            Conv.keeping_size(weight, grid),
            Gradient(y),
            Sink(partial, True, *vectors[6:]),
            dweight,
        )
        kernels.settle(Gradient(partial), x)
        kernels.activate(x, norm, y)
        kernels.finish()
        return matrix[:, :64].clone(), vectors, dweight

    monkeypatch.setattr("dense_kernels.kernels.gpu.convolutions._LEAST_WALK", math.inf)
    torch.testing.assert_close(results(spread), results(spread.new_empty(rows, 64)), rtol=0, atol=0)
