"""A model's copy for serving."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..dispatch.descriptions import Described
from ..dispatch.frozen import Store
from ..kernels.native import DTYPES
from ..torch_internals import pytree
from .fusing import fuse

_INSTEAD = "use the model that it was frozen from"


def freeze(model: nn.Module, dtype: torch.dtype | None = None) -> "Frozen":
    """An eval-mode copy of `model` for inference, which packs its weights once and not on each call.

    `model` may be ours, converted, or not yet converted, and is left as it was. With `dtype`, the
    copy computes as under autocast to that precision; with float32, as under none.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got a {type(model).__name__}")
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(
            f"expected dtype to be one of {', '.join(map(str, DTYPES))}, got {dtype!r}"
        )
    if isinstance(model, Frozen):
        return freeze(model._model, dtype or model._dtype)
    with torch.inference_mode(False):
        # Pruning and weight_norm leave results in attributes, which deepcopy refuses.
        values = [value for module in model.modules() for value in vars(module).values()]
        results = {id(v): v.detach().clone() for v in values if getattr(v, "grad_fn", None)}
        own = copy.deepcopy(model, results).eval().requires_grad_(False)
    own.zero_grad()
    with warnings.catch_warnings(action="ignore"):
        fuse(own)
    if not any(isinstance(module, Described) for module in own.modules()):
        message = f"freeze() found nothing to fuse in this {type(model).__name__}"
        warnings.warn(f"{message}; dense_kernels.explain(model, input) says why", stacklevel=2)
    return Frozen(own, dtype)


class Frozen(nn.Module):
    """What `freeze` returns. It shows its weights, and no module that could be hooked or edited."""

    _model: nn.Module

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        super().__init__()
        vars(self)["_model"] = model
        self.training, self._dtype, self._store = False, dtype, Store(model)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class."""
        return Frozen, (self._model, self._dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plain = not kwargs and all(isinstance(arg, Tensor) for arg in args)
        given = args if plain else pytree.tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, Tensor)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                f"a frozen model gives no gradients; detach the input, or {_INSTEAD}"
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self._dtype is not None and tensors:
                narrow = self._dtype != torch.float32
                device = tensors[0].device.type
                stack.enter_context(torch.autocast(device, self._dtype if narrow else None, narrow))
            if not torch.compiler.is_compiling():
                stack.enter_context(self._store.serving())
            return self._model(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError(f"a frozen model cannot be trained; {_INSTEAD}")
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._model._apply(fn)
        self._store = Store(self._model)
        return self

    def _named_members(self, get_members_fn: Any, *args: Any, **kwargs: Any) -> Any:
        return self._model._named_members(get_members_fn, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("a frozen model's weights cannot change; load them first, then freeze")

    def extra_repr(self) -> str:
        return type(self._model).__name__ + f", dtype={self._dtype}" * bool(self._dtype)
