"""Data sets for `train`. Each yields uint8 images of shape [channels, height, width], and labels."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ..extras import require

SYSTEM_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Data(NamedTuple):
    name: str
    train: Any
    test: Any
    classes: int
    augmented: bool = False  # with the paper's shifts and mirrors


def load(folder: Path | None, size: tuple[int, ...]) -> Data:
    """Whatever `folder` holds. Without one: Debian's Fashion-MNIST, or else scikit-learn's digits."""
    if folder is None:
        return _fashion_mnist(SYSTEM_FASHION_MNIST) if SYSTEM_FASHION_MNIST.is_dir() else _digits()
    if not folder.is_dir():
        raise FileNotFoundError(f"no data folder at {folder}")
    for place in (folder, folder / "raw", folder / "FashionMNIST/raw"):
        if any(place.glob("train-images-idx3-ubyte*")):
            return _fashion_mnist(place)
    for classes, inner in ((10, "cifar-10-batches-py"), (100, "cifar-100-python")):
        for root in (folder, folder.resolve().parent):
            if (root / inner).is_dir() and (root is folder or folder.resolve().name == inner):
                return _cifar(root, classes)
    for held_out in ("test", "val", "valid", "validation"):
        if (folder / "train").is_dir() and (folder / held_out).is_dir():
            return _image_folders(folder / "train", folder / held_out, size)
    raise ValueError(
        f"{folder} holds no Fashion-MNIST files, no cifar-10-batches-py or cifar-100-python, "
        "and no train/ and test/ (or val/) image folders"
    )


def _read_idx(folder: Path, stem: str, axes: int) -> Tensor:
    path = folder / stem if (folder / stem).is_file() else folder / f"{stem}.gz"
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        magic, *shape = struct.unpack_from(f">{axes + 1}I", content)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error):
        raise ValueError(f"cannot read {path}: it is truncated or damaged") from None
    values = bytearray(content[4 * (axes + 1) :])
    if magic != 0x800 + axes or not values or len(values) != math.prod(shape):
        raise ValueError(
            f"cannot read {path}: it is truncated, or not an IDX file of bytes with {axes} axes"
        )
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def _fashion_mnist(folder: Path) -> Data:
    parts = []
    for part in ("train", "t10k"):
        images = _read_idx(folder, f"{part}-images-idx3-ubyte", 3)
        labels = _read_idx(folder, f"{part}-labels-idx1-ubyte", 1)
        if len(images) != len(labels):
            raise ValueError(f"{folder} has {len(images)} {part} images and {len(labels)} labels")
        parts.append(TensorDataset(images[:, None], labels.long()))
    return Data(
        "Fashion-MNIST", parts[0], parts[1], 1 + max(int(part.tensors[1].max()) for part in parts)
    )


def _digits() -> Data:
    digits = require("sklearn.datasets", "cli").load_digits()
    images, labels = (
        torch.tensor(digits.images * 255 / 16).byte()[:, None],
        torch.tensor(digits.target).long(),
    )
    held_out = torch.arange(len(labels)) % 5 == 0
    train, test = (TensorDataset(images[part], labels[part]) for part in (~held_out, held_out))
    return Data(
        "scikit-learn's digits, as no Fashion-MNIST was found (see --data)", train, test, 10
    )


def _cifar(root: Path, classes: int) -> Data:
    reader, parts = getattr(require("torchvision.datasets", "cli"), f"CIFAR{classes}"), []
    for train in (True, False):
        try:
            part = reader(root, train=train)
        except RuntimeError:
            raise ValueError(
                f"cannot read {root / reader.base_folder}: a file is missing, truncated or damaged"
            ) from None
        parts.append(
            TensorDataset(
                torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets)
            )
        )
    return Data(f"CIFAR-{classes}", parts[0], parts[1], classes, augmented=True)


class _Pictures(Dataset[tuple[Tensor, int]]):
    """Pictures in a folder for each class, scaled and cropped to one size."""

    def __init__(self, folder: Path, classes: list[str], size: tuple[int, ...]) -> None:
        if unknown := [name for name in _class_names(folder) if name not in classes]:
            raise ValueError(
                f"{folder} has classes that the training folder lacks: {', '.join(unknown)}"
            )
        suffixes = require("torchvision.datasets.folder", "cli").IMG_EXTENSIONS
        self.size = size
        self.files = [
            (path, label)
            for label, name in enumerate(classes)
            for path in sorted((folder / name).rglob("[!.]*"))
            if path.suffix.lower() in suffixes
        ]
        if not self.files:
            raise ValueError(f"{folder} has no pictures in folders named for their classes")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        operations = require("PIL.ImageOps", "cli")
        try:
            with operations.Image.open(path) as picture:
                upright = operations.exif_transpose(picture)
                if upright.mode.startswith(
                    "I"
                ):  # 16-bit scans, which `convert` would clip to white
                    upright = upright.convert("F").point(lambda value: value / 257)
                fitted = operations.fit(upright.convert("RGB"), self.size[::-1])
        except (OSError, SyntaxError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        return require("torchvision.transforms.functional", "cli").pil_to_tensor(fitted), label


def _class_names(folder: Path) -> list[str]:
    return sorted(
        path.name
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith((".", "__"))
    )


def _image_folders(train: Path, test: Path, size: tuple[int, ...]) -> Data:
    classes = _class_names(train)
    return Data(
        "image folders",
        _Pictures(train, classes, size),
        _Pictures(test, classes, size),
        len(classes),
        True,
    )
