"""Panel 4: the run in view. Its main figures come first, and the curves take the room that is left."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.geometry import clamp

from prunelab.labels import in_language, removed
from prunelab.report.jobs.shrink import frontier_curve, gain_and_loss, steps_in
from prunelab.report.jobs.study import ESCAPES_TITLE
from prunelab.report.outline import CURVE_FORMATS, Curve, Table
from prunelab.report.terminal import ACCENT, bar, error_text, plain, rich_grid, rich_notes, rich_opening
from prunelab.report.terms import explained
from prunelab.report.text import MISSING, feature_label, megabytes, plural
from prunelab.results.jobs import CellSummary
from prunelab.results.probe import AnswerTallies, PrunedTallies
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import BlockShares, Candidate
from prunelab.results.study import FeatureSummary, ScorerSummary
from prunelab.runs.events import RunState, time_left
from prunelab.specs.jobs import ShrinkSpec
from prunelab_tui.lists import Scroll
from prunelab_tui.watched import Watched, Watching
from prunelab_tui.widgets.lines import Chart, Lines

WELCOME = """Nothing is running.

  r   run what the bench is set to
  p   load a preset; the demos need no data of yours
  ?   all the keys

Then move the slider or change a setting, and press r again:
the new result joins the earlier ones."""
STATUS_HELP = {
    "stopped": "It can go on from here: u resumes it.",
    "interrupted": "Its worker died. u resumes it.",
    "queued": "Its worker is starting, or the device is busy.",
}
SWEEP_HELP = "Each marker is one pruned model. Move the slider and press r to add another."
FRONTIER_HELP = "Each marker is a candidate that the search tried. ← and → go from one to the next, and x exports it."
# The figures change with nearly every event, and a key must wait for each repaint. Only a run's first ones are urgent.
FIRST_SECONDS, FIGURES_SECONDS = 3, 1.5
Points = dict[str, dict[float, float]]  # by name, then by the percentage removed
LEVELS = "▁▂▃▄▅▆▇█"
LABEL_WIDTH, MAP_WIDTH = 11, 48


def status_line(watched: Watched, watching: Watching) -> Text:
    state = watched.state
    waiting = sum(other.state.status == "queued" and other is not watched for other in watching.runs.values())
    queue = f", {waiting} queued" if waiting else ""
    line = plain(f"{watched.spec.kind} {state.status}{queue}  ", "bold")
    if state.status == "running":
        within = state.done / state.total if state.total else 0
        share = (state.finished_cells + within % 1) / state.planned if state.planned > 2 else within
        steps = f" {state.done}/{state.total}" if state.total else "…"
        left = "" if state.seconds_left is None else f"{time_left(state.seconds_left)}  "
        line += Text(bar(share), ACCENT) + plain(f"  {left}{state.stage or 'Starting'}{steps}")
    else:
        line += plain(STATUS_HELP.get(state.status, ""))
    return Text.assemble(line, no_wrap=True, overflow="ellipsis")


class LivePanel(Vertical, can_focus=True):
    BORDER_TITLE = "4 Live"
    BINDINGS = [
        Binding("left", "walk(-1)", "The next larger candidate", show=False),
        Binding("right", "walk(1)", "The next smaller candidate", show=False),
        Binding("x", "app.export_candidate", "Export this one"),
    ]
    help = ""
    _watched: Watched | None = None
    _followed_at = _drawn_at = 0.0

    def compose(self) -> ComposeResult:
        yield Lines(id="progress")
        with Scroll(id="figures-panel", can_focus=False):
            yield Lines(id="figures")
        with Horizontal(id="charts"):
            yield Chart(id="step-chart")
            yield Chart(id="sweep-chart")

    def on_mount(self) -> None:
        self.query_one("#figures", Lines).show(Text(WELCOME))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "walk" or bool(self._watched and self._watched.candidates)

    def action_walk(self, by: int) -> None:
        if (watched := self._watched) and watched.candidate:
            index = watched.candidates.index(watched.candidate) + by
            watched.walked_to = watched.candidates[clamp(index, 0, len(watched.candidates) - 1)].steps
            self._show_frontier(watched)

    def show(self, watched: Watched, watching: Watching) -> bool:
        """Draw the run's progress, and return whether its figures are up to date too."""
        if watched is not self._watched:
            self._watched, self._followed_at = watched, time.monotonic()
            self.border_title = plain(f"4 Live: {Path(watched.spec.model).name}")
            self.border_subtitle = plain(watched.run.name or watched.run.id)
        self.query_one("#progress", Lines).show(status_line(watched, watching))
        now, is_running = time.monotonic(), watched.state.status == "running"
        if is_running and self._followed_at + FIRST_SECONDS < now < self._drawn_at + FIGURES_SECONDS:
            return False
        self._drawn_at = now
        self._show_all(watched, watching.history(watched))
        return True

    def _show_all(self, watched: Watched, history: Sequence[Watched]) -> None:
        steps, sweep = self.query_one("#step-chart", Chart), self.query_one("#sweep-chart", Chart)
        if isinstance(watched.spec, ShrinkSpec):
            steps.draw(None)
            return self._show_frontier(watched)
        points = _sweep_points(history)
        steps.draw(*_step_curve(watched.state))
        measure = "Perplexity" if getattr(watched.spec, "perplexity", None) else "Accuracy in %"
        sweep.draw(Curve(measure, points), SWEEP_HELP)
        # A study's own table would lack the results of the runs before it.
        table = _escapes_so_far(points, history)
        table = table or (watched.outline.table if watched.outline else _answers_so_far(watched.state))
        self._show_figures(watched, table, [plain(table.title, "bold"), rich_grid(table)] if table else [])
        help = explained([table])[0].help if table and table.rows else ""
        self.help = f"{watched.next_words} {help}".strip()

    def _show_frontier(self, watched: Watched) -> None:
        assert isinstance(watched.spec, ShrinkSpec)
        candidates, marked = watched.candidates, watched.candidate
        curve = frontier_curve(candidates, marked, by_bytes=watched.spec.counts_bytes, name="this one")
        self.query_one("#sweep-chart", Chart).draw(curve, FRONTIER_HELP)
        self._show_figures(watched, (candidates, marked), _candidate_lines(candidates, marked) if marked else [])
        self.help = f"{watched.next_words} {FRONTIER_HELP if marked else ''}".strip()

    def _show_figures(self, watched: Watched, source: object, parts: list[RenderableType]) -> None:
        """Show the parts with the run's headline and notes, unless these and the parts' `source` are unchanged."""
        state, outline = watched.state, watched.outline
        if outline:
            parts = [rich_opening(outline), *parts]
            if outline.notes:
                parts.append(plain(f"The Results tab (v) has {plural(len(outline.notes), 'note')}.", "italic"))
        else:
            parts = [*([error_text(state.error)] if state.error else []), *parts, rich_notes(state.notes)]
        source = watched.run, source, state.status, outline, len(state.notes)
        self.query_one("#figures", Lines).show_if_new(source, Group(*parts))


