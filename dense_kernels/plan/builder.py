"""A pass, written down by running it once on symbols."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.protocol import Kernels
from ..kernels.queue import Queue, dense_strides
from ..kernels.reference import ReferenceKernels
from .constants import Constants
from .symbols import Symbol


@dataclasses.dataclass(slots=True)
class Instruction:
    """What a backend makes of a kernel call: a launch, a PyTorch call, or an allocation."""

    function: Callable[..., Any] | None  # None allocates the result
    args: Sequence[Any] = ()
    by_address: bool = False  # or it takes tensors
    result: Symbol | None = None
    source: object = None


class Plan(Queue):
    """It prints as the schedule's calls. A symbol prints as `%slot+offset[shape]`."""

    def __init__(self, device: torch.device, constants: Constants | None = None) -> None:
        super().__init__(device)
        self.constants, self.is_frozen = constants, constants is not None
        self.bound: dict[int, Tensor] = {}  # the slots that hold the same tensor in every run
        self.slots: list[Symbol] = []  # the inputs, and then each new tensor
        self.instructions: list[Instruction] = []
        self.calls: list[tuple[str, Sequence[Any]]] = []
        self.lowering = False

    def __str__(self) -> str:
        lines = []
        for name, args in self.calls:
            if hasattr(Kernels, name):
                names = list(inspect.signature(getattr(Kernels, name)).parameters)[1:]
                args = [f"{k}={v}" for k, v in zip(names, args, strict=False) if v is not None]
            lines.append(f"{name}({', '.join(map(str, args))})")
        return "\n".join(lines)

    def input(self, tensor: Tensor) -> Any:
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        self.slots.append(Symbol(len(self.slots), *layout, 0, tensor.data_ptr() & 15))
        return self.slots[-1]

    def bind(self, tensor: Tensor) -> Any:
        self.bound[len(self.slots)] = tensor
        return self.input(tensor)

    def constant(self, key: Hashable, make: Callable[..., Tensor], *weights: Any) -> Any:
        if self.constants is None or not all(each.slot in self.bound for each in weights):
            return None
        made = self.constants.made(key, make, [each.of(self.bound[each.slot]) for each in weights])
        return None if made is None else self.bind(made)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Any = None) -> Any:
        return self.produce(shape, dtype, None, strides=strides)

    def empty_like(self, tensor: Any) -> Any:
        layout = tensor.shape, tensor.strides
        return self.empty(tensor.shape, tensor.dtype, _strides_like(*layout))

    def launch(self, kernel: Callable[..., object], *args: object, source: object = None) -> None:
        self.instructions.append(Instruction(kernel, args, True, None, source))

    def compute(self, function: Callable[..., object], *args: object) -> None:
        self.instructions.append(Instruction(function, args))
        if not self.lowering:
            self.calls.append((function.__name__, args))

    def produce(
        self, shape: Sequence[int], dtype: torch.dtype, function: Any, *args: object,
        strides: Any = None,
    ) -> Any:  # fmt: skip
        result = Symbol(len(self.slots), tuple(shape), strides or dense_strides(shape), dtype)
        self.slots.append(result)
        self.instructions.append(Instruction(function, args, result=result))
        return result


@functools.lru_cache(4096)
def _strides_like(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


class Writer:
    """Implements `Kernels` by writing each call into a plan, where `backend` then lowers it."""

    def __init__(self, plan: Plan, backend: Kernels) -> None:
        self._plan, self._backend = plan, backend

    def __getattr__(self, name: str) -> Any:
        plan, kernel = self._plan, getattr(self._backend, name)
        if isinstance(self._backend, ReferenceKernels) and callable(kernel) and name != "prepare":
            kernel = functools.partial(plan.compute, kernel)

        def write(*args: object) -> object:
            plan.calls.append((name, args))
            plan.lowering = True
            result = kernel(*args)
            plan.lowering = False
            return result

        return vars(self).setdefault(name, write if callable(kernel) else kernel)
