"""Load short texts or pairs of them, each with a label, a score or a target text, or all without."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.overlap import normalised
from prunelab.data.splits import SplitData, chosen_splits
from prunelab.data.tables import class_labels
from prunelab.data.tables import records as tables
from prunelab.data.tables.class_labels import NUMBER, HeadLabels, in_ascii, label_of
from prunelab.data.tables.records import MAX_TEXT_CHARS, Record, cells_in, columns_of, plain
from prunelab.data.text.example_sources import ROLES, roles_of, split_readers
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.specs.tasks import Gold

HIDDEN = "-1"  # every gold of GLUE's test splits
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
TOTALS = ("total", "grand total", "sum")


@dataclass(frozen=True)
class Example:
    text: str
    second: str | None = None  # the other sentence of a pair
    gold: str | None = None  # the label, score or target text; several labels are joined by commas
    labels: tuple[str, ...] = field(default=(), compare=False)  # its class, or any number for a multi-label model

    @property
    def content(self) -> tuple[str, str]:
        """What makes two examples the same input, whatever their golds."""
        return normalised(self.text), normalised(self.second or "")


Rows = dict[str, Example]  # by their locations in the file
ExampleData = SplitData[Example]


def load_examples(
    source: str, gold: Gold, encoding: str = "utf-8", columns: Mapping[str, str] = {}, head: HeadLabels | None = None
) -> ExampleData:
    """Read a file, a folder of split files or a hub id. Within a split, all examples have a gold or none.

    `head` describes the classifier that the labels are for.
    """
    tables.refuse_unknown_roles(columns, ROLES)
    path = Path(source)
    name = path.resolve().name if path.exists() else source
    readers = split_readers(source, gold, encoding, columns)

    @cache
    def read(split: str) -> tuple[Rows, Notes]:
        notes = Notes(f"{source.rstrip('/')}/{split}", f"{name}/{split}") if split else Notes(source, name)
        records, chosen = readers[split](notes), dict(columns)
        if len(readers) > 1 and plain(chosen.get("gold", "")) not in map(plain, columns_of(records)):
            chosen.pop("gold", None)  # a contest's test split lacks the column
        return _examples(records, gold, chosen, head, notes), notes

    notes = Notes(source, name)
    used = chosen_splits(list(readers), lambda split: next(iter(read(split)[0].values())).gold is not None, notes)
    splits = [({}, Notes(source)) if split is None else read(split) for split in used]
    train, test = _with_settled_labels(splits, head)
    if "gold" in columns and all(first.gold is None for first in train[:1] + test[:1]):
        raise InputError(f"{source} has no {gold}s in a column {columns['gold']!r}. Mend --columns gold=NAME.")
    if train and (train[0].second is None) != (test[0].second is None):
        raise InputError(f"{source}: only one of {used[0]} and {used[1]} holds pairs. Give both the same columns.")
    sentences = [sentence for _, split_notes in splits for sentence in split_notes.sentences()]
    fingerprint = digest(*([(row.text, row.second, row.gold) for row in split] for split in (train, test)))
    return SplitData(train, test, fingerprint, notes.sentences() + sentences)


def _examples(
    records: list[Record], gold: Gold, chosen: Mapping[str, str], head: HeadLabels | None, notes: Notes
) -> Rows:
    """Return the examples of one split, of which there is at least one."""
    columns = columns_of(records)
    is_multi_label = bool(head and head.is_multi_label)
    flag_columns = class_labels.label_columns(columns, head) if head and is_multi_label and "gold" not in chosen else {}
    others = [column for column in columns if column not in flag_columns]
    roles = roles_of(others, gold, chosen, notes.source) if columns else {}
    gold_columns = [column for column, role in roles.items() if role == "gold"]
    gold_cells = cells_in(records, gold_columns)
    has_lists = gold == "label" and (is_multi_label or any(isinstance(cell, list) for cell in gold_cells))
    single_roles = {column: role for column, role in roles.items() if not has_lists or role != "gold"}
    rows = dict[str, dict[str, str]]()
    label_lists = dict[str, list[str]]()
    for record in records:
        with notes.reading(record.location):
            texts = _checked_texts(record, single_roles)
            if flag_columns:
                label_lists[record.location] = class_labels.flagged_labels(record.pairs, flag_columns)
            elif has_lists:
                # An empty list or cell says that no label applies. A null says that nobody labelled the row.
                for cell in cells_in([record], gold_columns):
                    if cell is not None:
                        label_lists[record.location] = class_labels.labels_in(cell, head)
            rows[record.location] = texts
    last = next(reversed(rows), "")
    if gold != "target" and len(rows) > 1 and _is_total(rows[last]):
        notes.add("set aside, since it looks like a spreadsheet's total", last)
        del rows[last]
    notes.refuse_if_too_few(len(rows), "holds no texts. Add some, or give another file.")
    if has_lists:
        labels = _label_sets(label_lists, head)
        golds = {row: ", ".join(names) for row, names in labels.items()}
    else:
        golds = _golds({row: texts["gold"] for row, texts in rows.items() if "gold" in texts}, gold, notes)
        labels = {row: (label,) for row, label in golds.items() if gold == "label"}
    if not gold_columns and not flag_columns:
        notes.add(f"there is no {gold} column, so the texts are unlabelled; --columns gold=NAME names one")
    elif not golds:
        notes.add(f"every {gold} is empty or {HIDDEN}, so the texts are unlabelled")
    notes.unused(columns, flag_columns | single_roles if flag_columns else roles)
    examples = {}
    for row, texts in rows.items():
        if golds and row not in golds:
            notes.add(f"set aside, since the {gold} is empty", row)
        else:
            examples[row] = Example(texts["text"], texts.get("second"), golds.get(row), labels.get(row, ()))
    return examples


def _checked_texts(record: Record, roles: Mapping[str, str]) -> dict[str, str]:
    texts = tables.texts_by_role(record, roles)
    if "text" not in texts or ("second" in roles.values() and "second" not in texts):
        raise UnusableRowError("a text is empty", "Fill it in, or remove the row.")
    if max(map(len, texts.values())) > MAX_TEXT_CHARS:
        raise BrokenRowError(f"a text is over the limit of {MAX_TEXT_CHARS:,} characters", "Split it.")
    return texts


def _label_sets(lists: Mapping[str, list[str]], head: HeadLabels | None) -> dict[str, tuple[str, ...]]:
    """Return the labels of each row, or nothing if they are hidden. Only a multi-label model takes a row with none."""
    if set().union(*lists.values()) <= {HIDDEN}:
        return {}
    if head:
        lists = class_labels.without_multi_hot(lists, head)
    keeps_empty = head is None or head.is_multi_label
    return {row: tuple(dict.fromkeys(labels)) for row, labels in lists.items() if labels or keeps_empty}


def _with_settled_labels(splits: Sequence[tuple[Rows, Notes]], head: HeadLabels | None) -> list[list[Example]]:
    """Spell each class one way in all splits, and set aside the rows whose label stands for none."""
    written = (label for rows, _ in splits for example in rows.values() for label in example.labels)
    spellings = class_labels.usual_spellings(written, head)
    marks = class_labels.missing_value_marks(set(spellings.values()), head) if head else set()
    settled = []
    for rows, notes in splits:
        examples = []
        for row, example in rows.items():
            labels = tuple(dict.fromkeys(spellings[label] for label in example.labels))
            if mark := next((label for label in labels if label in marks), None):
                notes.set_aside(row, UnusableRowError(f"the label {mark!r} stands for none", "Give it a class."))
                continue
            for label in example.labels:
                if spellings[label] != label:
                    notes.add(f"the label {label[:60]!r} is read as {spellings[label][:60]!r}", row)
            is_changed = labels != example.labels
            examples.append(replace(example, gold=", ".join(labels), labels=labels) if is_changed else example)
        if not examples:
            notes.refuse_if_too_few(0)
        settled.append(examples)
    return settled


def _is_total(texts: dict[str, str]) -> bool:
    return texts["text"].casefold().rstrip(":") in TOTALS and bool(NUMBER.fullmatch(texts.get("gold", "")))


def _golds(written: dict[str, str], gold: Gold, notes: Notes) -> dict[str, str]:
    """Return each row's gold, or none if all are hidden. A -1 among other values is a class or a score like them."""
    if gold == "target":
        return written
    golds = _scores(written, notes) if gold == "score" else {row: label_of(text) for row, text in written.items()}
    return {} if set(golds.values()) == {HIDDEN} else golds


def _scores(written: dict[str, str], notes: Notes) -> dict[str, str]:
    scores = {}
    has_points = any("." in text for text in written.values())
    for row, text in written.items():
        signed = in_ascii(text)
        score = float(signed.replace(",", ".")) if NUMBER.fullmatch(signed) else math.nan
        if not math.isfinite(score):
            raise InputError(
                f"{notes.source}, {row}: the score {text[:60]!r} is not a finite number such as 3.5 or 3,5. "
                "Mend it, or name another column with --columns gold=NAME."
            )
        if has_points and GROUPED.fullmatch(signed):
            raise InputError(
                f"{notes.source}, {row}: the comma in the score {text!r} may mark thousands, since other scores have "
                "a decimal point. Write them all one way, with no thousands separator."
            )
        if "," in text:
            notes.add("a comma in a score is read as a decimal point", row)
        scores[row] = f"{score:.15g}"
    return scores
