"""Whether the model that a search chose meets its budget, and what would help if it does not."""

from collections.abc import Sequence

from prunelab.evaluate.metrics import Score
from prunelab.evaluate.sets import EvaluationSet
from prunelab.formats import DEFAULT_FORMAT, formats_for
from prunelab.report.text import megabytes
from prunelab.results.prune import AutoChoice, MethodTrial, PruneCell, Speed
from prunelab.results.shrink import Candidate, Costs, largest_first
from prunelab.shrink.measure import CostMeter, max_bytes
from prunelab.shrink.search import SearchOutcome
from prunelab.specs.shrinking import ShrinkSettings
from prunelab.specs.steps import STEPS
from prunelab.specs.tasks import TaskRules
from prunelab.stats import Interval, unseen_share
from prunelab.verdicts.limits import MET, Finding, all_of, decide, on_classes, on_loss, on_speed, untested_warnings


def too_few_warning(spec: ShrinkSettings, held_out: EvaluationSet) -> str | None:
    """Return a warning if not even an unchanged model could meet the budget on the held-out examples."""
    max_drop, count = spec.max_drop, held_out.test_size
    if max_drop is None or decide(Interval(0, 0, unseen_share(count)), max_drop, count).verdict == "met":
        return None
    return (
        f'The verdict cannot be "met": {count:,} held-out {held_out.noun} are too few to show '
        f"{spec.budget_words}. Give more data, or a larger --test-size."
    )


def finding_on_quality(max_drop: float | None, held_out: EvaluationSet, score: Score) -> Finding:
    """Return whether a model with this held-out score keeps every class, and loses no more than `max_drop`."""
    findings = [on_classes(score.collapsed)]
    if max_drop is not None:
        findings.append(on_loss(score.loss, max_drop, held_out.test_size, held_out.noun, held_out.left_out))
    return all_of(findings)


def finding_on_cost(spec: ShrinkSettings, meter: CostMeter, costs: Costs, speeds: Sequence[Speed]) -> Finding:
    original = meter.original
    model = "This model" if spec.steps else "The nearest model that the steps can make"
    remedy = "" if spec.steps else _remedy(spec, meter.task.rules)
    if spec.size and costs.bytes > max_bytes(spec.size, original):
        return Finding("missed", f"{model} has {megabytes(costs.bytes)}.{remedy}")
    if spec.flops and costs.flops > spec.flops * original.flops:
        return Finding("missed", f"{model} has {costs.flops / original.flops:.1%} of the FLOPs.{remedy}")
    if not spec.speedup:
        return MET
    if costs.speedup is None:
        return Finding("undecided", "The model could not be timed on this machine.")
    timed = speeds[-1]
    scale = costs.speedup / timed.speedup  # It is below 1 where a smaller vocabulary needs more tokens.
    return on_speed(Interval(costs.speedup, scale * timed.low, scale * timed.high), spec.speedup)


def _remedy(spec: ShrinkSettings, rules: TaskRules) -> str:
    if spec.limits_steps:
        return " Allow more steps in --use."
    if spec.size and spec.format == DEFAULT_FORMAT and formats_for(rules.name):
        return " A quantised --format would go further."
    for name, step in STEPS.items():
        if spec.size and step.opt_in_risk and step.structure in rules.structures and name not in spec.steps_to_use:
            return f" --use +{name} would go further, but {step.opt_in_risk}."
    return ""


def choice_of(outcome: SearchOutcome, max_drop: float) -> AutoChoice:
    """Return what `prune --max-drop` reports of its search over an image classifier's channels."""
    chosen = _trial(outcome.chosen)
    reason = (
        f"Chose {chosen.trial}, at {chosen.proxy_accuracy:.1%} on the images that guide the search: "
        f"the search found none smaller within {100 * max_drop:g} points of the original, with room for noise."
    )
    trials = [_trial(candidate) for candidate in largest_first(outcome.frontier, by_bytes=True)]
    return AutoChoice(chose=chosen.trial, reason=reason, trials=trials)


def _trial(candidate: Candidate) -> MethodTrial:
    widths = candidate.steps[0]["keep"]
    return MethodTrial(trial=f"{sum(widths):,} channels", proxy_accuracy=candidate.quality, widths=widths)


def with_verdict(result: PruneCell, max_drop: float | None, held_out: EvaluationSet, score: Score) -> PruneCell:
    """Return a prune's result with its verdict on --max-drop."""
    finding = finding_on_quality(max_drop, held_out, score)
    fields = {"verdict": finding.verdict, "met": finding.verdict == "met", "reason": finding.reason}
    warnings = result.warnings + untested_warnings(score.untested, held_out.noun)
    return result.model_copy(update=fields | {"untested_classes": score.untested, "warnings": warnings})
