"""Tile sizes: a short table for each kind of card, and the rules that pick from it.

No entry has been timed on a card. They were chosen from compiled code: no spills, and shared
memory that fits. `benchmarks/sweep_tiles.py` times the alternatives and prints a table to commit.
"""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int
    processors: int


class Tile(NamedTuple):
    rows: int
    columns: int
    terms: int
    warps: int
    stages: int


class Table(NamedTuple):
    pointwise: tuple[Tile, ...]  # forward, largest first
    spatial: tuple[Tile, ...]
    fused_pointwise: Tile  # backward in one launch; `terms` is the most that fit
    fused_spatial: Tile
    settling_spatial: Tile  # as fused_spatial, for few rows; it settles dy itself
    split: Tile  # backward in two launches


_SMALL_POINTWISE = (Tile(64, 64, 64, 4, 3), Tile(32, 32, 64, 4, 3))
_SMALL_SPATIAL = (Tile(32, 32, 32, 4, 3), Tile(16, 16, 64, 2, 3))

TABLES = {
    "hopper": Table(
        pointwise=(Tile(128, 128, 64, 8, 3), *_SMALL_POINTWISE),
        spatial=(Tile(128, 32, 64, 8, 3), *_SMALL_SPATIAL),
        fused_pointwise=Tile(32, 128, 192, 8, 3),
        fused_spatial=Tile(16, 128, 288, 8, 3),
        settling_spatial=Tile(16, 64, 288, 8, 2),
        split=Tile(64, 64, 64, 4, 3),
    ),
    "other": Table(
        pointwise=(Tile(128, 64, 32, 8, 3), *_SMALL_POINTWISE),
        spatial=(Tile(128, 32, 32, 8, 3), *_SMALL_SPATIAL),
        fused_pointwise=Tile(32, 64, 192, 8, 2),
        fused_spatial=Tile(16, 64, 288, 8, 2),
        settling_spatial=Tile(16, 64, 288, 8, 2),
        split=Tile(64, 64, 32, 4, 2),
    ),
    "float32": Table(
        pointwise=(Tile(128, 64, 32, 8, 3), Tile(32, 32, 32, 4, 3)),
        spatial=(Tile(64, 32, 32, 4, 3), Tile(16, 16, 32, 2, 3)),
        fused_pointwise=Tile(32, 64, 64, 8, 2),
        fused_spatial=Tile(32, 64, 0, 8, 2),
        settling_spatial=Tile(32, 64, 0, 8, 2),
        split=Tile(32, 64, 32, 4, 2),
    ),
}


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter: few programs, but more than one
        return Card(90, 2)
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def table_for(card: Card, *dtypes: torch.dtype) -> Table:
    if torch.float32 in dtypes:
        return TABLES["float32"]
    return TABLES["hopper" if card.capability == 90 else "other"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least tile side that holds `n`."""
    return max(16, 1 << (n - 1).bit_length())


@functools.lru_cache(4096)
def forward_tile(
    choices: tuple[Tile, ...], processors: int, pixels: int, outputs: int, halo: int
) -> Tile:
    """The largest tile that still gives every processor a program."""
    for choice in choices:
        tile = choice._replace(columns=min(choice.columns, power_of_two(outputs)))
        if ceil_div(pixels, tile.rows - halo) * ceil_div(outputs, tile.columns) >= processors:
            break
    return tile


def resident_terms(terms: int, most: int) -> tuple[int, int] | None:
    """One or two tile sides that hold `terms`, if they come to at most `most`."""
    first = power_of_two(terms)
    if first > 64 and (second := power_of_two(terms - first // 2)) < first // 2:
        return (first // 2, second) if first // 2 + second <= most else None
    return (first, 0) if first <= most else None


def run_length(pixels: int, rows: int, groups: int, least_groups: int = 1) -> int:
    """Rows for each program: whole tiles, for at most `groups` programs, or fewer rows than a tile
    if that is the only way to have `least_groups`."""
    run = ceil_div(ceil_div(pixels, rows), groups) * rows
    return run if ceil_div(pixels, run) >= least_groups else max(pixels // least_groups, 1)
