"""The one rule that decides whether a limit holds, and the verdicts on budgets that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prunelab.results.base import Verdict
from prunelab.results.prune import ClassDrop
from prunelab.results.study import NOT_TESTED, Claim
from prunelab.stats import Interval, projected_reach

MIN_EXAMPLES = 10  # Fewer can show that a limit is missed, but not that it is met.
MAX_EXAMPLES = 1_000_000  # Past this, more examples are no remedy.
NAMED_CLASSES = 5
BEST_TO_WORST = ("met", "undecided", "missed")
SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
Ruling = tuple[str, str]  # It is one of those or NOT_TESTED, and the figure behind it.


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str | None = None  # A limit that is met has none.
    # If it is undecided: about how many examples in all would show that the limit is met, if they went like these.
    # None if no number would, or if the number is not what is wrong.
    needed: int | None = None
    mostly_left_out: bool = False


MET = Finding("met")


def decide(loss: Interval, limit: float, examples: int, *, left_out: int = 0) -> Finding:
    """Decide whether a loss is at most `limit`: met if its whole interval is, and missed if none of it is.

    `examples` counts the distinct held-out examples that the interval is from. `left_out` counts those that could not
    be used, such as prompts that are too long. If they are the majority, the rest says too little about the data.
    The caller words the reason.
    """
    if loss.low > limit:
        return Finding("missed")
    if left_out > examples:
        return Finding("undecided", mostly_left_out=True)
    if loss.high <= limit and examples >= MIN_EXAMPLES:
        return MET
    total = max(examples + 1, MIN_EXAMPLES)
    while total <= MAX_EXAMPLES:
        if loss.mean + projected_reach(loss, examples, total) <= limit:
            return Finding("undecided", needed=total)
        total = math.ceil(total * 1.02)
    return Finding("undecided")


def all_of(findings: Sequence[Finding]) -> Finding:
    """Return the finding on several conditions that must all hold."""
    worst = max(findings, key=lambda finding: BEST_TO_WORST.index(finding.verdict), default=MET)
    reasons = [finding.reason for finding in findings if finding.reason]
    return Finding(worst.verdict, " ".join(reasons) or None)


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
    """Fail a model that has lost a class, however little that moves its overall score."""
    if not collapsed:
        return MET
    falls = [f"{drop.name} from {drop.dense:.0%} to {drop.pruned:.0%}" for drop in collapsed[:NAMED_CLASSES]]
    count = "a class" if len(collapsed) == 1 else f"{len(collapsed):,} classes"
    return Finding("missed", f"The recall of {count} has collapsed: {', '.join(falls)}.")


def on_speed(speedup: Interval, wanted: float) -> Finding:
    """Judge a speed-up. As for a loss, the whole interval must reach the budget."""
    if speedup.low >= wanted:
        return MET
    if speedup.high < wanted:
        return Finding("missed", f"The model is {speedup.mean:.2f}× as fast on this machine.")
    doubt = f"The timing puts it between {speedup.low:.2f}× and {speedup.high:.2f}× as fast."
    return Finding("undecided", f"{doubt} `prunelab export` times it again, best on an idle machine.")


def untested_warnings(names: Sequence[str], noun: str) -> list[str]:
    if not names:
        return []
    more = f" and {len(names) - NAMED_CLASSES:,} more" if len(names) > NAMED_CLASSES else ""
    listed = ", ".join(names[:NAMED_CLASSES]) + more
    return [f"No promise is made for these classes, which have no held-out {noun} or too few: {listed}."]


def outcome_of(*, supported: bool, contradicted: bool) -> str:
    if supported:
        return SUPPORTED
    return CONTRADICTED if contradicted else INCONCLUSIVE


def claims_of(rulings: dict[str, Ruling]) -> list[Claim]:
    claims = []
    for number, (claim, (outcome, figure)) in enumerate(rulings.items(), 1):
        tested = outcome != NOT_TESTED
        outcome = outcome if tested else INCONCLUSIVE
        claims.append(Claim(number=number, claim=claim, outcome=outcome, figure=figure, tested=tested))
    return claims
