"""The memory of one training step, from the allocator's own events. It adds no module hooks."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import kernels
from .autograd.function import tensors_being_saved
from .dispatch import match_cache
from .dispatch.preserving import preserved
from .dispatch.validation import compute_dtype
from .torch_internals import profiler_is_on, pytree

_BACKWARD = "dense_kernels: backward"


class MemoryUsage(NamedTuple):
    """Bytes in use at one moment."""

    seconds: float
    parameters: int  # and buffers
    input: int
    gradients: int
    saved_activations: int
    temporaries: int

    @property
    def total(self) -> int:
        return (
            self.parameters
            + self.input
            + self.gradients
            + self.saved_activations
            + self.temporaries
        )


@dataclass(frozen=True, repr=False)
class MemoryProfile:
    timeline: list[MemoryUsage]
    saved_by_module: dict[str, int]  # a storage counts once, for the first module that saves it
    backward_starts: float  # seconds

    @property
    def peak(self) -> MemoryUsage:
        return max(self.timeline, key=lambda usage: usage.total)

    @property
    def peak_bytes(self) -> int:
        return self.peak.total

    def __repr__(self) -> str:
        parts = zip(MemoryUsage._fields[1:], self.peak[1:], strict=True)
        split = ", ".join(f"{name.replace('_', ' ')} {size / 1e6:.1f}" for name, size in parts)
        return f"peak {self.peak_bytes / 1e6:.1f} MB: {split}"


class _Event(NamedTuple):
    nanoseconds: int
    address: int
    size: int  # negative for a release, and 0 for the start of backward


def _walk(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _walk(event.children)


def _allocations(step: Callable[[], object], device: torch.device) -> list[_Event]:
    """What `step` allocates on `device`, and which of that it releases, in order."""
    if profiler_is_on():
        raise RuntimeError(
            "memory cannot be profiled inside another profiler, as PyTorch runs one at a time"
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # or each profile prints several lines
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    events = []
    live: set[int] = set()
    for event in sorted(
        _walk(profiler.kineto_results.experimental_event_tree()), key=lambda e: e.start_time_ns
    ):
        fields = event.extra_fields
        if event.name == _BACKWARD:
            events.append(_Event(event.start_time_ns, 0, 0))
        elif (
            hasattr(fields, "alloc_size")
            and fields.device == device
            and (fields.alloc_size > 0 or fields.ptr in live)
        ):
            live ^= {fields.ptr}
            events.append(_Event(event.start_time_ns, fields.ptr, fields.alloc_size))
    return events


def peak_allocated(step: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `step` holds at once, beyond what was allocated before it."""
    held = peak = 0
    for event in _allocations(step, device):
        held += event.size
        peak = max(peak, held)
    return peak


def _storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    own = (t.untyped_storage() for t in tensors if t.device == device and t.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in own}


def weight_bytes(model: nn.Module, device: torch.device) -> int:
    return sum(_storages([*model.parameters(), *model.buffers()], device).values())


class _Savers:
    """Notes which module saves each storage for backward, by looking up the call stack."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = {id(module): name or "(model)" for name, module in model.named_modules()}
        self.by_address: dict[int, str] = {}

    def pack(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and tensor.layout == torch.strided:
            address = tensor.untyped_storage().data_ptr()
            if address not in self.by_address:
                self.by_address[address] = self.caller()
        return tensor.detach()

    def caller(self) -> str:
        given = set(
            map(id, tensors_being_saved())
        )  # a stage stands for modules that were not called
        if covered := list(self.covered(self.model, given)):
            return " + ".join(covered)
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "_call_impl" and id(frame.f_locals["self"]) in self.names:
                return self.names[id(frame.f_locals["self"])]
        return "(model)"

    def covered(self, module: nn.Module, given: set[int]) -> Iterator[str]:
        """The outermost modules whose parameters are all in `given`."""
        own = {id(parameter) for parameter in module.parameters()} if given else set()
        if own and own <= given:
            yield self.names[id(module)]
        elif own & given:
            for child in module.children():
                yield from self.covered(child, given)


def profile_memory(model: nn.Module, example_input: Any) -> MemoryProfile:
    """Profiles one forward and backward pass on a tensor or a tuple of arguments.

    A model in evaluation mode is put in training mode meanwhile. Its modes, buffers and gradients
    and the random generators are left as they were. Autocast applies if it is on around the call.
    """
    arguments = example_input if isinstance(example_input, tuple) else (example_input,)
    arguments = pytree.tree_map_only(
        Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), arguments
    )
    inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if not inputs:
        raise TypeError(
            f"expected example_input to hold a tensor, got a {type(example_input).__name__}"
        )
    device, savers = inputs[0].device, _Savers(model)

    def step() -> None:
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(savers.pack, lambda t: t),
        ):
            sums = [
                y.sum()
                for y in pytree.tree_leaves(model(*arguments))
                if isinstance(y, Tensor) and y.requires_grad
            ]
        with torch.autograd.profiler.record_function(_BACKWARD):
            if sums:
                torch.autograd.backward(sums)

    modes = [(module, module.training) for module in model.modules()]
    match_cache.forget(model)  # or the step would free tensors that the profiler never saw
    try:
        if not model.training:
            model.train()
        # The first use of a device allocates for its trials, and on a card so does each shape's.
        kernels.backend_for(device, compute_dtype(inputs[0]))
        if device.type != "cpu":
            with preserved(model):
                step()
            savers.by_address.clear()
            for tensor in inputs:
                tensor.grad = None
            match_cache.forget(model)
        with preserved(model):
            events = _allocations(step, device)
            gradients = _storages(
                (t.grad for t in (*model.parameters(), *inputs) if t.grad is not None), device
            )
    finally:
        for module, training in modes:
            module.training = training
    return _classified(
        events,
        savers.by_address,
        gradients,
        weight_bytes(model, device),
        sum(t.nbytes for t in inputs),
    )


def _classified(
    events: list[_Event],
    savers: dict[int, str],
    gradients: dict[int, int],
    weights: int,
    inputs: int,
) -> MemoryProfile:
    # Addresses are reused, so an allocation is known by its place among the events.
    live: dict[int, int] = {}
    origins, kinds = [], {}
    saved: Counter[str] = Counter()
    backward_starts = 0.0
    for index, (nanoseconds, address, size) in enumerate(events):
        origins.append(live.pop(address) if size < 0 else index)
        if size > 0:
            live[address] = index
        elif size == 0:
            backward_starts = (nanoseconds - events[0].nanoseconds) / 1e9
            for held, origin in live.items():
                if held in savers:
                    kinds[origin] = "saved_activations"
                    saved[savers[held]] += events[origin].size
    kinds |= {origin: "gradients" for address, origin in live.items() if address in gradients}

    held_now = dict.fromkeys(("gradients", "saved_activations", "temporaries"), 0)
    timeline = []
    for event, origin in zip(events, origins, strict=True):
        held_now[kinds.get(origin, "temporaries")] += event.size
        timeline.append(
            MemoryUsage(
                (event.nanoseconds - events[0].nanoseconds) / 1e9, weights, inputs, **held_now
            )
        )
    return MemoryProfile(timeline, dict(saved), backward_starts)
