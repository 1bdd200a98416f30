"""A finished run as CSV."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from prunelab.files import Json
from prunelab.report.jobs.items import Row, flat_item
from prunelab.report.jobs.shrink import steps_in
from prunelab.report.text import printable
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult


def spreadsheet(model: str, result: JobResult, items: list[Row]) -> bytes:
    # With a byte-order mark, or Excel misreads every other script.
    return _csv(_records(model, result, items)).encode("utf-8-sig")


def flat_pairs(value: Any, name: str = "") -> Iterator[list[Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flat_pairs(inner, f"{name}.{key}" if name else key)
    else:
        yield [name, value]


def _records(model: str, result: JobResult, items: list[Row]) -> list[Json]:
    match result:
        case ProbeResult():
            return list(map(flat_item, items))
        case ShrinkResult():
            return [
                {"point": place, "chosen": place == result.chosen, "steps": steps_in(point)}
                | dict(flat_pairs(point.model_dump(exclude={"role", "steps", "blocks"})))
                for place, point in enumerate(result.frontier, 1)
            ]
        case StudyResult():
            return [cell.model_dump() for cell in (*result.cells, *result.plateau, *result.baselines, *result.controls)]
        case PruneResult():
            head, sides = (
                {"method": result.method, "sparsity": result.sparsity},
                {"dense": result.dense, "pruned": result.pruned},
            )
            return [{"model": name} | head | dict(flat_pairs(side.model_dump())) for name, side in sides.items()]
    return [{"model": model} | result.model_dump(include={"accuracy", "train_size", "test_size"})]


def _csv(records: list[Json]) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return " ".join(map(str, value)).join("[]") if isinstance(value, list) else value
        # A spreadsheet would run these as a formula.
        return ("'" if value.lstrip()[:1] in tuple("=+-@") else "") + printable(value)

    writer = csv.DictWriter(file := io.StringIO(), list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
    return file.getvalue()
