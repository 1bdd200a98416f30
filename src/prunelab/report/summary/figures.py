"""The figure of a summary."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from prunelab.errors import InputError
from prunelab.labels import in_language
from prunelab.report.figures import (
    COLOURS,
    KAPPA_COLOURS,
    MARKERS,
    MAX_PANELS,
    curve_figure,
    escape_figure,
    label_of,
    panels_of,
    with_bars,
)
from prunelab.report.jobs.sweep import sweep_outline
from prunelab.report.markers import places_of
from prunelab.report.summary.tables import study_name
from prunelab.report.text import class_name, parameter_count
from prunelab.results.base import Rate
from prunelab.results.summary import ProbeSummary, StudySummary, Summary
from prunelab.specs.studies import SELECTION_PROBLEMS

SPREAD = 0.05  # of a size, between two methods' points


def summary_figure(summary: Summary) -> Figure:
    if summary.prunes:
        if not (curve := sweep_outline(summary.prunes).sweep):
            raise InputError("These runs share no measure of quality, so there is nothing to plot.")
        return curve_figure(curve)
    if len(summary.studies) > MAX_PANELS:
        raise InputError(f"A figure has room for {MAX_PANELS} studies. Give fewer.")
    if len(summary.studies) == 1:
        return escape_figure(summary.studies[0].verdict, summary.studies[0].dense_accuracy)
    if summary.studies:
        return _problems(summary.studies)
    if not (rows := [row for row in summary.probes if row.parameters and row.delta_pr]):
        raise InputError("No run has both its model's size and a choice among options, so there is nothing to plot.")
    return _sizes(rows)


def _problems(studies: Sequence[StudySummary]) -> Figure:
    figure, panels = panels_of(len(studies), 3, 4)
    legend: dict[str, Artist] = {}
    for axes, study in zip(panels, studies, strict=True):
        grid, verdict = 100 * np.array(study.sparsities), study.verdict
        axes.axhline(100 * study.dense_accuracy, color="black", linestyle=":", label="original")
        axes.plot(grid, [100 * row.plateau for row in verdict.sparsities], "k.-", linewidth=2.5, label="plateau")
        if usual := study.baselines.get(SELECTION_PROBLEMS[study.structure].usual):
            axes.plot(grid, 100 * np.array(usual), ".--", color=COLOURS[3], label="the field's baseline")
        for name, place in places_of(row.feature for row in verdict.classes if row.kappa != 0).items():
            rows = [row for row in verdict.classes if row.feature == name]
            style = {"color": KAPPA_COLOURS[rows[0].kappa], "marker": MARKERS[place], "markersize": 4}
            label = label_of(class_name(name, rows[0].kappa))
            axes.plot(grid, [100 * row.accuracy for row in rows], linewidth=1, label=label, **style)
        axes.set(xlabel="% removed", ylabel="held-out accuracy, %", xticks=grid)
        axes.set_title(label_of(study_name(study)), fontsize=10)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def _sizes(probes: Sequence[ProbeSummary]) -> Figure:
    languages, labels = (list(dict.fromkeys(getattr(row, key) for row in probes)) for key in ("language", "label"))
    figure, panels = panels_of(2 * len(languages), 2, 4.8)
    sizes = sorted({row.parameters or 0 for row in probes})
    for language, gaps, shares in zip(languages, panels[::2], panels[1::2], strict=True):
        for place, label in enumerate(labels):
            own = [row for row in probes if (row.language, row.label) == (language, label)]
            own.sort(key=lambda row: row.parameters or 0)
            style = {"color": COLOURS[place % len(COLOURS)], "marker": MARKERS[place % len(MARKERS)]}
            shift = 1 + SPREAD * (place - (len(labels) - 1) / 2)
            rows = [row for row in own if row.delta_pr and row.delta_pr.low is not None]
            with_bars(
                gaps, _x(rows, shift), [row.delta_pr for row in rows], "mean", 100, label=label_of(label), **style
            )
            rows = [row for row in own if isinstance(row.dissociation, Rate)]
            with_bars(shares, _x(rows, shift), [row.dissociation for row in rows], "rate", 100, **style)
            guessed = [100 * (row.guessing_dissociation or 0) for row in rows]
            shares.plot(_x(rows, shift), guessed, "x", color=style["color"], markersize=4)
        gaps.axhline(0, color="black", linewidth=0.8)
        gaps.set(ylabel="points (Δ_PR)", title=label_of(in_language(language, "loss that picking hides", ": ")))
        guessing = " or ".join(sorted({row.blind.guessing for row in probes if row.language == language}))
        title = in_language(language, f"picked, not said (× {guessing})", ": ")
        shares.set(ylabel="% (dissociation)", title=label_of(title))
        shares.set_ylim(bottom=0)
    for axes in panels:
        axes.set(xscale="log", xlabel="parameters")
        axes.set_xticks(sizes, list(map(parameter_count, sizes)))
        axes.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _x(rows: Sequence[ProbeSummary], shift: float) -> list[float]:
    return [shift * (row.parameters or 0) for row in rows]
