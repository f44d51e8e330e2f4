"""What the build and the loader must agree on. setup.py runs this file too, without PyTorch."""

import hashlib
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "csrc"


def library_file(name: str, platform: str) -> str:
    """`platform` is a value of `sys.platform`. ctypes loads the file, in any version of Python."""
    suffix = {"win32": "dll", "darwin": "dylib"}.get(platform, "so")
    return f"_dense_kernels_{name}.{suffix}"


def source_hash() -> str | None:
    """The hash of csrc/ that each library embeds, or None outside a checkout."""
    if not (SOURCES / "interface.h").is_file():
        return None
    files = sorted(p for p in SOURCES.rglob("*") if p.suffix in (".h", ".cpp", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
