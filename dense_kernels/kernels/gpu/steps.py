"""What the Triton kernels share: their decorator, and small steps.

Sizes are run-time arguments that Triton does not specialise on, so that a model needs few
binaries. Where wide loads depend on a size, a constexpr such as `X_ALIGN` says how many elements
divide it. Row numbers are 32-bit, and offsets 64-bit.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

# Triton evaluates annotations, and accepts only its own types there.
Block: TypeAlias = tl.tensor  # a value inside a kernel
Pointer: TypeAlias = tl.tensor  # a tensor or None; its 16-byte alignment is specialised on
Loose: TypeAlias = tl.pointer_type  # the same, but its alignment is not worth a binary


def kernel(function: Callable[..., None]) -> Any:
    kinds = function.__annotations__.items()
    return triton.jit(
        function,
        do_not_specialize=[name for name, kind in kinds if kind is tl.int32 or kind is tl.int64],
        do_not_specialize_on_alignment=[name for name, kind in kinds if kind is Loose],
    )


def divisor(value: int) -> int:
    """A multiplier and a shift in one integer, with which `divide` divides by `value`."""
    shift = 31 + (value - 1).bit_length()
    return -(-(1 << shift) // value) << 6 | shift


@triton.jit
def divide(n: Block, by: Block) -> Block:
    """`n // value` for `0 <= n < 2**31`, where `by = divisor(value)`."""
    multiplier = (by >> 6).to(tl.uint32).to(tl.uint64)
    return ((n.to(tl.uint32).to(tl.uint64) * multiplier) >> (by & 63).to(tl.uint64)).to(tl.int32)


@triton.jit
def coordinates(
    rows: Block,
    depth: Block,
    height: Block,
    width: Block,
    by_depth: Block,
    by_height: Block,
    by_width: Block,
) -> Block:
    """Each row's image, z, y and x."""
    line = divide(rows, by_width)
    plane = divide(line, by_height)
    image = divide(plane, by_depth)
    return image, plane - image * depth, line - plane * height, rows - line * width


@triton.jit
def whole(n: Block, ALIGN: tl.constexpr) -> Block:
    """`n` rounded up to a multiple of ALIGN, in a way that tells the compiler so."""
    return (n + (ALIGN - 1)) // ALIGN * ALIGN


@triton.jit
def row_starts(rows: Block, stride: Block, ALIGN: tl.constexpr) -> Block:
    return tl.cast(rows, tl.int64) * whole(stride, ALIGN)


@triton.jit
def load_vector(vector: Block, columns: Block, mask: Block) -> Block:
    return tl.load(vector + columns, mask, 0).to(tl.float32)


@triton.jit
def load_norm(
    mean: Block, var: Block, gamma: Block, beta: Block, eps: Block, columns: Block, mask: Block
) -> Block:
    """A BN's mean, scale and beta."""
    scale = load_vector(gamma, columns, mask) * tl.rsqrt(load_vector(var, columns, mask) + eps)
    return load_vector(mean, columns, mask), scale, load_vector(beta, columns, mask)


@triton.jit
def normalise(x: Block, mean: Block, scale: Block, beta: Block) -> Block:
    """The ReLU's input. Forward and backward share it, and so agree on the mask."""
    centred, scale = tl.broadcast(x.to(tl.float32) - mean, scale)
    centred, beta = tl.broadcast(centred, beta)
    return tl.fma(centred, scale, beta)


@triton.jit
def relu(x: Block) -> Block:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def operand(x: Block, dtype: tl.constexpr, PRECISION: tl.constexpr) -> Block:
    """`x` as a tensor core's operand. Left to itself, TF32 would truncate instead of rounding."""
    if PRECISION == "tf32":
        x = x.to(tl.float32)
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x.to(dtype)


@triton.jit
def settled(partial: Block, values: Block, offset: Block, slope: Block, mean: Block) -> Block:
    return partial.to(tl.float32) - offset - (values.to(tl.float32) - mean) * slope


@triton.jit
def sides(low: Block, high: Block) -> Block:
    """Two bits for an axis. A pixel's edges and a tap's direction share one if the tap is outside."""
    return low.to(tl.int32) | high.to(tl.int32) << 1


@triton.jit
def store_moments(
    partials: Block,
    group: Block,
    channels: Block,
    columns: Block,
    mask: Block,
    count: Block,
    pivot: Block,
    total: Block,
    squares: Block,
) -> None:
    """Writes a group's mean and squared deviations, from its sums of deviations from `pivot`."""
    shift = total / count
    tl.store(partials + 2 * group * channels + columns, pivot + shift, mask)
    tl.store(partials + (2 * group + 1) * channels + columns, squares - total * shift, mask)
