"""A run's questions, prompts, classes or images, each as a line of a list and in full.

Terminals disagree on the width of Thai, Bengali and Arabic. So such text always ends its line, with no column or
border to its right. Two replies in such a script stand one above the other.
"""

import base64
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prunelab.errors import InputError
from prunelab.labels import UNKNOWN_LANGUAGE, in_language
from prunelab.report.jobs.harm import read_harm
from prunelab.report.jobs.items import questions_in, read_rows, recovered_by, torn_note, worst_prompts
from prunelab.report.jobs.probe import OUTCOME_NAMES
from prunelab.report.terminal import plain
from prunelab.results.divergence import FreeReply
from prunelab.results.harm import ClassDrop, Harm, Harmed
from prunelab.results.probe import ItemRow, OpenAnswer, PromptedAnswer, PromptRow
from prunelab.runs.folder import Run

LISTED_CHARACTERS = 200
PICTURE_PIXELS = 24  # two to a character's height
UNSURE_WIDTH = re.compile("[\u0590-\u109f\u1780-\u17ff]")  # Hebrew to Myanmar, and Khmer
WORST_FIRST = ("choice_only", "lost", "unsaid", "open_only")
QUESTION_HELP = "A rank is a token's place among all tokens. An option has its scores, before → now; * is the pick."
PROMPT_HELP = (
    "KL is how far the predictions moved from the original's: 0 is not at all. What both replies begin with is dimmed."
)
HARM_HELP = "The held-out classes and examples that suffered, the worst first."


@dataclass(frozen=True)
class ItemView:
    outcome: str
    group: str  # its language, suite or class
    model: str
    text: str
    full: Callable[[], RenderableType]
    help: str
    figure: str = ""


def items_of(run: Run) -> tuple[list[ItemView], list[str]]:
    """The worst first, and notes on what could not be read."""
    try:
        harm = read_harm(run)
    except InputError as error:
        return [], [str(error)]
    if harm:
        items = [*(_class_item(each, harm.noun) for each in harm.classes), *map(_example_item, harm.examples)]
        return items, _left_out(harm)
    rows = read_rows(run)
    questions = sorted(questions_in(rows), key=lambda row: (*WORST_FIRST, row.outcome).index(row.outcome))
    return [*map(_question_item, questions), *map(_prompt_item, worst_prompts(rows))], torn_note(run, rows)


def _left_out(harm: Harm) -> list[str]:
    kept = len(harm.examples)
    if harm.total is None:
        return [f"The run kept only the worst {kept} of the {harm.noun} that suffered."]
    if harm.total > kept:
        return [f"Of {harm.total:,} {harm.noun} that suffered, these are the worst {kept}."]
    return []


def _one_line(text: str) -> str:
    return " ".join(text.split())[:LISTED_CHARACTERS]


def _question_item(row: ItemRow) -> ItemView:
    group = "questions" if row.data_name == UNKNOWN_LANGUAGE else row.data_name
    text = in_language(row.data_name, _one_line(row.question), "  ")
    return ItemView(OUTCOME_NAMES[row.outcome], group, row.label, text, partial(_question, row), QUESTION_HELP)


def _prompt_item(row: PromptRow) -> ItemView:
    text, figure = _one_line(row.messages[-1]["content"]), f"KL {row.along.mean_kl:<8.3g}" if row.along else ""
    return ItemView(row.outcome, row.data_name, row.label, text, partial(_replies, row), PROMPT_HELP, figure)


def _class_item(drop: ClassDrop, noun: str) -> ItemView:
    words = f"Of its {drop.count:,} {noun}, the original got {drop.dense:.1%} right, and this one {drop.pruned:.1%}."
    full = partial(Group, line("class", drop.name), plain(words))
    return ItemView(
        "class", drop.name, "", drop.name, full, HARM_HELP, f"{drop.dense:.0%} → {drop.pruned:.0%}".ljust(13)
    )


def _example_item(harmed: Harmed) -> ItemView:
    text = _one_line(f"{harmed.dense} → {harmed.pruned}  {harmed.example}" if harmed.thumbnail else harmed.example)
    outcome = "now wrong" if harmed.gold else "changed"
    return ItemView(outcome, harmed.gold or "", "", text, partial(_example, harmed), HARM_HELP)


