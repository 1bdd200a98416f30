"""A probe's gate: each limit is met, missed or undecided by the rule in `limits.py`, on the printed intervals."""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil

from prunelab.results.base import ClusteredDifference, Rate, negated
from prunelab.results.chat import ToolCallFigures
from prunelab.results.probe import DivergedModel, Gate, ProbedModel
from prunelab.specs.probing import GateSettings
from prunelab.stats import Interval
from prunelab.verdicts.illusion import MIN_PAIRED, is_clear, like_guessing, too_few_paired
from prunelab.verdicts.limits import MIN_EXAMPLES, Finding, all_of, decide

Probed = ProbedModel | DivergedModel


def gate(results: Sequence[Probed], limits: GateSettings) -> Gate | None:
    if not limits.has_gate:
        return None
    failed = [(result, failures) for result in results if (failures := _failures(result, limits))]
    more = list(filter(None, (_more_needed(result, failures) for result, failures in failed)))
    verdict = all_of([failure for _, failures in failed for failure in failures]).verdict
    return Gate(
        verdict=verdict,
        passed=verdict == "met",
        failures=[_in_words(result, failures) for result, failures in failed],
        more_needed=max(more) if more and len(more) == len(failed) else None,
    )


def _failures(result: Probed, limits: GateSettings) -> list[Finding]:
    checks = []
    if isinstance(result, ProbedModel):
        checks += [_of_questions(result, limits)] if limits.gates_questions else []
    elif result.tool_calls:
        checks += (
            [] if limits.min_same_call is None else [_of_tool_calls(result, result.tool_calls, limits.min_same_call)]
        )
    elif limits.gates_prompts or (result.right and limits.max_open_drop is not None):
        checks.append(_of_prompts(result, limits))
    if result.thinking and limits.max_unended is not None:
        rise = _interval(negated(result.thinking.unended.drop))
        checks.append(_within(result, "the rise in replies that never end", rise, limits.max_unended))
    mismatches = [Finding("missed", mismatch) for mismatch in result.mismatches if checks]
    return list(dict.fromkeys(chain(mismatches, *checks)))


def _more_needed(result: Probed, failures: Sequence[Finding]) -> int | None:
    """Return how many more items would settle all of these failures, or None if more items are no remedy."""
    totals = [failure.needed for failure in failures if failure.needed]
    return max(totals) - result.items if len(totals) == len(failures) else None


def _in_words(result: Probed, failures: Sequence[Finding]) -> str:
    text = f"{result.title}: {'; '.join(failure.reason for failure in failures if failure.reason)}"
    if more := _more_needed(result, failures):
        return f"{text}. About {more:,} more {_noun(result)} like these would settle it"
    return text


def _noun(result: Probed) -> str:
    return "questions" if isinstance(result, ProbedModel) else "prompts"


def _of_questions(result: ProbedModel, limits: GateSettings) -> Iterator[Finding]:
    paired = result.paired
    if not paired:
        reason = f"the original gets no answer right in both formats, and it takes {MIN_PAIRED} easier questions"
        yield Finding("undecided", reason)
    elif paired < MIN_PAIRED:
        yield Finding("undecided", too_few_paired(paired), ceil(result.items * MIN_PAIRED / paired))
    if result.finding == "collapsed":
        yield Finding("missed", like_guessing("it", result))
    if limits.max_open_drop is not None:
        drop = _interval(result.drops["open"])
        yield from _within(result, "the loss in open generation", drop, limits.max_open_drop)
    if limits.max_dissociation is not None and paired:
        yield from _of_dissociation(result, limits.max_dissociation)


def _of_dissociation(result: ProbedModel, limit: float) -> Iterator[Finding]:
    if not isinstance(share := result.rates["choice_only"], Rate):
        yield Finding("undecided", "multiple choice cannot be measured, since this server scores no options")
        return
    # A model that fails at multiple choice has no dissociation, which must not count in its favour.
    for side, name in (("dense", "the original"), ("pruned", "it")):
        if not is_clear(result.above_guessing[side]) and result.finding != "collapsed":
            needed = decide(_interval(negated(result.above_guessing[side])), 0, result.items).needed
            yield Finding("undecided", like_guessing(name, result), needed)
    interval = Interval(share.rate, share.low, share.high)
    yield from _within(result, "the share right in multiple choice only", interval, limit, examples=result.paired)


def _of_prompts(result: DivergedModel, limits: GateSettings) -> Iterator[Finding]:
    figures = result.divergence
    if result.right and limits.max_open_drop is not None:
        drop = result.right.drop
        yield from _within(
            result, "the loss in right answers", _interval(drop), limits.max_open_drop, examples=drop.total
        )
    if limits.max_kl is not None:
        if figures.kl is not None:
            kl = Interval(figures.kl, *figures.intervals["kl"])
            yield from _within(result, "the KL divergence", kl, limits.max_kl)
        elif figures.kl_at_least is not None and figures.intervals["kl_at_least"][0] > limits.max_kl:
            yield Finding("missed", f"the KL divergence is at least {figures.kl_at_least:.3g}, above {limits.max_kl:g}")
        else:
            yield Finding("undecided", "the KL divergence cannot be measured for this model")
    if limits.min_same_top is not None:
        name = "the share of same top tokens"
        if figures.same_top is None:
            yield Finding("undecided", f"{name} cannot be measured for this model")
        else:
            same = Interval(figures.same_top, *figures.intervals["same_top"])
            yield from _within(result, name, same, limits.min_same_top, is_floor=True)


def _of_tool_calls(result: DivergedModel, figures: ToolCallFigures, limit: float) -> Iterator[Finding]:
    if not isinstance(share := figures.same_call, Rate):
        yield Finding("undecided", "the original calls no tool on these prompts")
        return
    same = Interval(share.rate, share.low, share.high)
    yield from _within(result, "the share of same tool calls", same, limit, examples=share.total, is_floor=True)


def _within(
    result: Probed, name: str, figure: Interval, limit: float, *, examples: int | None = None, is_floor: bool = False
) -> Iterator[Finding]:
    """Hold a figure to an upper limit, or to a lower one. `examples` is given if only some of the items count."""
    examples = examples or result.items
    left_out = result.too_long if isinstance(result, ProbedModel) else result.left_out
    loss = Interval(1 - figure.mean, 1 - figure.high, 1 - figure.low) if is_floor else figure
    max_loss = 1 - limit if is_floor else limit
    decision = decide(loss, max_loss, examples, left_out=ceil(left_out * examples / result.items))
    if decision.verdict == "met":
        return
    stated = f"{name} is {figure.mean:.3g} [{figure.low:.3g}, {figure.high:.3g}]"
    if decision.verdict == "missed":
        reason = f"{stated}, {'below' if is_floor else 'above'} {limit:g}"
    elif decision.mostly_left_out:
        reason = f"{left_out:,} of {left_out + result.items:,} {_noun(result)} were left out, which is too many"
    elif loss.high <= max_loss:
        reason = f"it takes {MIN_EXAMPLES} distinct {_noun(result)} to meet a limit, and only {examples} count"
    else:
        reason = f"{stated}, which may be {'below' if is_floor else 'above'} {limit:g}"
    yield Finding(decision.verdict, reason, decision.needed and ceil(decision.needed * result.items / examples))


def _interval(difference: ClusteredDifference) -> Interval:
    assert difference.low is not None and difference.high is not None  # Only stored results lack them.
    return Interval(difference.mean, difference.low, difference.high)
