"""Which names match what is typed into a picker, the best first."""

import re
from collections.abc import Iterable


def best_matches(typed: str, names: Iterable[str]) -> list[str]:
    """A name matches if it holds the typed characters in their order, in any case. Equal matches keep their order."""
    wanted = typed.strip().casefold()
    ranks = {name: rank for name in names if (rank := _rank(wanted, name.casefold())) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def _rank(wanted: str, name: str) -> tuple[int, int] | None:
    if wanted.rstrip("/") == name.rstrip("/") or not wanted:
        return 0, 0
    if wanted in name:
        starts_a_word = re.search(rf"(?<![^\W_]){re.escape(wanted)}", name)
        return 1 if starts_a_word else 2, 0
    places = [-1]
    for character in wanted.replace(" ", ""):
        places.append(name.find(character, places[-1] + 1))
        if places[-1] < 0:
            return None
    return 3, places[-1] - places[1]
