"""What was established about a module: its steps by path, and what that rests on."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .. import eligibility, leaves
from ..structure import Dropout, Ineligible, Step
from .tracing import CHECKPOINT_FLAGS, Call, Drop, Function, Node, Path, is_leaf, settings_of, trace

Instruction = Call | Drop | nn.Module
_MISSING = "<deleted>"


class Container(NamedTuple):
    """A module whose `forward` was followed, as it was then."""

    path: Path
    cls: type | None  # None for the converted module itself
    children: tuple[str, ...]
    settings: dict[str, Any]


class Recipe(NamedTuple):
    chains: tuple[tuple[Instruction, ...], ...]  # a block's layers, or a composite's one chain
    containers: tuple[Container, ...]
    prepend: bool = False
    memory_efficient: bool = False

    def resolve(self, root: nn.Module) -> tuple[list[list[Step]], bool]:
        """The live steps of each chain, and whether any container asks for checkpointing."""
        checkpointed = self.memory_efficient
        for path, cls, children, settings in self.containers:
            module = _at(root, path)
            state = module.__dict__
            if (
                (cls is not None and type(module) is not cls)
                or tuple(module._modules) != children
                or any([state.get(name, _MISSING) != value for name, value in settings.items()])  # noqa: C419
            ):
                raise Ineligible(
                    f"a {type(module).__name__} was edited after conversion; call fuse() again"
                )
            if path:
                eligibility.require_unobserved(module)
            for flag in CHECKPOINT_FLAGS:
                checkpointed = checkpointed or state.get(flag) is True
        return [[_step(root, each) for each in chain] for chain in self.chains], checkpointed


def _at(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _step(root: nn.Module, instruction: Instruction) -> Step:
    if isinstance(instruction, Call):
        return _at(root, instruction.path)
    if isinstance(instruction, Drop):
        return Dropout(
            instruction.rate, instruction.in_eval or _at(root, instruction.owner).training
        )
    return instruction


def _instruction(operation: Call | Function | Drop) -> Instruction:
    return operation.cls(*operation.arguments) if isinstance(operation, Function) else operation


def _containers(module: nn.Module, path: Path, deep: bool) -> Iterator[Container]:
    yield Container(
        path, type(module) if path else None, tuple(module._modules), settings_of(module)
    )
    for name, child in module._modules.items():
        if deep and child is not None and not is_leaf(child):
            yield from _containers(child, (*path, name), deep)


def spelling(steps: list[Step]) -> str:
    """A letter for each step: Norm, ReLU, Conv, Dropout, Average or Max pool, Global pool."""
    letters = {
        "R": (nn.ReLU,), "C": leaves.CONVS, "D": leaves.DROPOUTS, "A": leaves.AVERAGE_POOLS,
        "M": leaves.MAX_POOLS, "G": leaves.GLOBAL_POOLS, "": (nn.Identity,),
    }  # fmt: skip

    def spell(step: Any) -> str:
        if kind := leaves.norm_kind(step):
            return "N" + spell(step.act) if kind.activates else "N"
        # Parametrisation is undone as easily as it is done, and is checked on every call.
        cls = type(step).__base__ if hasattr(step, "parametrizations") else type(step)
        return next((letter for letter, classes in letters.items() if cls in classes), "?")

    return "".join(map(spell, steps))


def composite_recipe(module: nn.Module) -> Recipe:
    """For a module that passes its input through its children and known functions, in turn."""
    chain = trace(module, deep=False, read=_one_chain)
    return Recipe((chain,), tuple(_containers(module, (), deep=False)))


def _one_chain(nodes: list[Node]) -> tuple[Instruction, ...]:
    chain = []
    for value, (operation, inputs) in enumerate(nodes):
        if operation is None or inputs != (value,):
            raise Ineligible("its forward is not one chain")
        chain.append(_instruction(operation))
    return tuple(chain)


def block_recipe(module: nn.Module) -> Recipe:
    """For a dense block, or `Ineligible` with what makes it something else."""
    chains, prepend = trace(module, deep=True, read=_dense_layers)
    recipe = Recipe(chains, tuple(_containers(module, (), deep=True)), prepend)
    steps = [[_step(module, each) for each in chain] for chain in chains]
    for layer in steps:
        if not re.fullmatch("(NRCD?){1,2}", spelling(layer)):
            names = ", ".join(type(step).__name__ for step in layer)
            raise Ineligible(
                f"a layer is {names}, and not BatchNorm, ReLU and a convolution, once or twice"
            )
    norms = [step for layer in steps for step in layer if leaves.norm_kind(step)]
    if len(set(norms)) != len(norms):
        raise Ineligible("it calls one BatchNorm more than once")
    return recipe


def _dense_layers(nodes: list[Node]) -> tuple[tuple[tuple[Instruction, ...], ...], bool]:
    # A value is the list of the pieces that it concatenates. Piece 0 is the input.
    pieces: list[tuple[int, ...]] = [(0,)]
    layers: list[list[Instruction]] = []
    reads: list[tuple[int, ...]] = []
    results = [0]
    for value, (operation, inputs) in enumerate(nodes, 1):
        read = tuple(piece for source in inputs for piece in pieces[source])
        pieces.append(read if operation is None else (value,))
        if operation is None:
            continue
        if layers and read == (results[-1],):
            layers[-1].append(_instruction(operation))
            results[-1] = value
        else:
            layers.append([_instruction(operation)])
            reads.append(read)
            results.append(value)
    for prepend in (False, True):
        dense = [tuple(results[: n + 1][:: -1 if prepend else 1]) for n in range(len(results))]
        if layers and [*reads, pieces[-1]] == dense:
            return tuple(map(tuple, layers)), prepend
    raise Ineligible(
        "its layers do not each read, and it does not return, all earlier channels in one order"
    )
