import io

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dense_kernels.tools import data, folders, limits, pictures
from dense_kernels.tools.pictures import read_picture

RANGES = {
    "uint8": (0, 255),
    "uint16": (0, 4095),
    "int8": (-100, 100),
    "int16": (-1024, 3000),
    "int32": (-70000, 70000),
    "float32": (-1e-3, 1e-3),
    "float64": (-5, 5),
}


@settings(max_examples=40)
@given(st.sampled_from(list(RANGES)), st.sampled_from([1, 3]), st.integers(5, 9), st.integers(5, 9))
def test_a_tiff_of_any_type_keeps_its_values(tmp_path, dtype, channels, height, width):
    values = np.random.default_rng(0).uniform(*RANGES[dtype], (height, width, channels))
    values, path = values.astype(dtype), tmp_path / "scan.tif"
    tifffile.imwrite(path, values.squeeze(), photometric="rgb" if channels == 3 else "minisblack")
    expected = torch.tensor(values.astype("float32")).permute(2, 0, 1)
    assert torch.equal(read_picture(path, (height, width)), expected)


def test_deep_png_and_pgm_keep_their_values(tmp_path):
    values = np.arange(24, dtype=np.uint16).reshape(4, 6) * 170 + 1
    Image.fromarray(values).save(tmp_path / "grey.png")
    (tmp_path / "grey.pgm").write_bytes(b"P5 6 4 4095\n" + values.astype(">u2").tobytes())
    cv2.imwrite(tmp_path / "colour.png", np.dstack([values + 2, values + 1, values]))
    grey = torch.tensor(values.astype("float32"))[None]
    assert all(torch.equal(read_picture(p, (4, 6)), grey) for p in tmp_path.glob("grey.*"))
    colour = read_picture(tmp_path / "colour.png", (4, 6))
    assert torch.equal(colour, torch.cat([grey, grey + 1, grey + 2]))


def test_the_middle_is_averaged_down(tmp_path):
    values = torch.randn(12, 20) * 1000
    tifffile.imwrite(tmp_path / "a.tif", values.numpy())
    expected = torch.nn.functional.avg_pool2d(values[None, :, 4:16].double(), 4).float()
    torch.testing.assert_close(
        read_picture(tmp_path / "a.tif", (3, 3)), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_pillow_turns_it(tmp_path, orientation, suffix):
    picture = Image.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3))
    picture.getexif()[274] = orientation
    expected = torch.tensor(np.array(ImageOps.exif_transpose(picture))).permute(2, 0, 1).float()
    picture.save(path := tmp_path / f"a{suffix}", exif=picture.getexif())
    assert torch.equal(read_picture(path, expected.shape[1:]), expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, mode, ink, ground):
    strokes = np.eye(6, dtype=bool)
    drawing = np.dstack([np.full((6, 6, 3), ink), strokes * 255]).astype(np.uint8)
    Image.fromarray(drawing).convert(mode).save(tmp_path / "a.png")
    assert read_picture(tmp_path / "a.png", (6, 6)).tolist() == [
        np.where(strokes, ink, ground).tolist()
    ]


def half_a_jpeg(path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    Image.fromarray(noise).save(content := io.BytesIO(), "JPEG")
    path.write_bytes(content.getvalue()[:1500])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (half_a_jpeg, "truncated"),
        (lambda path: path.touch(), "empty"),
        (lambda path: tifffile.imwrite(path, np.full((5, 5), np.nan, "float32")), "not finite"),
        (lambda path: Image.new("LA", (5, 5)).save(path), "two channels"),
        (
            lambda path: tifffile.imwrite(
                path, np.ones((3, 5, 5), "uint16"), photometric="rgb", planarconfig="separate"
            ),
            "a plane for each colour",
        ),
    ],
)
def test_a_picture_that_cannot_be_read_truly_is_named(tmp_path, write, cause):
    write(tmp_path / "bad.tif")
    with pytest.raises(ValueError, match=rf"bad\.tif: .*{cause}"):
        read_picture(tmp_path / "bad.tif", (4, 4))


def test_folders_with_pictures_as_people_save_them(tmp_path):
    saved = {
        "a.PNG": Image.new("RGBA", (30, 20), (99, 99, 99, 255)),
        "b.bmp": Image.new("L", (9, 14), 99),
        "c.png": Image.new("I;16", (16, 16), 99 * 257),
    }
    for folder in ("train/cat", "train/dog", "val/dog"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "._a.png").write_text("a Mac's leavings")
        for name, picture in saved.items():
            picture.save(tmp_path / folder / name)
    found = data.load(tmp_path, (8, 8))
    assert "scaled to 16 bits" in found.name and len(found.test) == 3
    for image, label in found.test:
        torch.testing.assert_close((image, label), (torch.full((1, 8, 8), 99.0 * 257), 1))
    assert torch.equal(read_picture(tmp_path / "val/dog/b.bmp", **found.pictures), found.test[1][0])

    Image.new("RGB", (8, 8), "red").save(tmp_path / "val/dog/d.png")
    assert data.load(tmp_path, (8, 8)).train[0][0].shape == (3, 8, 8)
    Image.new("F", (8, 8)).save(tmp_path / "val/dog/e.tif")
    with pytest.raises(ValueError, match=r"a\.PNG holds uint8 and .*e\.tif holds float32"):
        data.load(tmp_path, (8, 8))


def test_only_pictures_that_do_not_fit_in_memory_are_decoded_again(tmp_path, monkeypatch):
    files = [(tmp_path / f"{shade}.png", 0) for shade in range(5)]
    for shade, (path, _) in enumerate(files):
        Image.new("L", (20, 20), shade).save(path)
    monkeypatch.setattr(limits, "free_bytes", lambda: 4 * 350)
    found, decoded = folders.Pictures(files, (10, 10)), []
    monkeypatch.setattr(
        pictures,
        "decode",
        lambda *args, real=pictures.decode: decoded.append(args[0]) or real(*args),
    )
    assert [found[index][0].unique().item() for index in range(5)] == [0, 1, 2, 3, 4]
    assert [path.name for path in decoded] == ["3.png", "4.png"]
