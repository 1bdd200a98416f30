"""A probe's questions, as stored in the run's items.jsonl."""

import json

from prunelab.files import Json
from prunelab.runs.folder import Run


def read_items(run: Run) -> list[Json]:
    path = run.path / "items.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def recovered_by(item: Json) -> list[str]:
    """What brought back an answer that the pruned model's greedy output missed."""
    marks = {} if item["pruned"]["open"]["right"] else item["pruned"].get("recovery", {}).get("right", {})
    names = {
        "top_beam": "top beam",
        "any_beam": "a beam",
        "majority": "majority",
        "any_sample": "a sample",
        "example": "the example",
    }
    return [name for key, name in names.items() if marks.get(key)]


def flat_item(item: Json) -> Json:
    """One spreadsheet row."""
    row = {key: item[key] for key in ("language", "label", "id", "question", "outcome", "fate")}
    row |= {"answers": " | ".join(item["answers"]), "options": " | ".join(item["options"])}
    for model in ("dense", "pruned"):
        record = item[model]
        row |= {f"{model}_output": record["open"]["text"], f"{model}_first_rank": record["gold"]["first_rank"]}
        row |= {f"{model}_{name}": record[name]["right"] for name in ("open", "prompted", "choice")}
    return row | {"recovered_by": ", ".join(recovered_by(item)), "passage": item["passage"]}
