"""Converts the DenseNet parts of any model, in place."""

import contextlib
import itertools
import re
import warnings
from typing import TypeVar

from torch import nn

from ..dispatch import match_cache, patches, stock_modules
from ..dispatch.descriptions import Dense, Described, Ineligible, Step
from ..modules import DenseLayer
from .classes import Converted, ConvertedBlock, ConvertedComposite, converted_class, is_sequential
from .conversion import ATTRIBUTE
from .recipes import Recipe, block_recipe, composite_recipe, spelling
from .tracing import Tracer, is_leaf

Model = TypeVar("Model", bound=nn.Module)
_Conversions = dict[nn.Module, type[Converted]]


def fuse(model: Model, *, memory_efficient: bool = False) -> Model:
    """Converts every dense block, transition, stem and head inside `model`, and returns `model`.

    Only classes change: parameters, buffers, hooks, attribute paths and `state_dict` keys stay.
    A module is converted only if following its `forward` shows that it computes such a part.
    `explain` says why any other was left alone.
    """
    unfuse(model)
    patches.refresh()
    conversions: _Conversions = {}
    _plan_blocks(model, conversions)
    has_blocks = bool(conversions) or any(isinstance(module, Dense) for module in model.modules())
    _plan_composites(model, conversions, has_blocks)
    for module, kind in conversions.items():
        module.__class__ = converted_class(kind, type(module))  # type: ignore[arg-type]
    for module in conversions:
        module._follow(memory_efficient)  # type: ignore[operator]
    for module in model.modules():
        if memory_efficient and isinstance(module, DenseLayer):
            module.memory_efficient = True
    if not any(isinstance(module, Described) for module in model.modules()):
        warnings.warn(
            f"fuse() converted nothing in this {type(model).__name__}; "
            "dense_kernels.explain(model, input) says why",
            stacklevel=2,
        )
    return model


def unfuse(model: Model) -> Model:
    """Gives every module that `fuse` converted its own class again, and returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got a {type(model).__name__}")
    converted = [module for module in model.modules() if isinstance(module, Converted)]
    for module in converted:
        if "_original" not in vars(type(module)):
            raise TypeError(
                f"another tool has made a converted module a {type(module).__name__}; undo that first"
            )
    for module in converted:
        module.__class__ = module._original  # type: ignore[assignment]
        module.__dict__.pop(ATTRIBUTE, None)
    match_cache.forget(model)
    return model


def looks_dense(module: nn.Module) -> bool:
    """Whether users would call it a dense block. This decides what is reported, not what is fused."""
    if re.search("dense_?block", type(module).__name__, re.IGNORECASE):
        return True
    layers = [
        [m for m in child.modules() if isinstance(m, stock_modules.CONVS)]
        for child in module.children()
    ]
    return (
        len(layers) > 1
        and all(layers)
        and all(
            b[0].in_channels == a[0].in_channels + a[-1].out_channels
            for a, b in itertools.pairwise(layers)
        )
    )


def _tracer(module: nn.Module, deep: bool) -> Tracer:
    if "forward" in vars(module):
        raise Ineligible("its forward was replaced on the instance")
    return Tracer(module, deep)


def as_block(module: nn.Module) -> Recipe:
    return block_recipe(_tracer(module, deep=True))


def _ends_in_a_leaf(module: nn.Module) -> bool:
    """A block ends in a concatenation. This rules out a whole network without following all of it."""
    try:
        (steps,) = composite_recipe(_tracer(module, deep=False)).steps(module)
    except Ineligible:
        return False
    return bool(steps) and isinstance(steps[-1], nn.Module) and is_leaf(steps[-1])


def _plan_blocks(module: nn.Module, conversions: _Conversions) -> None:
    if isinstance(module, Described) and not isinstance(module, Dense):
        for child in module.children():
            _plan_blocks(child, conversions)
    if isinstance(module, Described) or not module._modules:
        return
    with contextlib.suppress(Ineligible):
        if not _ends_in_a_leaf(module):
            as_block(module)
            conversions[module] = ConvertedBlock
            return
    for child in () if looks_dense(module) else module.children():
        _plan_blocks(child, conversions)


def _plan_composites(module: nn.Module, conversions: _Conversions, has_blocks: bool) -> list[Step]:
    """Plans from the leaves up, and returns the module's steps as far as they are known."""
    if (
        isinstance(module, Dense)
        or module in conversions
        or looks_dense(module)
        or not module._modules
        or stock_modules.norm_kind(module)
    ):
        return [module]
    inner = {child: _plan_composites(child, conversions, has_blocks) for child in module.children()}
    if isinstance(module, Described):
        return [module]
    own: list[Step] = list(module._modules.values())  # type: ignore[arg-type]
    try:
        if "forward" in module.__dict__ or not is_sequential(type(module)):
            own = composite_recipe(_tracer(module, deep=False)).steps(module)[0]
    except Ineligible:
        return [module]
    steps = [step for each in own for step in inner.get(each, [each])]  # type: ignore[arg-type]
    holds_block = any(isinstance(step, Dense) or step in conversions for step in steps)
    # Beside dense blocks: any stem, transition or head. Without them, only a transition proper.
    if holds_block or re.search("NR[CAMG]|G" if has_blocks else "^NRCD?A$", spelling(steps)):
        conversions[module] = ConvertedComposite
    return steps
