"""Answers beside options: the text of one, or a key to one. The whole column decides, since one row often cannot."""

import re
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_lowercase

from prunelab.data.notes import BrokenRowError, Notes
from prunelab.data.questions.columns import Layout
from prunelab.data.questions.rows import Row
from prunelab.data.tables.records import ClassLabel, Number
from prunelab.errors import InputError

KEY = re.compile(
    r"(?:(?:the )?(?:correct )?(?:option|opt|choice|answer|ans|ending|sol|solution)(?: is)?[\s_:#-]*)?"
    r"[(\[#]?\s*([a-z]|\d\d?)(?:[.,]0+)?(?:e\+0+)?\s*[)\]]?[.:]?"
)
KEY_AND_TEXT = re.compile(r"(?:option |choice )?\(?(?:[a-z]|\d\d?)(?:\)|[.:]\s|\s[-–]\s)\s*(.+)", re.DOTALL)
SEVERAL_KEYS = re.compile(r"[a-z](?:\s*(?:[,;&/]|and)\s*[a-z])+")
UNLABELLED = ("-1", "-1.0")
SAME = {"true": "yes", "false": "no"}
READINGS = {
    "text": "an option's text",
    "label": "an option's label",
    "from-0": "an option's place, counted from 0",
    "from-1": "an option's place, counted from 1",
}
FLAG = "--answer-key text|from-0|from-1"
OUTWEIGHS = 5  # times as many rows make the others mistakes


def resolve_keys(rows: Sequence[Row], layout: Layout, answer_key: str, notes: Notes) -> list[Row]:
    """The rows with an option's own text for each answer. Those that name no option are set aside."""
    reading = None
    if not layout.has_only_wrong_options:
        open_rows = [row for row in rows if _needs_reading(row) and row.answers[0] not in UNLABELLED]
        reading = _reading(open_rows, layout, answer_key, notes) if open_rows else _without_evidence(rows, answer_key)
    resolved, is_keyed = [], reading not in (None, "text") and 2 * sum(any(row.options) for row in rows) > len(rows)
    for row in rows:
        with notes.reading(row.place):
            if is_keyed and row.answers and not any(row.options) and is_key(row.answers[0]):
                raise BrokenRowError("the answer is a key, but the row has no options", "Fill them in.")
            if row.answers and any(row.options):
                answers = row.answers if layout.has_only_wrong_options else _answers(row, reading, answer_key, notes)
                row = _without_further_golds(replace(row, answers=answers), notes)
            resolved.append(row)
    return resolved


def is_key(answer: str) -> bool:
    return bool(KEY.fullmatch(answer.casefold()))


def _needs_reading(row: Row) -> bool:
    return bool(row.answers) and any(row.options) and not isinstance(row.answer_value, ClassLabel)


def _without_evidence(rows: Sequence[Row], answer_key: str) -> str:
    """Every answer is -1, if there is any. That marks a withheld label, unless it is always an option too."""
    is_text = all(_place(row, row.answers[0], "text") is not None for row in rows if _needs_reading(row))
    return answer_key if answer_key != "auto" else "text" if is_text else "from-0"


def _loose(text: str) -> str:
    folded = " ".join(text.casefold().split()).removesuffix(".")
    return SAME.get(folded, folded)


def _place(row: Row, answer: str, reading: str) -> int | None:
    """Of the option that an answer names under one reading."""
    options, folded = row.options, answer.casefold()
    if reading == "text":
        if answer in options:
            return options.index(answer)
        both, loose = KEY_AND_TEXT.fullmatch(folded), list(map(_loose, options))
        wanted = [_loose(answer), *([_loose(both[1])] if both else [])]
        return next((loose.index(each) for each in wanted if each and each in loose), None)
    key = found[1] if (found := KEY.fullmatch(folded)) else folded
    if reading != "label":
        place = int(key) - (reading == "from-1") if found and key.isdecimal() else -1
    elif key in row.labels and len(row.labels) == len(options):
        place = row.labels.index(key)
    else:
        has_letters = any(len(each) == 1 and each.isalpha() for each in row.labels)
        place = ascii_lowercase.find(key) if found and not has_letters else -1
    return place if 0 <= place < len(options) and options[place] else None


