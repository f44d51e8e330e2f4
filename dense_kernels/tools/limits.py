"""How much memory the tools may take."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# A container's limit and its use, in cgroups v2 and v1. psutil sees only the host's memory.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_bytes(device: str = "cpu") -> int:
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    for limit, statistics, used in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # there is none, or it is "max"
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free = min(free, int((_CGROUP / limit).read_text()) - int(counts[used]))
    return free


def require_room(subject: str, needed: int) -> None:
    if needed > (free := free_bytes()):
        raise ValueError(
            f"out of memory: {subject} would take at least {needed // 10**6:,} MB, "
            f"and {free // 10**6:,} MB is free"
        )


def is_out_of_memory(error: BaseException) -> bool:
    refused = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return refused or "allocate memory" in str(error)


@contextlib.contextmanager
def within_free_memory(device: str) -> Iterator[None]:
    """Makes an allocation beyond free memory fail, where Linux would grant it and kill us later."""
    if sys.platform != "linux" or device != "cpu":
        yield
        return
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_DATA)
    wanted = process.memory_info().data + free_bytes()
    process.rlimit(
        psutil.RLIMIT_DATA, (wanted if limits[0] < 0 else min(wanted, limits[0]), limits[1])
    )
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, limits)
