"""The stock modules that the fused path can stand in for, and what each computes.

Types must match exactly: a subclass may compute anything.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..kernels.activations import IDENTITY, RELU, Activation
from ..kernels.protocol import Window
from ..torch_internals import is_plain
from .descriptions import FunctionalDropout, Step


class NormKind(NamedTuple):
    axes: int | None  # spatial axes that it accepts; None for any
    activates: bool = False  # applies its children `drop` and `act`
    frozen: bool = False
    synchronised: bool = False
    over: str = "batch"  # or "instance" or "group"


_NORMS: dict[type, NormKind] = {
    nn.BatchNorm1d: NormKind(1),
    nn.BatchNorm2d: NormKind(2),
    nn.BatchNorm3d: NormKind(3),
    nn.SyncBatchNorm: NormKind(None, synchronised=True),
    nn.InstanceNorm1d: NormKind(1, over="instance"),
    nn.InstanceNorm2d: NormKind(2, over="instance"),
    nn.InstanceNorm3d: NormKind(3, over="instance"),
    nn.GroupNorm: NormKind(None, over="group"),
}
_LAZY: dict[type, type] = {
    cls: cls.cls_to_become for cls in vars(nn).values() if getattr(cls, "cls_to_become", None)
}
_NORMS |= {lazy: _NORMS[cls] for lazy, cls in _LAZY.items() if cls in _NORMS}
# By name, so that no other library is imported.
_FOREIGN_NORMS = {
    ("timm.layers.norm_act", "BatchNormAct2d"): NormKind(2, activates=True),
    ("timm.layers.norm_act", "SyncBatchNormAct"): NormKind(None, activates=True, synchronised=True),
    ("timm.layers.norm_act", "FrozenBatchNormAct2d"): NormKind(2, activates=True, frozen=True),
    ("timm.layers.norm_act", "GroupNormAct"): NormKind(None, activates=True, over="group"),
    ("torchvision.ops.misc", "FrozenBatchNorm2d"): NormKind(2, frozen=True),
}

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
AVERAGE_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
GLOBAL_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUTS = (FunctionalDropout, nn.Dropout, *CHANNEL_DROPOUTS)
_SELU = (1.6732632423543772, 1.0507009873554805, 1)
# For each class: from a module, its operator's name and then the arguments.
_Operator = Callable[[Any], tuple[Any, ...]]
ACTIVATIONS: dict[type, _Operator] = {
    nn.Identity: lambda _: (IDENTITY.name, *IDENTITY.arguments),
    nn.ReLU: lambda _: ("relu",),
    nn.LeakyReLU: lambda module: ("leaky_relu", module.negative_slope),
    nn.PReLU: lambda _: ("prelu",),
    nn.ELU: lambda module: ("elu", module.alpha, 1, 1),
    nn.CELU: lambda module: ("elu", module.alpha, 1, module.alpha and 1 / module.alpha),
    nn.SELU: lambda _: ("elu", *_SELU),
    nn.GELU: lambda module: (f"gelu.{module.approximate}",),
    nn.SiLU: lambda _: ("silu",),
    nn.Mish: lambda _: ("mish",),
    nn.Hardswish: lambda _: ("hardswish",),
    nn.Hardsigmoid: lambda _: ("hardsigmoid",),
    nn.Hardtanh: lambda module: ("hardtanh", module.min_val, module.max_val),
    nn.ReLU6: lambda module: ("hardtanh", module.min_val, module.max_val),
    nn.Softplus: lambda module: ("softplus", module.beta, module.threshold),
    nn.Sigmoid: lambda _: ("sigmoid",),
    nn.Tanh: lambda _: ("tanh",),
}
_FOREIGN_ACTIVATIONS: dict[tuple[str, str], _Operator] = {
    ("timm.layers.activations", "PReLU"): ACTIVATIONS[nn.PReLU],
    ("timm.layers.activations", "Sigmoid"): ACTIVATIONS[nn.Sigmoid],
    ("timm.layers.activations", "Tanh"): ACTIVATIONS[nn.Tanh],
    ("timm.layers.activations", "GELU"): lambda _: ("gelu.none",),
    ("timm.layers.activations", "GELUTanh"): lambda _: ("gelu.tanh",),
    ("monai.networks.blocks.activation", "Swish"): lambda module: ("silu",) * (module.alpha == 1),
}
_STOCK = frozenset((
    *CONVS, *AVERAGE_POOLS, *MAX_POOLS, *GLOBAL_POOLS, *DROPOUTS[1:],
    *ACTIVATIONS, nn.Flatten, nn.Sequential,
))  # fmt: skip


def class_of(step: Step) -> type:
    """A module's class without parametrisation, which is easily undone, and once it is not lazy."""
    cls: Any = _LAZY.get(type(step), type(step))
    return cls if cls in _STOCK or not hasattr(step, "parametrizations") else cls.__base__


