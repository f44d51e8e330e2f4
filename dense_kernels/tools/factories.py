"""A user's own model, from `file.py:function` or `package.module:function`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from torch import nn


def call(name: str) -> nn.Module:
    source, _, function = name.rpartition(":")
    _search(os.getcwd())  # as `python -m` would
    try:
        module = _run_file(source) if source.endswith(".py") else importlib.import_module(source)
        model = getattr(module, function)()
    except Exception as error:  # the user's code may raise anything
        raise ValueError(f"cannot build model {name!r}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"expected {name} to return a torch.nn.Module, got a {type(model).__name__}"
        )
    return model


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _run_file(source: str) -> ModuleType:
    """Once, and under a name of its own: the file may be called `models.py` or `test.py`."""
    path = Path(source).expanduser().resolve(strict=True)
    name = str(path).replace(".", "_")
    if name not in sys.modules:
        _search(str(path.parent))  # for the modules beside it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # as for any name that ends in .py
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
