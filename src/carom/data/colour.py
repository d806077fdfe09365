"""Colour profiles. Models are trained on sRGB, so an image in another space is converted, as a viewer would."""

import io
import logging
import re
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

log = logging.getLogger(__name__)

_MODES = {"RGB": "RGB", "RGBA": "RGB", "P": "RGB", "L": "L", "LA": "L", "I": "L", "F": "L", "CMYK": "CMYK"}
_PROBE_LEVELS = np.arange(0, 256, 51, dtype=np.uint8)
_SRGB_SPREAD = 2  # grey levels by which the sRGB profiles of different makers disagree
_BENCHMARK_FILE = re.compile(r"[0-9a-f]{16}\.png|(ILSVRC2012_(val|test)_\d{8}|n\d{8}_\d+)(_n\d{8})?\.\w+")


def is_benchmark(file_name: str) -> bool:
    """Whether a file is of the NIPS 2017 set or ImageNet, whose published results all ignore the profiles in them."""
    return bool(_BENCHMARK_FILE.fullmatch(file_name))


def conversion(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """What turns the image's colours into sRGB. None if they are that already, or it has no usable profile."""
    profile = image.info.get("icc_profile")
    mode = _MODES.get(image.mode.partition(";")[0])
    return _transform(profile, mode) if profile and mode else None


def convert(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """An 8-bit image in sRGB, with its transparency."""
    converted = transform.apply(image.convert(transform.input_mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


@lru_cache(maxsize=64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError as error:
        log.info("A colour profile is damaged or is not for %s images, so it is ignored: %s", mode, error)
        return None
    return transform if _changes_colours(transform) else None


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """A profile's name says little, so try it on a grid of colours."""
    grid = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(grid).convert(transform.input_mode)
    plain = np.asarray(probe.convert("RGB"), dtype=int)
    managed = np.asarray(transform.apply(probe), dtype=int)
    return bool(np.abs(managed - plain).max() > _SRGB_SPREAD)
