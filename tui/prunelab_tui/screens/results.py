"""The Results tab: the verdict in words, a plot, and the tables of the run in view."""

from collections.abc import Iterator
from statistics import fmean

from rich.console import Group
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from prunelab.files import Json
from prunelab.report.tables import Table, sentences_of, tables_of
from prunelab.report.terminal import plain, rich_page
from prunelab.specs.catalogue import in_language
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.chart import Chart, Series, bar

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
        document = watched.run.document() if watched and watched.state.status == "done" else None
        verdict.border_title = plain(f"Verdict of {watched.run.id}" if watched else "Verdict")
        series = list(_series(document)) if document else []
        chart.display = bool(series)
        await chart.draw("accuracy over sparsity, with intervals", series)
        if document:
            verdict.update(Group(*map(plain, sentences_of(document))))
        else:
            verdict.update(
                plain(f"This run is {watched.state.status}. {watched.state.error or ''}" if watched else NO_RESULT)
            )
        tables = [*tables_of(document), *_bar_tables(document)] if document else []
        self.query_one("#tables", Static).update(rich_page(tables, notes=document["notes"] if document else []))
        self.scroll_home(animate=False)


def _with_intervals(name: str, rows: dict[float, tuple[float, float, float]]) -> Series:
    return Series(
        name, {x: y for x, (y, _, _) in rows.items()}, {x: (high - low) / 2 for x, (_, low, high) in rows.items()}
    )


def _series(document: Json) -> Iterator[Series]:
    rows: dict[str, dict[float, tuple[float, float, float]]] = {}
    if document["kind"] == "study":
        verdict = document["verdict"]
        rows["plateau"] = {each["sparsity"]: (each["plateau"], *each["interval"]) for each in verdict["sparsities"]}
        for each in verdict["classes"]:
            if each["kappa"] != 0:  # those lie on the plateau, and would hide it
                point = (each["accuracy"], each["escape"]["low"], each["escape"]["high"])
                rows.setdefault(each["feature"], {})[each["sparsity"]] = point
    for result in document.get("results", []):
        for name in ("open", "choice") if result["sparsity"] is not None else ():
            for sparsity, model in ((0, "dense"), (result["sparsity"], "pruned")):
                rate, label = (
                    result[model]["rates"][name],
                    f"{in_language(result['language'], result['method'], ' ')} {name}",
                )
                rows.setdefault(label, {})[sparsity] = (rate["rate"], rate["low"], rate["high"])
    if "drop" in document:
        rates = {0: document["dense"]["rate"], document["sparsity"]: document["pruned"]["rate"]}
        rows[document["method"]] = {x: (each["rate"], each["low"], each["high"]) for x, each in rates.items()}
    return (_with_intervals(name, points) for name, points in rows.items())


def _bar_tables(document: Json) -> Iterator[Table]:
    kept = {}
    if document["kind"] == "study":
        full = document["widths"]
        for sparsity in document["sparsities"][-4:]:
            cells = [cell["widths"] for cell in document["cells"] if cell["sparsity"] == sparsity]
            kept[f"S={sparsity:g}"] = [fmean(block) for block in zip(*cells, strict=True)]
    elif full := document.get("dense", {}).get("widths"):
        kept["kept"] = document["pruned"]["widths"]
    if kept:
        width = BAR_WIDTH * 2 // len(kept)
        rows = [
            [str(n), *(f"{bar(each[n] / size, width)} {each[n]:.0f}" for each in kept.values())]
            for n, size in enumerate(full)
        ]
        yield Table("Kept channels per block", ["block", *kept], rows)
    for result in document.get("results", []):
        groups = [result["ranks"][name] for name in ("choice_only", "dense_missed")]
        counts = [(group["pruned"]["histogram"], max(1, group["total"])) for group in groups]
        rows = [
            [name, *(f"{bar(each[name] / total, BAR_WIDTH)} {each[name]}" for each, total in counts)]
            for name in counts[0][0]
        ]
        title = f"{in_language(result['language'], result['label'])}: rank of the answer's first token after pruning"
        yield Table(title, ["rank", "choice only", "missed when dense"], rows)
