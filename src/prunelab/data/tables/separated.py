"""Records from separated text and from spreadsheets. Every value stays text."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode
from string import ascii_uppercase
from typing import Any

from prunelab.data.notes import BrokenRowError, Notes
from prunelab.data.tables.records import MAX_FILE_MIB, Record, ending_of, refuse_if_large
from prunelab.errors import InputError

TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".psv")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
HEADER_WITHIN = 30  # rows
MAX_CELL_CHARS = 1 << 24
MAX_SHEET_CELLS = 20_000_000
Row = tuple[int, list[str]]  # its first line, and its cells
IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class TextTable:
    """One way to see a file as rows: split at one separator, or one of its sheets."""

    top: list[Row]
    rows_from: Callable[[int], Iterable[Row]]
    lines_from: Callable[[int], Iterable[Row]]  # not split, since in a single column a comma is the text's own
    unit: str = "line"
    delimiter: str = ""
    sheet: str = ""


def text_tables(text: str, path: Path) -> list[TextTable]:
    csv.field_size_limit(MAX_CELL_CHARS)

    @cache
    def is_quoted(delimiter: str) -> bool:
        # Tab-separated files and single columns are mostly written without quoting, so a quote may be the text's own.
        return delimiter not in ("\t", NO_DELIMITER) or _is_quoted_as_csv(text, delimiter)

    def rows(delimiter: str, start: int, *, strict: bool = False) -> Iterator[Row]:
        return _rows(text, path, delimiter, start, strict=strict, is_quoted=is_quoted(delimiter))

    def table(delimiter: str) -> TextTable:
        top, rows_from = list(islice(rows(delimiter, 1), HEADER_WITHIN)), partial(rows, strict=delimiter != "\t")
        return TextTable(top, partial(rows_from, delimiter), partial(rows, NO_DELIMITER), delimiter=delimiter)

    return [table(delimiter) for delimiter in DELIMITERS]


def under_header(
    tables: Sequence[TextTable], is_header: IsHeader, notes: Notes, *, widest: bool = False
) -> list[Record] | None:
    """The rows under the first header, or under the widest where a title could pass for one."""
    found = [(table, line, row) for table in tables for line, row in table.top if is_header(row)]
    if not found:
        return None
    table, start, header = max(found, key=lambda each: len(each[2])) if widest else found[0]
    _note_sheet(table, tables, notes)
    _note_title(table, start, notes)
    rows = table.rows_from(start) if len(header) > 1 else table.lines_from(start)
    return [_record(table, line, header, row) for line, row in rows if row != header]


def _record(table: TextTable, line: int, header: list[str], row: list[str]) -> Record:
    place = f"{table.unit} {line}"
    if any(row[len(header) :]) and table.delimiter:
        remedy = f"Put quotes around text that holds {table.delimiter!r}."
        return Record(place, [], BrokenRowError(f"{len(row)} cells stand under {len(header)} headers", remedy))
    pairs = zip(header + [""] * len(row), row + [""] * (len(header) - len(row)), strict=False)
    return Record(place, [(column, cell) for column, cell in pairs if column or cell])


def without_header(tables: Sequence[TextTable], notes: Notes) -> list[Record] | None:
    """MMLU's layout: a question, its options, and the letter of the right one."""
    for table in tables:
        top = list(dropwhile(lambda row: len(row[1]) < 3, ((line, _trimmed(row)) for line, row in table.top)))
        keyed = [_is_keyed(row) for _, row in top]
        if keyed and keyed[0] and 2 * sum(keyed) > len(keyed):
            _note_sheet(table, tables, notes)
            notes.add("with no header, each row is taken as a question, its options and the right one's letter")
            # The usual width, since a stray separator in a longer row has shifted its options.
            width = mode(len(row) for _, row in top)
            header = ["question", *ascii_uppercase[: width - 2], "answerKey"]
            _note_title(table, start := top[0][0], notes)
            return [_record(table, line, header, _key_last(row, len(header))) for line, row in table.rows_from(start)]
    return None


