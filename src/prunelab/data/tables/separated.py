"""Find the header of separated text or a spreadsheet, and read its rows. Every value stays text."""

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
from prunelab.data.tables.records import MAX_FILE_MIB, Record, plain
from prunelab.errors import InputError
from prunelab.files import refuse_if_large

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
HEADER_WITHIN = 30  # A header is sought in this many rows.
MAX_CELL_CHARS = 1 << 24
MAX_SHEET_CELLS = 20_000_000
NumberedRow = tuple[int, list[str]]  # its first line, and its cells


@dataclass(frozen=True)
class TextTable:
    """One way to see a file as rows: split at one separator, or one of its sheets."""

    top: list[NumberedRow]  # the first rows, among which the header is sought
    rows_from: Callable[[int], Iterable[NumberedRow]]
    lines_from: Callable[[int], Iterable[NumberedRow]]  # not split, since in a single column a comma is the text's own
    unit: str = "line"
    delimiter: str = ""
    sheet: str = ""


HeaderRule = Callable[[Sequence[TextTable], Notes], list[Record] | None]  # It gives None if it finds no header.


def text_tables(text: str, path: Path) -> list[TextTable]:
    """Return the text as it is split at each of the usual separators."""
    csv.field_size_limit(MAX_CELL_CHARS)

    @cache
    def is_quoted(delimiter: str) -> bool:
        # Tab-separated files and single columns are mostly written without quoting, so a quote may be the text's own.
        return delimiter not in ("\t", NO_DELIMITER) or _is_quoted_as_csv(text, delimiter)

    def rows(delimiter: str, start: int, *, strict: bool = False) -> Iterator[NumberedRow]:
        """Yield the rows that hold anything, from the line `start`."""
        quoting: Any = csv.QUOTE_MINIMAL if is_quoted(delimiter) else csv.QUOTE_NONE
        lines, line = islice(_lines(text), start - 1, None), start
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            remedy = "Close the quote, and double each quote inside it."
            raise InputError(f"{path}, line {line}: {error}. {remedy}") from error

    tables = []
    for delimiter in DELIMITERS:
        top = list(islice(rows(delimiter, 1), HEADER_WITHIN))
        rows_from = partial(rows, delimiter, strict=delimiter != "\t")
        tables.append(TextTable(top, rows_from, partial(rows, NO_DELIMITER), delimiter=delimiter))
    return tables


def header_where(is_header: Callable[[list[str]], bool], *, widest: bool = False) -> HeaderRule:
    """Return the rule that takes the first row that passes as the header, or the `widest` if a title could pass."""

    def records(tables: Sequence[TextTable], notes: Notes) -> list[Record] | None:
        headers = [(table, line, row) for table in tables for line, row in table.top if is_header(row)]
        if not headers:
            return None
        table, start, header = max(headers, key=lambda candidate: len(candidate[2])) if widest else headers[0]
        _note_skipped(table, tables, start, notes)
        rows = table.rows_from(start) if len(header) > 1 else table.lines_from(start)
        return [_record(table, line, header, row) for line, row in rows if row != header]

    return records


def header_naming(names: set[str], count: int = 1) -> HeaderRule:
    """Return the rule that takes the widest row with `count` of these plain names as the header."""
    return header_where(lambda row: len(names.intersection(map(plain, row))) >= count, widest=True)


def _record(table: TextTable, line: int, header: list[str], row: list[str]) -> Record:
    location = f"{table.unit} {line}"
    if any(row[len(header) :]) and table.delimiter:
        remedy = f"Put quotes around text that holds {table.delimiter!r}."
        return Record(location, [], BrokenRowError(f"{len(row)} cells stand under {len(header)} headers", remedy))
    pairs = zip(header + [""] * len(row), row + [""] * (len(header) - len(row)), strict=False)
    return Record(location, [(column, cell) for column, cell in pairs if column or cell])