def _step_curve(state: RunState) -> tuple[Curve | None, str]:
    """Return the curve of the current training, pass over the blocks or search, with its line of help."""
    if state.losses and (state.stage in ("Distilling", "Fine-tuning") or not (state.blocks or state.search)):
        return Curve("Loss", {"": dict(state.losses)}, "step", unmarked=[""]), "The training loss, which should fall."
    if state.blocks:
        help = "How far each block's output is from the original's, as a share of its size. Lower is better."
        return Curve("Error", {"": dict(state.blocks)}, "block", unmarked=[""]), help
    if not state.search:
        return None, ""
    plateau = {event["step"]: 100 * event["plateau"] for event in state.search if event["plateau"] is not None}
    best = {event["step"]: 100 * event["best"] for event in state.search}
    help = f"The best candidate so far for {state.search[-1]['label']}, on the examples that guide the search."
    return Curve("Accuracy in %", {"plateau": plateau, "best": best}, "step of the search", ["plateau"]), help


def _sweep_points(runs: Iterable[Watched]) -> Points:
    """Return each series' values. Seeds are averaged, and a later run replaces an earlier one's value."""
    drawn: Points = {}
    for watched in runs:
        samples: dict[tuple[str, float], list[float]] = {}
        for cell in watched.state.cells.values():
            for name, sparsity, value in _cell_points(cell):
                samples.setdefault((name, round(100 * sparsity, 1)), []).append(value)
        for (name, percentage), values in samples.items():
            drawn.setdefault(name, {})[percentage] = fmean(values)
    return drawn


