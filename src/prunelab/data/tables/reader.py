"""Read any table as records, whether it is separated text, a workbook, JSON or parquet."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prunelab.data.notes import BrokenRowError, Notes, shown
from prunelab.data.tables import records, separated
from prunelab.data.tables.records import Record, Tiers, columns_of, ending_of, parse_json, plain
from prunelab.errors import InputError
from prunelab.files import encoding_of, read_text, refuse_if_large

MAX_TABLE_MIB = 512  # GLUE's largest file, the training split of MNLI, takes about 400
PARQUET_BATCH = 256
JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".psv")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
RECORD_ENDINGS = (*TABLE_ENDINGS, *WORKBOOK_ENDINGS, *JSON_ENDINGS, ".parquet")
# JSON under another ending opens with an object or a list of them, perhaps after one damaged line.
JSON_START = re.compile(r'\s*(\[\s*|\{.*\n\s*)?\{\s*"')
FromJson = Callable[[str, Any], Iterable[Record]]  # from a value's location and the value


def file_records(
    path: Path,
    encoding: str,
    headers: Sequence[separated.HeaderRule],
    notes: Notes,
    limit_mib: int = MAX_TABLE_MIB,
    from_json: FromJson | None = None,
) -> list[Record] | None:
    """Return a file's records, or None if it needs a header and none of the `headers` rules finds one.

    By default the file is a flat table of limited length, and the fields of an object become columns. A caller that
    understands nested data gives `from_json`, and gets objects whole.
    """
    refuse_other_workbooks(path)
    ending = ending_of(path)
    if ending == ".parquet":
        return _parquet_records(path) if from_json else list(map(records.unnested, _parquet_records(path)))
    if ending in WORKBOOK_ENDINGS:
        tables = separated.sheet_tables(path, notes)
    else:
        text = read_text(path, limit_mib, encoding)
        if not from_json and ending != ".json":  # In .json, a record may take many lines.
            records.refuse_if_many(path, text.count("\n") - 1)
        if ending in JSON_ENDINGS or JSON_START.match(text):
            values = _json_values(text, path)
            if from_json:
                return [record for location, value in values for record in from_json(location, value)]
            return list(map(records.unnested, _flat_json_records(values, path)))
        tables = separated.text_tables(text, path)
    attempts = (rule(tables, notes) for rule in headers)
    return next((rows for rows in attempts if rows is not None), None)


def line_records(path: Path, encoding: str, column: str) -> list[Record]:
    """Return each line that is not blank as a record of one column."""
    text = read_text(path, records.MAX_FILE_MIB, encoding)
    records.refuse_if_many(path, text.count("\n") - 1)
    return [Record(location, [(column, line)]) for location, line in _lines(text)]


def listed_files(
    table: Path, encoding: str, usual: Mapping[str, Tiers], chosen: Mapping[str, str], notes: Notes
) -> tuple[list[Record], dict[str, str]]:
    """Return the records of a table of files, and each column's role. The first of the `usual` roles is the file."""
    file_role, gold_role, *_ = usual
    known = {name for names in usual[file_role] for name in names} | set(map(plain, chosen.values()))
    rows = file_records(table, encoding, [separated.header_naming(known)], notes)
    remedy = f"Name yours with --columns {file_role}=NAME,{gold_role}=NAME."
    if rows is None:
        raise InputError(f"{notes.source}: found no header such as file_name,{usual[gold_role][0][0]}. {remedy}")
    if not (columns := columns_of(rows)):
        return rows, {}
    roles = records.chosen_roles(columns, chosen, notes.source)
    for role, tiers in usual.items():
        roles |= records.usual_roles(columns, roles, role, tiers, notes.source)
    if file_role not in roles.values():
        raise InputError(f"{notes.source} has no file names among its columns {shown(columns)}. {remedy}")
    return rows, roles


def refuse_bare_encoding(files: Iterable[Path], encoding: str, root: Path) -> None:
    """Refuse an --encoding that names no file and would apply to several, since a wrong one garbles text silently."""
    named = ",".join(part for part in encoding.split(",") if "=" in part)
    texts = [file for file in files if ending_of(file) not in (*WORKBOOK_ENDINGS, ".parquet")]
    reached = [file for file in texts if encoding_of(file, f"{named},?") == "?"]
    bare = encoding_of(reached[0], encoding) if len(reached) > 1 else "utf-8"
    if codecs.lookup(bare).name not in ("utf-8", "utf-8-sig"):
        raise InputError(
            f"--encoding {bare} would apply to {len(reached):,} files in {root}. Name those that are not UTF-8, as in "
            f"--encoding {reached[0].name}={bare}, or all of them with --encoding {root.resolve().name}={bare}."
        )


def refuse_other_workbooks(path: Path) -> None:
    if (ending := ending_of(path)) in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: {ending} files are not read. Save it as .xlsx or as CSV.")


def _lines(text: str) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_values(text: str, path: Path) -> list[tuple[str, Any]]:
    """Return the lines of JSON Lines, the members of a JSON list, or any other JSON whole, each with its location.

    A line that is not JSON is given as its error.
    """
    if not text or text.isspace():
        return []
    try:
        whole = parse_json(text)
    except json.JSONDecodeError as error:
        # The lines of a document that is spread over many are no records, though some may be valid JSON.
        spread = re.match(r"\s*[\[{]\s*\n", text)
        if spread or (error.msg != "Extra data" and ending_of(path) == ".json"):
            remedy = "Put one record on each line." if error.msg == "Extra data" else "Mend that line."
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {remedy}") from error
    else:
        members = whole if isinstance(whole, list) else [whole]
        return [(f"record {number}", member) for number, member in enumerate(members, 1)]
    return [(location, _json_line(line)) for location, line in _lines(text)]


def _json_line(line: str) -> Any:
    try:
        return parse_json(line)
    except json.JSONDecodeError as error:
        return BrokenRowError("it is not valid JSON", f"{error.msg}. Put one record on each line.")


def _flat_json_records(values: list[tuple[str, Any]], path: Path) -> Iterator[Record]:
    if len(values) == 1 and isinstance(whole := values[0][1], dict):  # such as {"version": 1, "data": [...]}
        lists = [key for key, rows in whole.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
        if len(lists) == 1:
            values = [(f"{lists[0]}[{index}]", row) for index, row in enumerate(whole[lists[0]])]
    records.refuse_if_many(path, len(values))
    for location, value in values:
        if isinstance(value, dict):
            yield Record(location, list(value.items()))
        elif type(value) is str:  # a Number is a str too, but no text
            yield Record(location, [("text", value)])
        else:
            is_fault = isinstance(value, BrokenRowError)
            yield Record(location, [], value if is_fault else BrokenRowError("it is no record", "Give an object."))


def _parquet_records(path: Path) -> list[Record]:
    import pyarrow.parquet

    rows, size = [], 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            footer = file.metadata
            records.refuse_if_many(path, footer.num_rows)
            stored = sum(footer.row_group(group).total_byte_size for group in range(footer.num_row_groups))
            refuse_if_large(path, stored, records.MAX_FILE_MIB)
            for batch in file.iter_batches(PARQUET_BATCH):
                size += batch.nbytes  # This can exceed `stored`, since a repeated value is stored once
                refuse_if_large(path, size, records.MAX_FILE_MIB)
                rows += batch.to_pylist()
            declared = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as parquet: {error}") from error
    features = json.loads(declared).get("info", {}).get("features", {})
    kinds = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    classes = {column: kind["names"] for column, kind in kinds.items() if isinstance(kind, dict) and "names" in kind}
    return records.labelled_records(rows, classes)
