"""The verdict on a budget, with its reason, for `shrink`, `export` and `prune --max-drop`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prunelab.results.base import Verdict
from prunelab.results.harm import ClassDrop
from prunelab.stats import Interval
from prunelab.verdicts.limits import combined, decide

NAMED_CLASSES = 5


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str | None = None  # A budget that is met has none.


MET = Finding("met")


def all_of(findings: Iterable[Finding]) -> Finding:
    """Return the finding on several conditions that must all hold."""
    found = list(findings)
    return Finding(combined(each.verdict for each in found), " ".join(filter(None, (x.reason for x in found))) or None)


def on_loss(loss: Interval, max_drop: float, examples: int, noun: str, left_out: int = 0) -> Finding:
    decision = decide(loss, max_drop, examples, left_out=left_out)
    if decision.verdict == "met":
        return MET
    if decision.verdict == "missed":
        return Finding("missed", f"On the held-out {noun} it lost {100 * loss.mean:.1f} points.")
    if decision.mostly_left_out:
        return Finding("undecided", f"Most of the {noun} are too long for the model, and were not tested.")
    doubt = f"{examples:,} held-out {noun} cannot rule out a loss of {100 * max(loss.high, max_drop):.1f} points."
    if decision.needed is None:
        return Finding("undecided", doubt)
    remedy = f"About {decision.needed:,} like these would settle it: give more data, or a larger --test-size."
    return Finding("undecided", f"{doubt} {remedy}")


def on_classes(collapsed: Sequence[ClassDrop]) -> Finding:
    """A model that has lost a class meets no budget, however little that moves its overall score."""
    if not collapsed:
        return MET
    falls = [f"{each.name} from {each.dense:.0%} to {each.pruned:.0%}" for each in collapsed[:NAMED_CLASSES]]
    count = "a class" if len(collapsed) == 1 else f"{len(collapsed):,} classes"
    return Finding("missed", f"The recall of {count} has collapsed: {', '.join(falls)}.")


def on_speed(speedup: Interval, wanted: float) -> Finding:
    """As for a loss, the whole interval must reach the budget."""
    if speedup.low >= wanted:
        return MET
    if speedup.high < wanted:
        return Finding("missed", f"The model is {speedup.mean:.2f}× as fast on this machine.")
    return Finding(
        "undecided",
        f"The timing puts it between {speedup.low:.2f}× and {speedup.high:.2f}× as fast. "
        "`prunelab export` times it again, best on an idle machine.",
    )


def untested_warnings(names: Sequence[str], noun: str) -> list[str]:
    if not names:
        return []
    more = f" and {len(names) - NAMED_CLASSES:,} more" if len(names) > NAMED_CLASSES else ""
    listed = ", ".join(names[:NAMED_CLASSES]) + more
    return [f"No promise is made for these classes, which have no held-out {noun} or too few: {listed}."]
