"""A stage as operators, which is how `torch.compile` sees it.

`stage` is the autograd node. It decomposes into `stage_forward` and `stage_backward`, which stay
opaque. Operators take no tuples, so each ends with the fields of `_Flat`.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.activations import Activation
from ..kernels.protocol import Grid, Window, as_matrix
from ..kernels.queue import Tensors
from ..plan import cache, passes, shapes
from ..schedule.buffers import Saved
from ..schedule.stage import (
    Convolution,
    Dropout,
    Normalisation,
    Options,
    Outline,
    Residual,
    Signature,
    Unit,
)
from . import function

_FLAT = (
    "int[] chain_lengths, bool[] present, float[] eps, int[] norm_groups, str activations, "
    "float[] activation_arguments, int[] kernel_sizes, int[] dilations, int[] groups, "
    "float[] drop_rates, SymInt[] pool, bool maximum, int[] entry, str backend, ScalarType dtype, "
    "bool prepend, bool recompute, bool channels_last, bool only_new, float[] residual"
)
_SCHEMAS = {
    "stage": f"(Tensor x, Tensor[] tensors, {_FLAT}) -> (Tensor, Tensor)",
    "stage_forward": f"(Tensor x, Tensor[] tensors, bool save, {_FLAT}) -> Tensor[]",
    "stage_backward": "(Tensor dy, Tensor[] tensors, Tensor[] saved, bool[] needed, SymInt[] shape, "
    f"ScalarType input_dtype, bool input_channels_last, {_FLAT}) -> Tensor[]",
}


class _Flat(NamedTuple):
    """An outline. A window is its size, stride and padding in one list."""

    chain_lengths: list[int]  # of each layer, and then of the tail
    present: list[bool]  # for each of each unit's `tensors()`
    eps: list[float]  # 0 where there is no norm
    norm_groups: list[int]
    activations: str  # two for each unit: a name, with a mark for each of its arguments
    activation_arguments: list[float]
    kernel_sizes: list[int]
    dilations: list[int]
    groups: list[int]
    drop_rates: list[float]
    pool: list[int]
    maximum: bool
    entry: list[int]
    backend: str
    dtype: torch.dtype
    prepend: bool
    recompute: bool
    channels_last: bool
    only_new: bool
    residual: list[float]  # its scale, if there is one

    @staticmethod
    def of(outline: Outline) -> "_Flat":
        units, options, window = outline.units, outline.options, outline.window
        activations = [each for unit in units for each in (unit.activation, unit.then)]
        windows = [unit.conv.window for unit in units if unit.conv is not None]
        return _Flat(
            [len(chain) for chain in (*outline.layers, outline.tail)],
            [tensor is not None for unit in units for tensor in unit.tensors()],
            [0.0 if unit.norm is None else unit.norm.eps for unit in units],
            [unit.groups for unit in units],
            " ".join([each.name + "*" * len(each.arguments) for each in activations]),
            [argument for each in activations for argument in each.arguments],
            [side for each in windows for side in each.size],
            [step for each in windows for step in each.dilation or each.stride],
            [each.groups for each in windows],
            [0.0 if unit.dropout is None else unit.dropout.rate for unit in units],
            _listed(window), window is not None and window.maximum,
            _listed(None if outline.entry is None else outline.entry.window),
            options.backend, options.dtype, options.prepend, options.recompute, options.channels_last,
            options.only_new, [] if options.residual is None else [options.residual.scale],
        )  # fmt: skip

    def outline(self, axes: int) -> Outline:
        present, sides = iter([flag or None for flag in self.present]), iter(self.kernel_sizes)
        steps, groups, units = iter(self.dilations), iter(self.groups), []
        arguments = iter(self.activation_arguments)
        activations = (
            Activation(name.rstrip("*"), _take(arguments, name.count("*")))
            for name in self.activations.split()
        )
        for eps, norm_groups, rate in zip(self.eps, self.norm_groups, self.drop_rates, strict=True):
            *vectors, weight, bias, slopes = _take(present, 7)
            window = weight and Window.keeping_size(
                _take(sides, axes), _take(steps, axes), next(groups)
            )
            conv, dropout = weight and Convolution(weight, bias, window), Dropout(rate)
            norm = Normalisation._make([*vectors, eps, norm_groups]) if eps else None
            activation, then = next(activations)._replace(weight=slopes), next(activations)
            units.append(Unit(norm, activation, conv, dropout if rate else None, then))
        rest = iter(units)
        *layers, tail = [_take(rest, length) for length in self.chain_lengths]
        options = Options(
            self.backend, self.dtype, self.prepend, self.recompute, self.channels_last, True,
            None, self.only_new, Residual(self.residual[0]) if self.residual else None,
        )  # fmt: skip
        first: Any = _window(self.entry, False)
        entry = first and Convolution._make([True, None, first])
        return Outline(tuple(layers), tail, _window(self.pool, self.maximum), options, entry)


def _take(values: Iterator[Any], count: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(values, count))


def _listed(window: Window | None) -> list[int]:
    return [] if window is None else [*window.size, *window.stride, *window.padding]


def _window(listed: list[int], maximum: bool) -> Window | None:
    axes = len(listed) // 3
    size, stride, padding = [tuple(listed[at * axes : (at + 1) * axes]) for at in range(3)]
    return Window(maximum, size, stride, padding) if listed else None


def call(outline: Outline, tensors: Sequence[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The stage's output and its moments."""
    return torch.ops.dense_kernels.stage(x, list(tensors), *_Flat.of(outline))


