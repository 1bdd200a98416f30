"""Answers without options that are not the gold text as they stand: yes or no, worked solutions, stray keys."""

import re
from collections.abc import Sequence
from dataclasses import replace

from prunelab.data.notes import Notes, UnusableRowError, listed
from prunelab.data.questions.columns import Layout
from prunelab.data.questions.keys import UNLABELLED, is_key
from prunelab.data.questions.rows import Row
from prunelab.data.tables.records import plain
from prunelab.errors import InputError

YES_NO = ("yes", "no")
TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
BOOLQ_LABELS = TRUTHS | {"1": "yes", "0": "no"}
MARKED = re.compile(r"(?<![#\w])####(?!#)[ \t]*([^\s#][^\n#]*)\Z")
MAX_PLAIN_WORDS = 3


def with_yes_no(rows: Sequence[Row], layout: Layout, notes: Notes) -> list[Row]:
    """A question that is answered by yes or no has those two options."""
    truths = TRUTHS
    if any(plain(each) == "label" for each in layout.named("answer")) and not layout.has_options:
        rows = [replace(row, answers=()) if set(row.answers) <= set(UNLABELLED) else row for row in rows]
        if all(set(row.answers) <= {"0", "1"} for row in rows):
            truths = BOOLQ_LABELS
            notes.add("the label 1 is taken as yes and 0 as no, as in BoolQ")

    def truth(row: Row) -> str | None:
        said = {truths.get(each.casefold().removesuffix(".")) for each in row.answers}
        return said.pop() if len(said) == 1 else None

    bare = [row for row in rows if row.answers and not any(row.options)]
    said = [each for row in bare if (each := truth(row))]
    others = {row.answers[0] for row in bare if not truth(row)}
    changed, has_both = [], len(set(said)) == 2
    for row in rows:
        # Among other answers, a span of a passage or a lone "No" (nobelium) is a text like them.
        among_others = has_both and isinstance(row.answer_value, str)
        if not row.answers or any(row.options):
            changed.append(row)
        elif (gold := truth(row)) and (not others or among_others or isinstance(row.answer_value, bool)):
            changed.append(replace(row, answers=(gold,), options=YES_NO))
        elif len(others) == 1 and 2 * len(said) > len(bare) and not gold:
            notes.set_aside(row.place, UnusableRowError("the answer is neither yes nor no", "Give it options."))
        else:
            changed.append(row)
    return changed


def refuse_stray_keys(rows: Sequence[Row], layout: Layout, notes: Notes) -> None:
    """A column of keys whose options were not found would make each key a gold text."""
    bare = [row for row in rows if row.answers and not any(row.options)]
    if not bare or not all(is_key(row.answers[0]) for row in bare):
        return
    letters = all(re.fullmatch(r"\(?[A-Ha-h][).]?", row.answers[0]) for row in bare)
    if letters and all(re.search(r"\bA[).:].*\bB[).:]", row.question, re.DOTALL | re.IGNORECASE) for row in bare):
        return  # the question lists its options itself
    is_guess = "answer" in layout.guessed.values() and layout.has_key_column
    if is_guess or (letters and (layout.has_key_column or (len(bare) > 1 and len(layout.unused) > 1))):
        unused = f" among {listed(layout.unused, 8)}" if layout.unused else ""
        raise InputError(
            f"{notes.source}, {bare[0].place}: answer {bare[0].answers[0]} looks like a key, but no options were "
            f"found{unused}. Name them with --columns options=NAME or options=FIRST+SECOND+THIRD, "
            "or give --answer-key text if it is the answer itself."
        )


def final_answer(solution: str) -> str | None:
    """What follows GSM8K's `####`, or stands in the last `\\boxed{}`."""
    if marked := MARKED.search(solution):
        return marked[1].strip()
    _, found, rest = solution.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:place].strip() or None
    return None


def with_final_answers(rows: Sequence[Row], suite: str, notes: Notes) -> list[tuple[Row, str]]:
    """Each row with its suite. The gold of a worked solution is its final answer alone."""
    finals = [list(filter(None, map(final_answer, row.answers))) for row in rows]
    mostly = 2 * sum(map(bool, finals)) > sum(bool(row.answers) for row in rows)
    usual = suite if suite != "auto" else "reasoning" if mostly else "answers"
    found = []
    for row, final in zip(rows, finals, strict=True):
        if final and row.answers[0] not in row.options:
            notes.add("the answers are worked solutions, and only the final answer of each is the gold")
            found.append((replace(row, answers=tuple(dict.fromkeys(final))), "reasoning" if suite == "auto" else suite))
        elif mostly and row.answers and not row.options and len(row.answers[0].split()) > MAX_PLAIN_WORDS:
            notes.set_aside(row.place, UnusableRowError("the solution marks no final answer", "End it with #### 12."))
        else:
            found.append((row, usual))
    return found
