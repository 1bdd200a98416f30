"""The figures of a finished run or of a summary, fit for a paper."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from prunelab.errors import InputError
from prunelab.labels import in_language
from prunelab.report.jobs.probe import OUTCOME_NAMES, probe_outline
from prunelab.report.jobs.prune import sweep_outline
from prunelab.report.jobs.study import accuracy_curve
from prunelab.report.outline import CURVE_FORMATS, Curve, marker_indices
from prunelab.report.text import feature_label, parameter_count, printable
from prunelab.results.base import Rate
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ANSWER_FORMATS, DivergedModel, ProbedModel, ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import ClassRow, StudyResult, StudyVerdict
from prunelab.results.summary import ProbeSummary, StudySummary, Summary
from prunelab.specs.studies import SELECTION_PROBLEMS

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
BLUE, ORANGE, GREEN, PINK, GREY = *COLOURS[:4], "#777777"
KAPPA_COLOURS = {0: GREEN, 1: BLUE, 2: ORANGE, None: GREY}
MARKERS = "oD^sPv*Xd<>p+x"  # in the order of the terminal's
FORMAT_TICKS = {
    "open": "open\ngeneration",
    "prompted": "with options\nshown",
    "choice": "multiple\nchoice",
    "oracle": "any of\nmany tries",
}
MAX_PANELS = 12
METHOD_SPREAD = 0.05  # the share of a model's size by which two methods' markers are set apart


def figures_of(result: JobResult) -> dict[str, Figure]:
    figures = {}
    match result:
        case StudyResult():
            figures["escape"] = escape_figure(result.verdict, result.dense_accuracy)
            if len(result.sparsities) > 1:
                figures["sweep"] = curve_figure(accuracy_curve(result.verdict))
        case PruneResult():
            figures["blocks"] = _blocks(result)
        case ShrinkResult():
            figures["frontier"] = _frontier(result)
        case ProbeResult():
            if result.on_questions:
                figures["formats"] = _formats(result.on_questions[:MAX_PANELS])
            if ranked := [model for model in result.on_questions if model.ranks]:
                figures["ranks"] = _ranks(ranked[:MAX_PANELS])
            if result.on_prompts:
                figures["replies"] = _replies(result.on_prompts)
            if sweep := probe_outline(result).sweep:
                figures["sweep"] = curve_figure(sweep)
    return figures


def rendered(figure: Figure, form: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Journals refuse the default Type 3 fonts.
        figure.savefig(file, format=form, dpi=160)
    return file.getvalue()


def escaped(text: str) -> str:
    return printable(text).replace("$", r"\$")  # Otherwise matplotlib reads it as maths.


def new_figure(panels: int, columns: int, width: float) -> tuple[Figure, list[Any]]:
    columns = min(columns, panels)
    rows = -(-panels // columns)
    figure = Figure(figsize=(max(5.0, width * columns), 3.4 * rows), layout="constrained")
    for index in range(panels):
        figure.add_subplot(rows, columns, index + 1).spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def plot_intervals(axes: Any, x: Any, values: Sequence[Any], centre: str, scale: float = 100, **style: Any) -> None:
    """Plot rates or differences with their intervals. `centre` names the field that lies between `low` and `high`."""
    y, low, high = (scale * np.array([getattr(value, key) for value in values]) for key in (centre, "low", "high"))
    errors = np.abs([y - np.minimum(low, high), np.maximum(low, high) - y])
    axes.errorbar(x, y, errors, capsize=0, elinewidth=0.7, markersize=4, linewidth=1, **style)


def curve_figure(curve: Curve) -> Figure:
    figure, (axes,) = new_figure(1, 1, 7)
    markers = marker_indices(curve.series)
    for name, points in curve.series.items():
        marker = markers[name]
        # One model's open generation and multiple choice share a colour.
        colour = marker // 2 if name.endswith(tuple(CURVE_FORMATS.values())) else marker
        line = "--" if name.endswith(CURVE_FORMATS["choice"]) else "-"
        style = {"color": COLOURS[colour % len(COLOURS)], "marker": MARKERS[marker], "linestyle": line}
        axes.plot(*zip(*sorted(points.items()), strict=True), label=escaped(name), **style)
    axes.set(xlabel=curve.x, ylabel=curve.y)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_accuracies(axes: Any, verdict: StudyVerdict, original: float, features: dict[str, list[ClassRow]]) -> None:
    """Plot a study's original accuracy, its plateau and these feature classes over the percentage removed."""
    xs = [100 * row.sparsity for row in verdict.sparsities]
    axes.axhline(100 * original, color="black", linestyle=":", label="original")
    axes.plot(xs, [100 * row.plateau for row in verdict.sparsities], "ko-", linewidth=2.5, label="plateau")
    for name, rows in features.items():
        label = escaped(feature_label(name, rows[0].kappa))
        style = _feature_style(name, features)
        axes.plot(xs, [100 * row.accuracy for row in rows], linewidth=0.8, markersize=4, label=label, **style)
    axes.set(xlabel="% removed", xticks=xs)


def _feature_style(name: str, features: dict[str, list[ClassRow]]) -> dict[str, Any]:
    return {"color": KAPPA_COLOURS[features[name][0].kappa], "marker": MARKERS[marker_indices(features)[name]]}


