"""Data sets for `train`. Each yields images of shape [channels, height, width], and labels."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..extras import require
from . import folders

SYSTEM_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Data(NamedTuple):
    name: str
    train: Any
    test: Any
    classes: list[str]
    augmented: bool = False  # with the paper's shifts and mirrors
    pictures: dict[str, Any] | None = None  # for image folders: `read_picture`'s arguments


def load(folder: Path | None, size: tuple[int, ...], eight_bits: bool = False) -> Data:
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
            return _image_folders(folder / "train", folder / held_out, size, eight_bits)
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
    count = 1 + max(int(part.tensors[1].max()) for part in parts)
    names = require("torchvision.datasets", "cli").FashionMNIST.classes
    classes = names if count == len(names) else list(map(str, range(count)))
    return Data("Fashion-MNIST", parts[0], parts[1], classes)


def _digits() -> Data:
    digits = require("sklearn.datasets", "cli").load_digits()
    images, labels = (
        torch.tensor(digits.images * 255 / 16).byte()[:, None],
        torch.tensor(digits.target).long(),
    )
    held_out = torch.arange(len(labels)) % 5 == 0
    train, test = (TensorDataset(images[part], labels[part]) for part in (~held_out, held_out))
    name = "scikit-learn's digits, as no Fashion-MNIST was found (see --data)"
    return Data(name, train, test, list(map(str, digits.target_names)))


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
    return Data(f"CIFAR-{classes}", parts[0], parts[1], list(map(str, part.classes)), True)


def _image_folders(train: Path, test: Path, size: tuple[int, ...], eight_bits: bool) -> Data:
    classes = folders.class_names(train)
    files, held_out = (folders.labelled_files(folder, classes) for folder in (train, test))
    # One set, so that both parts have the same channels and scale.
    both = (folders.EightBitPictures if eight_bits else folders.Pictures)(files + held_out, size)
    name = "image folders"
    if eight_bits:
        name += ", reduced to 8-bit RGB as when this run began"
    elif both.widen:
        name += ", with the 8-bit pictures scaled to 16 bits"
    return Data(
        name,
        Subset(both, range(len(files))),
        Subset(both, range(len(files), len(both))),
        classes,
        augmented=True,
        pictures=None if eight_bits else {"size": size, "widen": both.widen},
    )
