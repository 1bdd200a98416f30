"""A finished run's figures, fit for a paper."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from prunelab.report.jobs.probe import VERBS, probe_outline
from prunelab.report.jobs.study import accuracy_curve
from prunelab.report.markers import places_of
from prunelab.report.outline import Curve
from prunelab.report.text import class_name, printable
from prunelab.results.base import Rate
from prunelab.results.jobs import JobResult
from prunelab.results.probe import FORMATS, DivergedModel, ProbedModel, ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult, StudyVerdict

# Okabe and Ito's colours, which stay apart for colour-blind readers.
KAPPA_COLOURS = {0: "#009E73", 1: "#0072B2", 2: "#D55E00", None: "#777777"}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MODEL_COLOURS = {"dense": "#777777", "pruned": "#0072B2"}
MODEL_NAMES = {"dense": "original", "pruned": "now"}
MARKERS = "oD^sPv*Xd<>p+x"  # in the order of the terminal's
FORMAT_TICKS = {
    "open": "says",
    "prompted": "says, with\noptions",
    "choice": "picks",
    "oracle": "says, in any\nof many tries",
}
MAX_PANELS = 12


def figures_of(result: JobResult) -> dict[str, Figure]:
    match result:
        case StudyResult():
            figures = {"escape": escape_figure(result.verdict, result.dense_accuracy)}
            return figures | ({"sweep": curve_figure(accuracy_curve(result.verdict))} if result.sparsities[1:] else {})
        case PruneResult():
            return {"blocks": _blocks(result)}
        case ShrinkResult():
            return {"frontier": _frontier(result)}
        case ProbeResult():
            asked, replied = result.on_questions, result.on_prompts
            figures = {"formats": _formats(asked)} if asked else {}
            figures |= {"ranks": _ranks(ranked)} if (ranked := [each for each in asked if each.ranks]) else {}
            figures |= {"replies": _replies(replied)} if replied else {}
            return figures | ({"sweep": curve_figure(sweep)} if (sweep := probe_outline(result).sweep) else {})
    return {}


def drawn(figure: Figure, form: str) -> bytes:
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse the default Type 3 fonts
        figure.savefig(file := io.BytesIO(), format=form, dpi=160)
    return file.getvalue()


def label_of(text: str) -> str:
    return printable(text).replace("$", r"\$")  # or matplotlib reads it as maths


def panels_of(count: int, columns: int, width: float) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(5.0, width * columns), 3.4 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def with_bars(axes: Any, x: Any, rows: list[Any], centre: str, scale: float = 1, **style: Any) -> None:
    y, low, high = (scale * np.array([getattr(row, key) for row in rows]) for key in (centre, "low", "high"))
    axes.errorbar(
        x,
        y,
        np.abs([y - np.minimum(low, high), np.maximum(low, high) - y]),
        capsize=0,
        elinewidth=0.7,
        markersize=4,
        linewidth=1,
        **style,
    )


def curve_figure(curve: Curve) -> Figure:
    figure, (axes,) = panels_of(1, 1, 7)
    places = places_of(each.name for each in curve.series)
    for series in curve.series:
        place, points = places[series.name], sorted(series.points.items())
        # What a model says and what it picks share a colour.
        is_picked = series.name.endswith(VERBS["choice"])
        colour = COLOURS[(place // 2 if series.name.endswith(tuple(VERBS.values())) else place) % len(COLOURS)]
        style = {"color": colour, "marker": MARKERS[place], "linestyle": "--" if is_picked else "-"}
        axes.plot(*zip(*points, strict=True), label=label_of(series.name), **style)
    axes.set(xlabel=curve.x, ylabel=curve.y)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def escape_figure(verdict: StudyVerdict, dense_accuracy: float) -> Figure:
    grid = 100 * np.array([row.sparsity for row in verdict.sparsities])
    has_noise = any(row.over_noise for row in verdict.classes)
    figure, (accuracy, *margins) = panels_of(2 + has_noise, 3, 3.9)
    accuracy.axhline(100 * dense_accuracy, color="black", linestyle=":", label="original")
    accuracy.plot(grid, [100 * row.plateau for row in verdict.sparsities], "ko-", linewidth=2.5, label="plateau")
    names = list(dict.fromkeys(row.feature for row in verdict.classes))
    spread = (np.diff(grid).min() if len(grid) > 1 else 10) * 0.5
    places = places_of(names)
    for place, name in enumerate(names):
        rows = [row for row in verdict.classes if row.feature == name]
        style = {"color": KAPPA_COLOURS[rows[0].kappa], "marker": MARKERS[places[name]]}
        label = label_of(class_name(name, rows[0].kappa))
        accuracy.plot(grid, [100 * row.accuracy for row in rows], linewidth=0.8, markersize=4, label=label, **style)
        for axes, key in zip(margins, ("escape", "over_noise"), strict=False):
            if getattr(rows[0], key):
                x = grid + spread * (place / len(names) - 0.5)
                with_bars(axes, x, [getattr(row, key) for row in rows], "mean", 100, linestyle="", **style)
    titles = ("Held-out accuracy, %", "Gain over the plateau, points", "Gain over random features, points")
    for axes, title in zip((accuracy, *margins), titles, strict=False):
        axes.set(xlabel="% removed", title=title, xticks=grid)
    for axes in margins:
        axes.axhline(0, color="black", linewidth=0.8)
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def _blocks(result: PruneResult) -> Figure:
    figure, (axes,) = panels_of(1, 1, 6)
    unit, key = ("heads", "heads") if result.structure == "heads" else ("channels", "widths")
    counts = [getattr(side, key) for side in (result.dense, result.pruned)]
    if all(counts) and (unit != "heads" or counts[0] != counts[1]):  # heads may have lost only channels
        for name, colour, widths in zip(("original", "kept"), MODEL_COLOURS.values(), counts, strict=True):
            axes.bar(range(len(widths)), widths, color=colour, label=name)
        axes.set(xlabel="layer", ylabel=unit)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    else:
        errors = [each.error for each in result.blocks or []]
        axes.bar(range(len(errors)), errors, color=MODEL_COLOURS["pruned"])
        axes.set(xlabel="block", ylabel="relative error of the output")
    return figure


def _frontier(result: ShrinkResult) -> Figure:
    points = result.frontier
    measures = {"size, MB": [each.bytes / 1e6 for each in points]}
    if all(each.speedup for each in points):
        measures["times as fast"] = [each.speedup or 0 for each in points]
    else:
        measures["FLOPs left, %"] = [100 * each.flops_share for each in points]
    figure, panels = panels_of(len(measures), 2, 4.6)
    for axes, (name, x) in zip(panels, measures.items(), strict=True):
        with_bars(
            axes,
            x,
            [each.drop for each in points],
            "mean",
            -100,
            color=MODEL_COLOURS["pruned"],
            marker="o",
            linestyle="",
        )
        chosen = (x[result.chosen - 1], -100 * points[result.chosen - 1].drop.mean)
        axes.plot(*chosen, marker="*", markersize=13, color=KAPPA_COLOURS[2], linestyle="")
        for number, (place, point) in enumerate(zip(x, points, strict=True), 1):
            label = f"{number} chosen" if number == result.chosen else str(number)
            axes.annotate(label, (place, -100 * point.drop.mean), (6, 4), textcoords="offset points", fontsize=8)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(xlabel=name, ylabel=label_of(f"change in {result.measure}, points"))
    return figure


def _formats(results: list[ProbedModel]) -> Figure:
    figure, panels = panels_of(len(results[:MAX_PANELS]), 3, 4)
    for axes, result in zip(panels, results, strict=False):
        names = [*FORMATS, "oracle"] if result.recovery else list(FORMATS)
        for shift, (model, colour) in zip((-0.2, 0.2), MODEL_COLOURS.items(), strict=True):
            known = getattr(result, model).rates | getattr(result.recovery, model, {})
            shown = {place: known[name] for place, name in enumerate(names) if isinstance(known.get(name), Rate)}
            x, rates = np.array(list(shown)) + shift, list(shown.values())
            axes.bar(x, [100 * each.rate for each in rates], 0.38, color=colour, label=MODEL_NAMES[model])
            with_bars(axes, x, rates, "rate", 100, color="black", linestyle="")
        guessed = [result.chance if each is None else each for each in (result.blind.dense, result.blind.pruned)]
        label = f"picks {result.blind.guessing}"
        axes.hlines(100 * np.array(guessed), [1.55, 2], [2, 2.45], color="black", linestyle=":", label=label)
        axes.set(ylim=(0, 100), ylabel="right answers, %", title=label_of(result.title))
        axes.set_xticks(range(len(names)), [FORMAT_TICKS[each] for each in names])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _replies(results: list[DivergedModel]) -> Figure:
    titles = {"kl": "KL divergence (0 is the same)", "same_top": "Same next token", "same_reply": "Same reply"}
    figure, panels = panels_of(len(titles), 3, 3.6)
    figure.set_figheight(1.2 + 0.35 * len(results))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for place, result in enumerate(results):
            if (value := getattr(result.divergence, key)) is None:
                axes.text(0, place, " not measured", va="center", fontsize=8)
                continue
            low, high = result.divergence.intervals.get(key, (value, value))
            axes.barh(place, value, 0.6, color=MODEL_COLOURS["pruned"], xerr=np.abs([[value - low], [high - value]]))
        axes.set(title=title, xlim=(0, None if key == "kl" else 1), ylim=(len(results) - 0.4, -0.6), yticks=[])
    panels[0].set_yticks(range(len(results)), [label_of(each.label) for each in results])
    return figure


def _ranks(results: list[ProbedModel]) -> Figure:
    figure, panels = panels_of(len(results[:MAX_PANELS]), 3, 4)
    groups = {"choice_only": ("picked but not said", "#D55E00"), "dense_missed": ("the original missed it", "#777777")}
    for axes, result in zip(panels, results, strict=False):
        for shift, (key, (name, colour)) in zip((-0.2, 0.2), groups.items(), strict=True):
            histogram, total = result.ranks[key].pruned.histogram, result.ranks[key].total
            shares = np.array(list(histogram.values())) / max(total, 1)
            axes.bar(np.arange(len(histogram)) + shift, shares, 0.38, color=colour, label=f"{name} ({total})")
            axes.set_xticks(range(len(histogram)), list(histogram))
        axes.set(xlabel="rank of the answer's first token now", ylabel="share of questions", ylim=(0, 1))
        axes.set_title(label_of(result.title))
        axes.legend(frameon=False, fontsize=8)
    return figure
