"""Turn an answer as it is written into the gold text. It may be an option's key, yes or no, or a worked solution.

The whole column decides how its answers are read, since one row often cannot.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_lowercase

from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError, listed
from prunelab.data.questions.rows import Layout, Row
from prunelab.data.tables.records import ClassLabel, Number, columns_named
from prunelab.errors import InputError

KEY = re.compile(
    r"(?:(?:the )?(?:correct )?(?:option|opt|choice|answer|ans|ending|sol|solution)(?: is)?[\s_:#-]*)?"
    r"[(\[#]?\s*([a-z]|\d\d?)(?:[.,]0+)?(?:e\+0+)?\s*[)\]]?[.:]?"
)
KEY_AND_TEXT = re.compile(r"(?:option |choice )?\(?(?:[a-z]|\d\d?)(?:\)|[.:]\s|\s[-–]\s)\s*(.+)", re.DOTALL)
SEVERAL_KEYS = re.compile(r"[a-z](?:\s*(?:[,;&/]|and)\s*[a-z])+")
UNLABELLED = ("-1", "-1.0")
KEY_STYLES = {
    "text": "an option's text",
    "label": "an option's label",
    "from-0": "an option's place, counted from 0",
    "from-1": "an option's place, counted from 1",
}
FLAG = "--answer-key text|from-0|from-1"
OUTWEIGHS = 5  # A key style that explains this many times as many rows makes the others mistakes.
YES_NO = ("yes", "no")
TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
BOOLQ_LABELS = TRUTHS | {"1": "yes", "0": "no"}
MARKED = re.compile(r"(?<![#\w])####(?!#)[ \t]*([^\s#][^\n#]*)\Z")
MAX_PLAIN_WORDS = 3


def resolve_keys(rows: Sequence[Row], layout: Layout, answer_key: str, notes: Notes) -> list[Row]:
    """Return the rows with an option's own text as each answer. Those that name no option are set aside."""
    style = None
    if not layout.has_only_wrong_options:
        style = _key_style(list(filter(_may_hold_key, rows)), layout, answer_key, notes)
    is_keyed = style not in (None, "text") and 2 * sum(any(row.options) for row in rows) > len(rows)
    resolved = []
    for row in rows:
        with notes.reading(row.location):
            if is_keyed and row.is_open and is_key(row.answers[0]):
                raise BrokenRowError("the answer is a key, but the row has no options", "Fill them in.")
            if row.answers and any(row.options):
                answers = row.answers if layout.has_only_wrong_options else _answers(row, style, answer_key, notes)
                row = _without_further_golds(replace(row, answers=answers), notes)
            resolved.append(row)
    return resolved


def is_key(answer: str) -> bool:
    return bool(KEY.fullmatch(answer.casefold()))


def _may_hold_key(row: Row) -> bool:
    return bool(row.answers) and any(row.options) and not isinstance(row.answer_value, ClassLabel)


def _loose(text: str) -> str:
    folded = " ".join(text.casefold().split()).removesuffix(".")
    return TRUTHS.get(folded, folded)


def _option_index(row: Row, answer: str, style: str) -> int | None:
    """Return the index of the option that an answer names under one key style."""
    options, folded = row.options, answer.casefold()
    if style == "text":
        if answer in options:
            return options.index(answer)
        both = KEY_AND_TEXT.fullmatch(folded)
        loose = list(map(_loose, options))
        spellings = map(_loose, [answer, both[1]] if both else [answer])
        return next((loose.index(text) for text in spellings if text and text in loose), None)
    match = KEY.fullmatch(folded)
    key = match[1] if match else folded
    if style != "label":
        first = 1 if style == "from-1" else 0
        index = int(key) - first if match and key.isdecimal() else -1
    elif key in row.labels and len(row.labels) == len(options):
        index = row.labels.index(key)
    else:
        has_letters = any(len(label) == 1 and label.isalpha() for label in row.labels)
        index = ascii_lowercase.find(key) if match and not has_letters else -1
    return index if 0 <= index < len(options) and options[index] else None


