"""The small steps that the Triton kernels share. Row numbers are 32-bit, and offsets 64-bit."""

from typing import TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor  # a value inside a kernel; Triton accepts only its own types there


def divisor(value: int) -> int:
    """A multiplier and a shift in one integer, with which `divide` divides by `value`."""
    shift = (value - 1).bit_length()
    return -(-(1 << 31 + shift) // value) << 6 | shift


@triton.jit
def divide(n: Block, by: Block) -> Block:
    """`n // value` for `0 <= n < 2**31`, where `by = divisor(value)`."""
    high = tl.umulhi((n * 2).to(tl.uint32), (by >> 6).to(tl.uint32))
    return (high >> (by & 63).to(tl.uint32)).to(tl.int32)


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
def window_rows(rows: Block, grid: Block, steps: Block) -> Block:
    """The row at which each pixel's window starts, in a matrix of larger images.

    `grid` is as `coordinates` takes it. `steps` are the rows to the next image, plane and line.
    """
    image, z, y, at = coordinates(rows, *grid)
    return image * steps[0] + z * steps[1] + y * steps[2] + at


@triton.jit
def tap_rows(tap: Block, sides: Block, steps: Block) -> Block:
    """How many rows into a window each tap lies, given the window's height and width and the
    rows to the next tap along each axis."""
    line = tap // sides[1]
    return line // sides[0] * steps[0] + line % sides[0] * steps[1] + tap % sides[1] * steps[2]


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
def affine(centred: Block, scale: Block, beta: Block) -> Block:
    """The ReLU's input. Forward and backward share it, and so agree on the mask."""
    centred, scale = tl.broadcast(centred, scale)
    centred, beta = tl.broadcast(centred, beta)
    return tl.fma(centred, scale, beta)


@triton.jit
def normalise(x: Block, mean: Block, scale: Block, beta: Block) -> Block:
    """`affine` for a tile whose columns are channels."""
    return affine(x.to(tl.float32) - mean[None, :], scale[None, :], beta[None, :])


@triton.jit
def relu(x: Block) -> Block:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def rectified(x: Block, SLOPE: tl.constexpr) -> Block:
    """A ReLU with that slope below zero."""
    return relu(x) if SLOPE == 0 else x if SLOPE == 1 else tl.where(x > 0, x, x * SLOPE)


@triton.jit
def rectified_backward(g: Block, x: Block, SLOPE: tl.constexpr) -> Block:
    return (
        tl.where(x <= 0, 0, g) if SLOPE == 0 else g if SLOPE == 1 else tl.where(x > 0, g, g * SLOPE)
    )


@triton.jit
def operand(x: Block, dtype: tl.constexpr, PRECISION: tl.constexpr) -> Block:
    """`x` as a tensor core's operand. Left to itself, TF32 would truncate instead of rounding."""
    if PRECISION == "tf32":
        x = x.to(tl.float32)
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x.to(dtype)


@triton.jit
def narrowed(
    x: Block,
    dtype: tl.constexpr,
    RELU: tl.constexpr,
    beside: Block = None,
    PINNED: tl.constexpr = False,
) -> Block:
    """`x` or its ReLU as `dtype`. One instruction does that for two 16-bit values, and keeps NaN.

    A tile `beside` it is not read, but keeps Triton from computing `x` again in another layout.
    """
    if dtype == tl.float32:
        return relu(x) if RELU else x
    else:
        CODE: tl.constexpr = "cvt.rn.relu." if RELU else "cvt.rn."
        PAIR: tl.constexpr = "f16x2" if dtype == tl.float16 else "bf16x2"
        return tl.inline_asm_elementwise(
            CODE + PAIR + ".f32 $0, $2, $1;", "=r,r,r,r,r", [x, x if beside is None or PINNED else beside],
            x.to(dtype).dtype, is_pure=not PINNED, pack=2,
        )  # fmt: skip


@triton.jit
def activated(
    x: Block,
    dtype: tl.constexpr,
    PRECISION: tl.constexpr,
    SLOPE: tl.constexpr,
    beside: Block = None,
    PINNED: tl.constexpr = False,
) -> Block:
    """`operand(rectified(x))`."""
    if SLOPE != 0:
        x = rectified(x, SLOPE)
    return operand(narrowed(x, dtype, SLOPE == 0, beside, PINNED), dtype, PRECISION)


@triton.jit
def product(
    a: Block, b: Block, sums: Block, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr
) -> Block:
    """`sums + a @ b`, for sums that may be held transposed."""
    if TRANSPOSED:
        a, b = tl.trans(b), tl.trans(a)
    if a.dtype == tl.float32 and PRECISION == "ieee":  # short sums round less than one long one
        return plus(tl.dot(a, b, input_precision=PRECISION), sums)
    return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def plus(a: Block, b: Block) -> Block:
    """`a + b`, in a way that Triton does not fold into the product that made `a`."""
    return tl.fma(a, tl.full(a.shape, 1, tl.float32), b)


@triton.jit
def landed(sums: Block) -> Block:
    """`sums` itself, at no cost. Using it makes Triton wait for its product within this trip.

    If a product stays in flight across a loop's trips, ptxas may serialise all of a kernel's.
    """
    return plus(sums, tl.full(sums.shape, -(2**31), tl.int32).to(tl.float32, bitcast=True))  # -0


@triton.jit
def settled(partial: Block, values: Block, offset: Block, slope: Block, mean: Block) -> Block:
    if values.dtype != tl.float32:  # one vector fewer in registers; 16 bits round far more
        return partial.to(tl.float32) - (offset - mean * slope) - values.to(tl.float32) * slope
    return partial.to(tl.float32) - offset - (values.to(tl.float32) - mean) * slope
