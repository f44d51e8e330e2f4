"""From a picture file to a tensor with the file's own values."""

import io
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from torch import Tensor

from ..extras import require

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
EIGHT_TO_SIXTEEN_BITS = 257  # white to white


class Picture(NamedTuple):
    values: Tensor  # [1 or 3, height, width]: uint8 from an 8-bit file, and otherwise float32
    stored: str  # the file's type, such as "uint16"


def read_picture(
    path: str | os.PathLike[str], size: tuple[int, int], widen: bool = False
) -> Tensor:
    """The picture as `train` reads it, before normalisation: float32 [1 or 3, height, width].

    `widen` brings an 8-bit picture to the range of 16-bit ones.
    """
    return as_float(decode(Path(path), size).values, widen)


def as_float(values: Tensor, widen: bool) -> Tensor:
    narrow = widen and values.dtype == torch.uint8
    return values.float() * EIGHT_TO_SIXTEEN_BITS if narrow else values.float()


def decode(path: Path, size: tuple[int, ...]) -> Picture:
    """Upright, opaque, and scaled and cropped to `size`. A grey picture has one channel."""
    cv2, content = require("cv2", "cli"), path.read_bytes()
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name the file instead
    try:
        # Pillow would keep only 8 bits of a colour picture.
        stored, kinds, metadata = cv2.imdecodeWithMetadata(
            np.frombuffer(content, np.uint8), flags=cv2.IMREAD_UNCHANGED
        )
        if stored is None:
            raise ValueError("it is truncated, damaged or in a format that OpenCV does not read")
        _refuse_misread_tiff(content, stored)
        pixels = np.atleast_3d(stored).astype(np.float32)
        if stored.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ValueError("it has values that are not finite")
        for kind, block in zip(kinds, metadata, strict=True):
            if kind == cv2.IMAGE_METADATA_EXIF:
                pixels = _upright(pixels, block.tobytes())
    except (ValueError, cv2.error) as error:
        raise ValueError(f"cannot read {path}: {error if content else 'it is empty'}") from None
    if pixels.shape[2] == 4:
        pixels = _on_a_ground(pixels, 1 if stored.dtype.kind == "f" else np.iinfo(stored.dtype).max)
    pixels = _fitted(cv2, pixels, *size)
    pixels = pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels[..., ::-1]  # from BGR
    if stored.dtype == np.uint8:  # a quarter of the memory
        pixels = pixels.round().astype(np.uint8)
    return Picture(torch.from_numpy(pixels.transpose(2, 0, 1).copy()), stored.dtype.name)


def decode_to_eight_bits(path: Path, size: tuple[int, ...]) -> Picture:
    """What the runs that wrote checkpoints in format 1 saw."""
    try:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith("I"):
                upright = upright.convert("F").point(lambda value: value / EIGHT_TO_SIXTEEN_BITS)
            fitted = ImageOps.fit(upright.convert("RGB"), (size[1], size[0]))
    except (OSError, SyntaxError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return Picture(torch.from_numpy(np.array(fitted)).permute(2, 0, 1), "uint8")


def _refuse_misread_tiff(content: bytes, stored: np.ndarray) -> None:
    """OpenCV gives wrong values for two layouts, without a word."""
    if content[:2] not in (b"II", b"MM"):
        return
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == 43 else 8])
    file = io.BytesIO(content)
    file.seek(tags.next)
    tags.load(file)
    samples = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    if samples == 2:
        raise ValueError("it is a TIFF with two channels; save it with one or three, or as a PNG")
    if samples > 1 and stored.itemsize > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError("it is a TIFF with a plane for each colour; save it with channels last")


def _upright(pixels: np.ndarray, block: bytes) -> np.ndarray:
    exif = Image.Exif()
    try:
        exif.load(block)
    except (SyntaxError, struct.error):  # a viewer would show it as it is stored
        return pixels
    orientation = exif.get(ExifTags.Base.Orientation)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down, across = (-1 if orientation in turned else 1 for turned in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return pixels[::down, ::across]


def _on_a_ground(pixels: np.ndarray, white: float) -> np.ndarray:
    """On white, or on black if what is drawn is itself nearly white."""
    colours, opacity = pixels[..., :3], pixels[..., 3:] / white
    if not opacity.any() and np.ptp(colours):  # some programs leave the fourth channel at zero
        return colours
    drawn = colours * opacity
    is_light = drawn.mean() > 0.75 * white * opacity.mean()
    return drawn if is_light else drawn + white * (1 - opacity)


def _fitted(cv2: Any, pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = pixels.shape[:2]
    scale = min(rows / height, columns / width)
    down, across = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = (rows - down) // 2, (columns - across) // 2
    middle = pixels[top : top + down, left : left + across]
    method = cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR
    return np.atleast_3d(cv2.resize(middle, (width, height), interpolation=method))
