"""Finding the question, the answer, the options and the passage among a table's columns, by their names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase

from prunelab.data.tables.records import columns_named, plain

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
    """The role of each column in a table of questions."""

    roles: dict[str, str]  # by column; "option" is one option a column
    guessed: dict[str, str]  # the roles that were given by one of the OTHER_NAMES
    unused: list[str]

    def has(self, role: str) -> bool:
        return role in self.roles.values()

    def named(self, role: str) -> list[str]:
        return [column for column in self.roles if self.roles[column] == role]

    @property
    def has_options(self) -> bool:
        return self.has("options") or self.has("option")

    @property
    def has_only_wrong_options(self) -> bool:
        columns = self.named("options") or self.named("option")
        return self.has_options and all(re.match(WRONG, plain(column)) for column in columns)

    @property
    def has_key_column(self) -> bool:
        return bool(columns_named(self.named("answer"), KEY_NAMES))

    @property
    def counts_from_zero(self) -> bool:
        """Whether this is MMLU, HellaSwag or PIQA."""
        names = set(map(plain, [*self.roles, *self.unused]))
        layouts = ({"subject", "choices", "answer"}, {"ctx", "endings", "label"}, {"goal", "sol1", "sol2", "label"})
        return any(map(names.issuperset, layouts))


def usual_role(column: str, chosen: Mapping[str, str]) -> str | None:
    name = plain(column)
    given = [role for role, wanted in chosen.items() if plain(wanted) == name]
    usual = [role for role, names in USUAL_NAMES.items() if name in names and role not in chosen]
    return next(iter(given + usual), None)


def layout_of(columns: Sequence[str], chosen: Mapping[str, str]) -> Layout:
    """Give each column its role: by what --columns has `chosen`, by a usual name, or else by a guess."""
    roles = {column: role for column in columns if (role := usual_role(column, chosen))}
    free = [column for column in columns if column not in roles]
    if "options" not in chosen:
        roles |= dict.fromkeys(_option_columns(free), "option")
    elif "options" not in roles.values():
        names = chosen["options"].split("+")
        if len(named := columns_named(free, map(plain, names))) >= len(names):
            roles |= dict.fromkeys(named, "option")
    guessed: dict[str, str] = {}

    def guess(role: str, names: Sequence[str]) -> None:
        named = [column for column in columns_named(columns, names) if column not in roles]
        if named and role not in chosen and role not in roles.values():
            roles[named[0]] = guessed[named[0]] = role

    guess("question", OTHER_NAMES["question"])
    if "answer" in roles.values():
        guess("question", ("prompt", "instruction", "input"))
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
    """Return the `b` of `Option B`, or the `2` of `choice2`."""
    match = ONE_OPTION.fullmatch(plain(column))
    return match[2] if match else plain(column)


def _option_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that count up from A, 0 or 1 under one stem. A lone `x` or `answer2` is something else."""
    by_stem: dict[str, dict[str, str]] = {}
    for column in columns:
        if match := ONE_OPTION.fullmatch(plain(column)):
            by_stem.setdefault(match[1], {})[column] = match[2]
    options = set()
    for stem, labels in by_stem.items():
        if re.fullmatch(f"option|choice|{WRONG}", stem):
            options |= {column for column, label in labels.items() if label <= "h"}  # not the s of a plural
        first = 0 if "0" in labels.values() else 1
        for series in (list(ascii_lowercase), [str(number) for number in range(first, 100)]):
            run = list(takewhile(set(labels.values()).__contains__, series))
            options |= {column for column, label in labels.items() if len(run) >= 2 and label in run}
    return [column for column in columns if column in options]


def prompt_columns(columns: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """Return the columns that could hold a prompt, the likeliest first."""
    return columns_named(columns, [plain(chosen["prompt"])] if "prompt" in chosen else PROMPT_NAMES)
