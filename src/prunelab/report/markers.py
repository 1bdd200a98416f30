"""Which marker a series gets. It follows from the name, so that it is the same on every tab and page."""

import zlib
from collections.abc import Iterable
from itertools import count

from prunelab.specs.catalogue import FEATURES, WEIGHT_METHODS

SYMBOLS = "●◆▲■✚▼★○◇△□x◎▽"
FAMILIES = (
    ("plateau", *FEATURES),
    tuple(f"{method} {verb}" for method in WEIGHT_METHODS for verb in ("says", "picks")),
    ("", "chosen"),
    ("", "this one"),
)


def places_of(names: Iterable[str]) -> dict[str, int]:
    """Each name's place among the markers. Of two that would share one, the later takes the next free."""
    places: dict[str, int] = {}
    for name in sorted(set(names), key=lambda each: (_fixed_place(each) is None, each)):
        wanted = zlib.crc32(name.encode(errors="replace")) if (fixed := _fixed_place(name)) is None else fixed
        options = ((wanted + step) % len(SYMBOLS) for step in count())
        places[name] = next(each for each in options if each not in places.values() or len(places) >= len(SYMBOLS))
    return places


def _fixed_place(name: str) -> int | None:
    return next((family.index(name) for family in FAMILIES if name in family), None)
