"""One image file as upright 8-bit RGB."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from prunelab.errors import InputError

MAX_PIXELS = 100_000_000
WHITES = (1, 255, 65535)
OVERSHOOT = 0.1  # of the range, which resampling leaves in floats
DARKEST = 1 / 16  # of white; an image that stays below it is on some other scale
OPEN_SCALE = (
    "some images' type sets no value for white, so it is taken as 1, 255 or 65,535, whichever fits the image, "
    "or else as its highest value"
)


def open_image(cell: dict[str, Any] | None, row: int) -> Image.Image:
    name = (cell or {}).get("path") or f"the image in row {row}"
    try:
        if cell is None:
            raise OSError("it is empty")
        with Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise OSError(f"it is over the limit of {MAX_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(image)
            # convert() would clip 16-bit grey to white, and round floats to black.
            if _has_open_scale(image):
                upright = Image.fromarray(_scaled(np.nan_to_num(np.asarray(upright), posinf=0, neginf=0)))
            elif upright.mode.startswith("I"):
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {name}: {error}. Remove or replace it.") from error


def has_open_scale(file: Path) -> bool:
    if file.suffix.casefold() in (".tif", ".tiff"):
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(file) as image:
            return _has_open_scale(image)
    return False  # one that cannot be read is named when it is used


def _has_open_scale(image: Image.Image) -> bool:
    """Pillow reads a 16-bit PGM as 32-bit integers too, but on a known scale."""
    return image.mode == "F" or (image.mode == "I" and image.format != "PPM")


def _scaled(values: np.ndarray) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    black, white = min(low, 0), max(high, low + 1e-9)
    if low >= -OVERSHOOT * max(high, 1):
        fitting = (each for each in WHITES if high <= (1 + OVERSHOOT) * each and (each == 1 or high > DARKEST * each))
        black, white = 0, next(fitting, high)
    return (255 * (values.astype(float) - black) / (white - black)).round().clip(0, 255).astype(np.uint8)
