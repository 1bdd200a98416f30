"""The Results tab: the verdict in words, a plot, and the tables of the run in view."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from statistics import fmean

from rich.console import Group
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from prunelab.labels import in_language
from prunelab.report.table import Table
from prunelab.report.tables import sentences_of, tables_of
from prunelab.report.terminal import plain, rich_page
from prunelab.results.base import Rate
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbedModel, ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.studies import units_of
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.chart import Chart, Series, bar
from prunelab_tui.widgets.frontier import curve

BAR_WIDTH = 20
NO_RESULT = "No result yet. Press r to run the bench, or l to pick an earlier run."


class ResultsTab(VerticalScroll):
    def __init__(self) -> None:
        super().__init__(id="results")
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield Static(NO_RESULT, id="verdict", classes="panel")
        yield Chart(id="accuracy-chart")
        yield Static(id="tables")

    async def show(self, watched: Watched | None) -> None:
        if (now := watched and (watched.run, watched.state.status)) == self._shown and now:
            return
        self._shown = now
        verdict, chart = self.query_one("#verdict", Static), self.query_one(Chart)
        result = watched.run.typed_result() if watched and watched.state.status == "done" else None
        verdict.border_title = plain(f"Verdict of {watched.run.id}" if watched else "Verdict")
        title, series = "accuracy over sparsity, with intervals", list(_series(result)) if result else []
        if isinstance(result, ShrinkResult) and watched and isinstance(watched.spec, ShrinkSpec):
            chosen = result.frontier[result.chosen - 1]
            title, series = curve(result.frontier, chosen, by_bytes=watched.spec.counts_bytes)
        chart.display = bool(series)
        await chart.draw(title, series)
        if result:
            verdict.update(Group(*map(plain, sentences_of(result))))
        else:
            verdict.update(
                plain(f"This run is {watched.state.status}. {watched.state.error or ''}" if watched else NO_RESULT)
            )
        tables = [*tables_of(result), *_bar_tables(result)] if result else []
        self.query_one("#tables", Static).update(rich_page(tables, notes=result.notes if result else []))
        self.scroll_home(animate=False)


def _with_intervals(name: str, rows: dict[float, tuple[float, float, float]]) -> Series:
    return Series(
        name, {x: y for x, (y, _, _) in rows.items()}, {x: (high - low) / 2 for x, (_, low, high) in rows.items()}
    )


def _point(rate: Rate) -> tuple[float, float, float]:
    return rate.rate, rate.low, rate.high


def _series(result: JobResult) -> Iterator[Series]:
    rows: dict[str, dict[float, tuple[float, float, float]]] = {}
    match result:
        case StudyResult(verdict=verdict):
            rows["plateau"] = {
                row.sparsity: (row.plateau, row.interval[0], row.interval[1]) for row in verdict.sparsities
            }
            for row in verdict.classes:
                if row.kappa != 0:  # those lie on the plateau, and would hide it
                    rows.setdefault(row.feature, {})[row.sparsity] = (row.accuracy, row.escape.low, row.escape.high)
        case ProbeResult():
            for each, name in product(result.on_questions, ("open", "choice")):
                if each.sparsity is not None:
                    points = rows.setdefault(f"{in_language(each.data_name, each.method, ' ')} {name}", {})
                    points |= {0: _point(each.dense.rates[name]), each.sparsity: _point(each.pruned.rates[name])}
        case PruneResult() if result.dense.rate and result.pruned.rate:
            rows[result.method] = {0: _point(result.dense.rate), result.sparsity: _point(result.pruned.rate)}
    return (_with_intervals(name, points) for name, points in rows.items())


def _bar_tables(result: JobResult) -> Iterator[Table]:
    match result:
        case StudyResult():
            cells = {s: [cell.widths for cell in result.cells if cell.sparsity == s] for s in result.sparsities[-4:]}
            kept = {f"S={s:g}": list(map(fmean, zip(*each, strict=True))) for s, each in cells.items()}
            yield _kept_units(result.widths, kept, units_of(result.structure))
        case PruneResult() if result.dense.widths and result.pruned.widths:
            yield _kept_units(result.dense.widths, {"kept": result.pruned.widths})
        case ProbeResult():
            yield from (_first_ranks(each) for each in result.on_questions if each.ranks)


def _kept_units(full: list[int], kept: Mapping[str, Sequence[float]], units: str = "channels") -> Table:
    width = BAR_WIDTH * 2 // len(kept)
    rows = [
        [str(n), *(f"{bar(each[n] / size, width)} {each[n]:.0f}" for each in kept.values())]
        for n, size in enumerate(full)
    ]
    return Table(f"Kept {units} per block", ["block", *kept], rows)


def _first_ranks(probed: ProbedModel) -> Table:
    groups = [probed.ranks[name] for name in ("choice_only", "dense_missed")]
    counts = [(group.pruned.histogram, max(1, group.total)) for group in groups]
    rows = [
        [name, *(f"{bar(each[name] / total, BAR_WIDTH)} {each[name]}" for each, total in counts)]
        for name in counts[0][0]
    ]
    title = f"{probed.title}: rank of the answer's first token after pruning"
    return Table(title, ["rank", "choice only", "missed when dense"], rows)
