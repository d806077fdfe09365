"""Images with more than 8 bits a channel.

A 16-bit file does not say which value is white: 12-bit scanners fill it up to 4095 only. So the full range is taken
where the data uses it, and otherwise the user is asked.
"""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageFile

FULL_RANGE = 65535

_BITS_PER_SAMPLE = 258  # a TIFF tag
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_ROUNDING = 1e-3


def is_deep_grey(image: Image.Image) -> bool:
    """Whether Pillow holds it as wide integers or floats, which its own conversion would clip at 255."""
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Whether a file that is not loaded yet has 16-bit colour, of which Pillow keeps the high bytes only."""
    return any(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in getattr(image, "tile", ()))


def white_of(image: Image.Image) -> int:
    """The value of white, as far as a deep image's type tells it."""
    if image.mode == "F":
        return 1
    declared = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE)
    return 4095 if declared == (12,) else FULL_RANGE


def low_bytes(image: ImageFile.ImageFile) -> np.ndarray:
    """The bytes that Pillow drops from 16-bit colour. It keeps them when it is told the opposite byte order."""
    tiles = []
    for tile in image.tile:
        swapped = _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_BYTE[match[2]], _raw_mode(tile))
        arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        tiles.append(tile._replace(args=arguments))
    image.tile = tiles
    return np.asarray(image)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def to_eight_bits(values: np.ndarray, white: float) -> np.ndarray:
    """Scale 0..`white` to 0..255. Values outside that range are a `ValueError`."""
    values = values.astype(np.float32)
    low = float(values.min())
    high = float(values.max())
    if not np.isfinite(high - low):
        raise ValueError("it has values that are not finite. Replace them.")
    if low < -_ROUNDING * white:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, and black must be 0. Give pixels with no Normalize, and the "
            "mean and std to the model instead. Save a signed scan with the window that the model expects, as 8-bit."
        )
    if high > (1 + _ROUNDING) * white:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, not 0 to {white:g}. "
            "Give the value of white with --pixel-max, or save it as 8-bit."
        )
    return (values * (255 / white)).round().astype(np.uint8)
