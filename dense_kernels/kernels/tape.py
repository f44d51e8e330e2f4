"""Records a pass once, and then plays it back with other tensors of the same layout.

Working out a pass's views, tiles and arguments takes Python longer than a small batch takes to
compute. A tape holds the outcome: allocations, kernel calls with addresses as offsets, and the
odd PyTorch operator. It holds no tensor and no value of one.
"""

import contextlib
import dataclasses
import functools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from . import locks
from .forms import same_forms
from .playback import Step, Tape, View

Tensors = Sequence[Tensor | None]
_MOST_KEYS, _MOST_ALIKE = 512, 8
_local = threading.local()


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


def compute(function: Callable[..., Tensor | None], *args: object) -> Any:
    """Calls a function of tensors as one step. It returns a new contiguous tensor, or nothing."""
    with unrecorded():
        result = function(*args)
    if (recorder := getattr(_local, "recorder", None)) is not None:
        recorder.note(function, args, False, result)
    return result


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """What runs within this context is left off the tape."""
    recorder, _local.recorder = getattr(_local, "recorder", None), None
    try:
        yield
    finally:
        _local.recorder = recorder


def _address(tensor: Tensor) -> int:
    # A sharded or offloaded parameter keeps its shape while its storage is freed.
    if not (address := tensor.data_ptr()):
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no memory behind it")
    return address


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.layouts: list[tuple[Any, ...]] = []
        self.slots: dict[int, int] = {}  # by the address of the storage
        for tensor in inputs:
            self.adopt(tensor)
        self.inputs, self.device = len(inputs), inputs[0].device
        self.faithful = len(self.slots) == len(inputs)  # or an address could mean either input

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def adopt(self, tensor: Tensor) -> int:
        self.slots[tensor.untyped_storage().data_ptr()] = len(self.layouts)
        self.layouts.append((tensor.shape, tensor.stride(), tensor.storage_offset()))
        return len(self.layouts) - 1

    def view(self, tensor: Tensor) -> View:
        slot = self.slots.get(tensor.untyped_storage().data_ptr())
        if slot is None or not tensor.numel():
            self.faithful = False
            return View(0, None)
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return View(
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
        step = Step(
            function,
            [None if isinstance(arg, Tensor) else arg for arg in args],
            addresses if by_address else [],
            [] if by_address else views,
            None if result is None else self.adopt(result),
        )
        self.steps.append(step)

    def note_call(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.note(function, args, True, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(_local, "recorder", None) is not self:
            return result
        if not isinstance(result, Tensor):
            self.faithful &= func.is_view
        elif "empty" in func.__name__:
            allocate = functools.partial(
                torch.empty_strided, dtype=result.dtype, device=result.device
            )
            self.note(allocate, (tuple(result.shape), result.stride()), False, result)
            self.steps[-1].allocates = result.untyped_storage().nbytes()
        elif func._schema.is_mutable:
            self.note(functools.partial(func, **(kwargs or {})), args, False, None)
        elif result.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr():
            self.note(functools.partial(func, **(kwargs or {})), args, False, result)
        return result

    def finish(self, outputs: Tensors) -> Tape | None:
        views = [None if output is None else self.view(output) for output in outputs]
        if not self.faithful:
            return None
        return Tape(self.steps, views, self.inputs, len(self.layouts), self.device)


@dataclasses.dataclass
class _Pass:
    """One that has been seen before."""

    same_forms: Callable[..., bool]
    recorded: bool = False
    tape: Tape | None = None  # also None if the recording was unfaithful


_passes: OrderedDict[Hashable, deque[_Pass]] = OrderedDict()
_lock = locks.fork_safe()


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
    outputs, seen.tape = record(inputs, work)
    seen.recorded = True
    return outputs


def record(inputs: list[Tensor], work: Callable[[], Tensors]) -> tuple[Tensors, Tape | None]:
    """`work()`, and its tape if it has a faithful one."""
    _local.recorder = recorder = _Recorder(inputs)
    _push_mode(recorder)  # entering it would also set flags that all threads share
    try:
        outputs = work()
    finally:
        _pop_mode()
        _local.recorder = None
    return outputs, recorder.finish(outputs)
