"""A probe's gate. It passes only what the data shows: each limit must hold over the whole 95% interval."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, inf

from prunelab.results.probe import DivergedModel, Gate, ProbedModel
from prunelab.specs.probing import GateSettings
from prunelab.stats import paired_upper_bound, wilson
from prunelab.verdicts.illusion import LEAST_PAIRED, is_near_chance, too_few_paired

MOST_ITEMS = 1_000_000  # past which more questions are no remedy
ROUNDING = 1e-12


@dataclass(frozen=True)
class Miss:
    reason: str
    # For what is not shown yet: how many items in all would show it, if they went like these. inf if none would.
    needed: float | None = None


def gate(results: Sequence[ProbedModel | DivergedModel], limits: GateSettings) -> Gate | None:
    if not limits.gates_questions and not limits.gates_prompts:
        return None
    judged = [(each, list(_misses(each, limits))) for each in results]
    failures = [_failure(each, misses) for each, misses in judged if misses]
    more = [count for _, count in failures if count is not None]
    asked = [each for each in results if limits.gates_questions and isinstance(each, ProbedModel)]
    return Gate(
        passed=not failures,
        failures=[text for text, _ in failures],
        lost=sum(each.lost or 0 for each in asked),
        paired=sum(each.paired for each in asked if each.lost is not None),
        more_needed=max(more) if more and len(more) == len(failures) else None,
    )


def _misses(result: ProbedModel | DivergedModel, limits: GateSettings) -> Iterator[Miss]:
    return _of_prompts(result, limits) if isinstance(result, DivergedModel) else _of_questions(result, limits)


def _failure(result: ProbedModel | DivergedModel, misses: Sequence[Miss]) -> tuple[str, int | None]:
    """Its text, and how many more items would settle it."""
    reasons, needs = "; ".join(each.reason for each in misses), [each.needed for each in misses if each.needed]
    asked = result if isinstance(result, ProbedModel) else None
    if len(needs) < len(misses) and not (asked and asked.finding == "inconclusive"):
        return f"{result.title}: {reasons}", None
    text, noun = f"{result.title}: inconclusive: {reasons}.", "questions" if asked else "prompts"
    if max(needs) < inf:
        more = int(max(needs)) - result.items
        return f"{text} About {more:,} more {noun} like these would settle it", more
    if asked and asked.finding == "inconclusive":
        least = max(1, LEAST_PAIRED - asked.paired)
        return f"{text} It takes at least {least} more questions, and easier ones, to settle it", None
    return f"{text} No number of {noun} would settle it, since the figure is at its limit", None


def _needed(items: int, holds: Callable[[float], bool]) -> float:
    """`holds` is asked of the same results, that many times over."""
    total = items + 1
    while total <= MOST_ITEMS:
        if holds(total / items):
            return total
        total = ceil(total * 1.02)
    return inf


def _of_questions(result: ProbedModel, limits: GateSettings) -> Iterator[Miss]:
    if not limits.gates_questions:
        return
    items, paired, chance = result.items, result.paired, result.chance
    if is_near_chance(result.dense, chance):
        needed = _needed(items, lambda times: wilson(result.dense.choice or 0, items * times)[0] > chance)
        yield Miss("the original picks no better than a guess", needed)
    if not paired:
        yield Miss("nothing could be measured, since the original both says and picks no answer", inf)
        return
    if paired < LEAST_PAIRED:
        yield Miss(too_few_paired(paired), ceil(items * LEAST_PAIRED / paired))
    if is_near_chance(result.pruned, chance):
        needed = _needed(items, lambda times: wilson(result.pruned.choice or 0, items * times)[0] > chance)
        may_rise = result.finding == "inconclusive" and needed < inf
        yield Miss("it picks no better than a guess", needed if may_rise else None)
    if limits.max_dissociation is not None:
        if (share := result.dissociation) is None:
            yield Miss("what it picks cannot be measured, since this server scores no options")
        else:
            yield from _at_most(
                "the share that is picked but no longer said",
                share,
                lambda n: wilson(share, paired * n)[1],
                limits.max_dissociation,
                items,
            )
    if limits.max_open_drop is not None:
        drop, flips = result.drops["open"], result.flips["open"]

        def upper(times: float) -> float:
            # Resampling respects shared passages, but shows no doubt where few answers change.
            by_flips = paired_upper_bound(flips.right_to_wrong * times, flips.wrong_to_right * times, items * times)
            return max(by_flips, drop.mean + ((drop.mean if drop.high is None else drop.high) - drop.mean) / times**0.5)

        yield from _at_most("the loss in answers that it says", drop.mean, upper, limits.max_open_drop, items)


def _at_most(name: str, value: float, upper: Callable[[float], float], limit: float, items: int) -> Iterator[Miss]:
    if value > limit + ROUNDING:
        yield Miss(f"{name} is {value:.3g}, above {limit:g}")
    elif upper(1) > limit + ROUNDING:
        reason = f"{name} is {value:.3g}, but may be as high as {upper(1):.3g}, and the limit is {limit:g}"
        yield Miss(reason, _needed(items, lambda times: upper(times) <= limit))


def _of_prompts(result: DivergedModel, limits: GateSettings) -> Iterator[Miss]:
    figures, items = result.divergence, result.items
    if limits.gates_prompts and items < 2:
        yield Miss("one prompt gives no interval", 2)
    if limits.max_kl is not None:
        if (kl := figures.kl) is not None:
            reach = figures.intervals.get("kl", (kl, kl))[1] - kl + (figures.kl_error or 0)
            yield from _at_most("the KL divergence", kl, lambda times: kl + reach / times**0.5, limits.max_kl, items)
        elif (figures.kl_at_least or 0) > limits.max_kl:
            yield Miss(f"the KL divergence is at least {figures.kl_at_least:.3g}, above {limits.max_kl:g}")
        else:
            yield Miss("the KL divergence cannot be measured for this model")
    if (least := limits.min_same_top) is not None:
        name = "the share of same top tokens"
        if (same := figures.same_top) is None:
            yield Miss(f"{name} cannot be measured for this model")
        elif same < least - ROUNDING:
            yield Miss(f"{name} is {same:.3f}, below {least:g}")
        elif (low := figures.intervals.get("same_top", (same, same))[0]) < least - ROUNDING:
            reason = f"{name} is {same:.3f}, but may be as low as {low:.3f}, and the limit is {least:g}"
            yield Miss(reason, _needed(items, lambda times: same - (same - low) / times**0.5 >= least))
