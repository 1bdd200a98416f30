"""A run's items: a probe's questions and prompts in items.jsonl, and what a prune or a shrink broke in harm.json."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf

from prunelab.errors import InputError
from prunelab.files import Json, read_json, staged, write_json
from prunelab.report.jobs.probe import OUTCOME_NAMES
from prunelab.report.outline import Table
from prunelab.report.text import number, truncated
from prunelab.results.base import Result
from prunelab.results.probe import ANSWER_FORMATS, ItemRow, ProbeResult, PromptRow
from prunelab.results.prune import Harm
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.folder import Run

ProbeRow = ItemRow | PromptRow
MAX_QUESTIONS, MAX_PROMPTS = 300, 10  # on a page, the latter for each model; the CSV has them all
PROMPT_CHARACTERS = 600
RECOVERED_BY = {
    "top_beam": "top beam",
    "any_beam": "a beam",
    "majority": "majority",
    "any_sample": "a sample",
    "example": "the example",
}
AGREEING_OUTCOMES = ("same call", "no call in either")
HARM_FILE = "harm.json"
MAX_HARMED = 24  # rows of a table on a page


def write_items(run: Run, rows: Sequence[ProbeRow]) -> None:
    with staged(run.path / "items.jsonl") as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row.model_dump()) + "\n" for row in rows)


def read_rows(run: Run) -> list[ProbeRow]:
    """Return the rows that can be read. `torn_note` reports the others."""
    path = run.path / "items.jsonl"
    rows: list[ProbeRow] = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, AttributeError):
            fields = json.loads(line)
            rows.append((PromptRow if fields.get("suite") in ("prompts", "tools") else ItemRow).model_validate(fields))
    return rows


def read_items(run: Run) -> list[ItemRow]:
    return questions_in(read_rows(run))


def questions_in(rows: Sequence[ProbeRow]) -> list[ItemRow]:
    return [row for row in rows if isinstance(row, ItemRow)]


def worst_prompts(rows: Sequence[ProbeRow]) -> list[PromptRow]:
    """Return the prompts by falling KL divergence. Without it, loops and then early departures come first."""

    def distance(row: PromptRow) -> tuple[float, bool, float]:
        is_new_loop = row.pruned.loops and not row.dense.loops
        return row.mean_kl or 0, is_new_loop, -inf if row.departs is None else -row.departs

    return sorted((row for row in rows if isinstance(row, PromptRow)), key=distance, reverse=True)


def torn_note(run: Run, rows: Sequence[ProbeRow]) -> list[str]:
    result = run.typed_result()
    expected = sum(model.items for model in result.results) if isinstance(result, ProbeResult) else 0
    lost = f"{expected - len(rows)} of {expected} questions in items.jsonl of run {run.id} are damaged, and left out."
    return [f"{lost} `prunelab resume {run.id}` makes them anew."] if len(rows) < expected else []


def is_torn(run: Run) -> bool:
    return run.status == "done" and bool(torn_note(run, read_rows(run)))


def recovered_by(item: ItemRow) -> str:
    """Return the ways of decoding that brought back an answer that the pruned model's greedy output missed."""
    marks = item.pruned.recovery.right if item.pruned.recovery and not item.pruned.open.right else {}
    return ", ".join(name for key, name in RECOVERED_BY.items() if marks.get(key))


