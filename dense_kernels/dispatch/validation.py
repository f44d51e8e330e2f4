"""Errors for input that a module cannot take, raised before anything is written."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.protocol import Grid, Window
from ..torch_internals import is_plain
from . import stock_modules
from .descriptions import Dense, FunctionalDropout, Step

_AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def check_rank(x: Tensor, axes: int) -> None:
    if x.dim() != axes + 2:
        layout = ", ".join(("batch", "channels", *_AXIS_NAMES[axes]))
        raise InputError(
            f"expected {axes + 2}D input ({layout}), got {x.dim()}D input of shape {tuple(x.shape)}"
        )


def check_channels(x: Tensor, expected: int, found: int) -> None:
    if expected != found:
        raise InputError(
            f"expected {expected} input channels, got {found} (input shape {tuple(x.shape)})"
        )


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a convolution of `x` runs."""
    device = x.device.type
    if x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def check_weight(x: Tensor, weight: Tensor) -> None:
    if weight.device != x.device:
        raise InputError(
            f"expected input on the module's device, {weight.device}, got input on {x.device}; "
            "move one of them with .to()"
        )
    if not x.is_floating_point() or compute_dtype(weight) != compute_dtype(x):
        raise InputError(
            f"expected input of the module's dtype, {weight.dtype}, got {x.dtype}; "
            "convert one of them with .to()"
        )


def check_input(x: Tensor, weight: Tensor, groups: int = 1) -> None:
    """Raises unless a convolution with this weight can take `x`."""
    check_rank(x, weight.dim() - 2)
    check_channels(x, weight.shape[1] * groups, x.shape[1])
    check_weight(x, weight)


def check_values(x: Tensor, grid: Grid) -> None:
    """Raises if a BN cannot take batch statistics over `grid`."""
    if grid.pixels == 1:
        raise InputError(
            f"Expected more than 1 value per channel when training, got a batch of 1 and an image "
            f"of {'x'.join(map(str, grid.sizes))} at a BatchNorm (input shape {tuple(x.shape)}); "
            "use a larger batch or image, or call .eval()"
        )


def check_size(x: Tensor, windows: Sequence[Window]) -> None:
    """Raises unless `x` is large enough to pass through all of `windows` in turn."""
    for axis, name in enumerate(_AXIS_NAMES[x.dim() - 2]):
        least = 1
        for _, size, stride, padding, *_ in reversed(windows):
            least = max(1, (least - 1) * stride[axis] + size[axis] - 2 * padding[axis])
        if x.shape[2 + axis] < least:
            raise InputError(
                f"expected a {name} of at least {least}, got {x.shape[2 + axis]} "
                f"(input shape {tuple(x.shape)}): the image is too small for this network"
            )


def _needs_two_values(step: nn.Module) -> bool:
    kinds = ((module, stock_modules.norm_kind(module)) for module in step.modules())
    return any(
        kind and not kind.synchronised and stock_modules.uses_batch_statistics(module, kind)
        for module, kind in kinds
    )


def check_steps(steps: Sequence[Step], x: Tensor) -> int:
    """Follows `x` through unobserved steps, for as long as their effect on its shape is known.

    Later stages check again, but by then earlier ones have updated their running statistics.
    Returns the number of steps that it has followed.
    """
    first = steps[0] if steps else None
    if type(first) in stock_modules.CONVS and len(steps) > 1:
        assert isinstance(first, stock_modules.CONVS)
        if not is_plain(first.weight):
            return 1
        check_input(x, first.weight, first.groups)
    if not 3 <= x.dim() <= 5:
        return 1
    grid = Grid.of(x)
    windows: list[Window] = []
    single: Grid | None = None
    followed = len(steps)
    for at, step in enumerate(steps):
        if isinstance(step, FunctionalDropout) or (
            stock_modules.is_activation(step) or type(step) in stock_modules.DROPOUTS
        ):
            continue
        if isinstance(step, Dense) or stock_modules.norm_kind(step):
            if grid.pixels == 1 and _needs_two_values(step):
                single = grid
            continue
        if type(step) is stock_modules.CONVS[len(grid.sizes) - 1]:
            assert isinstance(step, stock_modules.CONVS)
            window = stock_modules.conv_window(step)
        else:
            window = stock_modules.window_of(step, grid.sizes)
        if window is None or type(step) in stock_modules.GLOBAL_POOLS:
            followed = at
            break
        windows.append(window)
        grid = window.pooled(grid)
    check_size(x, windows)
    if single is not None:
        check_values(x, single)
    return followed
