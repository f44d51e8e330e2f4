"""`train`'s folder, and the checkpoint in it.

Format 1 has no class names, read image folders as 8-bit RGB, and took its statistics from a
sample. A run that began so goes on so, and stays in that format.
"""

import contextlib
import dataclasses
import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..weights.reading import read_checkpoint
from . import results
from .train import Trainer, channel_statistics

State = dict[str, Any]
NAME, FORMAT = "checkpoint.pt", 2
_PARTS = {"run", "model", "optimiser", "scaler", "losses", "normalisation"}


@contextlib.contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[State | None]:
    """Keeps other runs out of `folder`, and yields the checkpoint to resume from."""
    path = folder / NAME
    with _locked(folder) if os.environ.get("RANK", "0") == "0" else contextlib.nullcontext():
        if not resume and path.exists():
            raise ValueError(
                f"{path} exists; pass --resume to continue it, or choose another --out"
            )
        yield _read(path) if resume else None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system frees this lock when a run is killed, and it leaves no file."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OSError(f"cannot write in {folder}")
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {folder}; choose another --out") from None
        except (ImportError, OSError):  # Windows and some clusters' file systems have no such locks
            pass
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a run that wrote nothing leaves nothing
                for each in new:
                    each.rmdir()


def _read(path: Path) -> State:
    state = read_checkpoint(path)
    if not isinstance(state, dict) or "format" not in state or not state.keys() >= _PARTS:
        raise ValueError(f"{path} is not a checkpoint of `dense-kernels train`")
    if state["format"] not in (1, FORMAT):
        raise ValueError(
            f"{path} has format {state['format']!r}, and this release reads formats 1 and {FORMAT}"
        )
    return state


def is_first_format(saved: State | None) -> bool:
    return saved is not None and saved["format"] == 1


class Checkpoint:
    """Saves a trainer, which it first brings to the `saved` state if there is one."""

    def __init__(self, folder: Path, trainer: Trainer, saved: State | None) -> None:
        self.path, self.trainer = folder / NAME, trainer
        self.format = FORMAT if saved is None else saved["format"]
        images = trainer.data.train
        # What a resumed run must share with the one that it continues.
        self.run: State = dataclasses.asdict(trainer.recipe) | {
            "images": [len(images), *images[0][0].shape],
            "processes": trainer.ranks,
        }
        if self.format == 1:
            mean = channel_statistics(images, math.ceil(len(images) / 512))[0]
            self.run["mean"] = mean.round(decimals=2).tolist()
        else:
            self.run |= {"classes": trainer.data.classes, "mean": trainer.mean.tolist()}
        if saved is not None:
            self._resume(saved)

    def _resume(self, saved: State) -> None:
        trainer, normalisation = self.trainer, saved["normalisation"]
        # Another machine rounds the mean differently, and format 1 kept two decimals of it.
        slack = 0.011 if self.format == 1 else 1e-5 * float(normalisation["std"].max())
        for name, value in self.run.items():
            old = saved["run"].get(name)
            if name == "mean" and len(old) == len(value):
                same = all(abs(a - b) <= slack for a, b in zip(old, value, strict=True))
            else:
                same = old == value
            if not same:
                raise ValueError(
                    f"{self.path} is from a run with {name} {old}, and this one has {value}"
                )
        try:
            trainer.model.load_state_dict(saved["model"])
        except RuntimeError as error:  # a user's model was edited meanwhile
            raise ValueError(f"{self.path} does not fit the model: {error}") from None
        trainer.optimiser.load_state_dict(saved["optimiser"])
        trainer.scaler.load_state_dict(saved["scaler"])
        trainer.mean, trainer.std = normalisation["mean"], normalisation["std"]
        trainer.losses = saved["losses"]

    def save(self) -> None:
        trainer = self.trainer
        if trainer.rank > 0:
            return
        state = {
            "format": self.format,
            "run": self.run,
            "model": trainer.model.state_dict(),
            "optimiser": trainer.optimiser.state_dict(),
            "scaler": trainer.scaler.state_dict(),
            "losses": trainer.losses,
            "classes": trainer.data.classes,
            "normalisation": {"mean": trainer.mean, "std": trainer.std},
            "pictures": trainer.data.pictures,
        }
        torch.save(state, content := io.BytesIO())  # to a file, it would hide why a write failed
        results.write(content.getvalue(), self.path)
