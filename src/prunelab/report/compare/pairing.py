"""`compare`: run B minus run A, paired on the same images or questions wherever both have them."""

from contextlib import suppress
from itertools import count, product
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from prunelab.errors import InputError, shortened
from prunelab.files import digest, read_json
from prunelab.report.jobs.items import questions_in, read_rows, torn_note, worst_prompts
from prunelab.results.base import Difference, unpack
from prunelab.results.comparison import ComparedFigure, Comparison
from prunelab.results.finetune import FinetuneResult
from prunelab.results.jobs import JobResult
from prunelab.results.probe import FORMATS, ItemRow, ProbeResult, PromptRow
from prunelab.results.prune import PruneCell, PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import DenseCell, FeatureCell, StudyCell, curve_name
from prunelab.runs.folder import Run
from prunelab.specs.load import as_text, flag_of
from prunelab.specs.probing import Prompts
from prunelab.stats import clustered_difference, crossed_effect, mean_interval
from prunelab.verdicts.divergence import MOST_UNSEEN

COMPARABLE_SETTINGS = ("window", "test_size", "perplexity_windows", "max_new_tokens", "choice_score")


def compare_runs(first: Run, second: Run) -> Comparison:
    a, b, kind = first.typed_result(), second.typed_result(), first.spec.kind
    if type(a) is not type(b):
        raise InputError(f"A {kind} run and a {second.spec.kind} run have no figures in common. Give two of one kind.")
    warnings = _warnings(first, second)
    if isinstance(a, ProbeResult):
        items = read_rows(first), read_rows(second)
        rows = _questions(*map(questions_in, items)) + _prompts(*map(worst_prompts, items))
        warnings += _other_options(*map(questions_in, items))
        warnings += torn_note(first, items[0]) + torn_note(second, items[1])
    else:
        rows = _images(first, second, warnings) + _single_figures(a, b)
    warnings += ["The runs have no figure or question in common."] * (not rows)
    return Comparison(
        a=first.id, b=second.id, kind=kind, differences=rows, settings=_settings(first, second), warnings=warnings
    )


def _settings(first: Run, second: Run) -> dict[str, tuple[str, str]]:
    def typed(key: str, value: Any) -> str:
        if key == "steps":
            return "; ".join(" ".join(map(as_text, step.values())) for step in value)
        return as_text(value)

    a, b = first.spec.model_dump(), second.spec.model_dump()
    pairs = {flag_of(key): (typed(key, a[key]), typed(key, b[key])) for key in a if a[key] != b[key]}
    return {key: (shortened(x) or "default", shortened(y) or "default") for key, (x, y) in pairs.items()}


def _warnings(first: Run, second: Run) -> list[str]:
    a, b = first.provenance, second.provenance
    inputs = [{role: each["fingerprint"] for role, each in side.get("inputs", {}).items()} for side in (a, b)]
    warnings = [
        f"The runs differ in their {role}."
        for role in inputs[0]
        if inputs[1].get(role, inputs[0][role]) != inputs[0][role]
    ]
    wordings = [{name: Prompts(**each) for name, each in side.get("prompts", {}).items()} for side in (a, b)]
    if any(wordings[1].get(language, wording) != wording for language, wording in wordings[0].items()):
        warnings.append("The runs differ in their prompts.")
    specs = [run.spec.model_dump() | {"dtype": run.provenance.get("dtype")} for run in (first, second)]
    return warnings + [
        f"The runs differ in {key}: {specs[0].get(key) or 'default'} and {specs[1].get(key) or 'default'}."
        for key in (*COMPARABLE_SETTINGS, "dtype")
        if specs[0].get(key) != specs[1].get(key)
    ]


