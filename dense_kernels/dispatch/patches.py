"""Whether calling a stock module would run anything but its library's own code.

Tools replace methods and functions, also before this package is imported. So each is judged by
where it was defined, and not by what was there at first.
"""

import itertools
import operator
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import torch_internals

# What a call passes through on an instance or its classes.
CALLS = ("__call__", "_call_impl", "__getattribute__", "__getattr__")
METHODS = (
    "forward",
    "_conv_forward",
    "_check_input_dim",
    "_apply_instance_norm",
    "_get_no_batch_dim",
    "_check_non_zero_input_channels",
    "__iter__",
)
_STATE = re.compile(
    "weight|bias|running_(mean|var)|num_batches_tracked|training|eps|momentum|track_running_stats|"
    "kernel_size|stride|padding(_mode)?|dilation|groups|ceil_mode|output_size|p|inplace|"
    "negative_slope|alpha|approximate|min_val|max_val|beta|threshold|num_groups"
)
# The functions behind each kind of module, wherever torch has one of that name.
_OWNERS = {
    "torch.nn.functional": functional,
    "torch": torch,
    **torch_internals.function_tables,
    "torch.Tensor": Tensor,
}
_FUNCTIONS = {
    r"Conv(\d)d": "conv{}d",
    r".*BatchNorm.*": "batch_norm add_",
    r"ReLU": "relu relu_",
    r"LeakyReLU": "leaky_relu leaky_relu_",
    r"InstanceNorm.*": "instance_norm",
    r"GroupNorm.*": "group_norm",
    r"([CS]?ELU|PReLU|SiLU|Mish|Hard(?:swish|sigmoid|tanh)|Softplus|Sigmoid|Tanh)": "{0} {0}_",
    r"GELU.*": "gelu",
    r"ReLU6": "hardtanh hardtanh_",
    r"Swish": "sigmoid __mul__",
    r"MaxPool(\d)d": "max_pool{}d",
    r"AvgPool(\d)d": "avg_pool{}d",
    r"AdaptiveAvgPool(\d)d": "adaptive_avg_pool{}d",
    r"Dropout": "dropout dropout_",
    r"Dropout(\d)d": "dropout{}d feature_dropout feature_dropout_",
    r"Flatten": "flatten",
    r"Dense": "cat concat concatenate add mul __add__ __mul__",
}


class _Findings:
    """The verdict on each class that was asked about, and all that those rest on."""

    def __init__(self) -> None:
        self.verdicts: dict[type, str] = {}
        self.namespaces: dict[type, Mapping[str, Any]] = {}
        self.owners: list[object] = []
        self.names: list[str] = []
        self.values: list[object] = []

    def read(self) -> list[object]:
        members = itertools.chain.from_iterable(
            [each.values() for each in self.namespaces.values()]
        )
        return [*map(getattr, self.owners, self.names, itertools.repeat(None)), *members]

    def including(self, cls: type) -> "_Findings":
        """A copy, as other threads may be reading this one."""
        more, slots = _Findings(), list(_functions_of(cls))
        more.namespaces = self.namespaces | {each: vars(each) for each in cls.__mro__[:-1]}
        more.owners = self.owners + [owner for _, owner, _ in slots]
        more.names = self.names + [name for _, _, name in slots]
        more.values = more.read()
        more.verdicts = self.verdicts | {cls: _judge(cls)}
        return more


_findings = _Findings()
generation = 0  # advances with each change to what a verdict rests on


def refresh() -> None:
    """Forgets the verdicts if anything was patched or restored. Each call of a model starts here."""
    global _findings, generation
    if torch.compiler.is_compiling():
        return
    found, before = (findings := _findings).read(), findings.values
    if len(found) != len(before) or not all(map(operator.is_, found, before)):
        _findings, generation = _Findings(), generation + 1


def patch_of(cls: type) -> str:
    """The name of what is patched on the way through one of torch's or timm's classes, or nothing."""
    global _findings
    if (verdict := _findings.verdicts.get(cls)) is None:
        refresh()
        _findings = findings = _findings.including(cls)
        verdict = findings.verdicts[cls]
    return verdict


@torch_internals.constant_when_compiled
def patch_now(cls: type) -> str:
    """`patch_of`, which `torch.compile` calls once as it traces."""
    return _judge(cls)


def _functions_of(cls: type) -> Iterator[tuple[str, object, str]]:
    """Each place in which a call of `cls` looks up a function, or the module that has those."""
    for each in cls.__mro__:
        if "F" in vars(home := sys.modules[each.__module__]):
            yield home.__name__, home, "F"
    for pattern, names in _FUNCTIONS.items():
        if match := re.fullmatch(pattern, cls.__name__):
            for label, owner in _OWNERS.items():
                yield from [
                    (label, owner, name)
                    for name in names.format(*match.groups()).lower().split()
                    if hasattr(owner, name)
                ]


def _judge(cls: type) -> str:
    for label, owner, name in _functions_of(cls):
        value = getattr(owner, name)
        if not (value is functional if name == "F" else _is_own_function(name, value)):
            return f"{label}.{name}"
    for each in cls.__mro__[:-1]:
        for name, value in vars(each).items():
            if (name in CALLS or name in METHODS) and not _is_own_method(each, name, value):
                return f"{each.__name__}.{name}"
            if _STATE.fullmatch(name) and hasattr(value, "__get__"):
                return f"{each.__name__}.{name}"
    return ""


def _is_own_method(cls: type, name: str, value: object) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    if cls is nn.Module and name == "forward":
        return True  # a placeholder, which every class overrides
    name = "_wrapped_call_impl" if name == "__call__" else name
    return any(
        value.__code__.co_qualname == f"{each.__qualname__}.{name}"
        and value.__globals__["__name__"] == each.__module__
        for each in cls.__mro__
    )


def _is_own_function(name: str, value: object) -> bool:
    if isinstance(value, types.FunctionType):
        origin = value.__globals__["__name__"], value.__code__.co_qualname
        dispatches = origin == ("torch._jit_internal", "boolean_dispatch.<locals>.fn")
        return origin == (functional.__name__, name) or (dispatches and value.__name__ == name)
    return (
        isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType)
        and value.__name__ == name
    )
