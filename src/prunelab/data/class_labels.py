"""A class's label as a table's cell has it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

from prunelab.data.notes import Notes

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
WHOLE_AS_FLOAT = re.compile(r"-?\d+([.,]00?|([.,]\d+)?[eE]\+\d\d)")
BLANKS = ("nan", "n/a", "#n/a", "na", "null", "inf", "#div/0!", "#ref!", "#value!")  # what programs write for no value


def in_ascii(number: str) -> str:
    return unicodedata.normalize("NFKC", number).replace("−", "-")


def label_of(written: str) -> str:
    """pandas, numpy and spreadsheets write the class 1 as 1.0 or 1.00E+00."""
    if not NUMBER.fullmatch(number := in_ascii(written)):
        return written
    return f"{float(number.replace(',', '.')):.15g}" if WHOLE_AS_FLOAT.fullmatch(number) else number


def note_doubtful(labels: Mapping[str, str], notes: Notes) -> None:
    """`labels` are by row. Each stays a class, since NA may be North America."""
    counts, usual = Counter(each.casefold() for each in labels.values()), dict[str, str]()
    meant = {each: usual.setdefault(in_ascii(each).rstrip(".,;"), each) for each, _ in counts.most_common()}
    for row, label in labels.items():
        if (folded := label.casefold()) in BLANKS:
            notes.add(f"the label {label!r} is read as a class. Empty its cells if it stands for none", row)
        elif meant[folded] != folded:
            notes.add(f"the label {label[:60]!r} is read as another class than {meant[folded][:60]!r}", row)
