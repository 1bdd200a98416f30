"""Numbers as text, and other people's text made harmless."""

import re

from prunelab.results.base import ClusteredDifference, Difference, EmptyRate, Rate, in_points, negated

MISSING = "–"
UNITS = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
# Control characters, and the marks that override the direction of the text around them.
UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """Return text that cannot drive a terminal: an escape code shows as `\\x1b`."""
    text = str(value).replace("\t", " ").replace("\r\n", "\n")
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_markdown(value: object) -> str:
    """Return one line that no renderer takes for markup, a link or a mention."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.)", r"\\\1", printable(value).replace("\n", " "))


def truncated(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def number(value: float | None, form: str = ".3f") -> str:
    return MISSING if value is None else format(value, form)


def percent(share: float | None, digits: int = 1) -> str:
    return number(share, f".{digits}%")


def bare_percent(share: float | None, digits: int = 1) -> str:
    """Return a percentage without its sign, for a table whose title has one."""
    return percent(share, digits).removesuffix("%")


def points(gain: Difference | ClusteredDifference | None) -> str:
    return MISSING if gain is None else in_points(gain)


def signed_change(loss: Difference | ClusteredDifference | None) -> str:
    """Return a stored loss with the sign that every table uses: a plus means better."""
    return points(loss and negated(loss))


def loss_in_words(loss: Difference | ClusteredDifference) -> str:
    """Return words such as "0.8 points lost [0.1, 1.5]" or "0.2 points gained [0.9 lost to 1.3 gained]"."""
    mean = round(100 * loss.mean, 1)
    words = f"{abs(mean):.1f} points {'gained' if mean < 0 else 'lost'}"
    if loss.low is None or loss.high is None:
        return words
    low = round(100 * loss.low, 1)
    high = round(100 * loss.high, 1)
    if low < 0 < high or (low < 0 == mean):
        return f"{words} [{abs(high):.1f} lost to {-low:.1f} gained]"
    return "{} [{:.1f}, {:.1f}]".format(words, *sorted([abs(low), abs(high)]))


def without_interval(words: str) -> str:
    return words.partition(" [")[0]


def speed_and_size(speedup: float | None, bytes_share: float) -> str:
    """Return words such as "2.1× as fast, 58% smaller"."""
    size = f"{1 - bytes_share:z.0%} smaller" if bytes_share < 1.005 else f"{bytes_share - 1:.0%} larger"
    return f"{speedup:.1f}× as fast, {size}" if speedup else size


def rate_with_total(rate: Rate | EmptyRate | None) -> str:
    if not isinstance(rate, Rate):
        return MISSING
    return f"{100 * rate.rate:.0f} [{100 * rate.low:.0f}, {100 * rate.high:.0f}] of {rate.total}"


def abbreviated(count: float | None) -> str:
    if count is None:
        return MISSING
    size, unit = next((pair for pair in UNITS if count >= pair[0]), (1, ""))
    return f"{count / size:.{3 if count / size < 999.5 else 4}g}{unit}"


def parameter_count(count: float | None) -> str:
    # By custom a model has 1.7B parameters, but 1.7G FLOPs.
    return abbreviated(count).replace("G", "B")


def binary_size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def rough_duration(seconds: float) -> str:
    """Return an estimated time, with no more digits than it deserves."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def megabytes(count: float) -> str:
    """Return a size in the decimal units that --size takes."""
    size, unit = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / size:.{2 if count / size < 10 else 1}f} {unit}"


def kappa_name(kappa: int | None) -> str:
    """Return a word for the paper's complexity κ."""
    return "control" if kappa is None else ("rising", "smooth", "rough")[kappa]


def feature_label(feature: str, kappa: int | None) -> str:
    return f"{feature} ({kappa_name(kappa)})"
