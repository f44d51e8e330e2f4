"""Imports of optional packages."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports `module`, or names the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}: install dense-kernels again with its extra, as in pip install '.[{extra}]'",
            name=error.name,
        ) from error