def _stage(x: Tensor, tensors: list[Tensor], *flat: Any) -> tuple[Tensor, Tensor]:
    outline, moments = _Flat(*flat).outline(x.dim() - 2), list[Tensor]()
    return function.apply(outline, x, tensors, moments.append, _Traced), moments[0]


def _stood_in(saved: Saved) -> list[Tensor]:
    """A list of tensors cannot hold None, so an empty vector stands for it."""
    return [saved.moments.new_empty(0) if tensor is None else tensor for tensor in saved.flat()]


def _saved(flat: Sequence[Tensor]) -> Saved:
    return Saved.of([None if tensor.dim() == 1 else tensor for tensor in flat])


class _Traced:
    """`passes`, through the operators."""

    @staticmethod
    def forward(outline: Outline, x: Tensor, tensors: Any, save: bool) -> tuple[Tensor, Saved]:
        y, *flat = torch.ops.dense_kernels.stage_forward(x, tensors, save, *_Flat.of(outline))
        saved = _saved(flat)._replace(image=x if outline.entry else None)
        in_place = outline.reads_in_place(Signature.of(x))
        return y, saved._replace(buffer=as_matrix(x)) if in_place else saved

    @staticmethod
    def backward(
        outline: Outline, signature: Signature, dy: Tensor, tensors: Any, saved: Saved, needed: Any
    ) -> Tensors:
        (batch, sizes), channels, dtype, last = signature
        arguments = dy, tensors, _stood_in(saved), needed, [batch, channels, *sizes], dtype, last
        found = iter(torch.ops.dense_kernels.stage_backward(*arguments, *_Flat.of(outline)))
        return [next(found) if flag else None for flag in needed]


def _forward(run: Any, x: Tensor, tensors: list[Tensor], save: bool, *flat: Any) -> list[Tensor]:
    outline = _Flat(*flat).outline(x.dim() - 2)
    y, saved = passes.forward(outline, x, tensors, save, run)
    if outline.reads_in_place(Signature.of(x)):  # an operator may not return its input
        saved = saved._replace(buffer=None)
    return [y, *_stood_in(saved._replace(image=None))]


def _backward(
    run: Any, dy: Tensor, tensors: list[Tensor], saved: list[Tensor], needed: list[bool],
    shape: list[int], dtype: torch.dtype, channels_last: bool, *flat: Any,
) -> list[Tensor]:  # fmt: skip
    batch, channels, *sizes = shape
    signature = Signature(Grid(batch, tuple(sizes)), channels, dtype, channels_last)
    outline = _Flat(*flat).outline(len(sizes))
    found = passes.backward(outline, signature, dy, tensors, _saved(saved), needed, run)
    return [gradient for gradient in found if gradient is not None]


for _name, _schema in _SCHEMAS.items():
    torch.library.define(f"dense_kernels::{_name}", _schema, tags=(torch.Tag.needs_exact_strides,))
torch.library.impl("dense_kernels::stage", "CompositeImplicitAutograd", _stage)
for _name, _pass in (("forward", _forward), ("backward", _backward)):
    _name = f"dense_kernels::stage_{_name}"
    torch.library.impl(_name, "default", functools.partial(_pass, cache.run))
    torch.library.register_fake(_name, functools.partial(_pass, shapes.run))
