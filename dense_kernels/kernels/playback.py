"""A recorded pass as steps over numbered slots of tensors, arranged so that few need Python."""

import dataclasses
import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Address = tuple[int, int, int]  # place among the arguments, slot, bytes into that slot's tensor
_ALIGNMENT = 512  # as PyTorch's allocator gives on a GPU
_MOST_POOLED_BYTES = 16 << 20  # malloc would map a much larger block anew for each pass
_MOST_EARLY_BYTES = 1 << 20
_MOST_JOINED = 256  # Ctrl-C waits for the end of a call


class View(NamedTuple):
    """A tensor, relative to the one in a slot."""

    slot: int
    layout: tuple[Any, ...] | None  # size, stride and offset; None for that tensor itself

    def of(self, slots: list[Any]) -> Any:
        if self.layout is None:
            return slots[self.slot]
        size, stride, offset = self.layout
        return slots[self.slot].as_strided(size, stride, slots[self.slot].storage_offset() + offset)


@dataclasses.dataclass(slots=True)
class Step:
    function: Callable[..., Any]
    args: list[Any]
    addresses: Sequence[Address] = ()
    views: Sequence[tuple[int, View]] = ()
    result: int | None = None  # the slot that takes it
    allocates: int | None = None  # how many bytes, if it does nothing else
    joined: bool = False  # it takes a pointer to every slot's address
    released: list[int] = dataclasses.field(default_factory=list)

    def slots(self) -> list[int]:
        own = [] if self.result is None else [self.result]
        return own + [slot for _, slot, _ in self.addresses] + [view.slot for _, view in self.views]


class Tape:
    """The first `inputs` slots hold the pass's inputs, and `slots` counts all."""

    def __init__(
        self,
        steps: list[Step],
        outputs: list[View | None],
        inputs: int,
        slots: int,
        device: torch.device,
    ) -> None:
        kept = {view.slot for view in outputs if view is not None}
        steps = _pool_temporaries(steps, kept, slots, device)
        # With small results allocated first, the calls around them can be joined.
        steps.sort(
            key=lambda s: not (s.result in kept and 0 < (s.allocates or 0) <= _MOST_EARLY_BYTES)
        )
        for slot, index in _last_uses(steps).items():
            if slot >= inputs and slot not in kept:
                steps[index].released.append(slot)
        self.steps, self.outputs, self.allocations = _join(steps), outputs, slots + 1 - inputs

    def play(self, inputs: list[Tensor], input_addresses: list[int]) -> list[Tensor | None]:
        slots: list[Any] = inputs + [None] * self.allocations
        starts = array("q", input_addresses + [0] * self.allocations)
        for step in self.steps:
            args = step.args
            if step.joined:
                args = [starts.buffer_info()[0]]
            elif step.addresses or step.views:
                args = args.copy()
                for place, slot, offset in step.addresses:
                    args[place] = starts[slot] + offset
                for place, view in step.views:
                    args[place] = view.of(slots)
            if (result := step.result) is None:
                step.function(*args)
            else:
                slots[result] = step.function(*args)
                starts[result] = slots[result].data_ptr()
            for slot in step.released:
                slots[slot] = None
        return [view and view.of(slots) for view in self.outputs]


def _last_uses(steps: list[Step]) -> dict[int, int]:
    return {slot: index for index, step in enumerate(steps) for slot in step.slots()}


def _pool_temporaries(
    steps: list[Step], kept: set[int], pool: int, device: torch.device
) -> list[Step]:
    """If they are small, gives the temporaries that only kernels see places in the slot `pool`."""
    seen = kept | {view.slot for step in steps for _, view in step.views}
    last = _last_uses(steps)
    live: list[tuple[int, int, int]] = []  # first byte, end, slot
    offsets, total = {}, 0
    for index, step in enumerate(steps):
        if step.allocates is None or step.result is None or step.result in seen:
            continue
        live = sorted(each for each in live if last[each[2]] > index)
        size, offset = -(-step.allocates // _ALIGNMENT) * _ALIGNMENT, 0
        for first, end, _ in live:
            if first - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, step.result))
        offsets[step.result], total = offset, max(total, offset + size)
    if not 0 < total <= _MOST_POOLED_BYTES:
        return steps
    for step in steps:
        step.addresses = [
            (place, pool, offsets[slot] + at) if slot in offsets else (place, slot, at)
            for place, slot, at in step.addresses
        ]
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
    return [Step(allocate, [total], result=pool), *(s for s in steps if s.result not in offsets)]


def _join(steps: list[Step]) -> list[Step]:
    found: list[Step] = []
    for function, group in itertools.groupby(steps, lambda step: step.function):
        if not hasattr(function, "join"):
            found += group
            continue
        while run := list(itertools.islice(group, _MOST_JOINED)):
            calls = function.join([(step.args, step.addresses) for step in run])
            released = [slot for step in run for slot in step.released]
            found.append(Step(calls, [], joined=True, released=released))
    return found
