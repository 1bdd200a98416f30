"""`compare`: run B minus run A, paired on the same images or questions wherever both have them."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from prunelab.errors import InputError, shortened
from prunelab.files import digest, read_json
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.report.jobs.items import ProbeRow, questions_in, read_rows, torn_note, worst_prompts
from prunelab.report.jobs.probe import FORMAT_NAMES
from prunelab.report.jobs.prune import METRICS, MetricFormat
from prunelab.report.outline import Outline, Table
from prunelab.report.text import MISSING, loss_in_words, number, percent, points, signed_change
from prunelab.results.base import ClusteredDifference, Difference, negated, unpack
from prunelab.results.jobs import FinetuneResult, JobResult
from prunelab.results.probe import ANSWER_FORMATS, ItemRow, ProbeResult, PromptRow
from prunelab.results.prune import ERROR_RATES, MEASURES, PruneCell, PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import FeatureCell, OriginalCell, StudyCell, curve_name
from prunelab.results.summary import ComparedFigure, Comparison
from prunelab.runs.folder import Run
from prunelab.specs.load import as_text, flag_of
from prunelab.specs.probing import Prompts
from prunelab.stats import clustered_difference, crossed_effect, mean_interval
from prunelab.verdicts.divergence import MAX_UNSEEN

Samples = dict[str, tuple[list[Any], list[Any]]]  # by figure: its values, and the passage or prompt of each
COMPARABLE_SETTINGS = ("window", "test_size", "perplexity_windows", "max_new_tokens", "choice_score")
PRUNE_QUALITIES = ("perplexity", "bits_per_byte", "spearman", "chrf", *ERROR_RATES, "agreement")
COSTS = ("parameters", "flops", "bytes")
# The figures that are compared by their ratio. All others are compared in points.
RATIOS = {
    **{key: metric for key, metric in METRICS.items() if metric.lower},
    **{MEASURES[key]: METRICS[key] for key in ERROR_RATES},  # A shrink stores its measure's name.
    "speedup": MetricFormat("times as fast as the original", "{:.2f}".format, "slower", "faster"),
    "KL": MetricFormat("KL divergence", number, "better", "worse"),
}


def compare_runs(first: Run, second: Run) -> Comparison:
    a, b, kind = first.typed_result(), second.typed_result(), first.spec.kind
    if type(a) is not type(b):
        raise InputError(f"A {kind} run and a {second.spec.kind} run have no figures in common. Give two of one kind.")
    warnings = _warnings(first, second)
    if isinstance(a, ProbeResult):
        items = read_rows(first), read_rows(second)
        prompts = [sorted(worst_prompts(side), key=lambda row: (row.label, _text_of(row))) for side in items]
        rows = list(_compare_items(questions_in(items[0]), questions_in(items[1]), _question_samples))
        rows += _compare_items(prompts[0], prompts[1], _reply_samples)
        warnings += _different_options(*map(questions_in, items))
        warnings += torn_note(first, items[0]) + torn_note(second, items[1])
    else:
        rows = _compare_images(first, second, warnings)
        of_a, of_b = _unpaired_figures(a), _unpaired_figures(b)
        shared = [key for key in of_a if of_a[key] is not None and of_b.get(key) is not None]
        rows += [ComparedFigure(what=key, a=of_a[key], b=of_b[key], paired=None) for key in shared]
    if not rows:
        warnings.append("The runs have no figure or question in common.")
    settings = _different_settings(first, second)
    return Comparison(a=first.id, b=second.id, kind=kind, differences=rows, settings=settings, warnings=warnings)


def _different_settings(first: Run, second: Run) -> dict[str, tuple[str, str]]:
    def as_typed(key: str, value: Any) -> str:
        if key == "steps":
            value = "; ".join(" ".join(map(as_text, step.values())) for step in value)
        return shortened(as_text(value)) or "default"

    a, b = first.spec.model_dump(), second.spec.model_dump()
    return {flag_of(key): (as_typed(key, a[key]), as_typed(key, b[key])) for key in a if a[key] != b[key]}


def _warnings(first: Run, second: Run) -> list[str]:
    runs, warnings = (first, second), []
    a, b = (run.provenance.get("inputs", {}) for run in runs)
    for role in a:
        if role in b and a[role]["fingerprint"] != b[role]["fingerprint"]:
            warnings.append(f"The runs differ in their {role}.")
    a, b = (run.provenance.get("prompts", {}) for run in runs)
    if any(Prompts(**a[language]) != Prompts(**b[language]) for language in a.keys() & b.keys()):
        warnings.append("The runs differ in their prompts.")
    a, b = (run.spec.model_dump() | {"dtype": run.provenance.get("dtype")} for run in runs)
    return warnings + [
        f"The runs differ in {key}: {a.get(key) or 'default'} and {b.get(key) or 'default'}."
        for key in (*COMPARABLE_SETTINGS, "dtype")
        if a.get(key) != b.get(key)
    ]


def _unpaired_figures(result: JobResult) -> dict[str, Any]:
    match result:
        case FinetuneResult():
            return {"accuracy": result.accuracy}
        case PruneResult():
            return {key: getattr(result.pruned, key) for key in (*PRUNE_QUALITIES, *COSTS, "latency_ms")}
        case ShrinkResult():
            costs = {"bytes": result.pruned.bytes, "flops": result.pruned.flops, "speedup": result.speedup}
            return costs | {result.measure: result.quality}
    return {}


def _means(what: str, a: Any, b: Any, paired: Difference | ClusteredDifference | None) -> ComparedFigure:
    return ComparedFigure(what=what, a=float(np.mean(a)), b=float(np.mean(b)), paired=paired)


def _correct_by_image(run: Run, warnings: list[str]) -> dict[str, np.ndarray]:
    """Return a (seeds, images) table of accuracies for each model that the run measured."""
    reader: TypeAdapter[StudyCell | PruneCell] = TypeAdapter(StudyCell | PruneCell)
    cells = []
    for path in (run.path / "cells").glob("*.json"):
        try:
            fields = read_json(path)
        except ValueError:
            warnings.append(f"The saved result {path.name} of run {run.id} is damaged, and left out.")
            continue
        with suppress(ValueError):  # Other kinds of cell hold no images.
            cells.append(reader.validate_python(fields))
    tables: dict[str, list[np.ndarray]] = {}
    for cell in sorted(cells, key=lambda cell: getattr(cell, "seed", 0)):
        if cell.detail:
            tables.setdefault(_cell_name(cell), []).append(unpack(cell.detail.correct))
    per_example = getattr(run.typed_result(), "per_example", 1)  # A window of text counts once, whatever its tokens.
    return {name: np.reshape(rows, (len(rows), -1, per_example)).mean(-1) for name, rows in sorted(tables.items())}


def _cell_name(cell: StudyCell | PruneCell) -> str:
    if isinstance(cell, PruneCell | OriginalCell):
        return "accuracy" if isinstance(cell, PruneCell) else "dense"
    control = f" {cell.optimizer}" if isinstance(cell, FeatureCell) and cell.optimizer != "dbo" else ""
    return f"{curve_name(cell)}{control} S={cell.sparsity:g}"


def _compare_images(first: Run, second: Run, warnings: list[str]) -> list[ComparedFigure]:
    a, b = _correct_by_image(first, warnings), _correct_by_image(second, warnings)
    same_images = first.provenance.get("held_out") == second.provenance.get("held_out")
    rows = []
    for name in [name for name in a if name in b]:
        seeds = min(len(a[name]), len(b[name]))
        of_a = a[name][:seeds]
        of_b = b[name][:seeds]
        rows.append(_means(name, of_a, of_b, _difference_on_images(of_b - of_a) if same_images else None))
    return rows


def _difference_on_images(differences: np.ndarray) -> Difference:
    """Return the mean of a (seeds, images) table. Seeds that disagree widen the interval over the images."""
    over_images = mean_interval(differences.mean(0))
    crossed = crossed_effect(differences).summary(0.05)
    low, high = over_images.low, over_images.high
    if len(differences) > 1:
        low = max(-1.0, min(low, crossed.low))
        high = min(1.0, max(high, crossed.high))
    return crossed.model_copy(update={"low": low, "high": high})


def _different_options(first: list[ItemRow], second: list[ItemRow]) -> list[str]:
    a, b = ({(row.cluster, row.question): set(row.options) for row in rows} for rows in (first, second))
    if count := sum(a[key] != b[key] for key in a.keys() & b.keys()):
        return [f"The runs offer different options for {count} questions, which alone can change a model's choice."]
    return []


def _text_of(item: ProbeRow) -> tuple[str, str]:
    """Return what pairs an item across runs, whose ids may differ. A prompt needs the original's same reply too."""
    return (item.cluster, item.question) if isinstance(item, ItemRow) else ("", digest(item.messages, item.dense.text))