def _cell_points(cell: CellSummary | None) -> list[tuple[str, float, float]]:
    """Return a cell's values, each after the name of its series and its sparsity."""
    match cell:
        case ScorerSummary(role="plateau"):
            return [("plateau", cell.sparsity, 100 * cell.accuracy)]
        case FeatureSummary(optimizer="dbo"):
            return [(cell.feature, cell.sparsity, 100 * cell.accuracy)]
        case PrunedTallies() if cell.sparsity is not None and cell.tallies:
            return [
                (f"{cell.method} {name}", cell.sparsity, 100 * fmean(tally[form] for tally in cell.tallies.values()))
                for form, name in CURVE_FORMATS.items()
            ]
        case PruneResult() if cell.pruned.accuracy is not None:
            return [(cell.method, cell.sparsity, 100 * cell.pruned.accuracy)]
        case PruneResult() if cell.pruned.perplexity is not None:
            return [(cell.method, cell.sparsity, cell.pruned.perplexity)]
    return []


def _escapes_so_far(points: Points, history: Sequence[Watched]) -> Table | None:
    if not (plateau := points.get("plateau")):
        return None
    cells = (cell for watched in history for cell in watched.state.cells.values())
    kappas = {cell.feature: cell.kappa for cell in cells if isinstance(cell, FeatureSummary)}
    xs = sorted(plateau)
    rows = [["plateau", *(f"{plateau[x]:.1f}%" for x in xs)]]
    rows += [
        [feature_label(name, kappas[name]), *(f"{values[x] - plateau[x]:+.1f}" if x in values else "…" for x in xs)]
        for name, values in points.items()
        if name != "plateau"
    ]
    return Table(ESCAPES_TITLE, ["", *(removed(x / 100) for x in xs)], rows)


def _answers_so_far(state: RunState) -> Table | None:
    tallies: dict[tuple[str, str], Mapping[str, Any]] = dict(state.tallies)
    for cell in state.cells.values():  # A reused cell sent no tallies of its own.
        if isinstance(cell, AnswerTallies):
            tallies |= {(cell.label, language): tally for language, tally in cell.tallies.items()}
    rows = []
    for model, language in sorted(tallies, key=lambda key: (key[1], key[0] != "dense")):
        shares = [tallies[model, language].get(form) for form in CURVE_FORMATS]
        bars = [MISSING if share is None else f"{bar(share)} {share:.0%}" for share in shares]
        rows.append([in_language(language, "original" if model == "dense" else model, " "), *bars])
    help = "Each model must generate the answer in its own words, and then choose it from a list."
    return Table("Right so far", ["", *CURVE_FORMATS.values()], rows, help) if rows else None


def _candidate_lines(candidates: Sequence[Candidate], candidate: Candidate) -> list[RenderableType]:
    """Return lines on one candidate of a shrink, with a map that has a column for each block."""
    state = "a quick estimate" if candidate.is_draft else "finished"
    blocks = candidate.blocks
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


def _mark(block: BlockShares | None, part: str) -> str:
    """Return a bar for how much a block has left of a part. A full one has lost nothing."""
    if block is None:
        return "·"
    bits = block.bits / 16 if block.bits < 16 else None
    share = bits if part == "bits of 16" else getattr(block, part)
    return " " if share is None else LEVELS[min(7, int(8 * share))]
