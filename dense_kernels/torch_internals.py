"""PyTorch's private names, each looked up once.

A release may drop any of them. Some have a slower substitute here. Without any other, `BLOCKER`
keeps every call on the stock modules.
"""

import contextlib
import ctypes
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .errors import BackendWarning

Function = TypeVar("Function")
_essential: dict[str, bool] = {}  # of each missing name


def _find(name: str, substitute: Any = lambda *_: False, essential: bool = True) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        _essential[f"torch.{name}"] = essential
        return substitute


def _exported(name: str, substitute: Any = None) -> Any:
    # Linux and macOS also search what a library depends on. Windows finds a loaded one by its name.
    for library in (torch._C.__file__, "torch_cpu.dll", "libiomp5md.dll"):
        with contextlib.suppress(AttributeError, OSError):
            return ctypes.CDLL(library)[name]
    _essential[name] = False
    return substitute


parallel_for = _exported("torch_parallel_for")
set_own_threads = _exported("omp_set_num_threads", lambda _: None)  # for this thread alone
functorch_is_active = _find("_C._are_functorch_transforms_active")
dispatch_modes = _find("_C._len_torch_dispatch_stack")
has_storage, is_zero_tensor = _find("_C._has_storage"), _find("Tensor._is_zerotensor")
without_function_modes = _find("_C.DisableTorchFunction", contextlib.nullcontext)
without_subclasses = _find("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
function_tables = {f"torch.{name}": _find(name) for name in ("_C._nn", "_VF")}
profiler_is_on = _find("autograd._profiler_enabled", essential=False)
pytree = _find("utils._pytree", essential=False)
foreach = {name: _find(f"_foreach_{name}_", None, False) for name in ("add", "mul", "copy")}
_function_modes = _find("_C._len_torch_function_stack")
_function_mode_stack = _find("overrides._get_current_function_mode_stack")
_select_conv = _find("_C._select_conv_backend")
_conv_format = _find("_C._conv_determine_backend_memory_format")
_tensor_guards = _find("_C._dynamo.guards.TensorGuards", None, essential=False)
_empty_strided = {
    kind: _find(f"_C._dynamo.guards._empty_strided_{kind}", None, False) for kind in ("cpu", "cuda")
}

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
for _name in HOOKS:
    _find(f"nn.modules.module._global{_name}")
    if _name not in vars(nn.Module()):
        _essential[f"torch.nn.Module.{_name}"] = True
_find("nn.Conv2d._conv_forward")
_find("compiler._is_exporting_flag")
_find("autograd.forward_ad._current_level")
if torch.distributed.is_available():
    _find("distributed.ProcessGroup._get_backend_name")

BLOCKER = next((f"this PyTorch has no {name}" for name in _essential if _essential[name]), "")
if _essential:
    _path = "the stock modules run" if BLOCKER else "a slower path runs"
    warnings.warn(
        f"{_path}, because this PyTorch has no {', '.join(_essential)}",
        BackendWarning,
        stacklevel=2,
    )


def has_hook(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks
        or module._backward_hooks or module._backward_pre_hooks
    )  # fmt: skip


def has_global_hook() -> bool:
    hooks = nn.modules.module
    return bool(
        hooks._global_forward_hooks or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks or hooks._global_backward_pre_hooks
    )  # fmt: skip


def is_exporting() -> bool:
    """In torch 2.11, the public function also says True under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def forward_ad_is_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def function_mode_is_active() -> bool:
    """Other than that of `torch.set_default_device`."""
    return _function_modes() > 0 and any(
        type(mode).__name__ != "DeviceContext" for mode in _function_mode_stack()
    )


def backend_name(group: Any) -> str:
    return str(group._get_backend_name())


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read its values as strided memory. It asks nothing of a subclass."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return torch.compiler.is_compiling() or not (tensor.is_neg() or is_zero_tensor(tensor))


def conv_keeps_channels_last(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    """Whether the library that stock would choose for this convolution can work channels-last."""
    last = x.new_empty([2] * x.dim()).movedim(-1, 1)
    backend = _select_conv(x, weight, None, *geometry)
    return bool(_conv_format(last, last, backend) != torch.contiguous_format)


def same_forms(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of as many distinct tensors, for these types, dtypes, devices, shapes and strides.

    It holds no tensor. Without PyTorch's own it always fails, and nothing is remembered.
    """
    if _tensor_guards is None:
        return lambda *_: False
    return _tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty_strided`, past the dispatcher as in compiled code. `device` must be current."""
    if direct := _empty_strided.get(device.type):
        return functools.partial(direct, tuple(shape), tuple(strides), dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def constant_when_compiled(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
