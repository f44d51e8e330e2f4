"""Times a device's fused kernels against its library's, for each kind of convolution."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals
from ..errors import NoKernelError
from .library import KINDS, LibraryKernels
from .protocol import Kernels
from .queue import Queue
from .samples import Layer, Sample, sample
from .trial import Backend

# A small layer and a large one. A card's large one must outlast its launches. On one thread and
# with under 16 images, PyTorch would not give a 1x1 to oneDNN.
_LAYERS = {
    "cpu": (Layer(16, 4, 512), Layer(16, 16, 128)),
    "cuda": (Layer(2, 14, 512), Layer(64, 28, 256)),
}
_ROUNDS = 2  # in each half
_CLEAR_WIN = 0.9
_LOPSIDED = 8


class Times(NamedTuple):
    """Each candidate's best seconds for both layers, in each half of the rounds."""

    fused: tuple[float, ...]
    library: tuple[float, ...]

    def plus(self, rounds: list[list[float]]) -> "Times":
        """With one more layer's rounds, each of which has both candidates' seconds."""
        return Times._make(
            (before[0] + min(seconds[:_ROUNDS]), before[1] + min(seconds[_ROUNDS:]))
            for before, seconds in zip(self, zip(*rounds, strict=True), strict=True)
        )

    @property
    def is_lopsided(self) -> bool:
        """Whether the library is so slow that a larger layer could take it seconds."""
        return min(self.library) > _LOPSIDED * max(self.fused)

    def prefers_library(self, by_rule: bool) -> bool:
        """The fixed rule's choice stands, unless the other is clearly faster in both halves."""
        holder, challenger = (self.library, self.fused) if by_rule else (self.fused, self.library)
        return by_rule != all(c < _CLEAR_WIN * h for c, h in zip(challenger, holder, strict=True))


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """This thread starts no others. On a busy machine they would wait for each other's turns.

    `torch.set_num_threads` would also reach any thread that begins meanwhile.
    """
    threads, set_threads = (torch.get_num_threads(), torch_internals.set_own_threads)
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@_alone()
def race(own: Backend, device: torch.device, dtype: torch.dtype) -> dict[str, Times]:
    def candidates() -> tuple[Kernels, Kernels]:
        fused, small = own(_Repeating(device), dtype), own(_Repeating(device), dtype)
        return fused, LibraryKernels(small, dtype, KINDS)

    # As a model's own tensors would, this teaches malloc to keep blocks instead of mapping each anew.
    torch.empty(24 << 20, dtype=torch.uint8, device="cpu")
    results, racing = dict.fromkeys(KINDS, Times((0.0, 0.0), (0.0, 0.0))), list(KINDS)
    for layer in _LAYERS[device.type]:
        timers = {}
        for kind in racing:
            work = sample(kind, layer, own(Queue(device), dtype), dtype)
            try:
                timers[kind] = [_timer(work, kernels) for kernels in candidates()]
            except NoKernelError:
                results[kind] = Times((math.inf, math.inf), (0.0, 0.0))
        # All kinds take turns, so that a slow spell spoils one round of each.
        rounds = [
            {kind: [timer() for timer in pair] for kind, pair in timers.items()}
            for _ in range(2 * _ROUNDS)
        ]
        for kind in timers:
            results[kind] = results[kind].plus([each[kind] for each in rounds])
        racing = [kind for kind in timers if not results[kind].is_lopsided]
    return results


class _Repeating(Queue):
    """Keeps its calls, bound as a plan's are, and their tensors."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls: list[tuple[Callable[[], object], object]] = []

    def launch(self, kernel: Callable[..., object], *args: object, source: object = None) -> None:
        addresses = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        self.calls.append((functools.partial(kernel, *addresses), args))
        self.calls[-1][0]()

    def compute(self, function: Callable[..., Any], *args: object) -> Any:
        self.calls.append((functools.partial(function, *args), args))
        return function(*args)

    def produce(self, shape: object, dtype: object, function: Any, *args: object) -> Any:
        return self.compute(function, *args)


def _timer(work: Sample, kernels: Any) -> Callable[[], float]:
    """Times calls as a model makes them, with the host's time counted."""
    work.run(kernels)
    kernels.finish()
    device = kernels.queue.device
    calls, clock = (1, time.thread_time) if device.type == "cpu" else (8, time.perf_counter)
    wait = torch.get_device_module(device).synchronize

    def seconds() -> float:
        wait()
        start = clock()
        for _ in range(calls):
            for call, _ in kernels.queue.calls:
                call()
        wait()
        return (clock() - start) / calls

    return seconds