def _by_model(items: Sequence[ProbeRow]) -> dict[tuple[str, str], dict[Hashable, ProbeRow]]:
    tables: dict[tuple[str, str], dict[Hashable, ProbeRow]] = {}
    for item in items:
        table = tables.setdefault((item.data_name, item.label), {})
        key = _text_of(item), 0
        while key in table and isinstance(item, ItemRow):  # A question may be asked again with other options.
            key = key[0], key[1] + 1
        table[key] = item
    return tables


def _compare_items(
    first: Sequence[ProbeRow], second: Sequence[ProbeRow], measure: Callable[[list[Any]], Samples]
) -> Iterator[ComparedFigure]:
    models_a, models_b = _by_model(first), _by_model(second)
    pairs = [(a, b) for a, b in product(models_a, models_b) if a[0] == b[0]]
    # Like is compared with like where both runs have it, and otherwise each of A's models with each of B's.
    for a, b in [(a, b) for a, b in pairs if a == b] or pairs:
        shared = [key for key in models_a[a] if key in models_b[b]]
        if not shared:
            continue
        label = a[1] if a == b else f"{a[1]} → {b[1]}"
        samples_a = measure([models_a[a][key] for key in shared])
        samples_b = measure([models_b[b][key] for key in shared])
        for name, (of_a, clusters) in samples_a.items():
            of_b = samples_b[name][0] if name in samples_b else []
            if len(of_b) == len(of_a):
                # Differences are shown in points, which a divergence does not have.
                paired = None if name == "KL" else clustered_difference(np.subtract(of_b, of_a, dtype=float), clusters)
                yield _means(f"{a[0]}, {label}: {name}", of_a, of_b, paired)


