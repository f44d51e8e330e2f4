"""What a module computes: its steps, by path."""

from typing import Any, NamedTuple

from torch import nn

from ..dispatch import dense_layer, obstacles, stock_modules
from ..dispatch.descriptions import FunctionalDropout, Ineligible, Step
from ..schedule.stage import Residual
from .tracing import Arithmetic, Call, Drop, Function, Node, Path, Tracer, checkpoint_flags

Instruction = Call | Drop | nn.Module


class Container(NamedTuple):
    """A module whose `forward` was followed."""

    path: Path
    flags: tuple[str, ...]  # by which it may ask for checkpointing
    children: None = None  # pickles of 0.1 have four fields
    settings: None = None


class Recipe(NamedTuple):
    chains: tuple[tuple[Instruction, ...], ...]  # a block's layers, or a composite's one chain
    containers: tuple[Container, ...]
    prepend: bool = False
    memory_efficient: bool = False  # only in pickles of 0.1
    only_new: bool = False
    closed: bool = False  # the last chain is no layer: the block returns its result
    residual: Residual | None = None

    def resolve(self, root: nn.Module) -> tuple[list[list[Step]], bool]:
        """The live steps of each chain, and whether any container asks for checkpointing."""
        checkpointed = False
        for container in self.containers:
            module = module_at(root, container.path)
            if container.path:
                obstacles.require_unobserved(module)
            if isinstance(module, nn.Sequential):
                obstacles.require_unpatched(nn.Sequential)
            for flag in container.flags:
                checkpointed = checkpointed or module.__dict__.get(flag) is True
        for chain in self.chains:
            for each in chain:  # it stands for a function, so a patched class must not come into it
                if isinstance(each, nn.Module):
                    obstacles.require_unobserved(each)
        return self.steps(root), checkpointed

    def steps(self, root: nn.Module) -> list[list[Step]]:
        return [[_step(root, each) for each in chain] for chain in self.chains]


def module_at(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _step(root: nn.Module, instruction: Instruction) -> Step:
    if isinstance(instruction, Call):
        return module_at(root, instruction.path)
    if isinstance(instruction, Drop):
        return FunctionalDropout(
            instruction.rate, instruction.in_eval or module_at(root, instruction.owner).training
        )
    return instruction


def _instruction(operation: Call | Function | Drop | Arithmetic) -> Instruction:
    if isinstance(operation, Arithmetic):
        raise Ineligible(f"its forward uses {operation.name}")
    return operation.cls(*operation.arguments) if isinstance(operation, Function) else operation


def _containers(tracer: Tracer) -> tuple[Container, ...]:
    return tuple(Container(path, checkpoint_flags(module)) for path, module in tracer.followed())


def spelling(steps: list[Step]) -> str:
    """A letter for each step: Norm, ReLU or the like, Conv, Dropout, and Average, Max or Global pool."""
    letters = {
        "": (nn.Identity,), "C": stock_modules.CONVS,
        "D": stock_modules.DROPOUTS, "A": stock_modules.AVERAGE_POOLS,
        "M": stock_modules.MAX_POOLS, "G": stock_modules.GLOBAL_POOLS,
    }  # fmt: skip

    def spell(step: Any) -> str:
        if kind := stock_modules.norm_kind(step):
            return "N" + spell(step.act) if kind.activates else "N"
        cls = stock_modules.class_of(step)
        other = "R" if stock_modules.is_activation(step) else "?"
        return next((letter for letter, classes in letters.items() if cls in classes), other)

    return "".join(map(spell, steps))


def composite_recipe(tracer: Tracer) -> Recipe:
    """For a module that passes its input through its children and known functions, in turn."""
    return Recipe((tracer.trace(_one_chain),), _containers(tracer))


def _one_chain(nodes: list[Node]) -> tuple[Instruction, ...]:
    chain = []
    for value, (operation, inputs) in enumerate(nodes):
        if operation is not None:
            chain.append(_instruction(operation))
        if operation is None or inputs != (value,):
            raise Ineligible("its forward is not one chain")
    return tuple(chain)


def block_recipe(tracer: Tracer) -> Recipe:
    """For a dense block, or `Ineligible` with what makes it something else."""
    recipe = tracer.trace(_dense_block)._replace(containers=_containers(tracer))
    chains = recipe.steps(tracer.root)
    for steps in chains:
        dense_layer.chain([step for step in steps if type(step) is not nn.Identity])
    steps = [step for chain in chains for step in chain if stock_modules.norm_kind(step)]
    norms = [step for step in steps if isinstance(step, nn.Module) and step._buffers]
    if len(set(norms)) != len(norms):
        raise Ineligible("it calls one BatchNorm more than once")
    return recipe


def _less_residual(nodes: list[Node]) -> tuple[list[Node], Residual | None]:
    """Takes `scale * y + x` off the end, where `x` is the input."""
    add, operands = nodes[-1] if nodes else (None, ())
    if not isinstance(add, Arithmetic) or {*operands} != {0, len(nodes) - 1} or len(nodes) < 2:
        return nodes, None
    input_first, (before, read) = operands[0] == 0, nodes[-2]
    if add.in_place if input_first else add.factor != 1:  # which changes or scales the input
        return nodes, None
    if isinstance(before, Arithmetic) and before.name == "mul" and read == (len(nodes) - 2,):
        return nodes[:-2], Residual(add.factor * before.factor, input_first)
    return nodes[:-1], Residual(add.factor, input_first)


def _dense_block(nodes: list[Node]) -> Recipe:
    nodes, residual = _less_residual(nodes)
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
    chains = tuple(map(tuple, layers))
    for prepend in (False, True):
        order = slice(None, None, -1 if prepend else 1)
        dense = [tuple(results[: n + 1][order]) for n in range(len(results))]
        if not layers or reads != dense[:-1]:
            continue
        closed = pieces[-1] == (results[-1],)
        only_new = pieces[-1] == tuple(results[1:][order])
        if (pieces[-1] == dense[-1] and not residual) or (
            len(layers) > 1 and (closed or (only_new and not residual))
        ):
            return Recipe(chains, (), prepend, False, only_new, closed, residual)
    raise Ineligible(
        "its forward is not only layers that each read all earlier channels in one order"
    )
