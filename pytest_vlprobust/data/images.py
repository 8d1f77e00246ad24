"""Images, decoded when they are needed."""

from pathlib import Path

from PIL import Image, ImageOps
from xxhash import xxh3_128_hexdigest

ImageSource = Path | Image.Image


def open_image(source: ImageSource) -> Image.Image:
    """The upright 8-bit RGB image."""
    image = Image.open(source) if isinstance(source, Path) else source
    return ImageOps.exif_transpose(image).convert("RGB")


def image_digest(source: ImageSource) -> str:
    """A digest of the image's content."""
    return xxh3_128_hexdigest(source.read_bytes() if isinstance(source, Path) else source.tobytes())
