"""Images as cameras and tools save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from pytest_vlprobust.data.images import image_digest, image_size, open_image
from pytest_vlprobust.errors import InputError


def saved(image, path, **options):
    image.save(path, **options)
    return path


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 90, "jpg", (90, 90, 90)),
        ("P", (200, 30, 10), "gif", (200, 30, 10)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "png", (204, 204, 255)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16B", 100 * 257, "tiff", (100, 100, 100)),
        ("I", 100 * 257, "tiff", (100, 100, 100)),
        ("F", 0.2, "tiff", (51, 51, 51)),
        ("RGB", (200, 30, 10), "webp", (200, 30, 10)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, mode, value, suffix, expected):
    image = open_image(saved(Image.new(mode, (8, 8), value), tmp_path / f"image.{suffix}", lossless=True))
    assert (image.mode, image.getpixel((4, 4))) == ("RGB", expected)


def test_a_transparent_palette_entry_is_white(tmp_path):
    path = saved(Image.new("P", (8, 8), (9, 9, 9)), tmp_path / "image.png", transparency=0)
    assert open_image(path).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation(tmp_path, suffix):
    stored = Image.new("RGB", (32, 16))
    stored.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # The stored left side is the top.
    path = saved(stored, tmp_path / f"image.{suffix}", exif=exif)
    image = open_image(path)
    assert image.size == image_size(path) == (16, 32)
    assert np.asarray(image)[:12].min() > 240 > 15 > np.asarray(image)[20:].max()
    assert open_image(image) == image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_truncated_image_is_named(tmp_path, suffix):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    path = saved(noise, tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(InputError, match=rf"cut\.{suffix} cannot be read"):
        open_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "it is empty"),
        (b"P6 13000 12000 255 ", "over the limit of 150,000,000 pixels"),
        (b"P6 90000 90000 255 ", "over the limit of 150,000,000 pixels"),
    ],
)
def test_other_bad_images_are_named(tmp_path, content, message):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.jpg.*{message}"):
        open_image(tmp_path / "bad.jpg")


def test_the_digest_sees_shape_and_palette():
    images = [Image.new("P", size, colour) for size in [(2, 3), (3, 2)] for colour in [(9, 0, 0), (0, 9, 0)]]
    assert len({*map(image_digest, images)}) == 4