def _reading(rows: Sequence[Row], layout: Layout, answer_key: str, notes: Notes) -> str | None:
    """The reading that explains the most rows. None if the options seem to be the wrong ones only."""
    places = {reading: [_place(row, row.answers[0], reading) for row in rows] for reading in READINGS}
    fits = {reading: len(rows) - found.count(None) for reading, found in places.items()}
    if answer_key != "auto":
        return answer_key if answer_key != "text" or 2 * fits["text"] > len(rows) else None
    if 2 * sum(any(each is not None for each in found) for found in zip(*places.values(), strict=True)) <= len(rows):
        return None
    best = [reading for reading in READINGS if fits[reading] == max(fits.values())]
    if layout.counts_from_zero and "from-0" in best:
        best = ["from-0"]
    elif layout.has_key_column and best != ["text"]:
        best = [reading for reading in best if reading != "text"]
    reading = best[0]
    rivals = [each for each in best if places[each] != places[reading]]
    if reading.startswith("from-"):
        other = "from-1" if reading == "from-0" else "from-0"
        pairs = list(zip(places[reading], places[other], strict=True))
        against = sum(own is None and rival is not None for own, rival in pairs)
        contradicted = OUTWEIGHS * against > sum(own is not None and rival is None for own, rival in pairs)
        rivals += [other] * contradicted
    # A number among options that are quoted is more likely their place than their text.
    if rivals and (reading.startswith("from-") or (reading == "text" and all(map(_is_number_among_texts, rows)))):
        first = next(row for row, a, b in zip(rows, places[reading], places[rivals[0]], strict=True) if a != b)
        raise InputError(
            f"{notes.source}, {first.place}: answer {first.answers[0]} may count the options from 0 or from 1, "
            f"or be the answer itself. Say which with {FLAG}."
        )
    if rivals or reading.startswith("from-"):
        notes.add(f"each answer is taken as {READINGS[reading]}; {FLAG} says otherwise")
    return reading


def _is_number_among_texts(row: Row) -> bool:
    return isinstance(row.answer_value, Number | int) and row.quoted_options


def _answers(row: Row, reading: str | None, answer_key: str, notes: Notes) -> tuple[str, ...]:
    if isinstance(label := row.answer_value, ClassLabel):
        if len(label.name) > 1 and label.name in row.options:
            return (label.name,)
        if label.index < len(row.options) and row.options[label.index]:
            return (row.options[label.index],)
        raise BrokenRowError("the answer names none of the options", "Mend the answer, or add the option.")
    first = row.answers[0]
    if first in UNLABELLED and answer_key != "text":
        is_text = first in row.options if reading == "text" else reading is None and _could_be_text(first, row.options)
        return row.answers if is_text else ()
    found = [_option(row, answer, reading, answer_key) for answer in row.answers]
    if any(found):
        # Beside an option's text, the others are its other spellings. Beside a key, they are keys to nothing.
        spellings = [each for each, option in zip(row.answers, found, strict=True) if not option and not is_key(each)]
        return tuple(dict.fromkeys([*filter(None, found), *spellings]))
    if reading or not (answer_key == "text" or _could_be_text(first, row.options)):
        raise BrokenRowError("the answer names none of the options", f"Mend it, or say what it is with {FLAG}.")
    notes.add("the answer is not among the options, so these are taken as the wrong ones", row.place)
    return row.answers


def _option(row: Row, answer: str, reading: str | None, answer_key: str) -> str | None:
    """A column may mix texts with letters. It never mixes them with numbers, which would be a guess."""
    is_number = any(map(str.isdecimal, answer)) and is_key(answer)
    if answer_key == "text":
        tried = ["text"]
    elif is_number:
        tried = [reading or "text"]
    else:
        tried = ["text", "label"] if reading in (None, "text") else ["label", "text"]
    places = (_place(row, answer, each) for each in tried)
    return next((row.options[place] for place in places if place is not None), None)


def _could_be_text(answer: str, options: Sequence[str]) -> bool:
    """Whether an answer that is no option is of their kind, and so no key that points past them."""
    if SEVERAL_KEYS.fullmatch(answer.casefold()):
        return False
    if answer in UNLABELLED or answer.isdecimal():
        return len(answer) > 2 or any(character.isdigit() for each in options for character in each)
    return not is_key(answer) or (len(answer) == 1 and all(re.fullmatch(r".{0,2}|.\d+", each) for each in options))


def _without_further_golds(row: Row, notes: Notes) -> Row:
    """Just one option may be right."""
    if not row.answers:
        return row
    given = list(filter(None, row.options))
    first = given.index(row.answers[0]) if row.answers[0] in given else None
    options = tuple(each for place, each in enumerate(given) if place == first or each not in row.answers)
    if set(options) <= set(row.answers):
        if len(given) > 1:
            raise BrokenRowError("every option is a right answer", "Add a wrong one.")
        notes.add("the only option is the answer, so wrong ones are drawn", row.place)
    elif len(options) < len(given):
        notes.add("an option that repeats the answer, or is another right one, is removed", row.place)
    return replace(row, options=options)
