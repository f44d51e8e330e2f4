"""Records a pass once, and then plays it back with other tensors of the same layout.

Working out a pass's views, tiles and arguments takes Python longer than a small batch takes to
compute. A tape holds the outcome: allocations, kernel calls with addresses as offsets, and the
odd PyTorch operator. It holds no tensor and no value of one.
"""

import dataclasses
import functools
import itertools
import threading
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .forms import same_forms

Tensors = Sequence[Tensor | None]
_MOST_KEYS, _MOST_ALIKE = 512, 8
_SMALL_BYTES = 1 << 20
_local = threading.local()


Address = tuple[int, int, int]  # place among the arguments, slot, bytes into that slot's tensor


def call(function: Callable[..., Any], *args: object) -> Any:
    """Calls a kernel with each tensor's address in its place. One that returns a true value has
    declined to run, and is left off the tape.

    If it has a `join`, that turns consecutive calls, each as its arguments and addresses, into one
    function. Playback gives it a pointer to the slots' addresses.
    """
    result = function(*[_address(arg) if isinstance(arg, Tensor) else arg for arg in args])
    if not result and (recorder := getattr(_local, "recorder", None)) is not None:
        recorder.note_call(function, args)
    return result


def _address(tensor: Tensor) -> int:
    # A sharded or offloaded parameter keeps its shape while its storage is freed.
    if not (address := tensor.data_ptr()):
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no memory behind it")
    return address


class _View(NamedTuple):
    """A tensor, relative to the one in a slot."""

    slot: int
    layout: tuple[Any, ...] | None  # size, stride and offset; None for that tensor itself

    def of(self, slots: list[Any]) -> Any:
        if self.layout is None:
            return slots[self.slot]
        size, stride, offset = self.layout
        return slots[self.slot].as_strided(size, stride, slots[self.slot].storage_offset() + offset)


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    addresses: list[Address]
    views: list[tuple[int, _View]]
    result: int | None  # the slot that takes it
    released: list[int]
    joined: bool = False


def _joined(steps: list[_Step]) -> list[_Step]:
    found = []
    for function, group in itertools.groupby(steps, lambda step: step.function):
        run = list(group)
        if hasattr(function, "join"):
            calls = function.join([(step.args, step.addresses) for step in run])
            released = [slot for step in run for slot in step.released]
            run = [_Step(calls, [], [], [], None, released, joined=True)]
        found += run
    return found


