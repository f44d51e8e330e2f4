"""A plan in the form that runs, with any tensors of the same layouts."""

import dataclasses
import itertools
from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.queue import allocate
from .builder import Instruction, Plan
from .symbols import Symbol

_ALIGNMENT = 512  # as PyTorch's allocator gives on a GPU
_MOST_POOLED_BYTES = 16 << 20  # malloc would map a much larger block anew for each pass
_MOST_EARLY_BYTES = 1 << 20
_MOST_JOINED = 256  # Ctrl-C waits for the end of a call


@dataclasses.dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    args: list[Any]  # with an offset in bytes in place of each address
    addresses: Sequence[tuple[int, int]] = ()  # a place among the arguments, and its slot
    views: Sequence[int] = ()  # the places that hold symbols
    result: int | None = None  # the slot that takes it
    joined: bool = False  # it takes a pointer to every slot's address
    released: Sequence[int] = ()


class Program:
    """If a kernel has a `join`, that turns consecutive calls, each as its arguments and addresses,
    into one function."""

    def __init__(self, plan: Plan, inputs: int, outputs: Sequence[Any]) -> None:
        kept = {symbol.slot for symbol in _symbols(outputs)}
        # With small results allocated first, the calls around them can be joined.
        early = [each.result for each in plan.instructions if _is_early(each, kept)]
        self.early = [
            (new.slot, torch_internals.allocator(new.shape, new.strides, new.dtype, plan.device))
            for new in early
            if new is not None
        ]
        instructions = [each for each in plan.instructions if not _is_early(each, kept)]
        calls = [_call(each, plan.device) for each in instructions]
        seen = {
            symbol.slot: index
            for index, call in enumerate(calls)
            for place in call.views
            for symbol in _symbols([call.args[place]])
        }
        last = {call.result: index for index, call in enumerate(calls) if call.result is not None}
        last |= {slot: index for index, call in enumerate(calls) for _, slot in call.addresses}
        last |= {slot: max(index, last.get(slot, 0)) for slot, index in seen.items()}
        self.roots = {slot: plan.slots[slot] for slot in (*kept, *seen)}
        whole = {id(root): slot for slot, root in self.roots.items()}
        self.outputs = [(whole.get(id(output)), output) for output in outputs]
        # For the slots after the inputs, and one for a pool. Only a frozen plan binds any.
        self.bound, later = plan.bound, range(inputs, len(plan.slots) + 1)
        self.later = [plan.bound.get(slot) if slot in self.roots else None for slot in later]
        self.starts = array(
            "q", [plan.bound[s].data_ptr() if s in plan.bound else 0 for s in later]
        )
        pooled, size = _pool(instructions, last, self.roots)
        if pooled:
            pool = len(plan.slots)
            last[pool] = max(map(last.pop, pooled))
            for call in calls:
                for place, slot in call.addresses:
                    call.args[place] += pooled.get(slot, 0)
                call.addresses = [(at, pool if s in pooled else s) for at, s in call.addresses]
            first = min(index for index, call in enumerate(calls) if call.result in pooled)
            calls[first] = _Call(allocate, [[size], [1], torch.uint8, plan.device], result=pool)
        for slot, index in last.items():
            if slot >= inputs and slot not in kept:
                calls[index].released = [*calls[index].released, slot]
        self.calls = list(_join([call for call in calls if call.result not in pooled]))

    def run(self, inputs: list[Tensor], addresses: list[int]) -> list[Tensor | None]:
        slots: list[Any] = inputs + self.later
        starts = array("q", addresses) + self.starts
        for slot, allocator in self.early:
            slots[slot] = new = allocator()
            starts[slot] = new.data_ptr()
        for call in self.calls:
            args = call.args
            if call.joined:
                args = [starts.buffer_info()[0]]
            elif call.addresses or call.views:
                args = args.copy()
                for place, slot in call.addresses:
                    args[place] += starts[slot]
                for place in call.views:
                    args[place] = self._real(args[place], slots)
            if (result := call.result) is None:
                call.function(*args)
            else:
                slots[result] = call.function(*args)
                starts[result] = slots[result].data_ptr()
            for slot in call.released:
                slots[slot] = None
        return [self._real(out, slots) if at is None else slots[at] for at, out in self.outputs]

    def _real(self, value: Any, slots: list[Any]) -> Any:
        if type(value) is Symbol:
            root = slots[value.slot]
            return root if value is self.roots[value.slot] else value.of(root)
        if hasattr(value, "_make"):
            return value._make([self._real(field, slots) for field in value])
        return value


def _symbols(values: Sequence[Any]) -> Iterator[Symbol]:
    for value in values:
        if type(value) is Symbol:
            yield value
        elif isinstance(value, tuple):
            yield from _symbols(value)


def _is_early(instruction: Instruction, kept: set[int]) -> bool:
    new = None if instruction.function else instruction.result
    return new is not None and new.slot in kept and new.nbytes <= _MOST_EARLY_BYTES


def _call(instruction: Instruction, device: torch.device) -> _Call:
    function, args, result = instruction.function, list(instruction.args), instruction.result
    if function is None:
        assert result is not None
        layout = [result.shape, result.strides, result.dtype, device]
        return _Call(allocate, layout, result=result.slot)
    if not instruction.by_address:
        views = [place for place, arg in enumerate(args) if any(True for _ in _symbols([arg]))]
        return _Call(function, args, views=views, result=None if result is None else result.slot)
    addresses = [(place, arg.slot) for place, arg in enumerate(args) if type(arg) is Symbol]
    for place, _ in addresses:
        args[place] = args[place].offset * args[place].itemsize
    return _Call(function, args, addresses)


def _pool(
    instructions: list[Instruction], last: dict[int, int], seen: Container[int]
) -> tuple[dict[int, int], int]:
    """Offsets in one block for the temporaries that only kernels see, if it is small; its size."""
    live: list[tuple[int, int, int]] = []  # first byte, end, slot
    offsets, total = {}, 0
    for index, instruction in enumerate(instructions):
        if instruction.function or (new := instruction.result) is None or new.slot in seen:
            continue
        live = sorted(each for each in live if last[each[2]] > index)
        size, offset = -(-new.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
        for first, end, _ in live:
            if first - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, new.slot))
        offsets[new.slot], total = offset, max(total, offset + size)
    return offsets if 0 < total <= _MOST_POOLED_BYTES else {}, total


def _join(calls: list[_Call]) -> Iterator[_Call]:
    for function, group in itertools.groupby(calls, lambda call: call.function):
        if not hasattr(function, "join"):
            yield from group
            continue
        while run := list(itertools.islice(group, _MOST_JOINED)):
            joined = function.join([(call.args, call.addresses) for call in run])
            yield _Call(joined, [], joined=True, released=[s for c in run for s in c.released])
