"""Compiles each kernel once for the kinds of its arguments, and launches it with addresses.

A parameter's annotation says what is worth a binary of its own. Sizes never are, so that a model
needs few binaries; where wide loads depend on one, a constexpr such as `X_ALIGN` says how many
elements divide it.
"""

import contextvars
import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...errors import LaunchError
from .. import locks
from ..queue import Queue
from .cards import Card

# Triton evaluates annotations, and accepts only its own types there.
Pointer: TypeAlias = tl.tensor  # a tensor or None; a binary may count on its 16-byte alignment
Unaligned: TypeAlias = tl.pointer_type  # the same, where that is not worth a binary
Table: TypeAlias = tl.tuple  # up to SLOTS integers, or tensors that stand for their addresses


class _Example:
    """What Triton asks of a tensor."""

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self.dtype, self._aligned = dtype, aligned

    def data_ptr(self) -> int:
        return 0 if self._aligned else self.dtype.itemsize


@dataclasses.dataclass(slots=True)
class Launch:
    kernel: "Kernel"
    binary: Any
    programs: int
    arguments: dict[str, Any]

    def wave(self, card: Card) -> int:
        """How many of its programs the card runs at once."""
        threads, shared = 32 * self.binary.metadata.num_warps, self.binary.metadata.shared
        registers = -(-max(self.binary.n_regs, 1) // 8) * 8 * threads
        each = min(
            65536 // registers, (card.shared_bytes + 1024) // (shared + 1024), 1024 // threads
        )
        return card.processors * max(each, 1)

    def start(self, queue: Queue) -> None:
        kernel, arguments = self.kernel, self.arguments
        run, leading = _launcher(self.binary, self.programs, queue)
        values = [arguments[name] for name in kernel.values]
        if kernel.tables:
            slots = arguments["SLOTS"]
            run = _with_tables(run, len(leading), len(kernel.tables), slots)
            tables = [[*arguments[name], *[0] * slots][:slots] for name in kernel.tables]
            values = [item for table in tables for item in table] + values
        queue.launch(run, *leading, *values, source=self)


def _launcher(binary: Any, programs: int, queue: Queue) -> tuple[Callable[..., None], list[Any]]:
    """The C function of Triton's launcher, and what it takes before the kernel's own arguments.

    Those differ between releases and vendors, and the launcher's Python would work them out for
    every step. So it runs once, with nothing to launch. It also asks for the scratch memory in
    which a binary keeps its TMA descriptors.
    """
    given: list[Any] = []
    dry, launch, context = copy.copy(binary.run), binary.run.launch, contextvars.Context()
    dry.launch = lambda *args: given.extend(args)
    context.run(triton.set_allocator, lambda size, *_: queue.scratch("tma", size, torch.uint8))
    # No launch metadata or hooks, as in PyTorch's own compiled code. `...` stands for the arguments.
    metadata = binary.packed_metadata
    context.run(dry, programs, 1, 1, stream(), binary.function, metadata, None, None, None, ...)
    *leading, own = given
    count = len(leading)
    return launch if own is ... else lambda *flat: launch(*flat[:count], flat[count:]), leading


def _with_tables(
    run: Callable[..., None], first: int, count: int, slots: int
) -> Callable[..., None]:
    last = first + count * slots
    starts = range(first, last, slots)
    return lambda *flat: run(*flat[:first], *[flat[at : at + slots] for at in starts], *flat[last:])


class Kernel:
    """Decorates a Triton function whose tables, if any, are its first parameters."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name, self._jit = function.__name__, triton.jit(function)
        self._kinds = {k: v for k, v in function.__annotations__.items() if k != "return"}

        def named(*kinds: object) -> list[str]:
            return [name for name, kind in self._kinds.items() if kind in kinds]

        self.tables = named(Table)
        self.values = list(self._kinds)[len(self.tables) :]
        self._pointers, self._unaligned = named(Pointer), named(Unaligned)
        self._widths = [  # where one is 1, its pointer's alignment is of no use
            "ALIGN" if "ALIGN" in self._kinds else f"{name.upper()}_ALIGN"
            for name in self._pointers
        ]
        self._constants = [*named(tl.constexpr), "num_warps", "num_stages"]
        self._binaries: dict[tuple[Any, ...], Any] = {}

    def bind(
        self, programs: int, num_warps: int = 4, num_stages: int = 3, **arguments: Any
    ) -> Launch:
        """A launch on the current device, ready to start."""
        arguments["num_warps"], arguments["num_stages"] = num_warps, num_stages
        get = arguments.__getitem__
        key = (
            triton.runtime.driver.active.get_current_device(),
            *[
                t if t is None else (t.dtype, arguments.get(width) != 1 and not t.data_ptr() & 15)
                for t, width in zip(map(get, self._pointers), self._widths, strict=True)
            ],
            *[t if t is None else (t.dtype, False) for t in map(get, self._unaligned)],
            *map(get, self._constants),
        )
        if (binary := self._binaries.get(key)) is None:
            with locks.first_use:  # a second thread could launch a binary that is half loaded
                if key not in self._binaries:
                    self._binaries[key] = self._compile(key[1:])
            binary = self._binaries[key]
        if isinstance(binary, str):
            raise LaunchError(binary)
        return Launch(self, binary, programs, arguments)

    def __call__(self, queue: Queue, programs: int, **arguments: Any) -> None:
        self.bind(programs, **arguments).start(queue)

    def _compile(self, key: tuple[Any, ...]) -> Any:
        """The loaded binary, or why there is none."""
        pointers = [*self._pointers, *self._unaligned]
        given = dict(zip([*pointers, *self._constants], key, strict=True))
        given |= {name: given[name] and _Example(*given[name]) for name in pointers}
        # Triton would specialise on 1, and on multiples of 16.
        usual = {tl.int32: 3, tl.int64: 3, tl.float32: 0.5}
        given |= {name: usual[kind] for name, kind in self._kinds.items() if kind in list(usual)}
        given |= dict.fromkeys(self.tables, (2**32 + 3,) * given.get("SLOTS", 0))
        try:
            binary = self._jit.warmup(grid=(1,), **given)
            _ = binary.run  # loads it onto the card
        except Exception as error:  # compilers and drivers fail in many types
            while isinstance(error.__cause__, Exception):
                error = error.__cause__
            return f"{self.name} failed: {str(error).strip()[-300:]}"
        return binary


def stream() -> Any:
    driver = triton.runtime.driver.active
    return driver.get_current_stream(driver.get_current_device())


def alignment(first: Tensor, *others: Tensor | None) -> int:
    """Elements in the widest access, of up to 16 bytes, that divides every row of the matrices."""
    found = first.shape[1]
    for matrix in (first, *others):
        if matrix is not None:
            if matrix.data_ptr() & 15:
                return 1
            found = math.gcd(found, matrix.stride(0), 16 // matrix.itemsize)
    return found


def full_alignment(first: Tensor, *others: Tensor | None) -> int:
    """`alignment` if that is 16 bytes, or 1. For a layer's few new channels, it saves binaries."""
    found = alignment(first, *others)
    return found if found * first.itemsize == 16 else 1
