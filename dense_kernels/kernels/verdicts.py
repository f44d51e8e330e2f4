"""Keeps each race's verdict in the user's cache folder. Losing one costs only the race."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from ..files import replacing
from .library import KINDS

Key = Mapping[str, object]  # the hardware, the precision and the libraries' versions


def folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DENSE_KERNELS_CACHE_DIR") or Path(shared, "dense-kernels"))


@functools.cache
def _own_version() -> str:
    """Changes with any kernel, in a checkout too."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _path(key: Key) -> Path:
    digest = hashlib.sha256(json.dumps([key, _own_version()], sort_keys=True).encode())
    return folder() / f"route-{digest.hexdigest()[:24]}.json"


def load(key: Key) -> tuple[str, ...] | None:
    """The kinds of convolution that the library won, if that is known."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        choices = json.loads(_path(key).read_bytes())["choices"]
        return tuple(kind for kind in KINDS if ("fused", "library").index(choices[kind]))
    return None


def save(key: Key, kinds: tuple[str, ...]) -> None:
    choices = {kind: "library" if kind in kinds else "fused" for kind in KINDS}
    with contextlib.suppress(OSError), replacing(_path(key)) as partial:
        partial.write_text(json.dumps({"key": key, "choices": choices}, indent=1) + "\n")
