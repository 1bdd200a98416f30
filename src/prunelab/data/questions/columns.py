"""Which column holds what, from the columns' names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from prunelab.data.tables.records import plain

USUAL_NAMES = {
    "id": ("id", "qid", "questionid"),
    "passage": ("passage", "context", "paragraph"),
    "question": ("question", "questions", "query", "questiontext"),
    "answer": ("answer", "answers", "gold", "goldanswer", "correctanswer", "answertext", "answerkey"),
    "options": ("options", "choices", "candidates", "distractors"),
    "language": ("language", "lang"),
    "impossible": ("isimpossible",),
}
# Names that can also mean something else. The first that is there takes a role that no usual name has.
OTHER_NAMES = {
    "question": ("questionstem", "stem", "goal", "ctx", "problem"),
    "answer": ("bestanswer", "rightanswer", "finalanswer", "correctanswers", "solution"),
    "options": ("endings", "answerchoices", "answeroptions", "incorrectanswers", "wronganswers", "distractor"),
    "passage": ("text", "ctx", "story", "article"),
}
KEY_NAMES = ("answerkey", "answerindex", "answeridx", "correctindex", "correctoption", "correct", "label", "key")
PROMPT_NAMES = ("messages", "conversations", "conversation", "prompt", "prompts", "instruction", "turns", "text")
WRONG = r"distractor|(?:wrong|incorrect)(?:answer|option)?"
ONE_OPTION = re.compile(rf"(|option|opt|op|choice|answer|ans|alternative|ending|sol|solution|{WRONG})([a-z]|\d\d?)")


@dataclass(frozen=True)
class Layout:
    roles: dict[str, str]  # by column; "option" is one option a column
    guessed: dict[str, str]  # those of them that are no usual names
    unused: list[str]

    def has(self, role: str) -> bool:
        return role in self.roles.values()

    def named(self, role: str) -> list[str]:
        return [column for column, each in self.roles.items() if each == role]

    @property
    def has_options(self) -> bool:
        return self.has("options") or self.has("option")

    @property
    def has_only_wrong_options(self) -> bool:
        return self.has_options and all(
            re.match(WRONG, plain(each)) for each in self.named("options") or self.named("option")
        )

    @property
    def has_key_column(self) -> bool:
        return any(plain(each) in KEY_NAMES for each in self.named("answer"))

    @property
    def counts_from_zero(self) -> bool:
        """Whether this is MMLU, HellaSwag or PIQA."""
        names = set(map(plain, [*self.roles, *self.unused]))
        layouts = ({"subject", "choices", "answer"}, {"ctx", "endings", "label"}, {"goal", "sol1", "sol2", "label"})
        return any(each <= names for each in layouts)


def usual_role(column: str, chosen: Mapping[str, str]) -> str | None:
    name = plain(column)
    given = [role for role, each in chosen.items() if plain(each) == name]
    usual = [role for role, names in USUAL_NAMES.items() if name in names and role not in chosen]
    return next(iter(given + usual), None)


def layout_of(columns: Sequence[str], chosen: Mapping[str, str]) -> Layout:
    """`chosen` is what --columns says."""
    roles = {column: role for column in columns if (role := usual_role(column, chosen))}
    free = [column for column in columns if column not in roles]
    if "options" not in chosen:
        roles |= dict.fromkeys(_option_columns(free), "option")
    elif "options" not in roles.values():
        joined = [plain(each) for each in chosen["options"].split("+")]
        found = [column for name in joined for column in free if plain(column) == name]
        roles |= dict.fromkeys(found if len(found) >= len(joined) else [], "option")
    guessed: dict[str, str] = {}

    def guess(role: str, names: Sequence[str]) -> None:
        found = [column for name in names for column in columns if plain(column) == name and column not in roles]
        if found and role not in chosen and role not in roles.values():
            roles[found[0]] = guessed[found[0]] = role

    guess("question", OTHER_NAMES["question"] + ("prompt", "instruction", "input") * ("answer" in roles.values()))
    if "option" not in roles.values():
        guess("options", OTHER_NAMES["options"])
    if {"options", "option"} & set(roles.values()):
        guess("answer", KEY_NAMES)
    elif "passage" in roles.values():
        guess("answer", ["label"])  # SuperGLUE's BoolQ
    guess("answer", OTHER_NAMES["answer"])
    guess("passage", OTHER_NAMES["passage"])
    return Layout(roles, guessed, [column for column in columns if column not in roles])


def option_label(column: str) -> str:
    """The `b` of `Option B`, or the `2` of `choice2`."""
    found = ONE_OPTION.fullmatch(plain(column))
    return found[2] if found else plain(column)


def _option_columns(columns: Sequence[str]) -> list[str]:
    """Columns that count up from A, 0 or 1 under one stem. A lone `x` or `answer2` is something else."""
    by_stem: dict[str, dict[str, str]] = {}
    for column in columns:
        if found := ONE_OPTION.fullmatch(plain(column)):
            by_stem.setdefault(found[1], {})[column] = found[2]
    options = set()
    for stem, labels in by_stem.items():
        if re.fullmatch(f"option|choice|{WRONG}", stem):
            options |= {column for column, label in labels.items() if label <= "h"}  # not the s of a plural
        first = 0 if "0" in labels.values() else 1
        for series in (list(ascii_lowercase), [str(number) for number in range(first, 100)]):
            length = next((place for place, each in enumerate(series) if each not in labels.values()), len(series))
            options |= {column for column, label in labels.items() if length >= 2 and label in series[:length]}
    return [column for column in columns if column in options]


def prompt_columns(columns: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """Those that could hold a prompt, the likeliest first."""
    names = [plain(chosen["prompt"])] if "prompt" in chosen else PROMPT_NAMES
    return [column for name in names for column in columns if plain(column) == name]
