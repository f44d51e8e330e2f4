"""Packs a pass's weights, and adds up their gradients' shares, many weights to a launch.

A packed weight is [outputs, taps, inputs], with outputs and inputs padded with zeros to a multiple
of 8. So it is channels-last, as libraries like it too. A share of a gradient is laid out alike.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..queue import Queue
from .binaries import Kernel, Pointer, Table, Unaligned
from .primitives import Block, operand, whole
from .tiles import ceil_div, round_up

_PACK_SLOTS, _PACK_BLOCK = 64, 2048
_SUM_SLOTS, _SUM_BLOCK = 16, 256


def packed_size(weight: Tensor) -> int:
    outputs, inputs, *sides = weight.shape
    return round_up(outputs, 8) * math.prod(sides) * round_up(inputs, 8)


def _form(weight: Tensor) -> int:
    outputs, inputs, *sides = weight.shape
    return outputs << 40 | inputs << 16 | math.prod(sides) << 1 | (not weight.is_contiguous())


@triton.jit
def _own(table: Block, starts: Block) -> Block:
    """This program's item of a table. `starts` has each slot's first program."""
    item = table[0]
    for slot in tl.static_range(1, len(table)):
        item = tl.where(tl.program_id(0) >= starts[slot], table[slot], item)
    return item


@triton.jit
def _places(form: Block, at: Block, stride_of_plain: Block = None) -> Block:
    """A packed weight's size; where the plain one has its elements `at`, and whether it does."""
    outputs, inputs = (form >> 40).to(tl.int32), (form >> 16 & 0xFFFFFF).to(tl.int32)
    taps, stride = (form >> 1 & 0x7FFF).to(tl.int32), whole(inputs, 8)
    line = at // stride
    column, tap, output = at - line * stride, line % taps, line // taps
    within = tl.where((form & 1) == 1, tap * inputs + column, column * taps + tap)
    exists = (column < inputs) & (output < outputs)
    start = output * (inputs * taps if stride_of_plain is None else stride_of_plain)
    return whole(outputs, 8) * taps * stride, start + within, exists


@Kernel
def pack_weights(
    weights: Table, forms: Table, offsets: Table, starts: Table, like: Unaligned, packed: Pointer,
    tickets: Pointer, PRECISION: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Packs weights of `like`'s dtype, each from its offset in `packed`, and zeroes BLOCK tickets."""
    at = (tl.program_id(0) - _own(starts, starts)).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    size, places, exists = _places(_own(forms, starts), at)
    values = tl.load(_own(weights, starts).to(like.dtype) + places, exists, 0).to(tl.float32)
    to = packed + whole(_own(offsets, starts), 8) + at
    tl.store(to, operand(values, packed.dtype.element_ty, PRECISION), at < size)
    tl.store(tickets + tl.arange(0, BLOCK), 0, tl.program_id(0) == 0)


@Kernel
def sum_weights(
    dweights: Table, forms: Table, strides: Table, shares: Table, counts: Table, starts: Table,
    like: Unaligned, like_shares: Unaligned,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up each gradient's `count` shares in a fixed order. A 1x1's may be some of its inputs."""
    at = (tl.program_id(0) - _own(starts, starts)).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    size, places, exists = _places(_own(forms, starts), at, _own(strides, starts).to(tl.int32))
    first = tl.multiple_of(_own(shares, starts).to(like_shares.dtype) + at, 16)
    count = _own(counts, starts).to(tl.int32)
    total = tl.zeros([GROUPS, BLOCK], tl.float32)
    for start in range(0, count, GROUPS):
        groups = start + tl.arange(0, GROUPS)
        mask = (groups < count)[:, None] & (at < size)[None, :]
        total += tl.load(first[None, :] + groups.to(tl.int64)[:, None] * size, mask, 0).to(
            tl.float32
        )
    tl.store(_own(dweights, starts).to(like.dtype) + places, tl.sum(total, 0), exists)


def _batches(
    weights: Sequence[Tensor], slots: int, block: int
) -> Iterator[tuple[list[int], list[int]]]:
    """For each launch: which weights it takes, and each slot's first program, and then their number."""
    for dtype in dict.fromkeys(weight.dtype for weight in weights):
        alike = (index for index, weight in enumerate(weights) if weight.dtype == dtype)
        while some := list(itertools.islice(alike, slots)):
            programs = [ceil_div(packed_size(weights[index]), block) for index in some]
            yield some, [0, *itertools.accumulate(programs + [0] * (slots - len(some)))]


TICKETS = _PACK_BLOCK


def pack(
    queue: Queue, weights: Sequence[Tensor], dtype: torch.dtype, precision: str, tickets: Tensor
) -> Tensor:
    """The packed weights, one after the other."""
    offsets = [0, *itertools.accumulate(map(packed_size, weights))]
    packed = queue.empty(offsets[-1:], dtype)
    for some, (*starts, programs) in _batches(weights, _PACK_SLOTS, _PACK_BLOCK):
        own = [weights[index] for index in some]
        pack_weights(
            queue, programs, weights=own, forms=list(map(_form, own)), starts=starts,
            offsets=[offsets[index] for index in some], like=own[0], packed=packed, tickets=tickets,
            PRECISION=precision, SLOTS=_PACK_SLOTS, BLOCK=_PACK_BLOCK, num_warps=8,
        )  # fmt: skip
    return packed


def views(weights: Sequence[Tensor], packed: Tensor) -> list[Tensor]:
    """Each packed weight, in its own shape."""
    found, offset = [], 0
    for weight in weights:
        steps = [round_up(weight.shape[1], 8)]
        for side in weight.shape[:1:-1]:
            steps.insert(0, steps[0] * side)
        found.append(packed.as_strided(weight.shape, (steps[0], 1, *steps[1:]), offset))
        offset += packed_size(weight)
    return found


class Shares(NamedTuple):
    dweight: Tensor
    values: Tensor  # [count, packed size]


def add_up(queue: Queue, pending: Sequence[Shares]) -> None:
    for some, (*starts, programs) in _batches([p.dweight for p in pending], _SUM_SLOTS, _SUM_BLOCK):
        dweights, shares = zip(*[pending[index] for index in some], strict=True)
        sum_weights(
            queue, programs, dweights=dweights, forms=list(map(_form, dweights)), shares=shares,
            strides=[each.stride(0) for each in dweights],
            counts=list(map(len, shares)), starts=starts, like=dweights[0], like_shares=shares[0],
            SLOTS=_SUM_SLOTS, BLOCK=_SUM_BLOCK, GROUPS=32, num_warps=8,
        )  # fmt: skip
