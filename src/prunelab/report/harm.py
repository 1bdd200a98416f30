"""The classes and examples that a prune or a shrink broke, as stored in the run's harm.json."""

from contextlib import suppress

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
    """A shrink's result has the worst few too, which is all that earlier releases kept."""
    with suppress(OSError, ValueError):
        return Harm.model_validate(read_json(run.path / FILE))
    if isinstance(result := run.typed_result(), ShrinkResult):
        return Harm(noun=result.examples, classes=result.classes, examples=result.harmed, total=len(result.harmed))
    return None


def harm_tables(harm: Harm | None) -> list[Table]:
    if harm is None:
        return []
    classes = [[each.name, str(each.count), f"{each.dense:.0%}", f"{each.pruned:.0%}"] for each in harm.classes]
    examples, has_gold = harm.examples[:ON_A_PAGE], any(each.gold for each in harm.examples)
    return [
        Table("The classes that suffered most", ["class", harm.noun, "right before", "right now"], classes[:ON_A_PAGE]),
        Table(
            f"The {harm.noun} that suffered most"
            + f" ({len(examples)} of {harm.total:,})" * (harm.total > len(examples)),
            [harm.noun[:-1], *["right answer"] * has_gold, "before", "now"],
            [[each.example, *[each.gold or ""] * has_gold, each.dense, each.pruned] for each in examples],
            has_prose=harm.noun == "prompts",
            pictures=[each.thumbnail for each in examples if each.thumbnail],
        ),
    ]
