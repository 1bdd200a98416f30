"""A shrink in words and tables."""

from collections.abc import Sequence

from prunelab.report.table import Table
from prunelab.report.text import NOTHING, amount, number, parameter_count
from prunelab.results.base import Difference
from prunelab.results.shrink import BlockLeft, Point, ShrinkResult

RUNTIMES = {"gguf": "llama.cpp", "onnx": "onnxruntime", "safetensors": "torch"}


def megabytes(count: float) -> str:
    """In the units of --size."""
    size, unit = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / size:.{2 if count / size < 10 else 1}f} {unit}"


def lost(drop: Difference) -> str:
    return "{:.1f} [{:.1f}, {:.1f}]".format(*(round(100 * each, 1) + 0 for each in (drop.mean, drop.low, drop.high)))


def gain_and_loss(speedup: float | None, bytes_share: float, drop: Difference) -> str:
    """Such as "2.1× as fast, 58% smaller, 0.8 points lost [0.1, 1.5]"."""
    mean, _, interval = lost(drop).partition(" ")
    size = f"{1 - bytes_share:.0%} smaller" if bytes_share < 1.005 else f"{bytes_share - 1:.0%} larger"
    return ", ".join(
        [*([f"{speedup:.1f}× as fast"] if speedup else []), size.removeprefix("-"), f"{mean} points lost {interval}"]
    )


def headline(result: ShrinkResult) -> str:
    return gain_and_loss(result.speedup, result.pruned.bytes / result.dense.bytes, result.drop) + "."


def _budget(result: ShrinkResult) -> list[str]:
    if not result.budget:
        return []
    return [f"The budget, {result.budget}, is {'met.' if result.met else f'missed. {result.reason}'}"]


def _quality(result: ShrinkResult) -> str:
    percent = "%" * (result.measure.startswith(("accuracy", "open", "same", "word")))
    dense, pruned = (
        f"{100 * each:.1f}%" if percent else number(each) for each in (result.dense_quality, result.quality)
    )
    figures = pruned if "original" in result.measure else f"{dense} before, {pruned} now"
    return f"On {result.test_size:,} {result.examples} that the search never saw, {result.measure}: {figures}."


def shrink_sentences(result: ShrinkResult) -> list[str]:
    warnings = [f"Warning: {each}" for each in result.warnings]
    return [headline(result), *warnings, *_budget(result), _quality(result)]


def how_to_load(result: ShrinkResult) -> list[str]:
    return [f"Saved in {result.out}. {result.export.loading}"] if result.export else []


def card_summary(result: ShrinkResult) -> str:
    timed = (
        [f"The speed was measured in {RUNTIMES[result.format]}, on the machine that made it."] if result.speedup else []
    )
    return " ".join([*shrink_sentences(result), *timed, *result.summaries, *result.notes])


def steps_in(point: Point) -> str:
    def name(step: dict[str, object]) -> str:
        if step["step"] != "quantise":
            return str(step["step"])
        return str(step.get("type") or (f"{step['bits']} bits" if "bits" in step else "mixed bits"))

    return ", ".join(map(name, point.steps)) or "none"


def frontier_rows(points: Sequence[Point], chosen: int | None) -> list[list[str]]:
    return [
        [
            f"{place}{' chosen' * (place == chosen)}",
            megabytes(point.bytes),
            f"{point.flops_share:.0%}",
            f"{point.speedup:.1f}×" if point.speedup else NOTHING,
            lost(point.drop),
            steps_in(point),
        ]
        for place, point in enumerate(points, 1)
    ]


def frontier_table(result: ShrinkResult) -> Table:
    title = f"The frontier, on {result.proxy_size:,} other {result.examples}"
    title += ". All but the chosen point are quick drafts, which usually improve on export" * (len(result.frontier) > 1)
    return Table(
        title,
        ["point", "size", "FLOPs", "speed", "points lost", "steps"],
        frontier_rows(result.frontier, result.chosen),
    )


def _block_row(place: int, block: BlockLeft | None) -> list[str]:
    if block is None:
        return [str(place), "removed", "", "", ""]
    shares = (NOTHING if each is None else f"{each:.0%}" for each in (block.channels, block.attention, block.tokens))
    return [str(place), *shares, f"{block.bits:.3g}"]


def shrink_tables(result: ShrinkResult) -> list[Table]:
    dense, pruned = result.dense, result.pruned
    classes = [[each.name, str(each.count), f"{each.dense:.0%}", f"{each.pruned:.0%}"] for each in result.classes]
    has_gold = any(each.gold for each in result.harmed)
    harmed = [[each.example, *[each.gold or ""] * has_gold, each.dense, each.pruned] for each in result.harmed]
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
        figures.append(["KL divergence from the original (0 is the same)", "0", f"{pruned.kl:.3g}"])
    if dense.looping is not None and pruned.looping is not None:
        figures.append(["replies stuck in a loop", f"{dense.looping:.0%}", f"{pruned.looping:.0%}"])
    blocks = [_block_row(*each) for each in enumerate(result.frontier[result.chosen - 1].blocks)]
    return [
        frontier_table(result),
        Table(
            "The classes that suffered most",
            ["class", result.examples, "right before", "right now"],
            classes,
            is_detail=True,
        ),
        Table(
            f"The {result.examples} that suffered most",
            [result.examples[:-1], *["gold"] * has_gold, "before", "now"],
            harmed,
            is_detail=True,
            has_prose=result.examples == "prompts",
            pictures=[each.thumbnail for each in result.harmed if each.thumbnail],
        ),
        Table("How to load it", [""], [[each] for each in how_to_load(result)], is_detail=True),
        Table("Before and after", ["", "before", "now"], figures, is_detail=True),
        Table("What was done", [""], [[each] for each in result.summaries], is_detail=True),
        Table("What each block has left", ["block", "channels", "attention", "tokens", "bits"], blocks, is_detail=True),
    ]
