"""The classes and examples that a prune or a shrink broke, as stored in the run's harm.json."""

from prunelab.errors import InputError
from prunelab.files import read_json, write_json
from prunelab.report.outline import Table
from prunelab.results.harm import Harm
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.folder import Run

FILE = "harm.json"
ON_A_PAGE = 24


def write_harm(run: Run, harm: Harm) -> None:
    write_json(run.path / FILE, harm.model_dump())


def read_harm(run: Run) -> Harm | None:
    """Return what a run broke. A shrink that has no harm.json gives the worst few, which its result holds."""
    if (path := run.path / FILE).exists():
        try:
            return Harm.model_validate(read_json(path))
        except ValueError as error:
            raise InputError(f"{path} is damaged. Restore it, or delete it to go on without its examples.") from error
    if isinstance(result := run.typed_result(), ShrinkResult):
        return Harm(noun=result.examples, classes=result.classes, examples=result.harmed, total=None)
    return None


def harm_tables(harm: Harm | None) -> list[Table]:
    if harm is None:
        return []
    classes = [[each.name, str(each.count), f"{each.dense:.0%}", f"{each.pruned:.0%}"] for each in harm.classes]
    examples, has_gold = harm.examples[:ON_A_PAGE], any(each.gold for each in harm.examples)
    of_all = f" ({len(examples)} of {harm.total:,})" if (harm.total or 0) > len(examples) else ""
    return [
        Table("The classes that suffered most", ["class", harm.noun, "right before", "right now"], classes[:ON_A_PAGE]),
        Table(
            f"The {harm.noun} that suffered most{of_all}",
            [harm.noun[:-1], *["right answer"] * has_gold, "before", "now"],
            [[each.example, *[each.gold or ""] * has_gold, each.dense, each.pruned] for each in examples],
            has_prose=harm.noun == "prompts",
            pictures=[each.thumbnail for each in examples if each.thumbnail],
        ),
    ]
