"""Pictures in a folder for each class."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from . import limits, pictures

Labelled = list[tuple[Path, int]]
_KEPT_SHARE = 0.25  # of free memory


def class_names(folder: Path) -> list[str]:
    return sorted(
        path.name
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith((".", "__"))
    )


def labelled_files(folder: Path, classes: list[str]) -> Labelled:
    if unknown := [name for name in class_names(folder) if name not in classes]:
        raise ValueError(
            f"{folder} has classes that the training folder lacks: {', '.join(unknown)}"
        )
    files = [
        (path, label)
        for label, name in enumerate(classes)
        for path in sorted((folder / name).rglob("[!.]*"))
        if path.suffix.lower() in pictures.SUFFIXES and not path.is_dir()
    ]
    if not files:
        raise ValueError(
            f"{folder} has no pictures ({', '.join(pictures.SUFFIXES)}) "
            "in folders named for their classes"
        )
    return files


class Pictures(Dataset[tuple[Tensor, int]]):
    """Decodes every file at once, so that a bad one is named early, and keeps as many as fit."""

    def __init__(self, files: Labelled, size: Sequence[int]) -> None:
        self.files, self.size, self.channels = files, tuple(size), 1
        self.kept: dict[int, Tensor] = {}
        room = _KEPT_SHARE * limits.free_bytes() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        examples: dict[str, Path] = {}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for index, picture in enumerate(pool.map(self._decode, range(len(files)))):
                examples.setdefault(picture.stored, files[index][0])
                self.channels = max(self.channels, len(picture.values))
                if (room := room - picture.values.nbytes) >= 0:
                    self.kept[index] = picture.values
        self.widen = examples.keys() == {"uint8", "uint16"}
        if "uint8" in examples and (others := sorted(examples.keys() - {"uint8", "uint16"})):
            raise ValueError(
                f"{examples['uint8']} holds uint8 and {examples[others[0]]} holds {others[0]}, "
                "whose values have no common scale; save all the pictures in one type"
            )

    def _decode(self, index: int) -> pictures.Picture:
        return pictures.decode(self.files[index][0], self.size)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        values = self.kept[index] if index in self.kept else self._decode(index).values
        image = pictures.as_float(values, self.widen).expand(self.channels, -1, -1)
        return image, self.files[index][1]


class EightBitPictures(Pictures):
    """Three channels of 8 bits, which a checkpoint in format 1 was trained on and must go on with."""

    def _decode(self, index: int) -> pictures.Picture:
        return pictures.decode_to_eight_bits(self.files[index][0], self.size)
