"""Runs a pass from its program, which is made when its layouts are first seen.

Working out a pass's views, tiles and arguments takes Python longer than a small batch takes to
compute.
"""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from .. import kernels, torch_internals
from ..errors import LaunchError
from ..kernels import devices, locks, routes
from ..kernels.protocol import Kernels
from ..kernels.queue import Tensors
from ..schedule.stage import Options
from .builder import Plan, Writer
from .constants import Constants
from .program import Program

Work = Callable[[Kernels, list[Any]], Tensors]
_MOST_BUCKETS, _MOST_ALIKE = 1024, 16

_programs: OrderedDict[Hashable, deque[tuple[object, Callable[..., bool], Program]]] = OrderedDict()
_lock = locks.fork_safe()
_observers: list[Callable[[Plan], object]] = []


@contextlib.contextmanager
def observing(observer: Callable[[Plan], object]) -> Iterator[None]:
    """Within this context, each pass is planned anew, and shown to `observer` before it runs."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def run(
    options: Options,
    key: Hashable,
    tensors: list[Any],
    work: Work,
    constants: Constants | None = None,
) -> Tensors:
    """What `work` gives for `tensors`. Their layouts and `key` must decide all that it does."""
    inputs = [tensor for tensor in tensors if tensor is not None]
    addresses = list(map(Tensor.data_ptr, inputs))
    # A sharded or offloaded parameter keeps its shape while its storage is freed.
    for tensor in () if all(addresses) else inputs:
        if tensor.numel() and not tensor.data_ptr():
            raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no memory behind it")
    key = key, bytes([address & 15 for address in addresses])
    with devices.current(inputs[0].device):
        try:
            program = _program(options, key, tensors, inputs, work, constants)
        except LaunchError as error:  # a small kernel will not compile, and nothing has run yet
            if kernels.is_forced():
                raise
            routes.withdraw(inputs[0].device, options.dtype, f"a Triton kernel failed: {error}")
            options = options._replace(backend="reference")
            program = _program(options, key, tensors, inputs, work, constants)
        return program.run(inputs, addresses)


def _program(
    options: Options, key: Hashable, tensors: list[Any], inputs: list[Tensor], work: Work,
    constants: Constants | None,
) -> Program:  # fmt: skip
    plan, programs = (
        Plan(inputs[0].device, constants),
        constants.programs if constants else _programs,
    )
    backend = kernels.backend(options.backend, plan, options.dtype)
    # A live stage's key is only compared, as it is too deep to hash on each call.
    bucket = inputs[0].shape, len(inputs), options, backend.settings, constants and key
    with _lock:
        for known, same_forms, program in () if _observers else programs.get(bucket, ()):
            if known == key and same_forms(*inputs):
                return program
    writer: Any = Writer(plan, backend)
    outputs = work(writer, [tensor if tensor is None else plan.input(tensor) for tensor in tensors])
    for observer in _observers:
        observer(plan)
    program = Program(plan, len(inputs), outputs)
    # A process group must be free to end. In a graph's capture, new kernels are passed over.
    if not (_observers or options.group is not None or devices.is_capturing(plan.device)):
        with _lock:
            alike = programs.setdefault(bucket, deque(maxlen=_MOST_ALIKE))
            alike.appendleft((key, torch_internals.same_forms(inputs), program))
            if len(programs) > _MOST_BUCKETS:
                programs.popitem(last=False)
    return program
