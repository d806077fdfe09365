"""Image files to 8-bit tensors and back."""

import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from carom.data import colour, depth
from carom.errors import CaromError

log = logging.getLogger(__name__)

MAX_PIXELS = 120_000_000  # room for a 108-megapixel phone photo

SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx", ".webp"),
    *(".avif", ".heic", ".heif", ".hif", ".bmp", ".gif", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm"),
}
# Not EPS and the like, for which Pillow starts another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

Encoded = Path | bytes  # an image file, or its content


class BrokenImage(CaromError):
    """One image cannot be used. The others still can."""


@dataclass(frozen=True)
class Decoding:
    """How an image is wanted."""

    size: tuple[int, int] | None = None  # (height, width) to stretch it to
    channels: int = 3
    pixel_max: float | None = None  # the value of white in a deep image
    to_srgb: bool = True  # apply its colour profile
    upright: bool = True  # apply its EXIF orientation


@dataclass(frozen=True)
class Header:
    """What a file tells before its pixels are decoded."""

    sixteen_bit: bool = False  # and nothing in it says which value is white
    profiled: bool = False  # its colours are not sRGB


def read_image(path: str | Path, size: tuple[int, int] | None = None, channels: int = 3) -> Tensor:
    """Read an image upright and in sRGB, as uint8 CHW, stretched to `size` (height, width) if that is given."""
    return decode(Path(path), str(path), Decoding(size, channels))


def decode(file: Encoded, name: str, decoding: Decoding) -> Tensor:
    """An image as uint8 CHW, or a `BrokenImage` that calls it `name`."""
    with _opened(file, name) as opened:
        if decoding.size:  # a JPEG decodes much faster at a fraction of its size
            opened.draft(None, (3 * max(decoding.size), 3 * max(decoding.size)))
        white = decoding.pixel_max or depth.white_of(opened)
        image: Image.Image = opened
        if depth.is_deep_grey(opened) or (depth.is_deep_colour(opened) and white != depth.FULL_RANGE):
            image = Image.fromarray(depth.to_eight_bits(_deep_values(opened, file), white))
            image.info = {key: value for key, value in opened.info.items() if key != "transparency"}
        image.load()
        if decoding.upright:
            _turn_upright(image, name)
        if decoding.to_srgb and (transform := colour.conversion(image)):
            image = colour.convert(image, transform)
        return to_tensor(image, decoding.size, decoding.channels)


def read_header(file: Encoded) -> Header:
    """A broken file has a blank header. Decoding it will name the fault."""
    try:
        with _opened(file, "") as image:
            deep = depth.is_deep_grey(image) or depth.is_deep_colour(image)
            return Header(
                sixteen_bit=deep and depth.white_of(image) == depth.FULL_RANGE,
                profiled=colour.conversion(image) is not None,
            )
    except BrokenImage:
        return Header()


def highest_value(file: Encoded, name: str) -> int:
    """The brightest value of a 16-bit image."""
    with _opened(file, name) as image:
        return int(_deep_values(image, file).max())


def deep_shades(file: Encoded, name: str, pixel_max: float | None) -> np.ndarray | None:
    """A deep image as it is stored, with white at 1. None for an 8-bit image."""
    with _opened(file, name) as image:
        if not (depth.is_deep_grey(image) or depth.is_deep_colour(image)):
            return None
        white = pixel_max or depth.white_of(image)
        return _deep_values(image, file) / white


def _deep_values(image: ImageFile.ImageFile, file: Encoded) -> np.ndarray:
    if depth.is_deep_grey(image):
        return np.asarray(image)
    with _open(file) as again:
        values = np.asarray(image).astype(np.uint16) * 256 + depth.low_bytes(again)
    return values[..., :3]


@contextmanager
def _opened(file: Encoded, name: str) -> Iterator[ImageFile.ImageFile]:
    """The open file. Whatever goes wrong while it is used becomes a `BrokenImage`."""
    try:
        with _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BrokenImage(f"{name} has more than {MAX_PIXELS // 10**6} megapixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise BrokenImage(f"{name} is not an image in a known format. Save it again as PNG or JPEG.") from None
    except Exception as error:  # each decoder has its own errors for a damaged file
        raise BrokenImage(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _open(file: Encoded) -> ImageFile.ImageFile:
    _register_heif()
    try:
        return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        content = file if isinstance(file, bytes) else file.read_bytes()
        if not content.startswith(_PNG_SIGNATURE):
            raise
        return Image.open(io.BytesIO(_without_damaged_metadata(content)), formats=["PNG"])


def _without_damaged_metadata(png: bytes) -> bytes:
    """Pillow rejects a PNG if any chunk fails its checksum. The standard lets a reader skip the optional ones."""
    kept = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while start < len(png):
        # A chunk is its data's length, a name of four letters, the data, and a checksum of name and data.
        chunk = png[start : start + 12 + int.from_bytes(png[start : start + 4])]
        optional = chunk[4:5].islower() and chunk[4:8] != b"tRNS"
        if optional and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            log.info("A PNG's %s chunk is damaged, so it is ignored.", chunk[4:8].decode("latin-1"))
        else:
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)


def _turn_upright(image: Image.Image, name: str) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # the pixels are loaded already, so only the metadata is at fault
        log.info("%s has damaged EXIF data, which is ignored: %s", name, error)


def to_tensor(image: Image.Image, size: tuple[int, int] | None, channels: int) -> Tensor:
    """Convert any 8-bit colour mode. Transparent parts become white, as viewers show them."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert("RGB").convert(mode)
    if size and image.size != (size[1], size[0]):
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())


def to_pillow(pixels: Tensor) -> Image.Image:
    """A uint8 CHW tensor as an image."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def encode_png(pixels: Tensor) -> bytes:
    """A uint8 CHW tensor as a lossless PNG. Adversarial noise hardly compresses, so little effort is spent on that."""
    stream = io.BytesIO()
    to_pillow(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()