def _single_figures(a: JobResult, b: JobResult) -> list[ComparedFigure]:
    pairs: dict[str, tuple[Any, Any]] = {}
    if isinstance(a, FinetuneResult) and isinstance(b, FinetuneResult):
        pairs["accuracy"] = (a.accuracy, b.accuracy)
    if isinstance(a, PruneResult) and isinstance(b, PruneResult):
        keys = (
            "perplexity",
            "bits_per_byte",
            "spearman",
            "chrf",
            "word_error_rate",
            "character_error_rate",
            "agreement",
            "parameters",
            "flops",
            "bytes",
            "latency_ms",
        )
        pairs = {key: (getattr(a.pruned, key), getattr(b.pruned, key)) for key in keys}
    if isinstance(a, ShrinkResult) and isinstance(b, ShrinkResult):
        pairs = {key: (getattr(a.pruned, key), getattr(b.pruned, key)) for key in ("bytes", "flops")}
        pairs |= {"speedup": (a.speedup, b.speedup)} | (
            {a.measure: (a.quality, b.quality)} if a.measure == b.measure else {}
        )
    return [
        ComparedFigure(what=key, a=pair[0], b=pair[1], paired=None) for key, pair in pairs.items() if None not in pair
    ]


def _per_image(run: Run, warnings: list[str]) -> dict[str, np.ndarray]:
    """(seeds, images) for each thing that was measured."""
    reader: TypeAdapter[StudyCell | PruneCell] = TypeAdapter(StudyCell | PruneCell)
    cells = []
    for path in (run.path / "cells").glob("*.json"):
        try:
            fields = read_json(path)
        except ValueError:
            warnings.append(f"The saved result {path.name} of run {run.id} is damaged, and left out.")
            continue
        with suppress(ValueError):  # other kinds of cell hold no images
            cells.append(reader.validate_python(fields))
    tables: dict[str, list[np.ndarray]] = {}
    for cell in sorted(cells, key=lambda cell: getattr(cell, "seed", 0)):
        if cell.detail:
            tables.setdefault(_name_of(cell), []).append(unpack(cell.detail.correct))
    together = getattr(run.typed_result(), "per_example", 1) if run.spec.kind == "study" else 1  # a window's tokens
    return {name: np.reshape(rows, (len(rows), -1, together)).mean(-1) for name, rows in sorted(tables.items())}


def _name_of(cell: StudyCell | PruneCell) -> str:
    if isinstance(cell, PruneCell | DenseCell):
        return "accuracy" if isinstance(cell, PruneCell) else "dense"
    control = f" {cell.optimizer}" if isinstance(cell, FeatureCell) and cell.optimizer != "dbo" else ""
    return f"{curve_name(cell)}{control} S={cell.sparsity:g}"


def _images(first: Run, second: Run, warnings: list[str]) -> list[ComparedFigure]:
    a, b = _per_image(first, warnings), _per_image(second, warnings)
    same_images = first.provenance.get("held_out") == second.provenance.get("held_out")
    rows = []
    for name in [name for name in a if name in b]:
        seeds = min(len(a[name]), len(b[name]))
        ours, theirs = a[name][:seeds], b[name][:seeds]
        paired = _difference_on_images(theirs - ours) if same_images else None
        rows.append(ComparedFigure(what=name, a=float(ours.mean()), b=float(theirs.mean()), paired=paired))
    return rows


def _difference_on_images(differences: np.ndarray) -> Difference:
    """Return the mean of a (seeds, images) table. Seeds that disagree widen the interval over the images."""
    over_images, crossed = mean_interval(differences.mean(0)), crossed_effect(differences).summary(0.05)
    low, high = over_images.low, over_images.high
    if len(differences) > 1:
        low, high = max(-1.0, min(low, crossed.low)), min(1.0, max(high, crossed.high))
    return crossed.model_copy(update={"low": low, "high": high})


def _other_options(first: list[ItemRow], second: list[ItemRow]) -> list[str]:
    a, b = ({(row.cluster, row.question): set(row.options) for row in rows} for rows in (first, second))
    if count := sum(a[key] != b[key] for key in a.keys() & b.keys()):
        return [f"The runs offer different options for {count} questions, which alone can change what a model picks."]
    return []


