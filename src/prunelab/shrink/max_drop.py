"""`prune --max-drop`: the budget search over an image classifier's channels alone, reported as `prune` reports."""

from prunelab.evaluate.scores import Score
from prunelab.results.prune import AutoChoice, MethodTrial, PruneCell
from prunelab.results.shrink import Point, in_order
from prunelab.shrink.search import Found
from prunelab.shrink.setup import BudgetSearch
from prunelab.shrink.verdict import finding_on_quality
from prunelab.verdicts.budgets import untested_warnings


def choice_of(found: Found, max_drop: float) -> AutoChoice:
    chosen = _trial(found.chosen)
    reason = (
        f"Chose {chosen.trial}, at {chosen.proxy_accuracy:.1%} on the images that guide the search: "
        f"the search found none smaller within {100 * max_drop:g} points of the original, with room for noise."
    )
    trials = [_trial(point) for point in in_order(found.frontier, by_bytes=True)]
    return AutoChoice(chose=chosen.trial, reason=reason, trials=trials)


def _trial(point: Point) -> MethodTrial:
    widths = point.steps[0]["keep"]
    return MethodTrial(trial=f"{sum(widths):,} channels", proxy_accuracy=point.quality, widths=widths)


def with_verdict(result: PruneCell, search: BudgetSearch, score: Score) -> PruneCell:
    finding = finding_on_quality(search, score)
    fields = {"verdict": finding.verdict, "met": finding.verdict == "met", "reason": finding.reason}
    warnings = result.warnings + untested_warnings(score.untested, search.held_out.noun)
    return result.model_copy(update=fields | {"untested_classes": score.untested, "warnings": warnings})
