"""Short texts or pairs of them, each with a label, a score or a target text, or all without."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from prunelab.data.folders import refuse_bare_encoding
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.overlap import normalised
from prunelab.data.questions.sources import is_file
from prunelab.data.splits import chosen_splits, folder_splits, hub_records, hub_splits
from prunelab.data.tables import class_labels
from prunelab.data.tables.class_labels import NUMBER, Head, in_ascii, label_of
from prunelab.data.tables.fields import RECORD_ENDINGS, file_records, is_text_table, refuse_unknown_roles, texts_by_role
from prunelab.data.tables.records import (
    MAX_FILE_MIB,
    MAX_TEXT_CHARS,
    Record,
    columns_of,
    ending_of,
    plain,
    read_unpacked,
    refuse_if_many,
)
from prunelab.data.text.beir import beir_records, beir_splits
from prunelab.data.text.example_columns import ROLES, header_tests, roles_of
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.specs.tasks import Gold

HIDDEN = "-1"  # every gold of GLUE's test splits
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
COLA_ROW = re.compile(r"[\w-]+\t([01])\t[*?]*\t([^\t]+)")  # a source, the label, the source's mark, the sentence
COLA_BYTES = 1 << 20
TOTALS = ("total", "grand total", "sum")
Reader = Callable[[Notes], list[Record]]


@dataclass(frozen=True)
class Example:
    text: str
    second: str | None = None  # the other sentence of a pair
    gold: str | None = None  # the label, score or target text; several labels are joined by commas
    labels: tuple[str, ...] = field(default=(), compare=False)  # its class, or any number for a multi-label model

    @property
    def content(self) -> tuple[str, str]:
        """Return what makes two examples the same input, whatever their golds."""
        return normalised(self.text), normalised(self.second or "")


Rows = dict[str, Example]  # by their places in the file


@dataclass(frozen=True)
class ExampleData:
    name: str
    train: list[Example]  # empty if the source has no split of its own for training
    test: list[Example]  # everything, if it has no splits
    fingerprint: str
    notes: list[str]


def load_examples(
    source: str, gold: Gold, encoding: str = "utf-8", columns: Mapping[str, str] = {}, head: Head | None = None
) -> ExampleData:
    """Read a file, a folder of split files or a hub id. Within a split, all examples have a gold or none.

    `head` describes the classifier that the labels are for.
    """
    refuse_unknown_roles(columns, ROLES)
    path = Path(source)
    name = path.resolve().name if path.exists() else source
    from_files = partial(_files_records, encoding=encoding, gold=gold, chosen=columns)
    readers: dict[str, Reader]
    if path.is_dir() and (judged := beir_splits(path)):
        readers = {split: partial(beir_records, file, encoding=encoding) for split, file in judged.items()}
    elif path.is_dir():
        by_split = folder_splits(path)
        refuse_bare_encoding(
            [each for files in by_split.values() for each in files if is_text_table(each)], encoding, path
        )
        readers = {split: partial(from_files, files) for split, files in by_split.items()}
    elif is_file(source) or ending_of(path) in (*RECORD_ENDINGS, ".txt"):
        readers = {"": partial(from_files, [path])}
    else:
        readers = {split: partial(hub_records, table) for split, table in hub_splits(source).items()}

    @cache
    def read(split: str) -> tuple[Rows, Notes]:
        notes = Notes(f"{source.rstrip('/')}/{split}", f"{name}/{split}") if split else Notes(source, name)
        records, chosen = readers[split](notes), dict(columns)
        if len(readers) > 1 and plain(chosen.get("gold", "")) not in map(plain, columns_of(records)):
            chosen.pop("gold", None)  # a contest's test split lacks the column
        return _examples(records, gold, chosen, head, notes), notes

    notes = Notes(source, name)
    used = chosen_splits(list(readers), lambda split: next(iter(read(split)[0].values())).gold is not None, notes)
    splits = [({}, notes) if split is None else read(split) for split in used]
    train, test = _with_settled_labels(splits, head)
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
        found = _cola_records(path, encoding)
        if found is None:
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


def _cola_records(path: Path, encoding: str) -> list[Record] | None:
    """Read CoLA, the one set of GLUE whose files have no header. Return None for any other file."""
    if ending_of(path) != ".tsv" or not path.is_file() or path.stat().st_size > COLA_BYTES:
        return None
    lines = read_unpacked(path, MAX_FILE_MIB, encoding).strip().split("\n")
    rows = [found for line in lines if (found := COLA_ROW.fullmatch(line))]
    if len(rows) < len(lines):
        return None
    return [Record(f"line {number}", [("label", row[1]), ("sentence", row[2])]) for number, row in enumerate(rows, 1)]


def _lines(path: Path, encoding: str, notes: Notes) -> list[Record]:
    lines = {
        n: line for n, line in enumerate(read_unpacked(path, MAX_FILE_MIB, encoding).split("\n"), 1) if line.strip()
    }
    if len(lines) > 1 and all("\t" in line.strip() for line in lines.values()):
        raise InputError(
            f"Every line of {path} holds a tab, but there is no header that tells the text from its other columns. "
            "Add a first line that names them, such as text and label."
        )
    notes.add("each line is taken as a text")
    return [Record(f"line {number}", [("text", line)]) for number, line in lines.items()]


def _examples(
    records: Sequence[Record], gold: Gold, chosen: Mapping[str, str], head: Head | None, notes: Notes
) -> Rows:
    """Return at least one example."""
    columns = columns_of(records)
    is_multi_label = bool(head and head.is_multi_label)
    flag_columns = class_labels.label_columns(columns, head) if head and is_multi_label and "gold" not in chosen else {}
    roles = (
        roles_of([each for each in columns if each not in flag_columns], gold, chosen, notes.source) if columns else {}
    )
    gold_columns = [column for column, role in roles.items() if role == "gold"]
    has_lists = gold == "label" and (is_multi_label or _holds_lists(records, gold_columns))
    single_roles = {column: role for column, role in roles.items() if not has_lists or role != "gold"}
    rows, label_lists = dict[str, dict[str, str]](), dict[str, list[str]]()
    for record in records:
        with notes.reading(record.row):
            texts = _checked_texts(record, single_roles)
            if flag_columns:
                label_lists[record.row] = class_labels.flagged_labels(record.pairs, flag_columns)
            elif has_lists:
                # An empty list or cell says that no label applies. A null says that nobody labelled the row.
                for cell in (cell for column, cell in record.pairs if column in gold_columns and cell is not None):
                    label_lists[record.row] = class_labels.labels_in(cell, head)
            rows[record.row] = texts
    if gold != "target" and len(rows) > 1 and _is_total(rows[last := next(reversed(rows))]):
        notes.add("set aside, since it looks like a spreadsheet's total", last)
        del rows[last]
    notes.refuse_if_too_few(len(rows))
    if not rows:
        raise InputError(f"{notes.source} holds no texts. Add some, or give another file.")
    if has_lists:
        labels = _label_sets(label_lists, head)
        golds = {row: ", ".join(own) for row, own in labels.items()}
    else:
        golds = _golds({row: texts["gold"] for row, texts in rows.items() if "gold" in texts}, gold, notes)
        labels = {row: (each,) for row, each in golds.items() if gold == "label"}
    if not gold_columns and not flag_columns:
        notes.add(f"there is no {gold} column, so the texts are unlabelled; --columns gold=NAME names one")
    elif not golds:
        notes.add(f"every {gold} is empty or {HIDDEN}, so the texts are unlabelled")
    notes.unused([each for each in columns if each not in (flag_columns | single_roles if flag_columns else roles)])
    examples = {}
    for row, texts in rows.items():
        if golds and row not in golds:
            notes.add(f"set aside, since the {gold} is empty", row)
        else:
            examples[row] = Example(texts["text"], texts.get("second"), golds.get(row), labels.get(row, ()))
    return examples


def _checked_texts(record: Record, roles: Mapping[str, str]) -> dict[str, str]:
    texts = texts_by_role(record, roles)
    if "text" not in texts or ("second" in roles.values() and "second" not in texts):
        raise UnusableRowError("a text is empty", "Fill it in, or remove the row.")
    if max(map(len, texts.values())) > MAX_TEXT_CHARS:
        raise BrokenRowError(f"a text is over the limit of {MAX_TEXT_CHARS:,} characters", "Split it.")
    return texts


def _holds_lists(records: Sequence[Record], columns: Sequence[str]) -> bool:
    return any(isinstance(cell, list) for record in records for column, cell in record.pairs if column in columns)


def _label_sets(lists: Mapping[str, list[str]], head: Head | None) -> dict[str, tuple[str, ...]]:
    """Return the labels of each row, or nothing if they are hidden. Only a multi-label model takes a row with none."""
    if {label for own in lists.values() for label in own} <= {HIDDEN}:
        return {}
    if head:
        lists = class_labels.without_multi_hot(lists, head)
    keeps_empty = head is None or head.is_multi_label
    return {row: tuple(dict.fromkeys(own)) for row, own in lists.items() if own or keeps_empty}


def _with_settled_labels(splits: Sequence[tuple[Rows, Notes]], head: Head | None) -> list[list[Example]]:
    """Spell each class one way in all splits, and set aside the rows whose label stands for none."""
    written = (label for rows, _ in splits for each in rows.values() for label in each.labels)
    spellings = class_labels.usual_spellings(written, head)
    marks = class_labels.missing_value_marks(set(spellings.values()), head) if head else set()
    settled = []
    for rows, notes in splits:
        examples = []
        for row, example in rows.items():
            labels = tuple(dict.fromkeys(spellings[each] for each in example.labels))
            if mark := next((each for each in labels if each in marks), None):
                notes.set_aside(row, UnusableRowError(f"the label {mark!r} stands for none", "Give it a class."))
                continue
            for each in example.labels:
                if spellings[each] != each:
                    notes.add(f"the label {each[:60]!r} is read as {spellings[each][:60]!r}", row)
            is_changed = labels != example.labels
            examples.append(replace(example, gold=", ".join(labels), labels=labels) if is_changed else example)
        if not examples:
            notes.refuse_if_too_few(0)
        settled.append(examples)
    return settled


def _is_total(texts: dict[str, str]) -> bool:
    return texts["text"].casefold().rstrip(":") in TOTALS and bool(NUMBER.fullmatch(texts.get("gold", "")))


def _golds(written: dict[str, str], gold: Gold, notes: Notes) -> dict[str, str]:
    """By row, and none if they are hidden. A -1 among other values is a class or a score like them."""
    if gold == "target":
        return written
    golds = _scores(written, notes) if gold == "score" else {row: label_of(each) for row, each in written.items()}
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
