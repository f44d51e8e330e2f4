"""The preallocated concatenation, for any densely connected network."""

from typing import Any

import torch
from torch import Tensor

from . import kernels
from .dispatch import obstacles
from .errors import InputError
from .kernels.protocol import Grid, as_features
from .plan import passes
from .schedule.stage import Options


class ConcatBuffer:
    """Features that grow along the channel axis without ever being copied again.

    `view()` is what `torch.cat([first, *appended], 1)` would be, gradients included. All views
    share one channels-last allocation of `capacity` channels, and must not be written to. Make a
    new buffer in each forward pass.
    """

    def __init__(self, first: Tensor, capacity: int) -> None:
        self._capacity = capacity
        self._matrix: Tensor | None = None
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
                self._matrix = first.new_empty(grid.pixels, capacity)
            self._view = _Append.apply(self._matrix, None, first)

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
        if self._matrix is not None and _is_eager(features):
            self._view = _Append.apply(self._matrix, self._view, features)
        else:
            self._matrix, self._view = None, torch.cat([self._view, features], 1)

    def _require_room(self, channels: int) -> None:
        if channels > self._capacity:
            raise InputError(
                f"expected at most {self._capacity} channels in all, got {channels}; raise the capacity"
            )

    def _check(self, features: Tensor) -> None:
        view = self._view
        if (
            features.dim() != view.dim()
            or features.shape[0] != view.shape[0]
            or features.shape[2:] != view.shape[2:]
        ):
            expected = ", ".join(
                [str(view.shape[0]), "channels", *[str(n) for n in view.shape[2:]]]
            )
            raise InputError(
                f"expected features of shape ({expected}), got {tuple(features.shape)}"
            )
        if features.device != view.device:
            raise InputError(
                f"expected features on {view.device}, got features on {features.device}"
            )
        # Under autocast, narrower features join a float32 input.
        if (
            not features.is_floating_point()
            or torch.promote_types(view.dtype, features.dtype) != view.dtype
        ):
            raise InputError(
                f"expected features that {view.dtype} holds exactly, got {features.dtype}"
            )
        self._require_room(view.shape[1] + features.shape[1])


def _is_eager(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and obstacles.tensor_obstacle(x) is None


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, earlier: Tensor | None, features: Tensor) -> Tensor:
        ctx.start = start = 0 if earlier is None else earlier.shape[1]
        end = start + features.shape[1]
        if features.numel():
            # Through .data, so that the earlier views that autograd has saved keep their version.
            out, (backend, _) = (
                matrix.data[:, start:end],
                kernels.choose(matrix.device, matrix.dtype),
            )
            passes.append(Options(backend, matrix.dtype), features, out)
        return as_features(matrix[:, :end], Grid.of(features))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor]:
        earlier = gradient[:, : ctx.start] if ctx.needs_input_grad[1] else None
        return None, earlier, gradient[:, ctx.start :]
