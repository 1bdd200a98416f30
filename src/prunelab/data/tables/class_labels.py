"""Read class labels as tables spell them: one a cell, or several for a multi-label model."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from prunelab.data.notes import BrokenRowError
from prunelab.data.tables.records import plain, text_of

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
WHOLE_AS_FLOAT = re.compile(r"-?\d+([.,]00?|([.,]\d+)?[eE]\+\d\d)")
# What programs write for no value. SNLI marks a pair without a majority label as "-", and the hub as -1.
NEVER_CLASSES = ("nan", "n/a", "#n/a", "#div/0!", "#ref!", "#value!")
BLANKS = (*NEVER_CLASSES, "-", "-1", "na", "null", "inf")
BRACKETED = re.compile(r"[\[({](.*)[\])}]", re.DOTALL)
QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
FLAGS = {"0": False, "false": False, "no": False, "": False, "1": True, "true": True, "yes": True, "x": True}


@dataclass(frozen=True)
class HeadLabels:
    """What a classifier's outputs tell about how the labels of its data are meant."""

    labels: Sequence[str]
    is_multi_label: bool = False

    def has(self, label: str) -> bool:
        return _folded(label) in map(_folded, self.labels)

    @property
    def is_nameless(self) -> bool:
        return all(re.fullmatch(r"LABEL_\d+", label) for label in self.labels)


def in_ascii(number: str) -> str:
    return unicodedata.normalize("NFKC", number).replace("−", "-")


def label_of(written: str) -> str:
    """Return a label without the float spelling, such as 1.0 or 1.00E+00, that programs give to the class 1."""
    if not NUMBER.fullmatch(number := in_ascii(written)):
        return written
    return f"{float(number.replace(',', '.')):.15g}" if WHOLE_AS_FLOAT.fullmatch(number) else number


def _folded(label: str) -> str:
    return " ".join(in_ascii(label).casefold().rstrip(".,;").split())


def usual_spellings(labels: Iterable[str], head: HeadLabels | None = None) -> dict[str, str]:
    """Map each label to the commonest of those that differ from it only in case, spacing or a final stop.

    Labels that the model itself tells apart stay apart.
    """
    usual = dict[str, str]()
    in_model = Counter(map(_folded, set(head.labels if head else ())))
    return {
        label: label if in_model[_folded(label)] > 1 else usual.setdefault(_folded(label), label)
        for label, _ in Counter(labels).most_common()
    }


def missing_value_marks(labels: Collection[str], head: HeadLabels) -> set[str]:
    """Return those of the distinct labels that stand for no label.

    The model decides, since NA may be North America and -1 a negative review.
    """
    marks = {label for label in labels if label.casefold() in BLANKS and not head.has(label)}
    if "+" in labels:
        marks -= {"-"}
    if len(labels) == len(head.labels):  # every label is then needed to fill the outputs
        marks -= {mark for mark in marks if mark == "-1" or (head.is_nameless and mark != "-")}
    return marks


def labels_in(cell: Any, head: HeadLabels | None) -> list[str]:
    """Return the labels in a list, or in a cell such as `[0, 2]`, `['joy', 'fear']`, `joy|fear` or `0 2`."""
    if isinstance(cell, list):
        parts = list(map(text_of, cell))
    elif head and head.has(text := text_of(cell)):
        parts = [text]
    else:
        parts = _split(text_of(cell), head)
    return [label_of(part.strip()) for part in parts if part.strip()]


def _split(text: str, head: HeadLabels | None) -> list[str]:
    if inside := BRACKETED.fullmatch(text):
        text = inside[1].strip()
        if text.startswith(("'", '"')):
            return [single or double for single, double in QUOTED.findall(text)]
    if separator := next((mark for mark in "|;,\n" if mark in text), None):
        return text.split(separator)
    words = text.split()
    return words if all(NUMBER.fullmatch(word) or (head and head.has(word)) for word in words) else [text]


def without_multi_hot(rows: Mapping[str, list[str]], head: HeadLabels) -> Mapping[str, list[str]]:
    """Replace each row by the names of the outputs that have a 1, if all rows are vectors of a 0 or 1 per output."""
    if not all(len(row) == len(head.labels) and set(row) <= {"0", "1", "true", "false"} for row in rows.values()):
        return rows
    return {location: list(compress(head.labels, map(FLAGS.get, row))) for location, row in rows.items()}


def label_columns(columns: Sequence[str], head: HeadLabels) -> dict[str, str]:
    """Return each column's label, if the table has a column of flags for every one of the model's labels."""
    names = {plain(label): label for label in head.labels}
    labels = {column: names[plain(column)] for column in columns if plain(column) in names}
    return labels if len(set(labels.values())) == len(head.labels) else {}


def flagged_labels(cells: Iterable[tuple[str, Any]], columns: Mapping[str, str]) -> list[str]:
    flags = {column: FLAGS.get(label_of(text_of(cell)).casefold()) for column, cell in cells if column in columns}
    if None in flags.values():
        raise BrokenRowError("a label's column holds neither 0 nor 1", "Write 1 where the label applies, and else 0.")
    return [columns[column] for column, flag in flags.items() if flag]
