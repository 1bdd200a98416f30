"""`compare`: run B minus run A, paired on the same images or questions wherever both have them."""

from itertools import count, product

import numpy as np

from prunelab.errors import InputError
from prunelab.files import Json, read_json
from prunelab.report.formats import finished_document
from prunelab.report.items import read_items
from prunelab.report.tables import FORMATS, Table
from prunelab.report.text import NOTHING, points
from prunelab.runs.folder import Run
from prunelab.stats import clustered_difference, crossed_effect
from prunelab.verdicts.bits import unpack

COMPARABLE_SETTINGS = ("window", "test_size", "perplexity_windows", "max_new_tokens", "choice_score")


def compare_runs(first: Run, second: Run) -> Json:
    a, b = finished_document(first), finished_document(second)
    if a["kind"] != b["kind"]:
        raise InputError(f"A {a['kind']} run and a {b['kind']} run have no figures in common. Give two of one kind.")
    if a["kind"] == "probe":
        rows = _questions(read_items(first), read_items(second))
    else:
        rows = _images(first, second) + _single_figures(a, b)
    warnings = _warnings(first, second) + ["The runs have no cell or question in common."] * (not rows)
    return {"a": first.id, "b": second.id, "kind": a["kind"], "differences": rows, "warnings": warnings}


def comparison_table(comparison: Json) -> Table:
    rows = [
        [row["what"], f"{row['a']:.4g}", f"{row['b']:.4g}", points(row["paired"]) if row["paired"] else NOTHING]
        for row in comparison["differences"]
    ]
    return Table(f"A = {comparison['a']}, B = {comparison['b']}", ["", "A", "B", "B − A, paired points"], rows)


def _warnings(first: Run, second: Run) -> list[str]:
    a, b = first.provenance, second.provenance
    inputs = [{role: each["fingerprint"] for role, each in side.get("inputs", {}).items()} for side in (a, b)]
    warnings = [
        f"The runs differ in their {role}."
        for role in inputs[0]
        if inputs[1].get(role, inputs[0][role]) != inputs[0][role]
    ]
    wordings = [side.get("prompts", {}) for side in (a, b)]
    if any(wordings[1].get(language, wording) != wording for language, wording in wordings[0].items()):
        warnings.append("The runs differ in their prompts.")
    specs = [run.spec.model_dump() | {"dtype": run.provenance.get("dtype")} for run in (first, second)]
    return warnings + [
        f"The runs differ in {key}: {specs[0].get(key) or 'default'} and {specs[1].get(key) or 'default'}."
        for key in (*COMPARABLE_SETTINGS, "dtype")
        if specs[0].get(key) != specs[1].get(key)
    ]


def _single_figures(a: Json, b: Json) -> list[Json]:
    ours, theirs = a.get("pruned", a), b.get("pruned", b)
    keys = ("accuracy",) if a["kind"] == "finetune" else ("perplexity", "parameters", "flops", "bytes", "latency_ms")
    shared = [key for key in keys if a["kind"] != "study" and ours.get(key) is not None and theirs.get(key) is not None]
    return [{"what": key, "a": ours[key], "b": theirs[key], "paired": None} for key in shared]


def _per_image(run: Run) -> dict[str, np.ndarray]:
    """(seeds, images) for each thing that was measured."""
    cells = [
        cell for path in (run.path / "cells").glob("*.json") if "correct" in (cell := read_json(path)).get("detail", {})
    ]
    tables: dict[str, list[np.ndarray]] = {}
    for cell in sorted(cells, key=lambda cell: cell.get("seed", 0)):
        name = {"feature": cell.get("feature"), "baseline": cell.get("method")}.get(cell.get("role")) or cell.get(
            "role"
        )
        control = "" if cell.get("optimizer", "dbo") == "dbo" else f" {cell['optimizer']}"
        where = f" S={cell['sparsity']:g}" if name and "sparsity" in cell else ""
        tables.setdefault(f"{name or 'accuracy'}{control}{where}", []).append(unpack(cell["detail"]["correct"]))
    return {name: np.array(rows, float) for name, rows in sorted(tables.items())}


def _images(first: Run, second: Run) -> list[Json]:
    a, b = _per_image(first), _per_image(second)
    same_images = first.provenance.get("held_out") == second.provenance.get("held_out")
    rows = []
    for name in [name for name in a if name in b]:
        seeds = min(len(a[name]), len(b[name]))
        ours, theirs = a[name][:seeds], b[name][:seeds]
        paired = crossed_effect(theirs - ours).summary(0.05) if same_images else None
        rows.append({"what": name, "a": float(ours.mean()), "b": float(theirs.mean()), "paired": paired})
    return rows


def _by_model(items: list[Json]) -> dict[tuple[str, str], dict[tuple[str, str, int], Json]]:
    """Keyed by text, since ids differ between files; a passage may ask the same question twice."""
    tables: dict[tuple[str, str], dict[tuple[str, str, int], Json]] = {}
    for item in items:
        table = tables.setdefault((item["language"], item["label"]), {})
        keys = ((item["cluster"], item["question"], repeat) for repeat in count())
        table[next(key for key in keys if key not in table)] = item
    return tables


def _questions(first: list[Json], second: list[Json]) -> list[Json]:
    sides = [_by_model(first), _by_model(second)]
    pairs = [(a, b) for a, b in product(*sides) if a[0] == b[0]]
    rows = []
    # Like with like where both runs have it; otherwise each of A's models with each of B's.
    for a, b in [(a, b) for a, b in pairs if a == b] or pairs:
        shared = [key for key in sides[0][a] if key in sides[1][b]]
        label = a[1] if a == b else f"{a[1]} → {b[1]}"
        for name, (part, key) in (
            ({name: (name, "right") for name in FORMATS} | {"F1": ("open", "f1")}).items() if shared else ()
        ):
            ours, theirs = (
                np.array([table[each]["pruned"][part][key] for each in shared], float)
                for table in (sides[0][a], sides[1][b])
            )
            paired = clustered_difference(theirs - ours, [cluster for cluster, *_ in shared])
            rows.append(
                {
                    "what": f"{a[0]}, {label}: {name}",
                    "a": float(ours.mean()),
                    "b": float(theirs.mean()),
                    "paired": paired,
                }
            )
    return rows
