"""pydantic's complaints, in words that name the key and the remedy."""

from collections.abc import Mapping

from pydantic import ValidationError

from prunelab.errors import SpecError, unknown_name
from prunelab.specs.values import SpecTable


def problems_of(error: ValidationError, table: type[SpecTable], inner: Mapping[str, type[SpecTable]]) -> dict[str, str]:
    """`inner` has the tables that stand under `table`'s keys."""
    problems: dict[str, str] = {}
    for each in error.errors():
        place = [part for part in each["loc"] if isinstance(part, str) and "[" not in part]
        key, cause = ".".join(place), each.get("ctx", {}).get("error")
        if isinstance(cause, SpecError):
            problems |= cause.problems
        elif each["type"] == "extra_forbidden":
            known = (table if len(place) == 1 else inner[place[0]]).model_fields
            problems[key] = unknown_name("key", place[-1], known)
        elif each["type"] == "missing":
            problems[key] = f"missing. {table.model_fields[place[0]].description}"
        else:
            problems.setdefault(key, str(cause) if cause else f"{each['msg']}, not {str(each['input'])[:60]!r}.")
    return problems
