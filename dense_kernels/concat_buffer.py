"""The preallocated concatenation, for any densely connected network."""

from typing import Any

import torch
from torch import Tensor

from . import kernels
from .dispatch import obstacles
from .errors import InputError
from .kernels.protocol import Grid, as_features, as_matrix
from .plan import passes
from .schedule.stage import Options

# Up to this many values, PyTorch has transposed them before our kernel would have started.
_FEW_VALUES = 1 << 15


class ConcatBuffer:
    """Features that grow along the channel axis without ever being copied again.

    `view()` is what `torch.cat([first, *appended], 1)` would be, gradients included. All views
    share one channels-last allocation of `capacity` channels, and must not be written to. Make a
    new buffer in each forward pass.
    """

    def __init__(self, first: Tensor, capacity: int) -> None:
        self._capacity = capacity
        self._whole: Tensor | None = None
        self._view = first
        if isinstance(first, Tensor):
            if first.dim() < 3 or not first.is_floating_point():
                raise InputError(
                    "expected floating-point features of shape (batch, channels, ...), "
                    f"got {first.dtype} of shape {tuple(first.shape)}"
                )
            self._require_room(first.shape[1])
        if _is_eager(first):
            grid = Grid.of(first)
            with torch.inference_mode(False):  # or a later step could not save its views
                self._whole = as_features(first.new_empty(grid.pixels, capacity), grid)
            self._view = _Append.apply(self._whole, None, first)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def channels(self) -> int:
        """How many channels are filled."""
        return self._view.shape[1]

    def view(self) -> Tensor:
        """All channels so far, with no copy."""
        return self._view

    def append(self, features: Tensor) -> None:
        """Writes `features`, of any layout, into the next channels."""
        if isinstance(features, Tensor):
            self._check(features)
        if self._whole is not None and _is_eager(features):
            self._view = _Append.apply(self._whole, self._view, features)
        else:
            self._whole, self._view = None, torch.cat([self._view, features], 1)

    def _require_room(self, channels: int) -> None:
        if channels > self._capacity:
            raise InputError(
                f"expected at most {self._capacity} channels in all, got {channels}; raise the capacity"
            )

    def _check(self, features: Tensor) -> None:
        view = self._view
        held, shape = tuple(view.shape), tuple(features.shape)
        if shape[2:] != held[2:] or shape[0] != held[0]:
            expected = ", ".join([str(held[0]), "channels", *[str(n) for n in held[2:]]])
            raise InputError(f"expected features of shape ({expected}), got {shape}")
        if features.device != view.device:
            raise InputError(
                f"expected features on {view.device}, got features on {features.device}"
            )
        # Under autocast, narrower features join a float32 input.
        if features.dtype != view.dtype and (
            not features.is_floating_point()
            or torch.promote_types(view.dtype, features.dtype) != view.dtype
        ):
            raise InputError(
                f"expected features that {view.dtype} holds exactly, got {features.dtype}"
            )
        self._require_room(held[1] + shape[1])


def _is_eager(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and obstacles.tensor_obstacle(x) is None


def _write(features: Tensor, out: Tensor) -> None:
    if features.numel() <= _FEW_VALUES or features.stride(1) == 1:
        out.copy_(features)
    else:
        backend, _ = kernels.choose(out.device, out.dtype)
        passes.append(Options(backend, out.dtype), features, as_matrix(out))


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, earlier: Tensor | None, features: Tensor) -> Tensor:
        start = 0 if earlier is None else earlier.shape[1]
        added = features.shape[1]
        ctx.widths = start, added
        # Through .data, so that the earlier views that autograd has saved keep their version.
        _write(features, whole.data.narrow(1, start, added))
        return whole.narrow(1, 0, start + added)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor]:
        earlier, added = gradient.split_with_sizes(ctx.widths, 1)
        return None, earlier if ctx.needs_input_grad[1] else None, added