def _key_style(rows: Sequence[Row], layout: Layout, answer_key: str, notes: Notes) -> str | None:
    """Return the key style that explains the most rows, or None if the options seem to be the wrong ones only."""
    if all(row.answers[0] in UNLABELLED for row in rows):  # A -1 marks a withheld label, unless it is an option too.
        if answer_key != "auto":
            return answer_key
        return "text" if all(_option_index(row, row.answers[0], "text") is not None for row in rows) else "from-0"
    rows = [row for row in rows if row.answers[0] not in UNLABELLED]
    indices = {style: [_option_index(row, row.answers[0], style) for row in rows] for style in KEY_STYLES}
    explained = {name: {row for row, index in enumerate(indices[name]) if index is not None} for name in KEY_STYLES}
    if answer_key != "auto":
        return answer_key if answer_key != "text" or 2 * len(explained["text"]) > len(rows) else None
    if 2 * len(set().union(*explained.values())) <= len(rows):
        return None
    best = [style for style in KEY_STYLES if len(explained[style]) == max(map(len, explained.values()))]
    if layout.counts_from_zero and "from-0" in best:
        best = ["from-0"]
    elif layout.has_key_column and best != ["text"]:
        best = [style for style in best if style != "text"]
    style = best[0]
    rivals = [rival for rival in best if indices[rival] != indices[style]]
    if style.startswith("from-"):
        other = "from-1" if style == "from-0" else "from-0"
        if OUTWEIGHS * len(explained[other] - explained[style]) > len(explained[style] - explained[other]):
            rivals.append(other)
    # A number among options that are quoted is more likely their index than their text.
    are_numbers = all(isinstance(row.answer_value, Number | int) and row.quoted_options for row in rows)
    if rivals and (style.startswith("from-") or (style == "text" and are_numbers)):
        first = next(row for row, a, b in zip(rows, indices[style], indices[rivals[0]], strict=True) if a != b)
        raise InputError(
            f"{notes.source}, {first.location}: answer {first.answers[0]} may count the options from 0 or from 1, "
            f"or be the answer itself. Say which with {FLAG}."
        )
    if rivals or style.startswith("from-"):
        notes.add(f"each answer is taken as {KEY_STYLES[style]}; {FLAG} says otherwise")
    return style


def _answers(row: Row, style: str | None, answer_key: str, notes: Notes) -> tuple[str, ...]:
    if isinstance(label := row.answer_value, ClassLabel):
        if len(label.name) > 1 and label.name in row.options:
            return (label.name,)
        if label.index < len(row.options) and row.options[label.index]:
            return (row.options[label.index],)
        raise BrokenRowError("the answer names none of the options", "Mend the answer, or add the option.")
    first = row.answers[0]
    if first in UNLABELLED and answer_key != "text":
        is_text = first in row.options if style == "text" else style is None and _could_be_text(first, row.options)
        return row.answers if is_text else ()
    options = {answer: _option(row, answer, style, answer_key) for answer in row.answers}
    if any(options.values()):
        # Beside an option's text, the others are its other spellings. Beside a key, they are keys to nothing.
        spellings = [answer for answer, option in options.items() if not option and not is_key(answer)]
        return tuple(dict.fromkeys([*filter(None, options.values()), *spellings]))
    if style or not (answer_key == "text" or _could_be_text(first, row.options)):
        raise BrokenRowError("the answer names none of the options", f"Mend it, or say what it is with {FLAG}.")
    notes.add("the answer is not among the options, so these are taken as the wrong ones", row.location)
    return row.answers


def _option(row: Row, answer: str, style: str | None, answer_key: str) -> str | None:
    """Return the option that an answer names. Texts may mix with letters, but not with numbers: that is a guess."""
    if answer_key == "text":
        tried = ["text"]
    elif any(map(str.isdecimal, answer)) and is_key(answer):
        tried = [style or "text"]
    else:
        tried = ["text", "label"] if style in (None, "text") else ["label", "text"]
    indices = (_option_index(row, answer, name) for name in tried)
    return next((row.options[index] for index in indices if index is not None), None)


def _could_be_text(answer: str, options: Sequence[str]) -> bool:
    """Return whether an answer that is no option is of the options' kind, and so no key that points past them."""
    if SEVERAL_KEYS.fullmatch(answer.casefold()):
        return False
    if answer in UNLABELLED or answer.isdecimal():
        return len(answer) > 2 or any(map(str.isdigit, "".join(options)))
    return not is_key(answer) or (len(answer) == 1 and all(re.fullmatch(r".{0,2}|.\d+", text) for text in options))


def _without_further_golds(row: Row, notes: Notes) -> Row:
    """Remove all right options but one."""
    if not row.answers:
        return row
    given = list(filter(None, row.options))
    first = given.index(row.answers[0]) if row.answers[0] in given else None
    options = tuple(text for index, text in enumerate(given) if index == first or text not in row.answers)
    if set(options) <= set(row.answers):
        if len(given) > 1:
            raise BrokenRowError("every option is a right answer", "Add a wrong one.")
        notes.add("the only option is the answer, so wrong ones are drawn", row.location)
    elif len(options) < len(given):
        notes.add("an option that repeats the answer, or is another right one, is removed", row.location)
    return replace(row, options=options)