def describe(tensor: Tensor) -> str:
    """What is not plain about it."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"a {type(tensor).__name__}"
    return "a tensor whose values are not laid out in its memory"


def is_stock(step: Step) -> bool:
    """Whether it is of a class whose call the fused path may skip."""
    return type(step) in _STOCK or norm_kind(step) is not None or is_activation(step)


def norm_kind(step: Step) -> NormKind | None:
    cls = type(step)
    return _NORMS.get(cls) or _FOREIGN_NORMS.get((cls.__module__, cls.__name__))


def _operator_of(cls: type) -> _Operator | None:
    return ACTIVATIONS.get(cls) or _FOREIGN_ACTIVATIONS.get((cls.__module__, cls.__name__))


def is_activation(step: Step) -> bool:
    return _operator_of(type(step)) is not None


def activation_of(step: Any) -> Activation | None:
    if type(step) is nn.ReLU:
        return RELU
    if (operator := _operator_of(type(step))) is None or not (found := operator(step)):
        return None
    name, *arguments = found
    if any([type(each) not in (int, float) for each in arguments]):  # noqa: C419
        return None
    # With a negative slope, the output does not show the input's sign.
    if (name == "leaky_relu" and arguments[0] < 0) or (name == "elu" and min(arguments) <= 0):
        return None
    weight = step.weight if name == "prelu" else None
    return Activation(name, tuple([float(each) for each in arguments]), weight)


def uses_batch_statistics(norm: nn.Module, kind: NormKind) -> bool:
    return kind.over == "batch" and not kind.frozen and (norm.training or norm.running_mean is None)


def per_axis(value: object, axes: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * axes if len(values) == 1 else values


def conv_window(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> Window | None:
    if isinstance(conv.padding, str) or not is_plain(conv.weight):
        return None
    reach = tuple(
        d * (k - 1) + 1 for k, d in zip(conv.weight.shape[2:], conv.dilation, strict=False)
    )
    axes = len(reach)
    return Window(False, reach, per_axis(conv.stride, axes), per_axis(conv.padding, axes))


def window_of(step: Step, sizes: tuple[int, ...]) -> Window | None:
    """The window of a pooling step over images of `sizes`, if it is one that `Window` describes."""
    axes, cls = len(sizes), type(step)
    if not 1 <= axes <= 3 or isinstance(step, FunctionalDropout):
        return None
    if cls is GLOBAL_POOLS[axes - 1]:
        whole = per_axis(step.output_size, axes) == (1,) * axes
        return Window(False, tuple(sizes), tuple(sizes), (0,) * axes) if whole else None
    maximum = cls is MAX_POOLS[axes - 1]
    if not (maximum or cls is AVERAGE_POOLS[axes - 1]) or step.ceil_mode:
        return None
    if maximum and (step.return_indices or per_axis(step.dilation, axes) != (1,) * axes):
        return None
    if getattr(step, "divisor_override", None) is not None:
        return None
    size = per_axis(step.kernel_size, axes)
    window = Window(
        maximum, size, per_axis(step.stride or size, axes), per_axis(step.padding, axes)
    )
    if not len(size) == len(window.stride) == len(window.padding) == axes:
        return None
    valid = [s > 0 and k > 0 and 0 <= 2 * p <= k for k, s, p in zip(*window[1:4], strict=True)]
    return window if all(valid) else None
