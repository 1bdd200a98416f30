"""Records from JSON, JSON Lines and tables, each with its place in the file. Every value stays text."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from prunelab.errors import InputError

DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # rows
MAX_CELL_CHARS = 1 << 24


def parse_json(text: str) -> Any:
    """Numbers stay as they were written, since `1.50` may be an answer."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except RecursionError:
        raise json.JSONDecodeError("Nested too deeply", text, 0) from None


def json_records(text: str, path: Path) -> list[tuple[str, Any]]:
    """The lines of JSON Lines, the members of a JSON list, or the one value of any other JSON."""
    try:
        whole = parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and path.suffix.casefold() == ".json":
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend that line.") from error
    else:
        members = whole if isinstance(whole, list) else [whole]
        return [(f"{path}, record {number}", each) for number, each in enumerate(members, 1)]
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records.append((f"{path}, line {number}", parse_json(line)))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: not valid JSON ({error.msg}). Put one record on each line."
            ) from error
    return records


def table_records(
    text: str, path: Path, is_header: Callable[[list[str]], bool]
) -> list[tuple[str, list[tuple[str, str]]]] | None:
    """(column, cell) pairs for each row under the header; None if no separator shows a header."""
    csv.field_size_limit(MAX_CELL_CHARS)
    for delimiter in DELIMITERS:
        top = _rows(text, path, delimiter, strict=False)
        if found := next(((line, row) for line, row in islice(top, HEADER_WITHIN) if is_header(row)), None):
            break
    else:
        return None
    header_line, header = found
    records = []
    for line, row in _rows(text, path, delimiter, strict=delimiter != "\t", skip=header_line - 1):
        if row == header:
            continue
        if any(row[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells under {len(header)} headers. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        records.append((f"{path}, line {line}", list(zip(header, row + [""] * len(header), strict=False))))
    return records


def _rows(text: str, path: Path, delimiter: str, *, strict: bool, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with its first line."""
    lines = islice(io.StringIO(text), skip, None)
    # Tab-separated files are mostly written without quoting, so a quote there may be the text's own.
    plain = delimiter == "\t" and not _is_quoted_as_csv(text)
    quoting = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)  # type: ignore[arg-type]
    line = skip + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Close the quote, and double each quote inside it.") from error


def _is_quoted_as_csv(text: str) -> bool:
    try:
        return all(True for _ in csv.reader(io.StringIO(text), delimiter="\t", strict=True))
    except csv.Error:
        return False
