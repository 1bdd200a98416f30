"""A table of any format whose columns have a few known roles: its records, and each role's column and value."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from prunelab.data.notes import NAMED_COLUMNS, BrokenRowError, Notes, listed
from prunelab.data.tables.records import (
    JSON_ENDINGS,
    Record,
    columns_of,
    ending_of,
    json_values,
    parquet_records,
    plain,
    read_unpacked,
    refuse_if_many,
    text_of,
)
from prunelab.data.tables.separated import (
    TABLE_ENDINGS,
    WORKBOOK_ENDINGS,
    IsHeader,
    refuse_other_workbooks,
    sheet_tables,
    text_tables,
    under_header,
)
from prunelab.errors import InputError, unknown_name

MAX_TABLE_MIB = 512  # GLUE's largest file, the training split of MNLI, takes about 400
RECORD_ENDINGS = (*TABLE_ENDINGS, *WORKBOOK_ENDINGS, *JSON_ENDINGS, ".parquet")
Tiers = Sequence[Sequence[str]]  # names; those of one tier are equally likely, and likelier than the next tier's


def is_text_table(path: Path) -> bool:
    return ending_of(path) not in (*WORKBOOK_ENDINGS, ".parquet")


def file_records(path: Path, encoding: str, headers: Sequence[IsHeader], notes: Notes) -> list[Record] | None:
    """None if no row passes any of `headers`, which are tried in turn."""
    refuse_other_workbooks(path)
    ending = ending_of(path)
    if ending == ".parquet":
        return unnested(parquet_records(path))
    if ending in WORKBOOK_ENDINGS:
        tables = sheet_tables(path, notes)
    else:
        text = read_unpacked(path, MAX_TABLE_MIB, encoding)
        if ending != ".json":  # where a record may take many lines
            refuse_if_many(path, text.count("\n") - 1)
        if ending in JSON_ENDINGS or re.match(r'\s*(\[\s*)?\{\s*"', text):
            return unnested(_json_records(text, path))
        tables = text_tables(text, path)
    found = (under_header(tables, is_header, notes, widest=True) for is_header in headers)
    return next((records for records in found if records is not None), None)


def listed_files(
    table: Path, encoding: str, usual: Mapping[str, Tiers], chosen: Mapping[str, str], notes: Notes
) -> tuple[list[Record], dict[str, str]]:
    """The records of a table of files, and the role of each column. The first of the `usual` roles is the file's."""
    file_role, gold_role, *_ = usual
    known = {name for names in usual[file_role] for name in names} | set(map(plain, chosen.values()))
    records = file_records(table, encoding, [lambda row: bool(known & set(map(plain, row)))], notes)
    remedy = f"Name yours with --columns {file_role}=NAME,{gold_role}=NAME."
    if records is None:
        raise InputError(f"{notes.source}: found no header such as file_name,{usual[gold_role][0][0]}. {remedy}")
    if not (columns := columns_of(records)):
        return records, {}
    roles = chosen_roles(columns, chosen, notes.source)
    for role, tiers in usual.items():
        roles |= usual_roles(columns, roles, role, tiers, notes.source)
    if file_role not in roles.values():
        raise InputError(f"{notes.source} has no file names among its columns {shown(columns)}. {remedy}")
    return records, roles


def _json_records(text: str, path: Path) -> list[Record]:
    values = json_values(text, path)
    if len(values) == 1 and isinstance(whole := values[0][1], dict):  # such as {"version": 1, "data": [...]}
        lists = [key for key, each in whole.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(lists) == 1:
            values = [(f"{lists[0]}[{number}]", each) for number, each in enumerate(whole[lists[0]])]
    refuse_if_many(path, len(values))
    return [_json_record(*each) for each in values]


def _json_record(row: str, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(row, list(value.items()))
    if type(value) is str:
        return Record(row, [("text", value)])
    fault = value if isinstance(value, BrokenRowError) else BrokenRowError("it is no record", "Give an object.")
    return Record(row, [], fault)


def unnested(records: Iterable[Record]) -> list[Record]:
    """An object's fields become columns, such as the `translation.de` of the hub's translation sets."""

    def spread(column: str, value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, dict):
            return [(f"{column}.{key}", each) for key, each in value.items()]
        return [(column, value)]

    return [Record(each.row, [one for pair in each.pairs for one in spread(*pair)], each.fault) for each in records]


def refuse_unknown_roles(chosen: Mapping[str, str], roles: Sequence[str]) -> None:
    for role in chosen:
        if role not in roles:
            raise InputError(f"--columns: {unknown_name('role', role, roles)}")


def chosen_roles(columns: Sequence[str], chosen: Mapping[str, str], source: str) -> dict[str, str]:
    """The role of each column that --columns names."""
    roles: dict[str, str] = {}
    for role, name in chosen.items():
        found = [name] if name in columns else [each for each in columns if plain(each) == plain(name)]
        if not found:
            raise InputError(f"{source} has no column {name!r}, only {shown(columns)}. Mend --columns {role}={name}.")
        if found[0] in roles:
            raise InputError(f"--columns names {name!r} as both {roles[found[0]]} and {role}. Give each its own.")
        roles |= dict.fromkeys(found, role)
    return roles


def usual_roles(
    columns: Sequence[str], taken: Mapping[str, str], role: str, tiers: Tiers, source: str
) -> dict[str, str]:
    """The column that has `role` by its name, in each of its spellings, unless the role is `taken`."""
    for names in () if role in taken.values() else tiers:
        if found := [each for each in columns if plain(each) in names and each not in taken]:
            if len(set(map(plain, found))) > 1:
                raise ambiguous(source, found, role)
            return dict.fromkeys(found, role)
    return {}


def ambiguous(source: str, columns: Sequence[str], role: str) -> InputError:
    return InputError(
        f"{source}: each of the columns {shown(columns)} could be the {role}. Choose with --columns {role}=NAME."
    )


def shown(columns: Sequence[str]) -> str:
    return listed([each or "(no name)" for each in columns], NAMED_COLUMNS)


def texts_by_role(record: Record, roles: Mapping[str, str]) -> dict[str, str]:
    """Those that are not empty."""
    texts: dict[str, str] = {}
    for column, value in record.checked():
        if (role := roles.get(column)) and (text := text_of(value)) and texts.setdefault(role, text) != text:
            raise BrokenRowError(f"two columns are called {column}", f"Rename one, or give --columns {role}=NAME.")
    return texts