def _by_model(items: list[ItemRow]) -> dict[tuple[str, str], dict[tuple[str, str, int], ItemRow]]:
    """Keyed by text, since ids differ between files. The same words may be asked twice, with other options."""
    tables: dict[tuple[str, str], dict[tuple[str, str, int], ItemRow]] = {}
    for item in items:
        table = tables.setdefault((item.data_name, item.label), {})
        keys = ((item.cluster, item.question, repeat) for repeat in count())
        table[next(key for key in keys if key not in table)] = item
    return tables


def _questions(first: list[ItemRow], second: list[ItemRow]) -> list[ComparedFigure]:
    sides = [_by_model(first), _by_model(second)]
    pairs = [(a, b) for a, b in product(*sides) if a[0] == b[0]]
    rows = []
    # Like with like where both runs have it; otherwise each of A's models with each of B's.
    for a, b in [(a, b) for a, b in pairs if a == b] or pairs:
        shared = [key for key in sides[0][a] if key in sides[1][b]]
        label = a[1] if a == b else f"{a[1]} → {b[1]}"
        for name in (*FORMATS, "F1") if shared else ():
            scores = [[_score(table[each], name) for each in shared] for table in (sides[0][a], sides[1][b])]
            if None in scores[0] + scores[1]:  # a server that scores no options
                continue
            ours, theirs = np.array(scores, float)
            paired = clustered_difference(theirs - ours, [cluster for cluster, *_ in shared])
            what = f"{a[0]}, {label}: {name}"
            rows.append(ComparedFigure(what=what, a=float(ours.mean()), b=float(theirs.mean()), paired=paired))
    return rows


def _score(item: ItemRow, name: str) -> float | None:
    return item.pruned.open.f1 if name == "F1" else item.pruned.is_right(name)


def _prompts(first: list[PromptRow], second: list[PromptRow]) -> list[ComparedFigure]:
    """Paired where the prompt and the dense model's reply are the same."""
    sides: list[dict[str, dict[str, PromptRow]]] = [{}, {}]
    for side, own in zip(sides, (first, second), strict=True):
        for row in own:
            side.setdefault(row.label, {})[digest(row.messages, row.dense.text)] = row
    rows = []
    for a, b in sorted([(a, b) for a, b in product(*sides) if a == b] or product(*sides)):
        shared = sorted(sides[0][a].keys() & sides[1][b].keys())
        figures = [_reply_figures([table[key] for key in shared]) for table in (sides[0][a], sides[1][b])]
        for name, (ours, clusters) in figures[0].items() if shared else ():
            if name in figures[1] and len(theirs := figures[1][name][0]) == len(ours):
                # Differences are shown in points, which a divergence does not have.
                paired = None if name == "KL" else clustered_difference(theirs - ours, clusters)
                what = f"prompts, {a if a == b else f'{a} → {b}'}: {name}"
                rows.append(ComparedFigure(what=what, a=float(ours.mean()), b=float(theirs.mean()), paired=paired))
    return rows


def _reply_figures(rows: list[PromptRow]) -> dict[str, tuple[np.ndarray, list[int]]]:
    """A value for each reply or token, and the prompt that it belongs to."""
    prompts, along = list(range(len(rows))), [row.along for row in rows if row.along]
    figures = {
        "same reply": (np.array([row.departs is None for row in rows], float), prompts),
        "loops": (np.array([row.pruned.loops for row in rows], float), prompts),
    }
    if along:
        owners = [number for number, each in enumerate(along) for _ in each.kl]
        figures["same top token"] = (np.array([along[n].same_top / len(along[n].kl) for n in owners]), owners)
        if sum(each.unseen for each in along) <= MOST_UNSEEN * len(owners):
            figures["KL"] = (np.concatenate([each.kl for each in along]), owners)
    return figures