def item_tables(rows: Sequence[ProbeRow]) -> Iterator[Table]:
    """Yield a page's tables of the answers that were lost, and of each model's worst prompts."""
    lost = [item for item in questions_in(rows) if item.dense.open.right and not item.pruned.open.right]
    lost.sort(key=lambda item: item.outcome)
    cells = [
        [item.title, item.question, item.answers[0], item.pruned.open.text, outcome_of(item), recovered_by(item)]
        for item in lost[:MAX_QUESTIONS]
    ]
    title = f"Answers that it no longer generates ({len(cells)} of {len(lost)})"
    yield Table(title, ["", "question", "right answer", "its answer", "outcome", "recovered by"], cells)
    with_tools = [row for row in worst_prompts(rows) if row.tools and row.outcome not in AGREEING_OUTCOMES]
    cells = [
        [row.label, truncated(row.prompt, PROMPT_CHARACTERS), row.dense.text, row.pruned.text, row.outcome]
        for row in with_tools[:MAX_QUESTIONS]
    ]
    title = f"Tool calls that differ ({len(cells)} of {len(with_tools)})"
    yield Table(title, ["", "prompt", "the original replies", "it now replies", "outcome"], cells, has_prose=True)
    changed = [row for row in worst_prompts(rows) if not row.tools and (row.departs is not None or row.mean_kl)]
    for label in sorted({row.label for row in changed}):
        worst = [row for row in changed if row.label == label][:MAX_PROMPTS]
        cells = [
            [truncated(row.prompt, PROMPT_CHARACTERS), row.dense.text, row.pruned.text, number(row.mean_kl, ".3g")]
            for row in worst
        ]
        title = f"{label}: the {len(cells)} prompts where it strays most"
        yield Table(title, ["prompt", "the original replies", "it now replies", "KL"], cells, has_prose=True)


def outcome_of(item: ItemRow) -> str:
    return ", ".join(filter(None, [OUTCOME_NAMES[item.outcome], item.fate]))


def csv_record(item: ProbeRow) -> Json:
    if isinstance(item, PromptRow):
        row = {key: getattr(item, key) for key in ("label", "id", "suite", "source", "outcome", "departs", "prompt")}
        row |= {"dense_output": item.dense.text, "pruned_output": item.pruned.text}
        row |= {"kl": item.mean_kl, "same_top": item.along and item.along.same_top / len(item.along.kl)}
        return row | _where_measured(item.dense, item.pruned, "right", "reasoning_tokens")
    row = {key: getattr(item, key) for key in ("language", "label", "id", "question", "outcome", "fate")}
    row |= {"answers": " | ".join(item.answers), "options": " | ".join(item.options)}
    for model, record in (("dense", item.dense), ("pruned", item.pruned)):
        row |= {f"{model}_output": record.open.text, f"{model}_first_rank": record.gold and record.gold.first_rank}
        row |= {f"{model}_{name}": record.is_right(name) for name in ANSWER_FORMATS}
    row |= {"recovered_by": recovered_by(item), "passage": item.passage}
    row |= {"suite": item.suite, "source": item.source}
    return row | _where_measured(item.dense.open, item.pruned.open, "reasoning_tokens")


def _where_measured(dense: Result, pruned: Result, *keys: str) -> Json:
    values = {
        f"{side}_{key}": getattr(reply, key) for key in keys for side, reply in (("dense", dense), ("pruned", pruned))
    }
    return {key: value for key, value in values.items() if value is not None}


def write_harm(run: Run, harm: Harm) -> None:
    write_json(run.path / HARM_FILE, harm.model_dump())


def read_harm(run: Run) -> Harm | None:
    """Return what a run broke. A shrink that has no harm.json gives the worst few, which its result holds."""
    if (path := run.path / HARM_FILE).exists():
        try:
            return Harm.model_validate(read_json(path))
        except ValueError as error:
            raise InputError(f"{path} is damaged. Restore it, or delete it to go on without its examples.") from error
    result = run.typed_result()
    if isinstance(result, ShrinkResult):
        return Harm(noun=result.examples, classes=result.classes, examples=result.harmed, total=None)
    return None


def harm_tables(harm: Harm | None) -> list[Table]:
    if harm is None:
        return []
    classes = [[row.name, str(row.count), f"{row.dense:.0%}", f"{row.pruned:.0%}"] for row in harm.classes[:MAX_HARMED]]
    examples = harm.examples[:MAX_HARMED]
    of_all = f" ({len(examples)} of {harm.total:,})" if (harm.total or 0) > len(examples) else ""
    columns = {"example": harm.noun[:-1], "gold": "right answer", "dense": "before", "pruned": "now"}
    if not any(example.gold for example in harm.examples):
        del columns["gold"]
    return [
        Table("The classes that suffered most", ["class", harm.noun, "right before", "right now"], classes),
        Table(
            f"The {harm.noun} that suffered most{of_all}",
            list(columns.values()),
            [[getattr(example, key) or "" for key in columns] for example in examples],
            has_prose=harm.noun == "prompts",
            pictures=[example.thumbnail for example in examples if example.thumbnail],
        ),
    ]
