"""What counts as a dense layer, for `fuse` and for the matcher. It looks at no input and no hook."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from ..kernels.activations import Activation
from ..kernels.protocol import Window
from ..torch_internals import is_plain
from . import obstacles, stock_modules
from .descriptions import Ineligible, Step


class UnitModules(NamedTuple):
    norm: Any
    activation: Activation
    skipped: list[Any]  # every module whose call the unit stands for
    end: int  # the step after it
    conv: Any = None
    window: Window | None = None
    dropout: Any = None


def layer(steps: Sequence[Step]) -> list[UnitModules]:
    """A norm, an activation and a convolution with any dropout, once or twice."""
    units = [with_convolution(activated_norm(steps, 0), steps)]
    if (end := units[0].end) < len(steps) and stock_modules.norm_kind(steps[end]):
        units.append(with_convolution(activated_norm(steps, end), steps))
    if (end := units[-1].end) < len(steps):
        raise Ineligible(f"a layer has a {type(steps[end]).__name__} after its convolutions")
    return units


def activated_norm(steps: Sequence[Any], at: int) -> UnitModules:
    if at == len(steps) or (kind := stock_modules.norm_kind(steps[at])) is None:
        raise Ineligible(f"expected a BatchNorm, found {_name(steps[at:])}")
    norm = steps[at]
    if kind.activates and type(norm.drop) is not nn.Identity:
        raise Ineligible(f"a {type(norm).__name__} has dropout inside")
    after = [norm.act, norm.drop] if kind.activates else list(steps[at + 1 : at + 2])
    if not after or (activation := stock_modules.activation_of(after[0])) is None:
        raise Ineligible(f"expected an activation such as ReLU, found {_name(after)}")
    return UnitModules(norm, activation, [norm, *after], at + 2 - kind.activates)


def with_convolution(unit: UnitModules, steps: Sequence[Any]) -> UnitModules:
    rest = list(steps[unit.end : unit.end + 2])
    if not rest or stock_modules.class_of(rest[0]) not in stock_modules.CONVS:
        raise Ineligible(f"expected a convolution, found {_name(rest)}")
    conv = rest[0]
    plain = type(conv) in stock_modules.CONVS and is_plain(weight := conv.weight)
    sides = weight.shape[2:] if plain else conv.kernel_size
    if conv.stride != (1,) * len(sides) or any([side % 2 == 0 for side in sides]):  # noqa: C419
        raise Ineligible("a convolution is strided, or has a side of even size")
    dilation = stock_modules.per_axis(conv.dilation, len(sides))
    if len(dilation) != len(sides) or min(dilation) < 1:
        raise Ineligible("a convolution's dilation does not suit its weight")
    window = Window.keeping_size(sides, dilation, conv.groups)
    padding = stock_modules.per_axis(conv.padding, len(sides))
    if (conv.padding != "same" and padding != window.padding) or conv.padding_mode != "zeros":
        raise Ineligible("a convolution is not padded with zeros to keep the size")
    taken = rest if len(rest) > 1 and type(rest[1]) in stock_modules.DROPOUTS else rest[:1]
    dropout = taken[1] if len(taken) > 1 else None
    skipped, end = [*unit.skipped, *taken], unit.end + len(taken)
    return UnitModules(unit.norm, unit.activation, skipped, end, conv, window, dropout)


def _name(steps: Sequence[Step]) -> str:
    if not steps:
        return "nothing"
    found = obstacles.observer(steps[0])
    return type(steps[0]).__name__ + (f" that {found}" if found else "")
