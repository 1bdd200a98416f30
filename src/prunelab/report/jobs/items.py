"""A probe's questions and prompts, as stored in the run's items.jsonl."""

import json
from collections.abc import Sequence
from contextlib import suppress
from math import inf

from prunelab.files import Json, staged
from prunelab.results.probe import FORMATS, ItemRow, ProbeResult, PromptRow
from prunelab.runs.folder import Run

Row = ItemRow | PromptRow
RECOVERED_BY = {
    "top_beam": "top beam",
    "any_beam": "a beam",
    "majority": "majority",
    "any_sample": "a sample",
    "example": "the example",
}


def write_items(run: Run, rows: Sequence[Row]) -> None:
    with staged(run.path / "items.jsonl") as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row.model_dump()) + "\n" for row in rows)


def read_rows(run: Run) -> list[Row]:
    """The rows that are whole. `torn_note` tells of the others."""
    path, rows = run.path / "items.jsonl", list[Row]()
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, AttributeError):
            fields = json.loads(line)
            rows.append((PromptRow if fields.get("suite") == "prompts" else ItemRow).model_validate(fields))
    return rows


def read_items(run: Run) -> list[ItemRow]:
    return questions_in(read_rows(run))


def questions_in(rows: Sequence[Row]) -> list[ItemRow]:
    return [row for row in rows if isinstance(row, ItemRow)]


def worst_prompts(rows: Sequence[Row]) -> list[PromptRow]:
    """All of them, by falling KL divergence; without it, loops and then early departures come first."""

    def distance(row: PromptRow) -> tuple[float, bool, float]:
        is_new_loop = row.pruned.loops and not row.dense.loops
        return row.along.mean_kl if row.along else 0, is_new_loop, -inf if row.departs is None else -row.departs

    return sorted((row for row in rows if isinstance(row, PromptRow)), key=distance, reverse=True)


def torn_note(run: Run, rows: Sequence[Row]) -> list[str]:
    result = run.typed_result()
    expected = sum(each.items for each in result.results) if isinstance(result, ProbeResult) else 0
    lost = f"{expected - len(rows)} of {expected} questions in items.jsonl of run {run.id} are damaged, and left out."
    return [f"{lost} `prunelab resume {run.id}` makes them anew."] * (len(rows) < expected)


def is_torn(run: Run) -> bool:
    return run.status == "done" and bool(torn_note(run, read_rows(run)))


def recovered_by(item: ItemRow) -> list[str]:
    """What brought back an answer that the pruned model's greedy output missed."""
    marks = item.pruned.recovery.right if item.pruned.recovery and not item.pruned.open.right else {}
    return [name for key, name in RECOVERED_BY.items() if marks.get(key)]


def flat_item(item: Row) -> Json:
    """One spreadsheet row."""
    if isinstance(item, PromptRow):
        return _flat_prompt(item)
    row = {key: getattr(item, key) for key in ("language", "label", "id", "question", "outcome", "fate")}
    row |= {"answers": " | ".join(item.answers), "options": " | ".join(item.options)}
    for model, record in (("dense", item.dense), ("pruned", item.pruned)):
        row |= {f"{model}_output": record.open.text, f"{model}_first_rank": record.gold and record.gold.first_rank}
        row |= {f"{model}_{name}": record.is_right(name) for name in FORMATS}
    row |= {"recovered_by": ", ".join(recovered_by(item)), "passage": item.passage}
    return row | {"suite": item.suite, "source": item.source}


def _flat_prompt(item: PromptRow) -> Json:
    row = {key: getattr(item, key) for key in ("label", "id", "suite", "source", "outcome", "departs")}
    row |= {"prompt": item.messages[-1]["content"], "dense_output": item.dense.text, "pruned_output": item.pruned.text}
    along = item.along
    return row | {"kl": along and along.mean_kl, "same_top": along and along.same_top / len(along.kl)}