def with_yes_no(rows: Sequence[Row], layout: Layout, notes: Notes) -> list[Row]:
    """Give the options yes and no to each question that is answered by one of them."""
    truths = TRUTHS
    if columns_named(layout.named("answer"), ["label"]) and not layout.has_options:
        rows = [replace(row, answers=()) if set(row.answers) <= set(UNLABELLED) else row for row in rows]
        if all(set(row.answers) <= {"0", "1"} for row in rows):
            truths = BOOLQ_LABELS
            notes.add("the label 1 is taken as yes and 0 as no, as in BoolQ")

    def truth(row: Row) -> str | None:
        meanings = {truths.get(answer.casefold().removesuffix(".")) for answer in row.answers}
        return meanings.pop() if len(meanings) == 1 else None

    open_rows = [row for row in rows if row.is_open]
    golds = list(filter(None, map(truth, open_rows)))
    others = {row.answers[0] for row in open_rows if not truth(row)}
    has_both = len(set(golds)) == 2
    changed = []
    for row in rows:
        gold = truth(row) if row.is_open else None
        # Among other answers, a span of a passage or a lone "No" (nobelium) is a text like them.
        among_others = has_both and isinstance(row.answer_value, str)
        if gold and (not others or among_others or isinstance(row.answer_value, bool)):
            changed.append(replace(row, answers=(gold,), options=YES_NO))
        elif row.is_open and not gold and len(others) == 1 and 2 * len(golds) > len(open_rows):
            notes.set_aside(row.location, UnusableRowError("the answer is neither yes nor no", "Give it options."))
        else:
            changed.append(row)
    return changed


def refuse_stray_keys(rows: Sequence[Row], layout: Layout, notes: Notes) -> None:
    """Refuse a column of keys whose options were not found, since each key would become a gold text."""
    open_rows = [row for row in rows if row.is_open]
    if not open_rows or not all(is_key(row.answers[0]) for row in open_rows):
        return
    letters = all(re.fullmatch(r"\(?[A-Ha-h][).]?", row.answers[0]) for row in open_rows)
    if letters and all(re.search(r"(?is)\bA[).:].*\bB[).:]", row.question) for row in open_rows):
        return  # the question lists its options itself
    is_guess = "answer" in layout.guessed.values() and layout.has_key_column
    if is_guess or (letters and (layout.has_key_column or (len(open_rows) > 1 and len(layout.unused) > 1))):
        unused = f" among {listed(layout.unused, 8)}" if layout.unused else ""
        raise InputError(
            f"{notes.source}, {open_rows[0].location}: answer {open_rows[0].answers[0]} looks like a key, but no "
            f"options were found{unused}. Name them with --columns options=NAME or options=FIRST+SECOND+THIRD, "
            "or give --answer-key text if it is the answer itself."
        )


def _final_answer(solution: str) -> str | None:
    """Return what follows GSM8K's `####`, or stands in the last `\\boxed{}`."""
    if marked := MARKED.search(solution):
        return marked[1].strip()
    _, boxed, rest = solution.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if boxed else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip() or None
    return None


def with_final_answers(rows: Sequence[Row], suite: str, notes: Notes) -> list[tuple[Row, str]]:
    """Return each row with its suite. The gold of a worked solution is its final answer alone."""
    finals = [list(filter(None, map(_final_answer, row.answers))) for row in rows]
    mostly = 2 * sum(map(bool, finals)) > sum(bool(row.answers) for row in rows)
    worked = others = suite
    if suite == "auto":
        worked = "reasoning"
        others = "reasoning" if mostly else "answers"
    suited = []
    for row, final in zip(rows, finals, strict=True):
        if final and row.answers[0] not in row.options:
            notes.add("the answers are worked solutions, and only the final answer of each is the gold")
            suited.append((replace(row, answers=tuple(dict.fromkeys(final))), worked))
        elif mostly and row.answers and not row.options and len(row.answers[0].split()) > MAX_PLAIN_WORDS:
            fault = UnusableRowError("the solution marks no final answer", "End it with #### 12.")
            notes.set_aside(row.location, fault)
        else:
            suited.append((row, others))
    return suited
