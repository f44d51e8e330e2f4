"""The accuracy rule: our error against float64 is at most twice that of stock modules.

Stock's error is the worse of its two layouts, in the same precision. In float64 the two agree
to 1e-10. Errors are relative L2 norms, and each is the median over the seeds given.
"""

import copy
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..kernels.protocol import channels_last
from ..torch_internals import pytree
from .precision import FLOAT64, Precision

FLOAT64_TOLERANCE = 1e-10


class Case(NamedTuple):
    """Two float64 modules with equal state, and an input."""

    ours: nn.Module
    stock: nn.Module
    x: Tensor


class Finding(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    @property
    def ratio(self) -> float:
        """Our error over stock's."""
        return 2 * self.error / max(self.allowed, 1e-300)


def tensors_in(output: Any) -> list[Tensor]:
    """A model's floating-point results, from a tensor or any nesting of tuples, lists and dicts."""
    leaves = [output] if isinstance(output, Tensor) else pytree.tree_leaves(output)
    if found := [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]:
        return found
    raise ValueError(
        "expected the model to return a floating-point tensor, or a tuple, list or dict with some, "
        f"got a {type(output).__name__}"
    )


def as_stock(model: nn.Module) -> nn.Module:
    """A copy of one of our modules as a graph of stock modules, which nothing fuses."""
    return torch.fx.symbolic_trace(copy.deepcopy(model))


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Gives every BN varied parameters and running statistics, with some negative weights."""
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and norm.affine:
            norm.weight.uniform_(0.5, 1.5).mul_(1 - 2 * (torch.rand_like(norm.weight) < 0.2))
            norm.bias.normal_(0, 0.3)
        if (
            isinstance(norm, _BatchNorm)
            and norm.running_mean is not None
            and norm.running_var is not None
        ):
            norm.running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.5, 1.5)


@torch.no_grad()
def round_values(case: Case, precision: Precision) -> None:
    """Leaves the stock module and the input with values that `precision` holds exactly."""
    for tensor in (case.x, *case.stock.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(tensor.to(precision.parameters))


@torch.no_grad()
def clear_relu_inputs(case: Case, precision: Precision) -> None:
    """Moves each stock BN's bias, so that zero falls in a wide gap near its outputs' median.

    One ReLU input that rounds across zero would multiply a gradient's error a thousandfold.
    """

    def recentre(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        x, batch = inputs[0], norm.training or norm.running_mean is None
        mean, var = (None, None) if batch else (norm.running_mean, norm.running_var)
        y = nn.functional.batch_norm(x, mean, var, norm.weight, None, batch, 0.0, norm.eps)
        values = y.transpose(0, 1).flatten(1).sort().values
        if (count := values.shape[1]) > 1:
            middle = values[:, count // 5 : count - count // 5]
            gap = middle.diff().argmax(1, keepdim=True)
            centre = (middle.gather(1, gap) + middle.gather(1, gap + 1)).squeeze(1) / 2
            norm.bias.copy_(-centre.to(precision.parameters))

    probe = copy.deepcopy(case.stock)
    for norm in probe.modules():
        if isinstance(norm, _BatchNorm) and norm.affine:
            norm.register_forward_pre_hook(recentre)
    probe(case.x)
    for own, moved in zip(case.stock.parameters(), probe.parameters(), strict=True):
        own.copy_(moved)


def observe(
    model: nn.Module,
    x: Tensor,
    precision: Precision,
    device: str = "cpu",
    last: bool = False,
    input_gradient: bool = True,
) -> dict[str, Tensor]:
    """The output, gradients and running statistics of one step of a copy of `model`.

    A first convolution is ours only without `input_gradient`.
    """
    model = copy.deepcopy(model).to(device, precision.parameters)
    values = x.detach().to(device, precision.parameters)
    x = (channels_last(values) if last else values.contiguous()).requires_grad_(input_gradient)
    with precision.autocast(device):
        y = model(x)
    if not isinstance(y, Tensor):
        y = torch.cat([part.flatten() for part in tensors_in(y)])
    # Every precision holds these exactly.
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).mul(16).round() / 16
    y.backward(upstream.to(y))
    found = {"output": y, "input gradient": x.grad}
    found |= {f"{name} gradient": p.grad for name, p in model.named_parameters()}
    found |= dict(model.named_buffers())
    return {name: t.detach().cpu().double() for name, t in found.items() if t is not None}


def by_kind(found: dict[str, Tensor]) -> dict[str, Tensor]:
    """Joins like tensors: a handful of values gives too noisy an error to compare."""
    kinds = defaultdict(list)
    for name in sorted(found):
        kind = name.rpartition(".")[2]
        if kind == "weight gradient":
            kind = f"{'BN' if found[name].dim() == 1 else 'conv'} {kind}"
        kinds[kind].append(found[name].flatten())
    return {kind: torch.cat(parts) for kind, parts in kinds.items()}


def relative_error(found: Tensor, exact: Tensor) -> float:
    error = float((found - exact).norm() / exact.norm().clamp_min(1e-300))
    return error if error == error else float("inf")


Results = dict[str, Tensor]


def judge(runs: Iterable[tuple[Results, Results, list[Results]]]) -> list[Finding]:
    """Applies the rule to (exact, ours, stock in each layout) for each seed."""
    errors, limits = defaultdict(list), defaultdict(list)
    for exact, ours, stocks in runs:
        if ours.keys() != exact.keys():
            raise AssertionError(f"only one side has {sorted(ours.keys() ^ exact.keys())}")
        for name, value in exact.items():
            errors[name].append(relative_error(ours[name], value))
            stock_errors = [relative_error(stock[name], value) for stock in stocks]
            limits[name].append(2 * max(stock_errors) if stocks else FLOAT64_TOLERANCE)
    return [
        Finding(name, statistics.median(errors[name]), statistics.median(limits[name]))
        for name in errors
    ]


def compare(
    build: Callable[[], Case],
    precision: Precision,
    device: str = "cpu",
    *,
    seeds: Iterable[int] = range(3),
    last: bool = False,
    input_gradient: bool = True,
) -> list[Finding]:
    """Holds one forward and backward pass of the cases that `build` draws to the rule."""

    def run(seed: int) -> tuple[Results, Results, list[Results]]:
        torch.manual_seed(seed)
        case = build()
        randomise(case.stock)
        round_values(case, precision)
        clear_relu_inputs(case, precision)
        case.ours.load_state_dict(case.stock.state_dict())
        layouts = () if precision == FLOAT64 else (False, True)
        seen = functools.partial(observe, x=case.x, input_gradient=input_gradient)
        own = functools.partial(seen, precision=precision, device=device)
        return (
            by_kind(seen(case.stock, precision=FLOAT64)),
            by_kind(own(case.ours, last=last)),
            [by_kind(own(case.stock, last=layout)) for layout in layouts],
        )

    with torch.random.fork_rng(devices=[]):
        return judge(map(run, seeds))
