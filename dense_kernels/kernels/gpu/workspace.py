"""What the launches of one pass share: their card, scratch memory, and unfinished gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..queue import Queue
from . import cards, tiles, weights
from .arguments import Arguments
from .binaries import Launch
from .tiles import ceil_div, run_length

_MOST_PENDING_BYTES = 40 << 20

# Stand for scratch of an unknown size, while a launch is bound to its binary.
UNSIZED = {
    dtype: torch.empty(0, dtype=dtype, device="cpu")
    for dtype in (torch.float32, torch.bfloat16, torch.int32)
}


def reducing(wanted: bool) -> Arguments:
    """The arguments of a launch that may sum over all rows. `Workspace.spread` completes them."""
    if wanted:
        return {"partials": UNSIZED[torch.float32], "tickets": UNSIZED[torch.int32]}
    return {"partials": None, "tickets": None}


class Workspace:
    def __init__(self, queue: Queue, dtype: torch.dtype) -> None:
        self.queue, self.dtype, self.card = queue, dtype, cards.card_of(queue.device)
        tf32 = dtype == torch.float32 and self.card.capability >= 80 and cards.allows_tf32()
        self.precision = "tf32" if tf32 else "ieee"
        self._tickets: Tensor | None = None  # zero between launches
        self._pending: list[weights.Shares] = []

    def table(self, x: Tensor) -> tiles.Table:
        return tiles.table_for(self.card, self.precision, self.dtype, x.dtype)

    def matrix(self, purpose: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self.queue.scratch(purpose, rows * columns, dtype).view(rows, columns)

    def pack(self, plain: Sequence[Tensor]) -> list[Tensor]:
        def make(queue: Queue, *own: Tensor) -> Tensor:
            tickets = queue.empty([weights.TICKETS], torch.int32)
            self._tickets = tickets if queue is self.queue else self._tickets
            return weights.pack(queue, own, self.dtype, self.precision, tickets)

        kept = self.queue.constant((self.dtype, self.precision), make, *plain)
        return weights.views(plain, make(self.queue, *plain) if kept is None else kept)

    def spread(self, launch: Launch, channels: int, rows: int, copies: int = 1) -> int:
        """Divides a launch's pixels into groups, for one wave of programs, and returns how many.

        Each group has `copies` programs for each block of `channels`, and takes `rows` at a time.
        """
        arguments = launch.arguments
        pixels, across = arguments["pixels"], ceil_div(channels, arguments["COLUMNS"]) * copies
        arguments["run"] = run = run_length(pixels, rows, launch.wave(self.card) // across)
        groups = ceil_div(pixels, run)
        self.size(launch, groups * across, across)
        return groups

    def size(self, launch: Launch, programs: int, across: int) -> None:
        launch.programs, arguments = programs, launch.arguments
        if arguments["partials"] is not None:
            if self._tickets is None or len(self._tickets) < across:
                self._tickets = self.queue.fill(self.queue.empty([max(across, 64)], torch.int32), 0)
            norms = 2 if "other_mean" in arguments else 1
            size = programs * (2 * norms * arguments["COLUMNS"] + 1)
            arguments["partials"] = self.queue.scratch("partials", size, torch.float32)
            arguments["tickets"] = self._tickets

    @property
    def share_dtype(self) -> torch.dtype:
        # Stock rounds the whole gradient to bfloat16; rounding its shares is no worse.
        return torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32

    def shares(self, dweight: Tensor, groups: int) -> weights.Shares:
        values = self.queue.empty([groups, weights.packed_size(dweight)], self.share_dtype)
        return weights.Shares(dweight, values)

    def put_off(self, shares: weights.Shares) -> None:
        """Notes a weight's gradient, whose shares a launch has just been started to write."""
        self._pending.append(shares)
        if sum(each.values.nbytes for each in self._pending) > _MOST_PENDING_BYTES:
            self.finish()

    def finish(self) -> None:
        weights.add_up(self.queue, self._pending)
        self._pending.clear()
