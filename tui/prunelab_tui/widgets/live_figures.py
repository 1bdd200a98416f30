"""The curves and tables of a run, from the events that it has sent so far."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from prunelab.labels import in_language, removed
from prunelab.report.jobs.probe import VERBS
from prunelab.report.outline import Curve, Series, Table
from prunelab.report.text import NOTHING, class_name
from prunelab.results.jobs import CellSummary
from prunelab.results.probe import Answered, PrunedAnswered
from prunelab.results.prune import PruneResult
from prunelab.results.study import FeatureSummary, ScorerSummary
from prunelab.runs.state import RunState
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.chart import bar

Points = dict[str, dict[float, float]]  # by name, then by the percentage removed
BAR_WIDTH = 16
SWEEP_HELP = "Each marker is one pruned model. Move the slider and press r to add another."


def step_curve(state: RunState) -> tuple[Curve | None, str]:
    """Of the work in hand, with its line of help."""
    if state.losses and (state.stage in ("Distilling", "Fine-tuning") or not (state.blocks or state.search)):
        losses = {float(step): loss for step, loss in state.losses.items()}
        return Curve("Loss", "step", [Series("", losses, False)]), "The training loss, which should fall."
    if state.blocks:
        errors = {float(block): error for block, error in state.blocks.items()}
        help = "How far each block's output is from the original's, as a share of its size. Lower is better."
        return Curve("Error", "block", [Series("", errors, False)]), help
    if not state.search:
        return None, ""
    plateau = {float(each["step"]): 100 * each["plateau"] for each in state.search if each["plateau"] is not None}
    best = {float(each["step"]): 100 * each["best"] for each in state.search}
    help = f"The best candidate so far for {state.search[-1]['label']}, on the examples that guide the search."
    return Curve("Accuracy in %", "step of the search", [Series("plateau", plateau, False), Series("best", best)]), help


def sweep_points(runs: Iterable[Watched]) -> Points:
    """Seeds are averaged, and a later run replaces an earlier one's point."""
    drawn: Points = {}
    for each in runs:
        samples: dict[tuple[str, float], list[float]] = {}
        for cell in each.state.cells.values():
            for name, sparsity, value in _points(cell):
                samples.setdefault((name, round(100 * sparsity, 1)), []).append(value)
        for (name, percentage), values in samples.items():
            drawn.setdefault(name, {})[percentage] = fmean(values)
    return drawn


def _points(cell: CellSummary | None) -> list[tuple[str, float, float]]:
    """Each with the name of its series, and its sparsity."""
    match cell:
        case ScorerSummary(role="plateau"):
            return [("plateau", cell.sparsity, 100 * cell.accuracy)]
        case FeatureSummary(optimizer="dbo"):
            return [(cell.feature, cell.sparsity, 100 * cell.accuracy)]
        case PrunedAnswered() if cell.sparsity is not None and cell.tallies:
            means = {verb: fmean(each[form] for each in cell.tallies.values()) for form, verb in VERBS.items()}
            return [(f"{cell.method} {verb}", cell.sparsity, 100 * mean) for verb, mean in means.items()]
        case PruneResult() if cell.pruned.accuracy is not None:
            return [(cell.method, cell.sparsity, 100 * cell.pruned.accuracy)]
        case PruneResult() if cell.pruned.perplexity is not None:
            return [(cell.method, cell.sparsity, cell.pruned.perplexity)]
    return []


def sweep_curve(watched: Watched, points: Points) -> Curve:
    measure = "Perplexity" if getattr(watched.spec, "perplexity", None) else "Accuracy in %"
    return Curve(measure, "% removed", [Series(*each) for each in points.items()])


def escapes_so_far(points: Points, history: Sequence[Watched]) -> Table | None:
    if not (plateau := points.get("plateau")):
        return None
    cells = (cell for each in history for cell in each.state.cells.values())
    kappas, grid = {cell.feature: cell.kappa for cell in cells if isinstance(cell, FeatureSummary)}, sorted(plateau)
    rows = [
        [class_name(name, kappas[name]), *(f"{own[at] - plateau[at]:+.1f}" if at in own else "…" for at in grid)]
        for name, own in points.items()
        if name != "plateau"
    ]
    return Table(
        "Accuracy that each feature class adds to the plateau, in points",
        ["", *(removed(at / 100) for at in grid)],
        [["plateau", *(f"{plateau[at]:.1f}%" for at in grid)], *rows],
    )


def answers_so_far(state: RunState) -> Table | None:
    tallies: dict[tuple[str, str], Mapping[str, Any]] = dict(state.tallies)
    for cell in state.cells.values():  # a reused cell sent no tallies of its own
        if isinstance(cell, Answered):
            tallies |= {(cell.label, language): each for language, each in cell.tallies.items()}

    def shown(share: float | None) -> str:
        return NOTHING if share is None else f"{bar(share, BAR_WIDTH)} {share:.0%}"

    rows = [
        [
            in_language(language, "original" if model == "dense" else model, " "),
            *(shown(each.get(form)) for form in VERBS),
        ]
        for (model, language), each in sorted(tallies.items(), key=lambda pair: (pair[0][1], pair[0][0] != "dense"))
    ]
    help = "Each model must say the answer in its own words, and then pick it from a list."
    return Table("Right so far", ["", *VERBS.values()], rows, help) if rows else None
