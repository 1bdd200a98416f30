"""Records from JSON and parquet, each with its place in the file, and their values as text."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from prunelab.data.notes import BrokenRowError
from prunelab.errors import InputError
from prunelab.files import encoding_of, is_utf8, not_text, read_text

JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
MAX_FILE_MIB = 256
MAX_ROWS = 1_000_000
MAX_TEXT_CHARS = 200_000
PARQUET_BATCH = 256


@dataclass(frozen=True, slots=True)
class Record:
    row: str  # its place, such as "line 3"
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


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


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
    """That of the file inside, if it is gzipped."""
    return Path(path.name.casefold().removesuffix(".gz")).suffix


def read_unpacked(path: Path, limit_mib: int, encoding: str) -> str:
    """A text file, which may be gzipped."""
    if path.suffix.casefold() != ".gz":
        return read_text(path, limit_mib, encoding)
    encoding = encoding_of(path, encoding)
    try:
        with gzip.open(path) as file:
            data = file.read((limit_mib << 20) + 1)
        refuse_if_large(path, len(data), limit_mib)
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or pack it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def refuse_if_large(path: Path, size: int, limit_mib: int) -> None:
    if size > limit_mib << 20:
        raise InputError(f"{path}, once unpacked, is larger than the limit of {limit_mib} MiB. Give a smaller file.")


def refuse_if_many(source: Path | str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source} has more rows than the limit of {MAX_ROWS:,}. Give a file with a sample of them.")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=str)
    except RecursionError:
        raise json.JSONDecodeError("Nested too deeply", text, 0) from None


def json_values(text: str, path: Path) -> list[tuple[str, Any]]:
    """The lines of JSON Lines, the members of a JSON list, or the one value of any other JSON, each with its place.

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
        return [(f"record {number}", each) for number, each in enumerate(members, 1)]
    return [(f"line {number}", _line(line)) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _line(line: str) -> Any:
    try:
        return parse_json(line)
    except json.JSONDecodeError as error:
        return BrokenRowError("it is not valid JSON", f"{error.msg}. Put one record on each line.")


def parquet_records(path: Path) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    rows, size = [], 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            facts = file.metadata
            refuse_if_many(path, facts.num_rows)
            stored = sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups))
            refuse_if_large(path, stored, MAX_FILE_MIB)
            for batch in file.iter_batches(PARQUET_BATCH):
                refuse_if_large(path, size := size + batch.nbytes, MAX_FILE_MIB)  # a repeated value is stored once
                rows += batch.to_pylist()
            declared = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as parquet: {error}") from error
    features = json.loads(declared).get("info", {}).get("features", {})
    kinds = {key: each.get("feature", each) for key, each in features.items() if isinstance(each, dict)}
    classes = {key: each["names"] for key, each in kinds.items() if isinstance(each, dict) and "names" in each}
    return labelled_records(rows, classes)


def labelled_records(rows: Iterable[Mapping[str, Any]], classes: Mapping[str, Sequence[str]]) -> list[Record]:
    """`classes` has the names of the classes of each column that declares them."""

    def labelled(column: str, value: Any) -> Any:
        if column in classes and isinstance(value, list):
            return [labelled(column, each) for each in value]
        if column not in classes or not isinstance(value, int):
            return value
        return ClassLabel(value, classes[column][value]) if 0 <= value < len(classes[column]) else None

    return [
        Record(f"row {number}", [(column, labelled(column, value)) for column, value in row.items()])
        for number, row in enumerate(rows, 1)
    ]