def _example(harmed: Harmed) -> RenderableType:
    facts = {"example": harmed.example, "answer": harmed.gold, "original": harmed.dense, "now": harmed.pruned}
    words = Group(*(line(name, text) for name, text in facts.items() if text is not None))
    if not harmed.thumbnail:
        return words
    both = Table.grid(padding=(0, 2))
    both.add_row(_picture(harmed.thumbnail), words)
    return both


def _picture(thumbnail: str) -> Text:
    from PIL import Image

    image = Image.open(io.BytesIO(base64.b64decode(thumbnail))).convert("RGB").resize((PICTURE_PIXELS,) * 2)
    colours = [f"#{image.tobytes()[at : at + 3].hex()}" for at in range(0, 3 * PICTURE_PIXELS**2, 3)]
    rows = [colours[at : at + PICTURE_PIXELS] for at in range(0, len(colours), PICTURE_PIXELS)]
    return Text("\n").join(
        Text.assemble(*(("▀", f"{top} on {bottom}") for top, bottom in zip(upper, lower, strict=True)))
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
    )


def line(name: str, text: object) -> Text:
    return Text.assemble((f"{name:<11}", "dim"), plain(str(text).replace("\n", "\n" + " " * 11)))


def _replies(item: PromptRow) -> RenderableType:
    """What both begin with is dimmed, so that the eye finds where they part."""
    shared = len(commonprefix([item.dense.text, item.pruned.text]))  # noqa: RUF071 (they are no paths)

    def shown(reply: FreeReply) -> Text:
        ending = "" if reply.ended else " … (loops)" if reply.loops else " … (cut)"
        return Text.assemble(plain(reply.text[:shared], "dim"), plain(reply.text[shared:]), (ending, "italic"))

    names, replies = [plain("original", "bold"), plain(item.label, "bold")], [shown(item.dense), shown(item.pruned)]
    if UNSURE_WIDTH.search(item.dense.text + item.pruned.text):
        both: RenderableType = Group(names[0], replies[0], names[1], replies[1])
    else:
        both = Table(box=None, expand=True, pad_edge=False)
        for name in names:
            both.add_column(name, ratio=1, overflow="fold")
        both.add_row(*replies)
    facts = ["the same reply" if item.departs is None else f"departs after {item.departs} tokens"]
    if along := item.along:
        facts += [f"KL {along.mean_kl:.3g}", f"same next token {along.same_top} of {len(along.kl)}"]
    turns = [line(each["role"], each["content"]) for each in item.messages]
    return Group(plain(", ".join(facts)), both, Text(), *turns)


def _question(item: ItemRow) -> Text:
    dense, pruned = item.dense, item.pruned

    def said(answer: OpenAnswer | PromptedAnswer) -> str:
        taken = getattr(answer, "answer", None)  # from a reasoning's text
        head = "" if taken is None else f"{taken or 'no answer'}\n"
        return f"{'✓' if answer.right else '✗'} {head}{answer.text}"

    def change(key: str, form: str) -> str:
        return f"{getattr(dense.gold, key):{form}} → {getattr(pruned.gold, key):{form}}"

    lines = [
        line("question", item.question),
        line("answer", " | ".join(item.answers)),
        line("original", said(dense.open)),
        line("now", said(pruned.open)),
        line("outcome", ", ".join(filter(None, [item.label, OUTCOME_NAMES[item.outcome], item.fate]))),
    ]
    if pruned.gold:
        first = f"first token {change('first_rank', 'd')} (probability {change('first_probability', '.2f')})"
        lines.append(line("ranks", f"{first}, worst {change('worst_rank', 'd')}"))
    if pruned.recovery and not pruned.open.right:
        lines.append(line("recovered", ", ".join(recovered_by(item)) or "by nothing"))
    for place, option in enumerate(item.options):
        scores = [each.choice.scores for each in (dense, pruned) if each.choice]
        marked = " → ".join(f"{each[place]:6.2f}{'*' if each[place] == max(each) else ' '}" for each in scores)
        lines.append(line("options" * (place == 0), f"{marked} {'right' if place == item.gold else '     '} {option}"))
    lines += [line("seeing all", f"original {said(dense.prompted)}"), line("", f"now {said(pruned.prompted)}")]
    return Text("\n").join([*lines, Text(), plain(item.passage or "(no passage)")])
