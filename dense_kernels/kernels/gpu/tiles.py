"""Tile sizes: a short table for each kind of card, and the rules that pick from it."""

import functools
from typing import NamedTuple

import torch

from .cards import Card


class Tile(NamedTuple):
    rows: int
    columns: int
    terms: int
    warps: int
    stages: int
    transposed: bool = True


class Table(NamedTuple):
    pointwise: tuple[Tile, ...]  # forward, largest first
    spatial: tuple[Tile, ...]
    walk: tuple[Tile, ...]  # `terms` is the most inputs
    fused_pointwise: Tile  # backward in one launch; `terms` is the most that fit
    fused_spatial: Tile
    split: Tile  # backward in two launches: that for the input's gradient
    split_weights: Tile
    stem: Tile  # a first convolution's backward
    pair: Tile | None = None  # two layers' 1x1s backward in one launch
    fuses_spatial: bool = False  # mma needs the weights in registers, as well as their gradient
    tma: bool = False


_SMALL_POINTWISE = (Tile(64, 64, 64, 4, 3), Tile(32, 32, 64, 4, 3, False))
_SMALL_SPATIAL = (Tile(32, 32, 32, 4, 3), Tile(16, 16, 64, 2, 3))

_MMA = Table(
    pointwise=(Tile(64, 128, 32, 4, 3), *_SMALL_POINTWISE),
    spatial=(Tile(64, 32, 32, 4, 3), *_SMALL_SPATIAL),
    walk=(),
    fused_pointwise=Tile(32, 128, 128, 8, 3),
    fused_spatial=Tile(32, 64, 288, 4, 2),
    split=Tile(32, 128, 64, 4, 3),
    split_weights=Tile(32, 128, 64, 4, 3),
    stem=Tile(32, 128, 64, 4, 3),
)
_LARGE_MMA = _MMA._replace(
    pointwise=(Tile(128, 128, 64, 8, 3), *_SMALL_POINTWISE),
    fused_spatial=Tile(32, 128, 288, 8, 3),
)
_FLOAT32 = Table(
    pointwise=(Tile(128, 64, 32, 8, 3), Tile(32, 32, 32, 4, 3, False)),
    spatial=(Tile(64, 32, 32, 4, 3), Tile(16, 16, 32, 2, 3)),
    walk=(),
    fused_pointwise=Tile(32, 64, 64, 8, 2),
    fused_spatial=Tile(32, 64, 0, 8, 2),
    split=Tile(32, 64, 32, 4, 2),
    split_weights=Tile(32, 64, 32, 4, 2),
    stem=Tile(32, 64, 64, 4, 2),
)

TABLES = {
    "wgmma": Table(
        pointwise=(Tile(128, 128, 64, 8, 4), *_SMALL_POINTWISE),
        spatial=(
            Tile(128, 32, 128, 8, 3),
            Tile(64, 32, 128, 4, 3),
            Tile(32, 32, 128, 4, 3),
            Tile(16, 16, 128, 2, 3),
        ),
        walk=(Tile(128, 32, 128, 8, 3), Tile(128, 32, 192, 8, 2)),
        fused_pointwise=Tile(64, 128, 192, 8, 3),
        fused_spatial=Tile(32, 128, 288, 8, 3),
        split=Tile(128, 64, 64, 4, 3),
        split_weights=Tile(64, 128, 256, 8, 3),
        stem=Tile(64, 128, 64, 8, 3),
        pair=Tile(32, 128, 128, 8, 3),
        fuses_spatial=True,
        tma=True,
    ),
    "wgmma in tf32": _FLOAT32._replace(
        pointwise=(Tile(128, 128, 32, 8, 4), *_FLOAT32.pointwise[1:]),
        fused_pointwise=Tile(32, 128, 128, 8, 2),
        split=Tile(64, 128, 64, 8, 3),
        split_weights=Tile(64, 128, 64, 8, 3),
        pair=Tile(32, 64, 128, 8, 2),
        tma=True,
    ),
    "tcgen05": _LARGE_MMA,  # the walk would spill
    "mma, 160 KiB": _LARGE_MMA._replace(walk=(Tile(128, 16, 128, 8, 3), Tile(128, 16, 192, 8, 2))),
    "mma": _MMA,
    "float32": _FLOAT32,
}


def table_for(card: Card, precision: str, *dtypes: torch.dtype) -> Table:
    has_wgmma = card.capability == 90
    if torch.float32 in dtypes:
        return TABLES["wgmma in tf32" if has_wgmma and precision == "tf32" else "float32"]
    if has_wgmma:
        return TABLES["wgmma"]
    if card.capability // 10 in (10, 11):
        return TABLES["tcgen05"]
    return TABLES["mma, 160 KiB" if card.shared_bytes >= 160 << 10 else "mma"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def power_of_two(n: int) -> int:
    """The least tile side that holds `n`."""
    return max(16, 1 << (n - 1).bit_length())


@functools.lru_cache(4096)
def forward_tile(
    choices: tuple[Tile, ...], processors: int, pixels: int, outputs: int, halo: int
) -> Tile:
    """The largest tile that still gives most processors a program."""
    for choice in choices:
        tile = choice._replace(columns=min(choice.columns, power_of_two(outputs)))
        programs = ceil_div(pixels, tile.rows - halo) * ceil_div(outputs, tile.columns)
        if programs >= 0.7 * processors:
            break
    if tile.transposed and tile.columns <= 64 < choice.columns:  # four warps take 64 channels
        tile = tile._replace(warps=4, stages=3)
    return tile._replace(transposed=tile.transposed and tile.columns >= 64)


def elementwise_tile(channels: int) -> dict[str, int]:
    columns = 32 if channels <= 32 else 64
    return {"ROWS": 2048 // columns, "COLUMNS": columns}


def resident_terms(terms: int, most: int) -> tuple[int, int] | None:
    """One or two tile sides that hold `terms`, if they come to at most `most`."""
    first = power_of_two(terms)
    if first > 64 and (second := power_of_two(terms - first // 2)) < first // 2:
        return (first // 2, second) if first // 2 + second <= most else None
    return (first, 0) if first <= most else None


def run_length(pixels: int, rows: int, groups: int) -> int:
    """Rows for each program: whole tiles, for at most `groups` programs."""
    return ceil_div(ceil_div(pixels, rows), max(groups, 1)) * rows
