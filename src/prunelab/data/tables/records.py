"""Hold a table's rows as records, turn their values into text, and find a column's role by its name."""

import json
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from prunelab.data.notes import BrokenRowError, shown
from prunelab.errors import InputError, unknown_name
from prunelab.files import Json, is_utf8

MAX_FILE_MIB = 256
MAX_ROWS = 1_000_000
MAX_TEXT_CHARS = 200_000
Tiers = Sequence[Sequence[str]]  # Names of one tier are equally likely, and likelier than those of the next.


@dataclass(frozen=True, slots=True)
class Record:
    location: str  # such as "line 3"
    pairs: Sequence[tuple[str, Any]]  # (column, value); a column may come twice
    fault: BrokenRowError | None = None

    def checked(self) -> Sequence[tuple[str, Any]]:
        if self.fault:
            raise self.fault
        return self.pairs


class Number(str):
    """A JSON number as it was written, since `1.50` may be an answer."""


@dataclass(frozen=True)
class ClassLabel:
    """A value of a column that declares its classes, as the hub's do."""

    index: int
    name: str


def columns_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column, _ in record.pairs))


def cells_in(records: Iterable[Record], columns: Container[str]) -> Iterator[Any]:
    return (value for record in records for column, value in record.pairs if column in columns)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def plain_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in fields.items()}


def first_field(fields: Mapping[str, Any], names: Iterable[str], default: Any = None) -> Any:
    """Return the value under the first of the `names` that the fields have."""
    return next((fields[name] for name in names if name in fields), default)


def text_of(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise BrokenRowError("a list or an object stands where text belongs", "Give text, or name another column.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, ClassLabel):
        return value.name
    return _cleaned(json.dumps(value) if isinstance(value, bool) else str(value))


@lru_cache(maxsize=64)  # a passage comes once for each of its questions
def _cleaned(text: str) -> str:
    return whole_characters(text).replace("\ufeff", "").strip()


def whole_characters(text: str) -> str:
    if not is_utf8(text):
        raise BrokenRowError("half of a \\u surrogate pair is not text", "Mend or remove it.")
    return text


def ending_of(path: Path) -> str:
    """Return the file's ending in lower case, or that of the file inside if it is gzipped."""
    return Path(path.name.casefold().removesuffix(".gz")).suffix


def refuse_if_many(source: Path | str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source} has more rows than the limit of {MAX_ROWS:,}. Give a file with a sample of them.")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=str)
    except RecursionError:
        raise json.JSONDecodeError("Nested too deeply", text, 0) from None


def parse_cell(text: str, cause: str, remedy: str = "Use double quotes.") -> Any:
    """Return the JSON in a cell. If it holds none, its row is broken for this `cause`."""
    try:
        return parse_json(text)
    except ValueError:
        raise BrokenRowError(cause, remedy) from None


def labelled_records(rows: Iterable[Json], classes: Mapping[str, Sequence[str]], step: int = 1) -> list[Record]:
    """Return the rows, which stand `step` apart in their table, as records. Declared `classes` become ClassLabels."""

    def labelled(column: str, value: Any) -> Any:
        if column in classes and isinstance(value, list):
            return [labelled(column, member) for member in value]
        if column not in classes or not isinstance(value, int):
            return value
        return ClassLabel(value, classes[column][value]) if 0 <= value < len(classes[column]) else None

    return [
        Record(f"row {1 + index * step}", [(column, labelled(column, value)) for column, value in row.items()])
        for index, row in enumerate(rows)
    ]


def unnested(record: Record) -> Record:
    """Turn an object's fields into columns, such as the `translation.de` of the hub's translation sets."""
    pairs: list[tuple[str, Any]] = []
    for column, value in record.pairs:
        if isinstance(value, dict):
            pairs += [(f"{column}.{key}", field) for key, field in value.items()]
        else:
            pairs.append((column, value))
    return Record(record.location, pairs, record.fault)


def columns_named(columns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the columns that have one of these plain names, in the order of the names."""
    return [column for name in names for column in columns if plain(column) == name]


def refuse_unknown_roles(chosen: Mapping[str, str], roles: Sequence[str]) -> None:
    for role in chosen:
        if role not in roles:
            raise InputError(f"--columns: {unknown_name('role', role, roles)}")


def chosen_roles(columns: Sequence[str], chosen: Mapping[str, str], source: str) -> dict[str, str]:
    """Return the role of each column that --columns names."""
    roles: dict[str, str] = {}
    for role, name in chosen.items():
        named = [name] if name in columns else columns_named(columns, [plain(name)])
        if not named:
            raise InputError(f"{source} has no column {name!r}, only {shown(columns)}. Mend --columns {role}={name}.")
        if named[0] in roles:
            raise InputError(f"--columns names {name!r} as both {roles[named[0]]} and {role}. Give each its own.")
        roles |= dict.fromkeys(named, role)
    return roles


def usual_roles(columns: Sequence[str], taken: dict[str, str], role: str, tiers: Tiers, source: str) -> dict[str, str]:
    """Give `role` to the column that has its likeliest name, in each of its spellings, unless the role is `taken`."""
    if role in taken.values():
        return {}
    for names in tiers:
        if named := [column for column in columns if plain(column) in names and column not in taken]:
            if len(set(map(plain, named))) > 1:
                raise InputError(ambiguity(source, named, role))
            return dict.fromkeys(named, role)
    return {}


def ambiguity(source: str, columns: Sequence[str], role: str) -> str:
    return f"{source}: each of the columns {shown(columns)} could be the {role}. Choose with --columns {role}=NAME."


def texts_by_role(record: Record, roles: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each role whose cell is not empty."""
    texts: dict[str, str] = {}
    for column, value in record.checked():
        if (role := roles.get(column)) and (text := text_of(value)) and texts.setdefault(role, text) != text:
            raise BrokenRowError(f"two columns are called {column}", f"Rename one, or give --columns {role}=NAME.")
    return texts
