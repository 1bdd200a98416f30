"""A shrink in words and tables."""

from collections.abc import Sequence

from prunelab.report.jobs.prune import NOISY_TIMING, general_sentence, is_noisy, where_saved
from prunelab.report.outline import Curve, Outline, Series, Table, prose_table
from prunelab.report.text import (
    NOTHING,
    amount,
    change,
    gains,
    lost,
    megabytes,
    number,
    parameter_count,
    without_interval,
)
from prunelab.results.base import Difference
from prunelab.results.shrink import BlockLeft, Point, ShrinkResult

RUNTIMES = {"gguf": "llama.cpp", "onnx": "onnxruntime", "safetensors": "torch"}


def shrink_outline(result: ShrinkResult) -> Outline:
    timing_is_noisy = bool(result.speeds) and is_noisy(result.speeds[-1])
    speedup = None if timing_is_noisy else result.speedup
    headline = gain_and_loss(speedup, result.pruned.bytes / result.dense.bytes, result.drop)
    sentences = [_quality(result)]
    if result.met and result.budget:
        sentences[0] += f" {budget_sentence(result)}"
    if result.general:
        sentences.append(general_sentence(result.general))
    if timing_is_noisy:
        sentences.append(NOISY_TIMING)
    blocks = [_block_row(*each) for each in enumerate(result.frontier[result.chosen - 1].blocks)]
    first, *others = [*[_frontier_table(result)] * (len(result.frontier) > 1), _before_and_after(result)]
    return Outline(
        f"{headline}{_divergences(result)}.",
        first,
        brief=without_interval(headline),
        warnings=result.warnings if result.met else [budget_sentence(result), *result.warnings],
        sentences=[*sentences, *where_saved(result.out, result.export)],
        details=[
            *others,
            prose_table("What was done", result.summaries),
            Table("What each block has left", ["block", "channels", "attention", "tokens", "bits"], blocks),
        ],
    )


def budget_sentence(result: ShrinkResult) -> str:
    budget = f"The budget, {result.budget}," if result.budget else "The check"
    return f"{budget} is met." if result.met else f"{budget} is {result.verdict}. {result.reason}"


def _divergences(result: ShrinkResult) -> str:
    """A language model can keep its score on the user's data and lose much else, so its headline has the KL too."""
    if result.general is None or result.pruned.kl is None:
        return ""
    return f", KL divergence {result.pruned.kl:.3g} on your data and {result.general.kl:.3g} on general text"


def gain_and_loss(speedup: float | None, bytes_share: float, drop: Difference) -> str:
    """Such as "2.1× as fast, 58% smaller, 0.8 points lost [0.1, 1.5]"."""
    return f"{gains(speedup, bytes_share)}, {lost(drop)}"


def _quality(result: ShrinkResult) -> str:
    percent = "%" * (result.measure.startswith(("accuracy", "open", "same", "word", "character")))
    dense, pruned = (
        f"{100 * each:.1f}%" if percent else number(each) for each in (result.dense_quality, result.quality)
    )
    figures = pruned if "original" in result.measure else f"{dense} before, {pruned} now"
    return f"On {result.test_size:,} {result.examples} that the search never saw, {result.measure}: {figures}."


def card_summary(result: ShrinkResult) -> str:
    outline = shrink_outline(result.model_copy(update={"export": None}))  # a card gives away no path
    timed = f"The speed was measured in {RUNTIMES.get(result.format)}, on the machine that made it."
    warnings = [f"Warning: {each}" for each in outline.warnings]
    lead = [*warnings, outline.headline, *outline.sentences, *[timed] * bool(result.speedup)]
    return " ".join([*lead, *result.summaries, *result.notes])


def steps_in(point: Point) -> str:
    def name(step: dict[str, object]) -> str:
        if step["step"] != "quantise":
            return str(step["step"])
        return str(step.get("type") or (f"{step['bits']} bits" if "bits" in step else "mixed bits"))

    return ", ".join(map(name, point.steps)) or "none"


def _frontier_table(result: ShrinkResult) -> Table:
    rows = [
        [
            f"{place}{' chosen' * (place == result.chosen)}",
            megabytes(point.bytes),
            f"{point.speedup:.1f}×" if point.speedup else f"{point.flops_share:.0%} FLOPs",
            change(point.drop),
            steps_in(point),
        ]
        for place, point in enumerate(result.frontier, 1)
    ]
    title = f"What else the search tried, on {result.proxy_size:,} other {result.examples}"
    how = "All but the chosen one are quick drafts, which usually improve on export."
    if not result.budget.endswith("FLOPs"):
        return Table(title, ["", "size", "speed", "change, points", "steps"], rows, how)
    rows = [[*row[:2], f"{each.flops_share:.0%}", *row[2:]] for row, each in zip(rows, result.frontier, strict=True)]
    return Table(title, ["", "size", "FLOPs", "speed", "change, points", "steps"], rows, how)


def frontier_curve(points: Sequence[Point], chosen: Point | None, *, by_bytes: bool, name: str = "chosen") -> Curve:
    def placed(own: Sequence[Point]) -> dict[float, float]:
        shares = (each.bytes_share if by_bytes else each.flops_share for each in own)
        return {round(100 - 100 * share): -100 * each.drop.mean for share, each in zip(shares, own, strict=True)}

    series = [Series(name, placed([chosen] if chosen else [])), Series("", placed(points))]
    return Curve("Change in points", f"% of the {'size' if by_bytes else 'FLOPs'} saved", series)


def _block_row(place: int, block: BlockLeft | None) -> list[str]:
    if block is None:
        return [str(place), "removed", "", "", ""]
    shares = (NOTHING if each is None else f"{each:.0%}" for each in (block.channels, block.attention, block.tokens))
    return [str(place), *shares, f"{block.bits:.3g}"]


def _before_and_after(result: ShrinkResult) -> Table:
    dense, pruned = result.dense, result.pruned
    figures = [
        ["size", megabytes(dense.bytes), megabytes(pruned.bytes)],
        ["parameters", parameter_count(dense.parameters), parameter_count(pruned.parameters)],
        ["FLOPs an example or token", amount(dense.flops), amount(pruned.flops)],
        *(
            [f"{each.of} a second in {RUNTIMES[result.format]}", amount(each.dense), amount(each.pruned)]
            for each in result.speeds
        ),
    ]
    if pruned.kl is not None:
        figures.append(["KL divergence", "0", f"{pruned.kl:.3g}"])
    if dense.looping is not None and pruned.looping is not None:
        figures.append(["replies stuck in a loop", f"{dense.looping:.0%}", f"{pruned.looping:.0%}"])
    return Table("Before and after", ["", "original", "now"], figures)