def without_header(tables: Sequence[TextTable], notes: Notes) -> list[Record] | None:
    """Read MMLU's layout, in which a row is a question, its options, and the letter of the right one."""
    for table in tables:
        top = list(dropwhile(lambda row: len(row[1]) < 3, ((line, _trimmed(row)) for line, row in table.top)))
        keyed = [_is_keyed(row) for _, row in top]
        if keyed and keyed[0] and 2 * sum(keyed) > len(keyed):
            notes.add("with no header, each row is taken as a question, its options and the right one's letter")
            # The usual width counts, since a stray separator in a longer row has shifted its options.
            width = mode(len(row) for _, row in top)
            header = ["question", *ascii_uppercase[: width - 2], "answerKey"]
            start = top[0][0]
            _note_skipped(table, tables, start, notes)
            return [_record(table, line, header, _key_last(row, len(header))) for line, row in table.rows_from(start)]
    return None


def _is_keyed(row: list[str]) -> bool:
    options = len(row) - 2
    return options >= 2 and not row[0].isdecimal() and row[-1].upper() in list(ascii_uppercase[:options])


def _key_last(row: list[str], width: int) -> list[str]:
    cells = _trimmed(row)
    return [*cells[:-1], *[""] * (width - len(cells)), cells[-1]] if _is_keyed(cells) else cells


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((number for number, cell in enumerate(row, 1) if cell), default=0)]


def _note_skipped(table: TextTable, tables: Sequence[TextTable], start: int, notes: Notes) -> None:
    if others := [other.sheet for other in tables if other.sheet != table.sheet and other.top]:
        notes.add(f"the sheet {table.sheet} is read, and not {', '.join(others)}")
    if start > table.top[0][0]:
        notes.add(f"what stands above {table.unit} {start} is passed over as a title")


def _lines(text: str) -> Iterator[str]:
    """Yield each line with its end. StringIO would copy the text at four bytes a character."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _is_quoted_as_csv(text: str, delimiter: str) -> bool:
    """Return whether the quotes are well formed, and no pair of them joins the cells of lines that are whole rows."""
    if '"' not in text:
        return True
    widths = [line.count(delimiter) + 1 if line.strip() else 0 for line in _lines(text)]
    usual = mode([width for width in widths if width > 1] or [0])
    start = 0
    reader = csv.reader(_lines(text), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            spanned = list(filter(None, widths[start : reader.line_num]))
            start = reader.line_num
            if set(spanned) == {usual} and len(row) < sum(spanned):
                return False
    except csv.Error:
        return False
    return True


def sheet_tables(path: Path, notes: Notes) -> list[TextTable]:
    """Return the visible sheets of a workbook."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            refuse_if_large(path, sum(member.file_size for member in archive.infolist()), MAX_FILE_MIB)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # they are about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return [_sheet_table(sheet, path, notes) for sheet in book.worksheets if sheet.sheet_state == "visible"]
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises whatever its XML leads to
        raise InputError(f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx or as CSV.") from error


def _sheet_table(sheet: Any, path: Path, notes: Notes) -> TextTable:
    sheet.reset_dimensions()  # some programs write a wrong size
    rows, size = list[NumberedRow](), 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        size += len(row) + 1
        if size > MAX_SHEET_CELLS:
            raise InputError(f"{path} has a sheet over the limit of {MAX_SHEET_CELLS:,} cells. Give a smaller one.")
        if cells := _trimmed([_displayed(cell, notes) for cell in row]):
            rows.append((number, cells))

    def rows_from(start: int) -> list[NumberedRow]:
        return [row for row in rows if row[0] >= start]

    return TextTable(rows[:HEADER_WITHIN], rows_from, rows_from, "row", sheet=sheet.title)


def _displayed(cell: Any, notes: Notes) -> str:
    """Return a cell as its author saw it, as far as that changes an answer."""
    value = cell.value
    if isinstance(value, datetime.date):
        notes.add("cells that hold dates are read as YYYY-MM-DD; format them as text to keep another spelling")
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    if fixed := re.fullmatch(r"(0+(?:\.(0+))?)(%?)", cell.number_format):
        digits, decimals, percent = fixed.groups("")
        return f"{value * 100 if percent else value:0{len(digits)}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
