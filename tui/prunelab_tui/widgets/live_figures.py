"""The curves and tables of a run, from the events that it has sent so far."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from prunelab.labels import in_language, removed
from prunelab.report.jobs.shrink import gain_and_loss, steps_in
from prunelab.report.jobs.study import ESCAPES_TITLE
from prunelab.report.outline import CURVE_FORMATS, Curve, Series, Table
from prunelab.report.terminal import ACCENT, bar, plain
from prunelab.report.text import MISSING, feature_label, megabytes
from prunelab.results.jobs import CellSummary
from prunelab.results.probe import Answered, PrunedAnswered
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import BlockLeft, Point
from prunelab.results.study import FeatureSummary, ScorerSummary
from prunelab.runs.state import RunState
from prunelab_tui.watched import Watched

Points = dict[str, dict[float, float]]  # by name, then by the percentage removed
LEVELS = "▁▂▃▄▅▆▇█"
LABEL_WIDTH, MAP_WIDTH = 11, 48


def step_curve(state: RunState) -> tuple[Curve | None, str]:
    """Return the curve of the current training, pass over the blocks or search, with its line of help."""
    if state.losses and (state.stage in ("Distilling", "Fine-tuning") or not (state.blocks or state.search)):
        losses = {float(step): loss for step, loss in state.losses.items()}
        return Curve("Loss", "step", [Series("", losses, False)]), "The training loss, which should fall."
    if state.blocks:
        errors = {float(block): error for block, error in state.blocks.items()}
        help = "How far each block's output is from the original's, as a share of its size. Lower is better."
        return Curve("Error", "block", [Series("", errors, False)]), help
    if not state.search:
        return None, ""
    plateau = {float(event["step"]): 100 * event["plateau"] for event in state.search if event["plateau"] is not None}
    best = {float(event["step"]): 100 * event["best"] for event in state.search}
    help = f"The best candidate so far for {state.search[-1]['label']}, on the examples that guide the search."
    return Curve("Accuracy in %", "step of the search", [Series("plateau", plateau, False), Series("best", best)]), help


def sweep_points(runs: Iterable[Watched]) -> Points:
    """Return each series' values. Seeds are averaged, and a later run replaces an earlier one's value."""
    drawn: Points = {}
    for watched in runs:
        samples: dict[tuple[str, float], list[float]] = {}
        for cell in watched.state.cells.values():
            for name, sparsity, value in _points(cell):
                samples.setdefault((name, round(100 * sparsity, 1)), []).append(value)
        for (name, percentage), values in samples.items():
            drawn.setdefault(name, {})[percentage] = fmean(values)
    return drawn


def _points(cell: CellSummary | None) -> list[tuple[str, float, float]]:
    """Return a cell's values, each after the name of its series and its sparsity."""
    match cell:
        case ScorerSummary(role="plateau"):
            return [("plateau", cell.sparsity, 100 * cell.accuracy)]
        case FeatureSummary(optimizer="dbo"):
            return [(cell.feature, cell.sparsity, 100 * cell.accuracy)]
        case PrunedAnswered() if cell.sparsity is not None and cell.tallies:
            return [
                (f"{cell.method} {name}", cell.sparsity, 100 * fmean(tally[form] for tally in cell.tallies.values()))
                for form, name in CURVE_FORMATS.items()
            ]
        case PruneResult() if cell.pruned.accuracy is not None:
            return [(cell.method, cell.sparsity, 100 * cell.pruned.accuracy)]
        case PruneResult() if cell.pruned.perplexity is not None:
            return [(cell.method, cell.sparsity, cell.pruned.perplexity)]
    return []


def escapes_so_far(points: Points, history: Sequence[Watched]) -> Table | None:
    if not (plateau := points.get("plateau")):
        return None
    cells = (cell for watched in history for cell in watched.state.cells.values())
    kappas, grid = {cell.feature: cell.kappa for cell in cells if isinstance(cell, FeatureSummary)}, sorted(plateau)
    rows = [["plateau", *(f"{plateau[x]:.1f}%" for x in grid)]]
    rows += [
        [feature_label(name, kappas[name]), *(f"{values[x] - plateau[x]:+.1f}" if x in values else "…" for x in grid)]
        for name, values in points.items()
        if name != "plateau"
    ]
    return Table(ESCAPES_TITLE, ["", *(removed(x / 100) for x in grid)], rows)


def answers_so_far(state: RunState) -> Table | None:
    tallies: dict[tuple[str, str], Mapping[str, Any]] = dict(state.tallies)
    for cell in state.cells.values():  # A reused cell sent no tallies of its own.
        if isinstance(cell, Answered):
            tallies |= {(cell.label, language): tally for language, tally in cell.tallies.items()}
    rows = []
    for model, language in sorted(tallies, key=lambda key: (key[1], key[0] != "dense")):
        shares = [tallies[model, language].get(form) for form in CURVE_FORMATS]
        bars = [MISSING if share is None else f"{bar(share)} {share:.0%}" for share in shares]
        rows.append([in_language(language, "original" if model == "dense" else model, " "), *bars])
    help = "Each model must generate the answer in its own words, and then choose it from a list."
    return Table("Right so far", ["", *CURVE_FORMATS.values()], rows, help) if rows else None


def described(candidates: Sequence[Point], candidate: Point) -> list[RenderableType]:
    """Return lines on one candidate of a shrink, with a map that has a column for each block."""
    state, blocks = "a quick estimate" if candidate.is_draft else "finished", candidate.blocks
    lines: list[RenderableType] = [
        plain(f"‹ {candidates.index(candidate) + 1} of {len(candidates)} › {state}: {steps_in(candidate)}", "bold"),
        plain(f"{megabytes(candidate.bytes)}, {gain_and_loss(candidate)} in the search"),
        plain("What each block has left, from the first to the last (· is gone):", "dim"),
    ]
    width = min(3, max(1, MAP_WIDTH // max(1, len(blocks))))
    for name in ("channels", "attention", "tokens", "bits of 16"):
        marks = [_mark(block, name) for block in blocks]
        if set(marks) & set(LEVELS):
            columns = "".join((mark * max(1, width - 1)).ljust(width) for mark in marks)
            lines.append(plain(name.ljust(LABEL_WIDTH), "dim") + Text(columns, ACCENT))
    return lines


def _mark(block: BlockLeft | None, part: str) -> str:
    """Return a bar for how much a block has left of a part. A full one has lost nothing."""
    if block is None:
        return "·"
    if part == "bits of 16":
        share = block.bits / 16 if block.bits < 16 else None
    else:
        share = getattr(block, part)
    return " " if share is None else LEVELS[min(7, int(8 * share))]
