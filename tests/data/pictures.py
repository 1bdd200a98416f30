"""Small images on disk, and where a reader put each."""

import random
from itertools import count
from pathlib import Path

from PIL import Image

NUMBERS = count()


def distinct_image():
    """Return a grey image with one pixel of its own, since copies of an image are left out."""
    image = Image.new("RGB", (9, 7), (200, 200, 200))
    image.putpixel((0, 0), tuple(next(NUMBERS).to_bytes(3)))
    image.putpixel((8, 6), tuple(random.Random(next(NUMBERS)).randbytes(3)))  # which JPEG keeps too
    return image


def save(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or distinct_image()).save(name, **options)


def fill(folders, count=3):
    """`folders` are below set/, and divided by spaces."""
    for folder in folders.split():
        for number in range(count):
            save(f"set/{folder}/{number}.png")


def placed(data, *splits):
    """Each image's path below set/, with its class."""
    return {
        Path(each.table[int(row)]["image"]["path"]).relative_to("set").as_posix(): data.classes and data.classes[label]
        for each in splits or (data.train, data.test)
        for row, label in zip(each.rows, each.labels, strict=True)
    }


def tops(data, *splits):
    return {name.partition("/")[0] for name in placed(data, *splits)}