def _question_samples(rows: list[ItemRow]) -> Samples:
    scores: dict[str, list[Any]] = {form: [row.pruned.is_right(form) for row in rows] for form in ANSWER_FORMATS}
    scores["F1"] = [row.pruned.open.f1 for row in rows]
    clusters = [row.cluster for row in rows]
    # Some servers score no options.
    return {name: (values, clusters) for name, values in scores.items() if None not in values}


def _reply_samples(rows: list[PromptRow]) -> Samples:
    prompts = list(range(len(rows)))
    samples: Samples = {
        "same reply": ([row.departs is None for row in rows], prompts),
        "loops": ([row.pruned.loops for row in rows], prompts),
    }
    if known := [row for row in rows if row.answers]:
        samples["right"] = [bool(row.pruned.right) for row in known], list(range(len(known)))
    if calling := [row for row in rows if row.dense.calls]:
        samples["same tool call"] = [row.outcome == "same call" for row in calling], list(range(len(calling)))
    if forced := [row.along for row in rows if row.along]:
        owners = [index for index, reply in enumerate(forced) for _ in reply.kl]
        samples["same top token"] = [reply.same_top / len(reply.kl) for reply in forced for _ in reply.kl], owners
        if sum(reply.unseen for reply in forced) <= MAX_UNSEEN * len(owners):
            samples["KL"] = [kl for reply in forced for kl in reply.kl], owners
    return samples


def comparison_outline(comparison: Comparison) -> Outline:
    settings = [[f"--{key}", *pair, ""] for key, pair in comparison.settings.items()]
    rows = [*settings, *map(_row, comparison.differences)]
    help = "A plus means that B is better." if any(row[-1].startswith(("+", "-")) for row in rows) else ""
    table = Table(f"A is {comparison.a}, and B is {comparison.b}", ["", "A", "B", "B against A"], rows, help)
    sentences = [] if settings else ["Their settings are the same."]
    return Outline(_headline(comparison.differences), table, warnings=comparison.warnings, sentences=sentences)


def _headline(figures: Sequence[ComparedFigure]) -> str:
    if sizes := [figure for figure in figures if figure.what == "bytes"]:
        size = _ratio(sizes[0], RATIOS["bytes"]).replace("the same", "the same size")
        quality = next((figure for figure in figures if figure.what not in COSTS), None)
        if quality is None or quality.what in ("latency_ms", "speedup"):
            return f"Against A, B is {size}. They share no measure of quality."
        if quality.paired:
            return f"Against A, B is {size}, with {loss_in_words(negated(quality.paired))}."
        name, a, b, _ = _row(quality)
        return f"Against A, B is {size}, and its {name} is {b}, not {a}."
    if gains := [negated(row.paired) if _counts_loops(row) else row.paired for row in figures if row.paired]:
        better = sum(gain.low is not None and gain.low > 0 for gain in gains)
        worse = sum(gain.high is not None and gain.high < 0 for gain in gains)
        return f"B is clearly better than A on {better} of {len(gains)} figures, and clearly worse on {worse}."
    if len(figures) == 1:
        name, a, b, _ = _row(figures[0])
        return f"B's {name} is {b}, and A's is {a}."
    return "A and B were not tested on the same examples, so no difference has an interval."


def _counts_loops(figure: ComparedFigure) -> bool:
    return figure.what.endswith(": loops")


def _row(figure: ComparedFigure) -> list[str]:
    a, b = figure.a, figure.b
    subject, colon, key = figure.what.removeprefix(f"{UNKNOWN_LANGUAGE}, ").rpartition(": ")
    if metric := RATIOS.get(key):
        return [subject + colon + metric.name, metric.show(a), metric.show(b), _ratio(figure, metric)]
    if _counts_loops(figure):
        return [f"{subject}: replies with no loop", percent(1 - a), percent(1 - b), signed_change(figure.paired)]
    name = subject + colon + (FORMAT_NAMES | MEASURES | {"dense": "original"}).get(key, key)
    name = re.sub(r" S=([\d.]+)$", lambda match: f", {100 * float(match[1]):g}% removed", name)
    show = number if key in ("spearman", "chrf", "agreement") or not 0 <= a <= 1 else percent
    difference = points(figure.paired) if figure.paired else f"{100 * (b - a):+.1f}"
    return [name, show(a), show(b), f"{difference} points"]


def _ratio(figure: ComparedFigure, metric: MetricFormat) -> str:
    if figure.a == figure.b:
        return "the same"
    if not figure.a:
        return MISSING
    share = abs(figure.b / figure.a - 1)
    return f"{percent(share, 0 if share >= 0.1 else 1)} {metric.lower if figure.b < figure.a else metric.higher}"