class _Tape(NamedTuple):
    steps: list[_Step]
    outputs: list[_View | None]
    allocations: int

    def play(self, inputs: list[Tensor], input_addresses: list[int]) -> list[Tensor | None]:
        slots: list[Any] = inputs + [None] * self.allocations
        starts = array("q", input_addresses + [0] * self.allocations)
        for function, args, addresses, views, result, released, joined in self.steps:
            if joined:
                args = [starts.buffer_info()[0]]
            elif addresses or views:
                args = args.copy()
                for place, slot, offset in addresses:
                    args[place] = starts[slot] + offset
                for place, view in views:
                    args[place] = view.of(slots)
            if result is None:
                function(*args)
            else:
                slots[result] = function(*args)
                starts[result] = slots[result].data_ptr()
            for slot in released:
                slots[slot] = None
        return [view and view.of(slots) for view in self.outputs]


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.layouts: list[tuple[Any, ...]] = []
        self.slots: dict[int, int] = {}  # by the address of the storage
        self.small: set[int] = set()  # slots of small allocations
        self.last_use: dict[int, _Step] = {}
        for tensor in inputs:
            self.adopt(tensor)
        self.inputs = len(inputs)
        self.faithful = len(self.slots) == len(inputs)  # or an address could mean either input

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def adopt(self, tensor: Tensor) -> int:
        self.slots[tensor.untyped_storage().data_ptr()] = len(self.layouts)
        self.layouts.append((tensor.shape, tensor.stride(), tensor.storage_offset()))
        return len(self.layouts) - 1

    def view(self, tensor: Tensor) -> _View:
        slot = self.slots.get(tensor.untyped_storage().data_ptr())
        if slot is None or not tensor.numel():
            self.faithful = False
            return _View(0, None)
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return _View(
            slot,
            None
            if layout == self.layouts[slot]
            else (*layout[:2], layout[2] - self.layouts[slot][2]),
        )

    def note(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        by_address: bool,
        result: Tensor | None,
    ) -> None:
        views = [
            (place, self.view(arg)) for place, arg in enumerate(args) if isinstance(arg, Tensor)
        ]
        addresses = [
            (at, slot, layout[2] * args[at].itemsize if layout else 0)
            for at, (slot, layout) in views
        ]
        step = _Step(
            function,
            [None if isinstance(arg, Tensor) else arg for arg in args],
            addresses if by_address else [],
            [] if by_address else views,
            None if result is None else self.adopt(result),
            [],
        )
        self.steps.append(step)
        self.last_use |= {view.slot: step for _, view in views}
        if step.result is not None:
            self.last_use[step.result] = step

    def note_call(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.note(function, args, True, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            self.faithful &= func.is_view
        elif "empty" in func.__name__:
            allocate = functools.partial(
                torch.empty_strided, dtype=result.dtype, device=result.device
            )
            self.note(allocate, (tuple(result.shape), result.stride()), False, result)
            if result.nbytes <= _SMALL_BYTES:
                self.small.add(len(self.layouts) - 1)
        elif func._schema.is_mutable:
            self.note(functools.partial(func, **(kwargs or {})), args, False, None)
        elif result.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr():
            self.note(functools.partial(func, **(kwargs or {})), args, False, result)
        return result

    def finish(self, outputs: Tensors) -> _Tape | None:
        views = [None if output is None else self.view(output) for output in outputs]
        kept = {view.slot for view in views if view is not None}
        for slot, step in self.last_use.items():
            if slot >= self.inputs and slot not in kept:
                step.released.append(slot)
        # Small results are allocated first, so that the calls around them can be joined.
        early = kept & self.small
        steps = sorted(self.steps, key=lambda step: step.result not in early)
        allocations = len(self.layouts) - self.inputs
        return _Tape(_joined(steps), views, allocations) if self.faithful else None


@dataclasses.dataclass
class _Pass:
    """One that has been seen before."""

    same_forms: Callable[..., bool]
    recorded: bool = False
    tape: _Tape | None = None  # also None if the recording was unfaithful


_passes: OrderedDict[Hashable, deque[_Pass]] = OrderedDict()
_lock = threading.Lock()


def run(plan: Hashable, tensors: Tensors, work: Callable[[], Tensors]) -> Tensors:
    """`work()`, which may read `tensors` and must be decided by their layouts and `plan`.

    It is recorded the second time that it is seen, so that shapes which never return cost little.
    """
    inputs = [tensor for tensor in tensors if tensor is not None]
    addresses = list(map(Tensor.data_ptr, inputs))
    if not all(addresses):
        return work()
    key = (
        plan,
        inputs[0].shape,
        bytes([tensor is None for tensor in tensors]),
        bytes([address & 15 for address in addresses]),
    )
    with _lock:
        if (alike := _passes.get(key)) is None:
            alike = _passes[key] = deque(maxlen=_MOST_ALIKE)
            if len(_passes) > _MOST_KEYS:
                _passes.popitem(last=False)
        seen = next((each for each in alike if each.same_forms(*inputs)), None)
        if seen is None:
            alike.appendleft(_Pass(same_forms(inputs)))
    if seen is None or seen.recorded:
        return seen.tape.play(inputs, addresses) if seen and seen.tape else work()
    _local.recorder = recorder = _Recorder(inputs)
    try:
        with recorder:
            outputs = work()
    finally:
        _local.recorder = None
    seen.tape, seen.recorded = recorder.finish(outputs), True
    return outputs
