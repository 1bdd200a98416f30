"""The classes and examples that a prune or a shrink broke, as stored in the run's harm.json."""

from prunelab.errors import InputError
from prunelab.files import read_json, write_json
from prunelab.report.outline import Table
from prunelab.results.harm import Harm
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.folder import Run

HARM_FILE = "harm.json"
MAX_HARMED = 24  # rows of a table on a page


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