def escape_figure(verdict: StudyVerdict, dense_accuracy: float) -> Figure:
    titles = {"escape": "Gain over the plateau, points"}
    if any(row.over_noise for row in verdict.classes):
        titles["over_noise"] = "Gain over random features, points"
    figure, (accuracy, *gains) = new_figure(1 + len(titles), 3, 3.9)
    features = verdict.by_feature
    xs = 100 * np.array([row.sparsity for row in verdict.sparsities])
    plot_accuracies(accuracy, verdict, dense_accuracy, features)
    accuracy.set_title("Held-out accuracy, %")
    spread = (np.diff(xs).min() if len(xs) > 1 else 10) * 0.5
    for axes, (key, title) in zip(gains, titles.items(), strict=True):
        for index, (name, rows) in enumerate(features.items()):
            if getattr(rows[0], key):
                x = xs + spread * (index / len(features) - 0.5)
                style = _feature_style(name, features)
                plot_intervals(axes, x, [getattr(row, key) for row in rows], "mean", linestyle="", **style)
        axes.set(xlabel="% removed", title=title, xticks=xs)
        axes.axhline(0, color="black", linewidth=0.8)
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def _blocks(result: PruneResult) -> Figure:
    figure, (axes,) = new_figure(1, 1, 6)
    unit, key = ("heads", "heads") if result.structure == "heads" else ("channels", "widths")
    before, after = getattr(result.dense, key), getattr(result.pruned, key)
    if before and after and (unit != "heads" or before != after):  # Heads may have lost only channels.
        axes.bar(range(len(before)), before, color=GREY, label="original")
        axes.bar(range(len(after)), after, color=BLUE, label="kept")
        axes.set(xlabel="layer", ylabel=unit)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    else:
        errors = [block.error for block in result.blocks or []]
        axes.bar(range(len(errors)), errors, color=BLUE)
        axes.set(xlabel="block", ylabel="relative error of the output")
    return figure


def _frontier(result: ShrinkResult) -> Figure:
    frontier = result.frontier
    costs = {"size, MB": [candidate.bytes / 1e6 for candidate in frontier]}
    if all(candidate.speedup for candidate in frontier):
        costs["times as fast"] = [candidate.speedup or 0 for candidate in frontier]
    else:
        costs["FLOPs left, %"] = [100 * candidate.flops_share for candidate in frontier]
    figure, panels = new_figure(len(costs), 2, 4.6)
    drops = [candidate.drop for candidate in frontier]
    for axes, (name, xs) in zip(panels, costs.items(), strict=True):
        plot_intervals(axes, xs, drops, "mean", scale=-100, color=BLUE, marker="o", linestyle="")
        positions = [(x, -100 * drop.mean) for x, drop in zip(xs, drops, strict=True)]
        axes.plot(*positions[result.chosen - 1], marker="*", markersize=13, color=ORANGE, linestyle="")
        for label, position in zip(result.candidate_labels, positions, strict=True):
            axes.annotate(label, position, (6, 4), textcoords="offset points", fontsize=8)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(xlabel=name, ylabel=escaped(f"change in {result.measure}, points"))
    return figure


def _formats(results: list[ProbedModel]) -> Figure:
    figure, panels = new_figure(len(results), 3, 4)
    for axes, result in zip(panels, results, strict=True):
        names = [*ANSWER_FORMATS, "oracle"] if result.recovery else list(ANSWER_FORMATS)
        for shift, model, label, colour in ((-0.2, "dense", "original", GREY), (0.2, "pruned", "now", BLUE)):
            known = getattr(result, model).rates | getattr(result.recovery, model, {})
            shown = {index: known[name] for index, name in enumerate(names) if isinstance(known.get(name), Rate)}
            x = np.array(list(shown)) + shift
            rates = list(shown.values())
            axes.bar(x, [100 * rate.rate for rate in rates], 0.38, color=colour, label=label)
            plot_intervals(axes, x, rates, "rate", color="black", linestyle="")
        guessed = [result.chance if share is None else share for share in (result.blind.dense, result.blind.pruned)]
        label = f"choosing {result.blind.guessing}"
        axes.hlines(100 * np.array(guessed), [1.55, 2], [2, 2.45], color="black", linestyle=":", label=label)
        axes.set(ylim=(0, 100), ylabel="right answers, %", title=escaped(result.title))
        axes.set_xticks(range(len(names)), [FORMAT_TICKS[name] for name in names])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _replies(results: list[DivergedModel]) -> Figure:
    titles = {"kl": "KL divergence (0 is the same)", "same_top": "Same next token", "same_reply": "Same reply"}
    figure, panels = new_figure(len(titles), 3, 3.6)
    figure.set_figheight(1.2 + 0.35 * len(results))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for row, result in enumerate(results):
            if (value := getattr(result.divergence, key)) is None:
                axes.text(0, row, " not measured", va="center", fontsize=8)
                continue
            low, high = result.divergence.intervals.get(key, (value, value))
            axes.barh(row, value, 0.6, color=BLUE, xerr=np.abs([[value - low], [high - value]]))
        axes.set(title=title, xlim=(0, None if key == "kl" else 1), ylim=(len(results) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(
        range(len(results)), [escaped(result.title if result.tool_calls else result.label) for result in results]
    )
    return figure


def _ranks(results: list[ProbedModel]) -> Figure:
    figure, panels = new_figure(len(results), 3, 4)
    for axes, result in zip(panels, results, strict=True):
        for shift, outcome, colour in ((-0.2, "choice_only", ORANGE), (0.2, "dense_missed", GREY)):
            histogram = result.ranks[outcome].pruned.histogram
            total = result.ranks[outcome].total
            shares = np.array(list(histogram.values())) / max(total, 1)
            label = f"{OUTCOME_NAMES[outcome]} ({total})"
            axes.bar(np.arange(len(histogram)) + shift, shares, 0.38, color=colour, label=label)
            axes.set_xticks(range(len(histogram)), list(histogram))
        axes.set(xlabel="rank of the answer's first token now", ylabel="share of questions", ylim=(0, 1))
        axes.set_title(escaped(result.title))
        axes.legend(frameon=False, fontsize=8)
    return figure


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
