"""The hash of csrc/ that each library embeds. setup.py runs this file too, without PyTorch."""

import hashlib
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "csrc"


def source_hash() -> str | None:
    """None outside a checkout."""
    if not (SOURCES / "interface.h").is_file():
        return None
    files = sorted(p for p in SOURCES.rglob("*") if p.suffix in (".h", ".cpp", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
