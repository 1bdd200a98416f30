"""A shrink in words and tables."""

from collections.abc import Sequence

from prunelab.formats import FORMATS
from prunelab.report import text
from prunelab.report.jobs import prune
from prunelab.report.outline import Curve, Outline, Table, prose_table
from prunelab.report.text import megabytes, number, percent
from prunelab.results.shrink import BlockShares, Candidate, ShrinkResult

MEASURES_IN_PERCENT = ("accuracy", "open", "same", "word", "character")  # by how their names begin


def shrink_outline(result: ShrinkResult) -> Outline:
    timing_is_noisy = bool(result.speeds) and prune.is_noisy(result.speeds[-1])
    gain = text.speed_and_size(None if timing_is_noisy else result.speedup, result.pruned.bytes / result.dense.bytes)
    headline = f"{gain}, {text.loss_in_words(result.drop)}"
    sentences = [_quality(result)]
    if result.met and result.budget:
        sentences[0] += f" {_budget_sentence(result)}"
    if result.general:
        sentences.append(prune.general_sentence(result.general))
        if result.pruned.kl is not None:  # A language model can keep its score on the user's data and lose much else.
            headline += f", KL divergence {result.pruned.kl:.3g} on your data"
            headline += f" and {result.general.kl:.3g} on general text"
    if timing_is_noisy:
        sentences.append(prune.NOISY_TIMING)
    blocks = [_block_row(index, block) for index, block in enumerate(result.chosen_candidate.blocks)]
    tables = [
        *([_frontier_table(result)] if len(result.frontier) > 1 else []),
        _before_and_after(result),
        prose_table("What was done", result.summaries),
        Table("What each block has left", ["block", "channels", "attention", "tokens", "bits"], blocks),
    ]
    return Outline(
        f"{headline}.",
        tables[0],
        brief=text.without_interval(headline),
        warnings=result.warnings if result.met else [_budget_sentence(result), *result.warnings],
        sentences=[*sentences, *prune.where_saved(result)],
        details=tables[1:],
    )


def _budget_sentence(result: ShrinkResult) -> str:
    budget = f"The budget, {result.budget}," if result.budget else "The check"
    return f"{budget} is met." if result.met else f"{budget} is {result.verdict}. {result.reason}"


def gain_and_loss(candidate: Candidate) -> str:
    """Return words such as "2.1× as fast, 58% smaller, 0.8 points lost [0.1, 1.5]"."""
    return f"{text.speed_and_size(candidate.speedup, candidate.bytes_share)}, {text.loss_in_words(candidate.drop)}"


def _quality(result: ShrinkResult) -> str:
    show = percent if result.measure.startswith(MEASURES_IN_PERCENT) else number
    before, now = show(result.dense_quality), show(result.quality)
    figures = now if "original" in result.measure else f"{before} before, {now} now"
    return f"On {result.test_size:,} {result.examples} that the search never saw, {result.measure}: {figures}."


def card_summary(result: ShrinkResult) -> str:
    sentences = shrink_outline(result.model_copy(update={"export": None})).opening  # A card gives away no path.
    if result.speedup:
        sentences.append(f"The speed was measured in {FORMATS[result.format].runtime}, on the machine that made it.")
    return " ".join([*sentences, *result.summaries, *result.notes])


def steps_in(candidate: Candidate) -> str:
    def name(step: dict[str, object]) -> str:
        if step["step"] != "quantise":
            return str(step["step"])
        return str(step.get("type") or f"{step.get('bits', 'mixed')} bits")

    return ", ".join(map(name, candidate.steps)) or "none"


def _frontier_table(result: ShrinkResult) -> Table:
    columns = {"": result.candidate_labels, "size": [megabytes(row.bytes) for row in result.frontier]}
    if result.budget.endswith("FLOPs"):
        columns["FLOPs"] = [percent(row.flops_share, 0) for row in result.frontier]
    columns |= {
        "speed": [f"{row.speedup:.1f}×" if row.speedup else f"{row.flops_share:.0%} FLOPs" for row in result.frontier],
        "change, points": [text.signed_change(row.drop) for row in result.frontier],
        "steps": [steps_in(row) for row in result.frontier],
    }
    title = f"What else the search tried, on {result.proxy_size:,} other {result.examples}"
    help = "All candidates but the chosen one are quick estimates, which usually improve on export."
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)), help)


def frontier_curve(
    frontier: Sequence[Candidate], marked: Candidate | None, *, by_bytes: bool, name: str = "chosen"
) -> Curve:
    def position(candidate: Candidate) -> tuple[float, float]:
        share = candidate.bytes_share if by_bytes else candidate.flops_share
        return round(100 - 100 * share), -100 * candidate.drop.mean

    series = {name: dict([position(marked)] if marked else []), "": dict(map(position, frontier))}
    return Curve("Change in points", series, f"% of the {'size' if by_bytes else 'FLOPs'} saved")


def _block_row(index: int, block: BlockShares | None) -> list[str]:
    if block is None:
        return [str(index), "removed", "", "", ""]
    shares = (percent(share, 0) for share in (block.channels, block.attention, block.tokens))
    return [str(index), *shares, f"{block.bits:.3g}"]


def _before_and_after(result: ShrinkResult) -> Table:
    original, pruned = result.dense, result.pruned
    rows = [prune.metric_row(result, key, prune.METRICS[key]) for key in ("bytes", "parameters", "flops")]
    rows += prune.speed_rows(result.speeds, FORMATS[result.format].runtime)
    if pruned.kl is not None:
        rows.append(["KL divergence", "0", f"{pruned.kl:.3g}"])
    if original.looping is not None and pruned.looping is not None:
        rows.append(["replies stuck in a loop", f"{original.looping:.0%}", f"{pruned.looping:.0%}"])
    return Table("Before and after", ["", "original", "now"], rows)
