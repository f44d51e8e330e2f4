"""Takes two layers' 1x1s backward in one pass over the columns that both read.

The later layer does only its newest columns at once, as the earlier layer needs their gradient. It
keeps its settled `dy`, and its other columns wait. For C such columns and a bottleneck of B, that
moves 3C - 2B fewer values for each pixel, in as many launches.
"""

from typing import NamedTuple

from torch import Tensor

from ...errors import NoKernelError
from ..protocol import Conv, Correction, Gradient, Norm, Sink
from . import conv_backward
from .arguments import gradient_of, input_of, norm_of, sink_of
from .binaries import full_alignment
from .convolutions import DTYPES, Launches, Scale, tiled
from .tiles import power_of_two
from .workspace import UNSIZED, Workspace, reducing

_MOST_NEW = 64  # so that one program writes each row of the settled `dy`


class Call(NamedTuple):
    """The arguments of `conv_backward`."""

    x: Tensor
    norm: Norm | None
    conv: Conv
    dy: Gradient
    sink: Sink
    dweight: Tensor | None

    def narrow(self, columns: range) -> "Call":
        """The part of a 1x1's call that concerns these inputs."""

        def part(tensor: Tensor, axis: int = 0) -> Tensor:
            return tensor.narrow(axis, columns.start, len(columns))

        x, norm, conv, dy, (partial, accumulate, dgamma, dbeta, correction, *_), dweight = self
        assert norm is not None and dgamma is not None and dbeta is not None
        correction = correction and Correction._make(map(part, correction))
        return Call(
            part(x, 1), Norm._make([*map(part, norm[:4]), *norm[4:]]),
            conv._replace(weight=part(conv.weight, 1)), dy,
            Sink(part(partial, 1), accumulate, part(dgamma), part(dbeta), correction),
            None if dweight is None else part(dweight, 1),
        )  # fmt: skip


def _suits(space: Workspace, call: Call) -> bool:
    x, norm, conv, dy, sink, _ = call
    tile, outputs = space.table(x).pair, dy.partial.shape[1]
    return (
        tile is not None
        and norm is not None
        and max(conv.window.size) == 1
        and outputs <= tile.terms
        and outputs % 8 == x.shape[1] % 8 == 0
        and x.dtype == dy.partial.dtype == space.dtype
        and full_alignment(x, sink.partial) > 1
        and full_alignment(dy.partial, dy.values) > 1
    )


def split(space: Workspace, call: Call) -> tuple[Call, Call] | None:
    """The part to do now and the part that waits, whose `dy` the first must write; if that gains."""
    old, (pixels, inputs), outputs = call.sink.can_wait, call.x.shape, call.dy.partial.shape[1]
    if old is None or len(old) % 8 or len(old) < outputs or not _suits(space, call):
        return None
    new = range(old.stop, inputs) if old.start == 0 else range(old.start)
    # The newest columns have a program for each tile of rows, which must occupy the card.
    tiles = pixels / space.table(call.x).fused_pointwise.rows
    if len(new) > _MOST_NEW or tiles < space.card.processors / 2:
        return None
    settled = Gradient(space.matrix("waiting dy", pixels, outputs, space.dtype))
    return call.narrow(new), call.narrow(old)._replace(dy=settled)


def _kind(call: Call) -> object:
    activation = call.norm and call.norm.activation
    return call.conv.weight.shape, activation, call.sink.correction is None, call.dweight is None


def pair_backward(space: Workspace, scale: Scale, call: Call, waiting: Call) -> Launches:
    """Both calls have the first one's `x`, `partial` and correction."""
    x, norm, conv, dy, sink, dweight = call
    table, outputs = space.table(x), dy.partial.shape[1]
    if table.pair is None or _kind(call) != _kind(waiting) or not _suits(space, call):
        raise NoKernelError("the two layers are not alike")
    unsized = None if dweight is None else UNSIZED[space.share_dtype]
    launch = conv_backward.pair_backward.bind(
        0, **input_of(x, norm), **gradient_of(dy), **sink_of(sink), **reducing(True),
        weight=conv.weight, weight_stride=conv.weight.stride(0), shares=unsized,
        **norm_of(waiting.norm, "other_"), other_dy=waiting.dy.partial, other_shares=unsized,
        other_dy_stride=waiting.dy.partial.stride(0),
        other_weight=waiting.conv.weight, other_weight_stride=waiting.conv.weight.stride(0),
        other_dgamma=waiting.sink.dgamma, other_dbeta=waiting.sink.dbeta,
        DTYPE=DTYPES[space.dtype], PRECISION=space.precision, TMA=table.tma,
        **tiled(table.pair._replace(terms=power_of_two(outputs))),
    )  # fmt: skip
    groups = space.spread(launch, x.shape[1], table.pair.rows)
    shares = [space.shares(each, groups) for each in (dweight, waiting.dweight) if each is not None]
    launch.arguments.update(
        zip(("shares", "other_shares"), [s.values for s in shares], strict=False)
    )
    return Launches([launch], shares)
