"""Makes Triton's interpreter compute as a GPU does, and check every address.

Left alone it multiplies bfloat16 as integers, truncates where a GPU rounds, lets NaN through a
maximum that drops it, and writes out of bounds in silence. `TRITON_INTERPRET=1` must be set
before Triton is imported.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from dense_kernels.kernels.gpu import launch

_extents: list[tuple[int, int]] = []


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _check(pointers: Any, mask: Any) -> None:
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    inside = np.zeros(addresses.shape, bool)
    for first, last in _extents:
        inside |= (addresses >= first) & (addresses < last)
    if _extents and not inside.all():
        raise IndexError("a kernel touched memory outside its tensors")


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return original(builder, _widened(a), _widened(b), *rest)


def _cast(original: Any, builder: Any, source: Any, to: Any) -> Any:
    if to.scalar != tl.bfloat16:
        return original(builder, _widened(source), to)
    rounded = torch.tensor(_widened(source).data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _load(original: Any, builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
    _check(pointers, mask)
    return original(builder, pointers, mask, *rest)


def _store(original: Any, builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _check(pointers, mask)
    return original(builder, pointers, value, mask, *rest)


@dataclass
class _Pointer:
    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _index_by_item(original: Any, tensor: Any, *rest: Any) -> None:
    original(tensor, *rest)
    tensor.__index__ = lambda self: int(self.handle.data.item())


def install() -> None:
    _wrap(InterpreterBuilder, "create_dot", _dot)
    _wrap(InterpreterBuilder, "cast_impl", _cast)
    _wrap(InterpreterBuilder, "create_masked_load", _load)
    _wrap(InterpreterBuilder, "create_masked_store", _store)
    # The memory is the host's already.
    GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    _wrap(interpreter, "_patch_lang_tensor", _index_by_item)
    InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    np.seterr(all="ignore")  # masked lanes hold anything
    launch.compiled = _interpreted


def _interpreted(
    kernel: Any, programs: tuple[int, ...], args: Any, constants: dict[str, Any]
) -> Any:
    """As `launch.compiled`. The interpreter needs each address to come with its dtype."""
    extents = {
        at: (arg.dtype, arg.untyped_storage().nbytes(), arg.storage_offset() * arg.itemsize)
        for at, arg in enumerate(args)
        if isinstance(arg, torch.Tensor)
    }

    def start(*values: Any) -> None:
        tensors = list(values)
        _extents.clear()
        for at, (dtype, size, offset) in extents.items():
            tensors[at] = _Pointer(values[at], dtype)
            _extents.append((values[at] - offset, values[at] - offset + size))
        if any(isinstance(value, tuple) for value in values):  # addresses of unknown extent
            _extents.clear()
        kernel[programs](*tensors, **constants)

    return start
