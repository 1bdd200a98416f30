"""The figure of a summary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from prunelab.errors import InputError
from prunelab.labels import in_language
from prunelab.report.figures import (
    COLOURS,
    MARKERS,
    MAX_PANELS,
    PINK,
    curve_figure,
    escape_figure,
    escaped,
    new_figure,
    plot_accuracies,
    plot_intervals,
)
from prunelab.report.jobs.prune import sweep_outline
from prunelab.report.text import parameter_count
from prunelab.results.base import Rate
from prunelab.results.summary import ProbeSummary, StudySummary, Summary
from prunelab.specs.studies import SELECTION_PROBLEMS

METHOD_SPREAD = 0.05  # the share of a model's size by which two methods' markers are set apart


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
        return _studies(summary.studies)
    if not (rows := [row for row in summary.probes if row.parameters and row.delta_pr]):
        raise InputError("No run has both its model's size and a choice among options, so there is nothing to plot.")
    return _by_model_size(rows)


def _studies(studies: Sequence[StudySummary]) -> Figure:
    figure, panels = new_figure(len(studies), 3, 4)
    legend: dict[str, Any] = {}
    for axes, study in zip(panels, studies, strict=True):
        features = {name: rows for name, rows in study.verdict.by_feature.items() if rows[0].kappa != 0}
        plot_accuracies(axes, study.verdict, study.dense_accuracy, features)
        if usual := study.baselines.get(SELECTION_PROBLEMS[study.structure].usual):
            axes.plot(*100 * np.array([study.sparsities, usual]), ".--", color=PINK, label="the field's baseline")
        axes.set_ylabel("held-out accuracy, %")
        axes.set_title(escaped(study.title), fontsize=10)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def _by_model_size(probes: Sequence[ProbeSummary]) -> Figure:
    languages, labels = (list(dict.fromkeys(getattr(row, key) for row in probes)) for key in ("language", "label"))
    figure, panels = new_figure(2 * len(languages), 2, 4.8)
    smallest_first = sorted(probes, key=lambda row: row.parameters or 0)
    for language, gaps, shares in zip(languages, panels[::2], panels[1::2], strict=True):
        for index, label in enumerate(labels):
            models = [row for row in smallest_first if (row.language, row.label) == (language, label)]
            style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
            shift = 1 + METHOD_SPREAD * (index - (len(labels) - 1) / 2)
            rows = [row for row in models if row.delta_pr and row.delta_pr.low is not None]
            x = shift * np.array([row.parameters for row in rows])
            plot_intervals(gaps, x, [row.delta_pr for row in rows], "mean", label=escaped(label), **style)
            rows = [row for row in models if isinstance(row.dissociation, Rate)]
            x = shift * np.array([row.parameters for row in rows])
            plot_intervals(shares, x, [row.dissociation for row in rows], "rate", **style)
            guessed = [100 * (row.guessing_dissociation or 0) for row in rows]
            shares.plot(x, guessed, "x", color=style["color"], markersize=4)
        gaps.axhline(0, color="black", linewidth=0.8)
        gaps.set(ylabel="points (Δ_PR)", title=escaped(in_language(language, "loss that multiple choice hides", ": ")))
        guessing = " or ".join(sorted({row.blind.guessing for row in probes if row.language == language}))
        title = in_language(language, f"multiple choice only (× {guessing})", ": ")
        shares.set(ylabel="% (dissociation)", title=escaped(title), ylim=(0, None))
    sizes = sorted({row.parameters or 0 for row in probes})
    for axes in panels:
        axes.set(xscale="log", xlabel="parameters")
        axes.set_xticks(sizes, list(map(parameter_count, sizes)))
        axes.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure
