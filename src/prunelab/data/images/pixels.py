"""Decode one image file as upright 8-bit RGB."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from prunelab.errors import InputError

MAX_PIXELS = 100_000_000
WHITES = (1, 255, 65535)
OVERSHOOT = 0.1  # Resampling leaves floats up to this share outside their range.
DARKEST = 1 / 16  # An image that stays below this share of white is on some other scale.
UNKNOWN_RANGE = (
    "some images' type sets no value for white, so it is taken as 1, 255 or 65,535, whichever fits the image, "
    "or else as its highest value"
)
ImageCell = dict[str, Any] | None  # an image's bytes or its path, as `datasets` holds them


def open_image(cell: ImageCell, row: int) -> Image.Image:
    try:
        return _decoded(cell)
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        name = (cell or {}).get("path") or f"the image in row {row}"
        raise InputError(f"Cannot read {name}: {_cause(error)}. Remove or replace it.") from error


def fault_of(cell: ImageCell) -> str | None:
    """Return why the image cannot be read, or None if it can."""
    try:
        _decoded(cell, is_trial=True)
    except Exception as error:
        return _cause(error)
    return None


def short_name(cell: ImageCell, row: int) -> str:
    """Return an image's name for a report, which must not show the folders above the data."""
    return "/".join(Path(cell["path"]).parts[-2:]) if cell and cell["path"] else f"row {row}"


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image"
    return getattr(error, "strerror", None) or str(error)


def _decoded(cell: ImageCell, *, is_trial: bool = False) -> Image.Image:
    if not cell or not (cell["bytes"] or cell["path"]):
        raise OSError("it is empty")
    with Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]) as image:
        if image.width * image.height > MAX_PIXELS:
            raise OSError(f"it is over the limit of {MAX_PIXELS:,} pixels")
        if is_trial:
            image.draft(None, (1, 1))  # a JPEG is then read whole, but decoded at an eighth of its size
        image.load()
        # In place, the image is turned before its tags are written back, which fails on any tag of an unusual type.
        with suppress(Exception):  # a viewer also shows an image with damaged tags
            ImageOps.exif_transpose(image, in_place=True)
        return _in_8_bits(image).convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    # convert() would clip 16-bit grey to white, and round floats to black.
    if _has_unknown_range(image):
        return Image.fromarray(_scaled(np.nan_to_num(np.asarray(image), posinf=0, neginf=0)))
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def has_unknown_range(file: Path) -> bool:
    if file.suffix.casefold() in (".tif", ".tiff"):
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(file) as image:
            return _has_unknown_range(image)
    return False  # one that cannot be read is named when it is used


def _has_unknown_range(image: Image.Image) -> bool:
    # Pillow reads a 16-bit PGM as 32-bit integers too, but on a known scale.
    return image.mode == "F" or (image.mode == "I" and image.format != "PPM")


def _scaled(values: np.ndarray) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    black, white = min(low, 0), max(high, low + 1e-9)
    if low >= -OVERSHOOT * max(high, 1):
        fitting = (top for top in WHITES if high <= (1 + OVERSHOOT) * top and (top == 1 or high > DARKEST * top))
        black, white = 0, next(fitting, high)
    return (255 * (values.astype(float) - black) / (white - black)).round().clip(0, 255).astype(np.uint8)