def _is_keyed(row: list[str]) -> bool:
    options = len(row) - 2
    return options >= 2 and not row[0].isdecimal() and row[-1].upper() in list(ascii_uppercase[:options])


def _key_last(row: list[str], width: int) -> list[str]:
    cells = _trimmed(row)
    return [*cells[:-1], *[""] * (width - len(cells)), cells[-1]] if _is_keyed(cells) else cells


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((place for place, cell in enumerate(row, 1) if cell), default=0)]


def _note_title(table: TextTable, start: int, notes: Notes) -> None:
    if start > table.top[0][0]:
        notes.add(f"what stands above {table.unit} {start} is passed over as a title")


def _note_sheet(table: TextTable, tables: Sequence[TextTable], notes: Notes) -> None:
    if others := [each.sheet for each in tables if each.sheet != table.sheet and each.top]:
        notes.add(f"the sheet {table.sheet} is read, and not {', '.join(others)}")


def _lines(text: str) -> Iterator[str]:
    """Yield each line with its end. StringIO would copy the text at four bytes a character."""
    return (found[0] for found in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _rows(text: str, path: Path, delimiter: str, start: int, *, strict: bool, is_quoted: bool) -> Iterator[Row]:
    """Yield the rows that hold anything, from the line `start`."""
    lines, quoting = islice(_lines(text), start - 1, None), csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)  # type: ignore[arg-type]
    line = start
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Close the quote, and double each quote inside it.") from error


def _is_quoted_as_csv(text: str, delimiter: str) -> bool:
    """Return whether the quotes are well formed, and no pair of them joins the cells of lines that are whole rows."""
    if '"' not in text:
        return True
    widths = [line.count(delimiter) + 1 if line.strip() else 0 for line in _lines(text)]
    usual, start = mode([each for each in widths if each > 1] or [0]), 0
    reader = csv.reader(_lines(text), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            own, start = [each for each in widths[start : reader.line_num] if each], reader.line_num
            if set(own) == {usual} and len(row) < sum(own):
                return False
    except csv.Error:
        return False
    return True


def refuse_other_workbooks(path: Path) -> None:
    if (ending := ending_of(path)) in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: {ending} files are not read. Save it as .xlsx or as CSV.")


def sheet_tables(path: Path, notes: Notes) -> list[TextTable]:
    """The visible sheets of a workbook."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            refuse_if_large(path, sum(member.file_size for member in archive.infolist()), MAX_FILE_MIB)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # they are about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [each for each in book.worksheets if each.sheet_state == "visible"]
            return [_sheet_table(sheet, path, notes) for sheet in sheets]
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises whatever its XML leads to
        raise InputError(f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx or as CSV.") from error


def _sheet_table(sheet: Any, path: Path, notes: Notes) -> TextTable:
    sheet.reset_dimensions()  # some programs write a wrong size
    rows, size = list[Row](), 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if (size := size + len(row) + 1) > MAX_SHEET_CELLS:
            raise InputError(f"{path} has a sheet over the limit of {MAX_SHEET_CELLS:,} cells. Give a smaller one.")
        if cells := _trimmed([_shown(cell, notes) for cell in row]):
            rows.append((number, cells))

    def rows_from(start: int) -> list[Row]:
        return [row for row in rows if row[0] >= start]

    return TextTable(rows[:HEADER_WITHIN], rows_from, rows_from, "row", sheet=sheet.title)


def _shown(cell: Any, notes: Notes) -> str:
    """A cell as its author saw it, as far as that changes an answer."""
    value = cell.value
    if isinstance(value, datetime.date):
        notes.add("cells that hold dates are read as YYYY-MM-DD; format them as text to keep another spelling")
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    if fixed := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
        decimals = len(fixed[2] or "")
        width = len(fixed[1]) + decimals + bool(decimals)
        return f"{value * (100 if fixed[3] else 1):0{width}.{decimals}f}{fixed[3]}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
