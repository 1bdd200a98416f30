"""Two compared runs in words and one table."""

import re
from collections.abc import Callable

from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.report.jobs.probe import FORMAT_NAMES
from prunelab.report.outline import Outline, Table
from prunelab.report.text import NOTHING, amount, change, lost, megabytes, number, parameter_count, percent, points
from prunelab.results.base import opposite
from prunelab.results.comparison import ComparedFigure, Comparison
from prunelab.results.prune import MEASURES

# By the key of a figure that has no pairs: its name, how it is written, and the words for less and for more.
SINGLE: dict[str, tuple[str, Callable[[float], str], str, str]] = {
    "bytes": ("size", megabytes, "smaller", "larger"),
    "parameters": ("parameters", parameter_count, "fewer", "more"),
    "flops": ("FLOPs", amount, "fewer", "more"),
    "latency_ms": ("ms a batch", lambda value: number(value, 1), "less time", "more time"),
    "speedup": ("times as fast as the original", lambda value: number(value, 2), "slower", "faster"),
    "perplexity": ("perplexity", lambda value: number(value, 2), "better", "worse"),
    "bits_per_byte": ("bits a byte", number, "better", "worse"),
    "word_error_rate": ("word error rate", percent, "better", "worse"),
    "word error rate": ("word error rate", percent, "better", "worse"),
    "character_error_rate": ("character error rate", percent, "better", "worse"),
    "character error rate": ("character error rate", percent, "better", "worse"),
    "KL": ("KL divergence", number, "better", "worse"),
}


def comparison_outline(comparison: Comparison) -> Outline:
    settings = [[f"--{key}", *pair, ""] for key, pair in comparison.settings.items()]
    rows = [*settings, *map(_row, comparison.differences)]
    table = Table(f"A is {comparison.a}, and B is {comparison.b}", ["", "A", "B", "B against A"], rows, _help(rows))
    sentences = [] if settings else ["Their settings are the same."]
    return Outline(_headline(comparison.differences), table, warnings=comparison.warnings, sentences=sentences)


def _help(rows: list[list[str]]) -> str:
    return "A plus means that B is better." * any(row[-1].startswith(("+", "-")) for row in rows)


def _headline(figures: list[ComparedFigure]) -> str:
    by_key = {each.what: each for each in figures}
    if "bytes" in by_key:
        size = _relative(by_key["bytes"], "smaller", "larger").replace("the same", "the same size")
        quality = next((each for each in figures if each.what not in ("bytes", "parameters", "flops")), None)
        if quality is None or quality.what in ("latency_ms", "speedup"):
            return f"Against A, B is {size}. They share no measure of quality."
        name, a, b, _ = _row(quality)
        return f"Against A, B is {size}, " + (
            f"with {lost(opposite(quality.paired))}." if quality.paired else f"and its {name} is {b}, not {a}."
        )
    gains = [opposite(each.paired) if _is_loss(each) else each.paired for each in figures if each.paired]
    better = sum(each.low is not None and each.low > 0 for each in gains)
    worse = sum(each.high is not None and each.high < 0 for each in gains)
    if gains:
        return f"B is clearly better than A on {better} of {len(gains)} figures, and clearly worse on {worse}."
    if len(figures) == 1:
        name, a, b, _ = _row(figures[0])
        return f"B's {name} is {b}, and A's is {a}."
    return "A and B were not tested on the same examples, so no difference has an interval."


def _is_loss(figure: ComparedFigure) -> bool:
    return figure.what.endswith(": loops")


def _row(figure: ComparedFigure) -> list[str]:
    head, colon, key = figure.what.removeprefix(f"{UNKNOWN_LANGUAGE}, ").rpartition(": ")
    if key in SINGLE:
        name, show, less, more = SINGLE[key]
        return [head + colon + name, show(figure.a), show(figure.b), _relative(figure, less, more)]
    if _is_loss(figure):
        return [f"{head}: replies with no loop", percent(1 - figure.a), percent(1 - figure.b), change(figure.paired)]
    name = head + colon + (FORMAT_NAMES | MEASURES | {"dense": "original"}).get(key, key)
    name = re.sub(r" S=([\d.]+)$", lambda match: f", {100 * float(match[1]):g}% removed", name)
    show = number if key in ("spearman", "chrf", "agreement") or not 0 <= figure.a <= 1 else percent
    difference = points(figure.paired) if figure.paired else f"{100 * (figure.b - figure.a):+.1f}"
    return [name, show(figure.a), show(figure.b), f"{difference} points"]


def _relative(figure: ComparedFigure, less: str, more: str) -> str:
    if figure.a == figure.b:
        return "the same"
    if not figure.a:
        return NOTHING
    share = abs(figure.b / figure.a - 1)
    return f"{share:.{0 if share >= 0.1 else 1}%} {less if figure.b < figure.a else more}"
