"""What counts as a dense layer, for `fuse` and for the matcher. It looks at no input and no hook."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from ..kernels.activations import IDENTITY, Activation
from ..kernels.protocol import Window
from ..torch_internals import is_plain
from . import obstacles, stock_modules
from .descriptions import Ineligible, Step


class UnitModules(NamedTuple):
    end: int  # the step after it
    skipped: Sequence[Any] = ()  # every module whose call the unit stands for
    norm: Any = None
    activation: Activation = IDENTITY
    conv: Any = None
    window: Window | None = None
    then: Activation = IDENTITY
    dropout: Any = None

    def taking(self, step: Step, **fields: Any) -> "UnitModules":
        return self._replace(end=self.end + 1, skipped=[*self.skipped, step], **fields)


def chain(steps: Sequence[Any], is_saved: bool = True) -> list[UnitModules]:
    """Norms, activations, convolutions and dropouts in a row. `is_saved` is said of the result."""
    units, at = [], 0
    while at < len(steps):
        unit = with_convolution(activated_norm(steps, at), steps)
        if unit.conv is not None and is_saved and unit.end < len(steps):
            then = stock_modules.activation_of(steps[unit.end])
            if then is not None and then.slope is not None:
                unit = unit.taking(steps[unit.end], then=then)
        units.append(with_dropout(unit, steps))
        if units[-1].end == at:
            raise Ineligible(
                f"a layer has a {name_of(steps[at:])}, which is none of the norms, activations, "
                "convolutions and dropouts that can be fused"
            )
        at = units[-1].end
    if not units or units[0].conv is None:
        rest = steps[units[0].end - (units[0].dropout is not None) :] if units else steps
        raise Ineligible(f"expected a convolution, found {name_of(rest)}")
    if units[0].norm is None and getattr(steps[0], "inplace", False):
        raise Ineligible("a layer starts with an activation in place, which overwrites its input")
    return units


def activated_norm(steps: Sequence[Any], at: int) -> UnitModules:
    """A norm and an activation, as far as the steps from `at` start with them."""
    unit = UnitModules(at)
    if at < len(steps) and (kind := stock_modules.norm_kind(norm := steps[at])) is not None:
        unit = unit.taking(norm, norm=norm)
        if kind.activates:
            if type(norm.drop) is not nn.Identity:
                raise Ineligible(f"a {type(norm).__name__} has dropout inside")
            if (activation := stock_modules.activation_of(norm.act)) is None:
                raise Ineligible(
                    f"expected an activation such as ReLU, found {name_of([norm.act])}"
                )
            return unit._replace(skipped=[norm, norm.act, norm.drop], activation=activation)
    activation = stock_modules.activation_of(steps[unit.end]) if unit.end < len(steps) else None
    return unit if activation is None else unit.taking(steps[unit.end], activation=activation)


def with_dropout(unit: UnitModules, steps: Sequence[Step]) -> UnitModules:
    follows = unit.end < len(steps) and type(steps[unit.end]) in stock_modules.DROPOUTS
    return unit.taking(steps[unit.end], dropout=steps[unit.end]) if follows else unit


def with_convolution(unit: UnitModules, steps: Sequence[Any]) -> UnitModules:
    if unit.end == len(steps) or stock_modules.class_of(steps[unit.end]) not in stock_modules.CONVS:
        return unit
    conv = steps[unit.end]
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
    return unit.taking(conv, conv=conv, window=window)


def name_of(steps: Sequence[Step]) -> str:
    if not steps:
        return "nothing"
    found = obstacles.observer(steps[0])
    return type(steps[0]).__name__ + (f" that {found}" if found else "")
