"""`SyncBatchNorm` as a module on a CPU, where stock's refuses to run.

One rank's hook can make a BN run as a module there, while the other ranks have it fused.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..autograd import running_stats
from ..autograd.running_stats import Running, Updates
from ..kernels.protocol import Moments, statistics_dtype
from ..schedule import exchange
from ..schedule.stage import Span
from . import patches, stock_modules


def group_of(norm: Any) -> Any:
    """The processes with which a module shares its batch statistics now, if any."""
    kind = stock_modules.norm_kind(norm)
    if not (kind and kind.synchronised and norm.training and _is_distributed()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def within(module: nn.Module) -> list[nn.Module]:
    """The modules inside that exchange statistics now."""
    return (
        [each for each in module.modules() if group_of(each) is not None]
        if _is_distributed()
        else []
    )


class _Normalise(torch.autograd.Function):
    """A BN of features whose last axis is the channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, norm: Any) -> Tensor:
        rows, ctx.group = x.flatten(0, -2), group_of(norm)
        mean = rows.mean(0)
        local = Moments(mean, (rows - mean).square().mean(0))
        (mean, var), ctx.count = exchange.merged_moments(local, len(rows), norm.eps, ctx.group)
        if norm.track_running_stats and norm.running_mean is not None:
            own = Running(
                norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum
            )
            table = torch.cat([torch.stack([mean, var]), ctx.count.expand(2, 1)], 1)
            running_stats.update(Updates.of([(Span(0, len(mean)), own)]), table)
        centred, rstd = x - mean, (var + norm.eps).rsqrt()
        ctx.save_for_backward(centred, rstd, gamma)
        return centred * (gamma * rstd) + beta

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        centred, rstd, gamma = ctx.saved_tensors
        total, moment, dx = g.flatten(0, -2).sum(0), (g * centred).flatten(0, -2).sum(0), None
        if ctx.needs_input_grad[0]:
            offset, slope = exchange.merged_sums(total, moment, ctx.group)
            dx = (g - (offset + centred * (slope * rstd * rstd)) / ctx.count) * (gamma * rstd)
        return dx, moment * rstd, total, None


class StandIn(NamedTuple):
    """A BN's `forward`."""

    norm: Any

    def __call__(self, x: Tensor) -> Tensor:
        norm, wide = self.norm, x.to(statistics_dtype(x.dtype))
        gamma = wide.new_ones(x.shape[1]) if norm.weight is None else norm.weight
        beta = wide.new_zeros(x.shape[1]) if norm.bias is None else norm.bias
        y: Tensor = (
            _Normalise.apply(wide.movedim(1, -1), gamma, beta, norm)
            .movedim(-1, 1)
            .to(x.dtype, copy=True)
        )
        return y if type(norm) is nn.SyncBatchNorm else norm.act(norm.drop(y))  # timm's


def lacking(module: nn.Module, x: object) -> list[nn.Module]:
    """The BNs inside that could not run as modules on `x`."""
    if torch.compiler.is_compiling() or not (_is_distributed() and isinstance(x, Tensor)):
        return []
    found = [each for each in within(module) if "forward" not in vars(each)]
    return (
        [each for each in found if not patches.patch_of(type(each))] if found and x.is_cpu else []
    )


@contextlib.contextmanager
def standing_in(norms: list[nn.Module]) -> Iterator[None]:
    for norm in norms:
        vars(norm)["forward"] = StandIn(norm)
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]
