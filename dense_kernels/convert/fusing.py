"""Converts the DenseNet parts of any model, in place."""

import re
import warnings
from typing import TypeVar

from torch import nn

from ..dispatch import match_cache, patches, stock_modules
from ..dispatch.descriptions import Dense, Described, Ineligible, Step
from ..modules import DenseLayer
from .classes import Converted, ConvertedBlock, ConvertedComposite, converted_class, is_sequential
from .conversion import ATTRIBUTE
from .recipes import spelling
from .survey import as_block, as_chain, looks_dense, refused_blocks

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
    elif refused := list(refused_blocks(model)):
        name, reason = refused[0]
        warnings.warn(
            f"fuse() left {len(refused)} of this {type(model).__name__}'s dense blocks unconverted, "
            f"such as {name or 'the model itself'}, because {reason()}; "
            "dense_kernels.explain(model, input) lists them",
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


def _plan_blocks(module: nn.Module, conversions: _Conversions) -> None:
    if isinstance(module, Described) and not isinstance(module, Dense):
        for child in module.children():
            _plan_blocks(child, conversions)
    if isinstance(module, Described) or not module._modules:
        return
    try:
        as_block(module)
        conversions[module] = ConvertedBlock
    except Ineligible:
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
            own = as_chain(module)
    except Ineligible:
        return [module]
    steps = [step for each in own for step in inner.get(each, [each])]  # type: ignore[arg-type]
    holds_block = any(isinstance(step, Dense) or step in conversions for step in steps)
    # Beside dense blocks: any stem, transition or head. Without them, only a transition proper.
    if holds_block or re.search("NR[CAMG]|G|^NR$" if has_blocks else "^NRCD?A$", spelling(steps)):
        conversions[module] = ConvertedComposite
    return steps
