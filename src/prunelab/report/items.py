"""A probe's questions, as stored in the run's items.jsonl."""

import json
from collections.abc import Sequence
from contextlib import suppress

from prunelab.files import Json, staged
from prunelab.results.probe import FORMATS, ItemRow, ProbeResult
from prunelab.runs.folder import Run

RECOVERED_BY = {
    "top_beam": "top beam",
    "any_beam": "a beam",
    "majority": "majority",
    "any_sample": "a sample",
    "example": "the example",
}


def write_items(run: Run, rows: Sequence[ItemRow]) -> None:
    with staged(run.path / "items.jsonl") as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row.model_dump()) + "\n" for row in rows)


def read_items(run: Run) -> list[ItemRow]:
    """The rows that are whole. `torn_note` tells of the others."""
    path, rows = run.path / "items.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            rows.append(ItemRow.model_validate(json.loads(line)))
    return rows


def torn_note(run: Run, rows: Sequence[ItemRow]) -> list[str]:
    result = run.typed_result()
    expected = sum(each.items for each in result.results) if isinstance(result, ProbeResult) else 0
    lost = f"{expected - len(rows)} of {expected} questions in items.jsonl of run {run.id} are damaged, and left out."
    return [f"{lost} `prunelab resume {run.id}` makes them anew."] * (len(rows) < expected)


def is_torn(run: Run) -> bool:
    return run.status == "done" and bool(torn_note(run, read_items(run)))


def recovered_by(item: ItemRow) -> list[str]:
    """What brought back an answer that the pruned model's greedy output missed."""
    marks = item.pruned.recovery.right if item.pruned.recovery and not item.pruned.open.right else {}
    return [name for key, name in RECOVERED_BY.items() if marks.get(key)]


def flat_item(item: ItemRow) -> Json:
    """One spreadsheet row."""
    row = {key: getattr(item, key) for key in ("language", "label", "id", "question", "outcome", "fate")}
    row |= {"answers": " | ".join(item.answers), "options": " | ".join(item.options)}
    for model, record in (("dense", item.dense), ("pruned", item.pruned)):
        row |= {f"{model}_output": record.open.text, f"{model}_first_rank": record.gold.first_rank}
        row |= {f"{model}_{name}": record.is_right(name) for name in FORMATS}
    return row | {"recovered_by": ", ".join(recovered_by(item)), "passage": item.passage}
