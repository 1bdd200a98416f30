"""Short texts or pairs of them, each with a label, a score or a target text, or all without."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from prunelab.data.class_labels import NUMBER, in_ascii, label_of, note_doubtful
from prunelab.data.example_columns import ROLES, header_tests, roles_of
from prunelab.data.fields import RECORD_ENDINGS, file_records, refuse_unknown_roles, texts_by_role
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.records import (
    MAX_FILE_MIB,
    MAX_TEXT_CHARS,
    Record,
    columns_of,
    ending_of,
    plain,
    read_unpacked,
    refuse_if_many,
)
from prunelab.data.sources import is_file
from prunelab.data.splits import chosen_splits, folder_splits, hub_records, hub_splits
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.specs.tasks import Gold

HIDDEN = "-1"  # every gold of GLUE's test splits
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
TOTALS = ("total", "grand total", "sum")
Reader = Callable[[Notes], list[Record]]


@dataclass(frozen=True)
class Example:
    text: str
    second: str | None = None  # the other sentence of a pair
    gold: str | None = None  # the label, score or target text


@dataclass(frozen=True)
class ExampleData:
    name: str
    train: list[Example]  # empty if the source has no split of its own for training
    test: list[Example]  # everything, if it has no splits
    fingerprint: str
    notes: list[str]


def load_examples(source: str, gold: Gold, encoding: str = "utf-8", columns: Mapping[str, str] = {}) -> ExampleData:
    """`source` is a file, a folder of split files or a hub id. Within a split, all examples have a gold or none."""
    refuse_unknown_roles(columns, ROLES)
    path = Path(source)
    name = path.resolve().name if path.exists() else source
    from_files = partial(_files_records, encoding=encoding, gold=gold, chosen=columns)
    readers: dict[str, Reader]
    if path.is_dir():
        readers = {split: partial(from_files, files) for split, files in folder_splits(path).items()}
    elif is_file(source) or ending_of(path) in (*RECORD_ENDINGS, ".txt"):
        readers = {"": partial(from_files, [path])}
    else:
        readers = {split: partial(hub_records, table) for split, table in hub_splits(source).items()}

    @cache
    def read(split: str) -> tuple[list[Example], Notes]:
        notes = Notes(f"{source.rstrip('/')}/{split}", f"{name}/{split}") if split else Notes(source, name)
        records, chosen = readers[split](notes), dict(columns)
        if len(readers) > 1 and plain(chosen.get("gold", "")) not in map(plain, columns_of(records)):
            chosen.pop("gold", None)  # a contest's test split lacks the column
        return _examples(records, gold, chosen, notes), notes

    notes = Notes(source, name)
    used = chosen_splits(list(readers), lambda split: read(split)[0][0].gold is not None, notes)
    train, test = ([] if split is None else read(split)[0] for split in used)
    if "gold" in columns and all(each.gold is None for each in train[:1] + test[:1]):
        raise InputError(f"{source} has no {gold}s in a column {columns['gold']!r}. Mend --columns gold=NAME.")
    if train and (train[0].second is None) != (test[0].second is None):
        raise InputError(f"{source}: only one of {used[0]} and {used[1]} holds pairs. Give both the same columns.")
    sentences = [each for split in used if split is not None for each in read(split)[1].sentences()]
    fingerprint = digest(*([(each.text, each.second, each.gold) for each in split] for split in (train, test)))
    return ExampleData(source, train, test, fingerprint, notes.sentences() + sentences)


def _files_records(
    files: Sequence[Path], notes: Notes, encoding: str, gold: Gold, chosen: Mapping[str, str]
) -> list[Record]:
    records: list[Record] = []
    for path in files:
        is_table = ending_of(path) in RECORD_ENDINGS or bool(chosen)
        # In a text file, a line that is just "text" or "review" is a text like any other.
        found = file_records(path, encoding, header_tests(gold, chosen)[: 2 if is_table else 1], notes)
        if found is None and is_table:
            raise InputError(
                f"{path}: found no header with a column of texts. "
                f"Add one such as text,{gold}, or name your own columns with --columns text=NAME,gold=NAME."
            )
        found = _lines(path, encoding, notes) if found is None else found
        records += [replace(each, row=f"{path.name}, {each.row}") for each in found] if len(files) > 1 else found
        refuse_if_many(notes.source, len(records))
    return records


def _lines(path: Path, encoding: str, notes: Notes) -> list[Record]:
    lines = {
        n: line for n, line in enumerate(read_unpacked(path, MAX_FILE_MIB, encoding).split("\n"), 1) if line.strip()
    }
    notes.add("each line is taken as a text")
    if all("\t" in line.strip() for line in lines.values()):
        notes.add("every line holds a tab; if these divide columns, add a header that names them")
    return [Record(f"line {number}", [("text", line)]) for number, line in lines.items()]


def _examples(records: Sequence[Record], gold: Gold, chosen: Mapping[str, str], notes: Notes) -> list[Example]:
    """At least one."""
    columns = columns_of(records)
    roles = roles_of(columns, gold, chosen, notes.source) if columns else {}
    is_pair, rows = "second" in roles.values(), []
    for record in records:
        with notes.reading(record.row):
            texts = texts_by_role(record, roles)
            if "text" not in texts or (is_pair and "second" not in texts):
                raise UnusableRowError("a text is empty", "Fill it in, or remove the row.")
            if max(map(len, texts.values())) > MAX_TEXT_CHARS:
                raise BrokenRowError(f"a text is over the limit of {MAX_TEXT_CHARS:,} characters", "Split it.")
            rows.append((record.row, texts))
    if gold != "target" and len(rows) > 1 and _is_total(rows[-1][1]):
        notes.add("set aside, since it looks like a spreadsheet's total", rows.pop()[0])
    notes.refuse_if_too_few(len(rows))
    if not rows:
        raise InputError(f"{notes.source} holds no texts. Add some, or give another file.")
    golds = _golds({row: texts["gold"] for row, texts in rows if "gold" in texts}, gold, notes)
    if "gold" not in roles.values():
        notes.add(f"there is no {gold} column, so the texts are unlabelled; --columns gold=NAME names one")
    elif not golds:
        notes.add(f"every {gold} is empty or {HIDDEN}, so the texts are unlabelled")
    notes.unused([each for each in columns if each not in roles])
    examples = []
    for row, texts in rows:
        if golds and row not in golds:
            notes.add(f"set aside, since the {gold} is empty", row)
        else:
            examples.append(Example(texts["text"], texts.get("second"), golds.get(row)))
    return examples


def _is_total(texts: dict[str, str]) -> bool:
    return texts["text"].casefold().rstrip(":") in TOTALS and bool(NUMBER.fullmatch(texts.get("gold", "")))


def _golds(written: dict[str, str], gold: Gold, notes: Notes) -> dict[str, str]:
    """By row, and none if they are hidden. A -1 among other values is a class or a score like them."""
    if gold == "target":
        return written
    golds = _scores(written, notes) if gold == "score" else {row: label_of(each) for row, each in written.items()}
    if gold == "label":
        note_doubtful(golds, notes)
    return {} if set(golds.values()) == {HIDDEN} else golds


def _scores(written: dict[str, str], notes: Notes) -> dict[str, str]:
    scores, has_points = {}, any("." in each for each in written.values())
    for row, each in written.items():
        signed = in_ascii(each)
        if not NUMBER.fullmatch(signed) or not math.isfinite(score := float(signed.replace(",", "."))):
            raise InputError(
                f"{notes.source}, {row}: the score {each[:60]!r} is not a finite number such as 3.5 or 3,5. "
                "Mend it, or name another column with --columns gold=NAME."
            )
        if has_points and GROUPED.fullmatch(signed):
            raise InputError(
                f"{notes.source}, {row}: the comma in the score {each!r} may mark thousands, since other scores have "
                "a decimal point. Write them all one way, with no thousands separator."
            )
        if "," in each:
            notes.add("a comma in a score is read as a decimal point", row)
        scores[row] = f"{score:.15g}"
    return scores
