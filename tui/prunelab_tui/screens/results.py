"""The Results tab: what the run in view gained and lost, one table and one curve, and the rest in folds."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from rich.console import Group
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Collapsible

from prunelab.labels import removed
from prunelab.report.jobs.probe import OUTCOME_NAMES
from prunelab.report.jobs.shrink import frontier_curve
from prunelab.report.outline import Table
from prunelab.report.terminal import bar, plain, rich_grid, rich_notes, rich_opening, rich_table
from prunelab.report.terms import explained
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbedModel, ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.studies import units_of
from prunelab_tui.lists import Scroll
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.lines import Chart, Lines

BAR_WIDTH = 20
NO_RESULT = "No result yet. Press r to run the bench, or l to pick an earlier run."
CURVE_HELP = "Each marker is one measured model. The table above has the exact figures."


class FoldedTable(Collapsible):
    def __init__(self, table: Table) -> None:
        body = Lines()
        super().__init__(body, title=plain(table.title).markup)
        self.help = table.help or "Enter opens and closes it."
        body.show(Group(rich_grid(table), plain(table.help, "dim")))


class ResultsTab(Scroll):
    help = ""
    _shown: object = None

    def compose(self) -> ComposeResult:
        yield Lines(id="verdict")
        yield Chart(id="result-chart")
        yield Lines(id="notes")
        yield Vertical(id="folds")

    async def show(self, watched: Watched | None) -> None:
        outline = watched.outline if watched else None
        now = watched and (watched.run, watched.state.status, outline)
        if now and now == self._shown:
            return
        self._shown = now
        folds = self.query_one("#folds")
        await folds.remove_children()
        if watched is None or outline is None or watched.result is None:
            words = f"This run is {watched.state.status}. {watched.state.error or ''}" if watched else NO_RESULT
            self.query_one("#verdict", Lines).show(plain(words))
            self.query_one("#notes", Lines).show(None)
            self.help = ""
            return self.query_one(Chart).draw(None)
        result, spec = watched.result, watched.spec
        tables = explained([outline.table], outline.prose)
        self.query_one("#verdict", Lines).show(Group(rich_opening(outline), *map(rich_table, tables)))
        self.query_one("#notes", Lines).show(rich_notes(outline.notes))
        curve = outline.sweep
        if isinstance(result, ShrinkResult) and isinstance(spec, ShrinkSpec) and len(result.frontier) > 1:
            curve = frontier_curve(result.frontier, result.chosen_candidate, by_bytes=spec.counts_bytes)
        self.query_one(Chart).draw(curve, CURVE_HELP)
        self.help = f"{watched.next_words} Tab goes on to the curve and the folded tables."
        details = [*outline.details, *(_bar_tables(result) if len(watched.sweep) == 1 else ())]
        await folds.mount_all(FoldedTable(fold) for table in details for fold in explained([table]))
        self.scroll_home(animate=False)


def _bar_tables(result: JobResult) -> Iterator[Table]:
    match result:
        case StudyResult():
            cells = {s: [cell.widths for cell in result.cells if cell.sparsity == s] for s in result.sparsities[-4:]}
            kept = {removed(s): list(map(fmean, zip(*widths, strict=True))) for s, widths in cells.items()}
            yield _kept_units(result.widths, kept, units_of(result.structure))
        case PruneResult() if result.dense.widths and len(result.dense.widths) == len(result.pruned.widths or ()):
            yield _kept_units(result.dense.widths, {"kept": result.pruned.widths or []})
        case ProbeResult():
            yield from (_first_ranks(model) for model in result.on_questions if model.ranks)


def _bar(count: float, total: int, width: int = BAR_WIDTH) -> str:
    return f"{bar(count / max(1, total), width)} {count:.0f}"


def _kept_units(full: list[int], kept: Mapping[str, Sequence[float]], units: str = "channels") -> Table:
    width = BAR_WIDTH * 2 // len(kept)
    rows = [[str(n), *(_bar(counts[n], size, width) for counts in kept.values())] for n, size in enumerate(full)]
    return Table(f"Kept {units} per block", ["block", *kept], rows)


def _first_ranks(probed: ProbedModel) -> Table:
    groups = list(probed.ranks.values())
    rows = [
        [rank, *(_bar(group.pruned.histogram[rank], group.total) for group in groups)]
        for rank in groups[0].pruned.histogram
    ]
    title = f"{probed.title}: rank of the answer's first token now"
    return Table(title, ["rank", *(OUTCOME_NAMES[name] for name in probed.ranks)], rows)
