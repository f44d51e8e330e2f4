"""The stock modules that the fused path can stand in for, and what each computes.

Types must match exactly: a subclass may compute anything.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..kernels.activations import RELU, Activation
from ..kernels.protocol import Window
from ..torch_internals import is_plain
from .descriptions import FunctionalDropout, Step


class NormKind(NamedTuple):
    axes: int | None  # spatial axes that it accepts; None for any
    activates: bool = False  # applies its children `drop` and `act`
    frozen: bool = False
    synchronised: bool = False


_NORMS: dict[type, NormKind] = {
    nn.BatchNorm1d: NormKind(1),
    nn.BatchNorm2d: NormKind(2),
    nn.BatchNorm3d: NormKind(3),
    nn.SyncBatchNorm: NormKind(None, synchronised=True),
}
# By name, so that no other library is imported.
_FOREIGN_NORMS = {
    ("timm.layers.norm_act", "BatchNormAct2d"): NormKind(2, activates=True),
    ("timm.layers.norm_act", "SyncBatchNormAct"): NormKind(None, activates=True, synchronised=True),
    ("timm.layers.norm_act", "FrozenBatchNormAct2d"): NormKind(2, activates=True, frozen=True),
    ("torchvision.ops.misc", "FrozenBatchNorm2d"): NormKind(2, frozen=True),
}

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
AVERAGE_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
GLOBAL_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUTS = (FunctionalDropout, nn.Dropout, *CHANNEL_DROPOUTS)
ACTIVATIONS = {
    nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.ELU: "elu", nn.GELU: "gelu", nn.SiLU: "silu",
    nn.Mish: "mish", nn.Hardswish: "hardswish",
}  # fmt: skip
_STOCK = frozenset((
    *CONVS, *AVERAGE_POOLS, *MAX_POOLS, *GLOBAL_POOLS, *DROPOUTS[1:],
    *ACTIVATIONS, nn.Identity, nn.Flatten, nn.Sequential,
))  # fmt: skip


def class_of(step: Step) -> type:
    """Parametrisation is undone as easily as it is done, so a module's class from before it."""
    cls: Any = type(step)
    return cls if cls in _STOCK or not hasattr(step, "parametrizations") else cls.__base__


def describe(tensor: Tensor) -> str:
    """What is not plain about it."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"a {type(tensor).__name__}"
    return "a tensor whose values are not laid out in its memory"


def is_stock(step: Step) -> bool:
    """Whether it is of a class whose call the fused path may skip."""
    return type(step) in _STOCK or norm_kind(step) is not None


def norm_kind(step: Step) -> NormKind | None:
    cls = type(step)
    return _NORMS.get(cls) or _FOREIGN_NORMS.get((cls.__module__, cls.__name__))


def activation_of(step: Any) -> Activation | None:
    if (cls := type(step)) is nn.ReLU:
        return RELU
    if cls is nn.LeakyReLU or cls is nn.ELU:
        argument = step.alpha if cls is nn.ELU else step.negative_slope
        # In place and with a negative one, stock has no gradient.
        plain = type(argument) in (int, float) and argument >= 0
        return Activation(ACTIVATIONS[cls], (float(argument),)) if plain else None
    exact = cls is not nn.GELU or step.approximate == "none"
    return Activation(ACTIVATIONS[cls]) if cls in ACTIVATIONS and exact else None


def uses_batch_statistics(norm: nn.Module, kind: NormKind) -> bool:
    return not kind.frozen and (norm.training or norm.running_mean is None)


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
