"""Figures as words, and other people's text made harmless."""

import re

from prunelab.results.base import ClusteredDifference, Difference, EmptyRate, Rate, in_points

NOTHING = "–"
# Control characters, and the marks that override the direction of the text around them.
UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """Text that cannot drive a terminal: an escape code shows as `\\x1b`."""
    text = str(value).replace("\t", " ").replace("\r\n", "\n")
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_markdown(value: object) -> str:
    """One line that no renderer takes for markup, a link or a mention."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.)", r"\\\1", printable(value).replace("\n", " "))


def number(value: float | None, digits: int = 3) -> str:
    return NOTHING if value is None else f"{value:.{digits}f}"


def points(difference: Difference | ClusteredDifference | None) -> str:
    return NOTHING if difference is None else in_points(difference)


def counted(rate: Rate | EmptyRate) -> str:
    if isinstance(rate, EmptyRate):
        return NOTHING
    return f"{rate.rate:.2f} [{rate.low:.2f}, {rate.high:.2f}] {rate.count}/{rate.total}"


def amount(count: float | None) -> str:
    if count is None:
        return NOTHING
    size, unit = next((pair for pair in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:.{3 if count / size < 999.5 else 4}g}{unit}"


def parameter_count(count: float | None) -> str:
    """A model is said to have 1.7B parameters, and 1.7G FLOPs."""
    return amount(count).replace("G", "B")


def bytes_(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def kappa(value: int | None) -> str:
    return "ctl" if value is None else f"κ{value}"
