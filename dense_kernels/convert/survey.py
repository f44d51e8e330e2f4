"""Finds a model's dense blocks: those that can be converted, and those that only look it."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..dispatch import stock_modules
from ..dispatch.descriptions import Dense, Ineligible, Step
from .recipes import Recipe, block_recipe, composite_recipe
from .tracing import Tracer, is_leaf, own_forward

_SHORTEST_RUN = 3  # of layers among other children; any two may fit by chance


def _tracer(module: nn.Module, deep: bool) -> Tracer:
    if "forward" in vars(module):
        raise Ineligible("its forward was replaced on the instance")
    return Tracer(module, deep)


def as_chain(module: nn.Module) -> list[Step]:
    """Its children and functions, if it calls them in turn."""
    return composite_recipe(_tracer(module, deep=False)).steps(module)[0]


def as_block(module: nn.Module) -> Recipe:
    chain: list[Any] = []
    with contextlib.suppress(Ineligible):
        chain = as_chain(module)
    # A chain's parts are converted by themselves. This also spares following a whole network.
    if chain and isinstance(chain[-1], nn.Module) and is_leaf(chain[-1]):
        raise Ineligible(f"it ends in a {type(chain[-1]).__name__}, and not in a concatenation")
    recipe = block_recipe(_tracer(module, deep=True))
    if chain and recipe.closed and recipe.residual is None:
        raise Ineligible("it does not end in a concatenation")
    return recipe


def is_list(module: nn.Module) -> bool:
    """Whether it only holds modules, for its parent's `forward` to call."""
    return own_forward(module) is nn.Module.forward


def _layers(module: nn.Module) -> list[tuple[nn.Module, int, int]]:
    """Each child that convolves, with the channels that it reads and those that it makes."""
    found = []
    for child in module.children():
        if convs := [each for each in child.modules() if isinstance(each, stock_modules.CONVS)]:
            found.append((child, convs[0].in_channels, convs[-1].out_channels))
    return found


def _longest_run(module: nn.Module) -> list[nn.Module]:
    """Consecutive children, each of which reads what the one before has read and made."""
    layers = _layers(module)
    runs = [[child] for child, _, _ in layers[:1]]
    for (_, read, made), (child, reads, _) in itertools.pairwise(layers):
        runs.append([*runs[-1], child] if reads == read + made else [child])
    return max(runs, key=len, default=[])


def looks_dense(module: nn.Module) -> bool:
    """Whether users would call it a dense block. This decides what is reported, not what is fused."""
    if len(run := _longest_run(module)) > 1 and len(run) == len(list(module.children())):
        return True
    named = re.search("dense_?block", type(module).__name__, re.IGNORECASE) is not None
    return named and not any(looks_dense(each) for each in module.children() if not is_list(each))


def _obstacle(module: nn.Module) -> str:
    try:
        as_block(module)
    except Ineligible as ineligible:
        return str(ineligible)
    return ""


def _obstacle_of_layers(caller: nn.Module, layers: list[nn.Module]) -> str:
    """For layers that a `forward` calls among other things. Some concatenate by themselves."""
    if isinstance(caller, nn.Sequential):
        return next(filter(None, map(_obstacle, layers)), "")
    found = _obstacle(caller)
    return found and f"the {type(caller).__name__} that calls its layers is no dense block: {found}"


def refused_blocks(
    module: nn.Module, name: str = "", caller: nn.Module | None = None
) -> Iterator[tuple[str, Callable[[], str]]]:
    """What looks like a dense block and is not converted: its name, and how to learn the obstacle."""
    if isinstance(module, Dense) or not module._modules:
        return
    caller = caller if caller is not None and is_list(module) else module
    whole, run = looks_dense(module), _longest_run(module)
    if whole and caller is module:
        yield name, functools.partial(_obstacle, module)
    elif whole or (len(run) >= _SHORTEST_RUN and not any(isinstance(each, Dense) for each in run)):
        yield name, functools.partial(_obstacle_of_layers, caller, run)
    for child_name, child in () if whole else module.named_children():
        yield from refused_blocks(child, f"{name}.{child_name}" if name else child_name, caller)
