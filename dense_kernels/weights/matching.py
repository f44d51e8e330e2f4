"""Finds a model's tensors in a checkpoint by their own keys, under any nesting or prefix."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from .reading import Unread, could_run_code

State = dict[str, Any]
# From the checkpoint's tensors and the model's to those to load and those whose shapes they need.
Adapt = Callable[[State, State], tuple[State, State]]

_OWN_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")  # in the model that is loaded
_DOTTED = re.compile(r"(?:^|(?<=\.))(norm|conv)\.([12])(?=\.)")  # torchvision's first spelling


@dataclasses.dataclass(eq=False)
class _Node:
    """A level of the checkpoint. Dots in a key and nested dictionaries both make levels."""

    name: str = ""
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)
    value: Any = None
    holder: int = 0  # the id of the dictionary that has the value

    def walk(self) -> Iterator["_Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def add(self, value: Any, holders: tuple[int, ...] = (0,)) -> None:
        if not isinstance(value, (Mapping, list, tuple)) or isinstance(value, Unread):
            if not isinstance(self.value, Tensor):
                self.value, self.holder = value, holders[-1]
            elif isinstance(value, Tensor):
                raise CheckpointError(f"the checkpoint holds {self.name} twice")
        elif id(value) not in holders:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                if not isinstance(item, (int, float)):  # a history of losses can be long
                    node = self
                    for part in _parts(str(key)):
                        name = f"{node.name}.{part}" if node.name else part
                        node = node.children.setdefault(part, _Node(name))
                    node.add(item, (*holders, id(value)))

    def at(self, parts: list[str]) -> "_Node | None":
        """The value with this key. Below here, a level with one other child is a wrapper."""
        node = self
        for part in parts:
            while part not in node.children:
                if node is self or len(node.children) != 1:
                    return None
                (node,) = node.children.values()
            node = node.children[part]
        return None if node.value is None else node


class _Candidate(NamedTuple):
    prefix: str
    state: State
    matches: int
    faults: list[str]


def _parts(key: str) -> list[str]:
    return _DOTTED.sub(r"\1\2", key).split(".")


def _listed(label: str, keys: list[str]) -> list[str]:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return [f"{label}: {', '.join(keys[:5])}{more}"] if keys else []


def _candidate(root: _Node, own: State, keys: dict[str, list[str]], adapt: Adapt) -> _Candidate:
    nodes = {key: node for key, parts in keys.items() if (node := root.at(parts))}
    state, own = adapt({key: node.value for key, node in nodes.items()}, own)
    for key, value in own.items():
        if key.endswith("num_batches_tracked"):
            state.setdefault(key, torch.zeros_like(value))
    taken, holders = set(nodes.values()), {node.holder for node in nodes.values()}
    unexpected = [
        node.name.removeprefix(f"{root.name}.")
        for node in root.walk()
        if isinstance(node.value, Tensor)
        and node not in taken
        and (node.holder in holders or not holders)
    ]
    misshapen = [
        f"{key} is {tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__}, "
        f"expected {tuple(own[key].shape)}"
        for key, value in state.items()
        if not (isinstance(value, Tensor) and value.shape == own[key].shape)
    ]
    faults = (
        _listed("missing", [key for key in own if key not in state])
        + _listed("unexpected", unexpected)
        + _listed("wrong shape", misshapen)
    )
    return _Candidate(root.name, state, len(nodes), faults)


def find(
    own: State, checkpoint: Any, prefix: str | None, adapt: Adapt = lambda found, own: (found, own)
) -> State:
    """The one set of tensors in `checkpoint` that fits the state dict `own`, under its keys."""
    top = _Node()
    top.add(checkpoint)
    keys = {key: _parts(_OWN_WRAPPERS.sub("", key)) for key in own}
    firsts = {parts[0] for parts in keys.values()}
    roots = [node for node in top.walk() if node is top or firsts & node.children.keys()]
    candidates = [_candidate(root, own, keys, adapt) for root in roots]
    if prefix is not None:
        exact = [each for each in candidates if each.prefix == prefix and each.matches]
        candidates = exact or [each for each in candidates if each.prefix.startswith(f"{prefix}.")]
        if not candidates:
            raise CheckpointError(f"the checkpoint has none of the model's keys under {prefix!r}")
    fitting = [each for each in candidates if not each.faults]
    if len(fitting) == 1:
        return fitting[0].state
    if fitting:
        places = " and ".join(repr(e.prefix) if e.prefix else "the top level" for e in fitting)
        raise CheckpointError(
            f"the checkpoint holds {len(fitting)} sets of weights that fit, under {places}; "
            f"pass one alone, or choose it as in 'FILE#{fitting[-1].prefix}'"
        )
    closest = max(candidates, key=lambda each: each.matches)
    unread = [type(node.value).__name__ for node in top.walk() if isinstance(node.value, Unread)]
    if unread and not closest.matches:
        names = " and a ".join(dict.fromkeys(unread))
        raise CheckpointError(
            f"the checkpoint has none of the model's keys; {could_run_code(names)}"
        )
    place = f" under {closest.prefix!r}" if closest.prefix else ""
    raise CheckpointError(
        f"the checkpoint{place} does not fit the model; {'; '.join(closest.faults)}"
    )
