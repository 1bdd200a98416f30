"""The Items tab: one by one, a probe's questions and prompts, or the classes and examples that pruning broke.

Terminals disagree on the width of Thai, Bengali and Arabic. So such text always ends its line, with no column or
border to its right. Two replies in such a script stand one above the other.
"""

import asyncio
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
from textual.app import ComposeResult
from textual.binding import Binding

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.labels import in_language
from prunelab.report.jobs import items
from prunelab.report.jobs.probe import OUTCOME_NAMES
from prunelab.report.terminal import plain
from prunelab.results.probe import FreeReply, ItemRow, OpenAnswer, PromptedAnswer, PromptRow
from prunelab.results.prune import ClassDrop, HarmedExample
from prunelab.runs.folder import Run
from prunelab_tui.dialogs import notify
from prunelab_tui.lists import List, Scroll, Search, Sortable
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.lines import Lines

FILTERS = {"outcome": "f", "group": "g", "model": "m"}
NO_RUN = "Nothing to show yet. Finish a shrink, a prune or a probe, or pick one in the Runs tab (l)."
NO_ITEMS = {
    "shrink": "No held-out example suffered.",
    "prune": "No broken example is recorded. For a language model's answers, probe it: n.",
    "study": "A study keeps no model. To see what one breaks, prune it: n.",
}
LISTED_CHARACTERS = 200
PICTURE_PIXELS = 24  # two to a character's height
UNSURE_WIDTH = re.compile("[\u0590-\u109f\u1780-\u17ff]")  # Hebrew to Myanmar, and Khmer
WORST_FIRST = ("choice_only", "lost", "unsaid", "open_only")
QUESTION_HELP = "A rank is a token's place among all tokens. An option has its scores, before → now; * is chosen."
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


class ItemsTab(Sortable[ItemView]):
    BINDINGS = [
        Binding("f", "filter('outcome')", "Filter by outcome", show=False),
        Binding("g", "filter('group')", "Filter by language, suite or class", show=False),
        Binding("m", "filter('model')", "Filter by model", show=False),
    ]
    ORDERS = ("harm", "outcome", "group", "text")

    def __init__(self) -> None:
        super().__init__()
        self.items: list[ItemView] = []
        self.filters: dict[str, str | None] = dict.fromkeys(FILTERS)
        self._shown: object = None
        self._why_empty = NO_RUN

    def compose(self) -> ComposeResult:
        yield Search()
        yield Lines(id="filters")
        yield List()
        with Scroll(id="item"):
            yield Lines()

    @property
    def help(self) -> str:
        return self.chosen.help if self.chosen else ""

    async def show(self, watched: Watched | None) -> None:
        if watched and (now := (watched.run, watched.result is None)) != self._shown:
            self._shown = now
            self.filters = dict.fromkeys(FILTERS)
            self.items, notes = await asyncio.to_thread(items_of, watched.run) if watched.result else ([], [])
            self._why_empty = NO_ITEMS.get(watched.spec.kind, NO_RUN) if watched.result else NO_RUN
            self.relist()
            for note in notes:
                notify(self.app, note)

    def action_filter(self, key: str) -> None:
        choices = [None, *self._values(key)]
        self.filters[key] = choices[(choices.index(self.filters[key]) + 1) % len(choices)]
        self.relist()

    def _values(self, key: str) -> list[str]:
        return sorted({getattr(item, key) for item in self.items} - {""})

    def relist(self) -> None:
        matches = [
            item
            for item in self.items
            if all(want in (None, getattr(item, key)) for key, want in self.filters.items())
            and self.holds_words(f"{item.outcome} {item.group} {item.model} {item.text}")
        ]
        order = self.sort_rows(matches, lambda item, column: getattr(item, column).casefold())
        filters = [f"{FILTERS[key]} {key}: {want or 'all'}" for key, want in self.filters.items() if self._values(key)]
        head = "  ".join([f"{len(matches)} of {len(self.items)}, {order}", *filters])
        self.query_one("#filters", Lines).show(plain(head if self.items else self._why_empty))
        width = max((len(item.outcome) for item in matches), default=0) + 2
        rows = [plain(f"{item.outcome:<{width}}{item.figure}{item.text}") for item in self.listed]
        self.query_one(List).set_options(rows).highlighted = 0 if rows else None
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        self.query_one("#item Lines", Lines).show(self.chosen.full() if self.chosen else None)


def items_of(run: Run) -> tuple[list[ItemView], list[str]]:
    """Return a run's items, the worst first, and notes on those that are not shown."""
    try:
        harm = items.read_harm(run)
    except InputError as error:
        return [], [str(error)]
    if harm:
        views = [*(_class_item(drop, harm.noun) for drop in harm.classes), *map(_example_item, harm.examples)]
        kept = len(harm.examples)
        if harm.total is None:
            return views, [f"The run kept only the worst {kept} of the {harm.noun} that suffered."]
        if harm.total > kept:
            return views, [f"Of {harm.total:,} {harm.noun} that suffered, these are the worst {kept}."]
        return views, []
    rows = items.read_rows(run)
    questions = sorted(items.questions_in(rows), key=lambda row: (*WORST_FIRST, row.outcome).index(row.outcome))
    views = [*map(_question_item, questions), *map(_prompt_item, items.worst_prompts(rows))]
    return views, items.torn_note(run, rows)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:LISTED_CHARACTERS]


def _question_item(row: ItemRow) -> ItemView:
    text = in_language(row.data_name, _one_line(row.question), "  ")
    return ItemView(OUTCOME_NAMES[row.outcome], row.data_label, row.label, text, partial(_question, row), QUESTION_HELP)


def _prompt_item(row: PromptRow) -> ItemView:
    figure = f"KL {row.along.mean_kl:<8.3g}" if row.along else ""
    text = _one_line(row.prompt)
    return ItemView(row.outcome, row.data_name, row.label, text, partial(_replies, row), PROMPT_HELP, figure)


def _class_item(drop: ClassDrop, noun: str) -> ItemView:
    words = f"Of its {drop.count:,} {noun}, the original got {drop.dense:.1%} right, and this one {drop.pruned:.1%}."
    full = partial(Group, _labelled("class", drop.name), plain(words))
    figure = f"{drop.dense:.0%} → {drop.pruned:.0%}".ljust(13)
    return ItemView("class", drop.name, "", drop.name, full, HARM_HELP, figure)


def _example_item(harmed: HarmedExample) -> ItemView:
    text = _one_line(f"{harmed.dense} → {harmed.pruned}  {harmed.example}" if harmed.thumbnail else harmed.example)
    outcome = "now wrong" if harmed.gold else "changed"
    return ItemView(outcome, harmed.gold or "", "", text, partial(_example, harmed), HARM_HELP)


def _example(harmed: HarmedExample) -> RenderableType:
    facts = {"example": harmed.example, "answer": harmed.gold, "original": harmed.dense, "now": harmed.pruned}
    words = Group(*(_labelled(name, text) for name, text in facts.items() if text is not None))
    if not harmed.thumbnail:
        return words
    both = Table.grid(padding=(0, 2))
    both.add_row(_picture(harmed.thumbnail), words)
    return both


def _picture(thumbnail: str) -> Text:
    from PIL import Image

    image = Image.open(io.BytesIO(base64.b64decode(thumbnail))).convert("RGB")
    colours = image.resize((PICTURE_PIXELS, PICTURE_PIXELS)).tobytes().hex(" ", 3).split()
    rows = [colours[start : start + PICTURE_PIXELS] for start in range(0, len(colours), PICTURE_PIXELS)]
    return Text("\n").join(
        Text.assemble(*(("▀", f"#{top} on #{bottom}") for top, bottom in zip(upper, lower, strict=True)))
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
    )


def _labelled(name: str, text: object) -> Text:
    return Text.assemble((f"{name:<11}", "dim"), plain(str(text).replace("\n", "\n" + " " * 11)))


def _replies(item: PromptRow) -> RenderableType:
    # What both begin with is dimmed, so that the eye finds where they part.
    shared = len(commonprefix([item.dense.text, item.pruned.text]))  # noqa: RUF071 (they are no paths)

    def shown(reply: FreeReply) -> Text:
        why = "loops" if reply.loops else "cut"
        ending = "" if reply.ended else f" … ({why})"
        return Text.assemble(plain(reply.text[:shared], "dim"), plain(reply.text[shared:]), (ending, "italic"))

    names = [plain("original", "bold"), plain(item.label, "bold")]
    replies = [shown(item.dense), shown(item.pruned)]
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
    if item.tools:
        facts.insert(0, item.outcome)
    if item.dense.reasoning_tokens is not None:
        facts.append(f"tokens of reasoning {item.dense.reasoning_tokens} → {item.pruned.reasoning_tokens}")
    known = {"answer": item.answers, "tools": item.tools}
    turns = [_labelled(turn["role"], turn["content"] or _called(turn)) for turn in item.messages]
    turns += [_labelled(name, " | ".join(values)) for name, values in known.items() if values]
    return Group(plain(", ".join(facts)), both, Text(), *turns)


def _called(turn: Json) -> str:
    return ", ".join(
        f"{call['function']['name']}({call['function']['arguments']})" for call in turn.get("tool_calls", [])
    )


def _question(item: ItemRow) -> Text:
    original, pruned = item.dense, item.pruned

    def marked_answer(answer: OpenAnswer | PromptedAnswer) -> str:
        taken = getattr(answer, "answer", None)  # from a reasoning's text
        head = "" if taken is None else f"{taken or 'no answer'}\n"
        return f"{'✓' if answer.right else '✗'} {head}{answer.text}"

    def change(key: str, form: str) -> str:
        return f"{getattr(original.gold, key):{form}} → {getattr(pruned.gold, key):{form}}"

    lines = [
        _labelled("question", item.question),
        _labelled("answer", " | ".join(item.answers)),
        _labelled("original", marked_answer(original.open)),
        _labelled("now", marked_answer(pruned.open)),
        _labelled("outcome", f"{item.label}, {items.outcome_of(item)}"),
    ]
    if original.open.reasoning_tokens is not None:
        lines.append(_labelled("thinking", f"{original.open.reasoning_tokens} → {pruned.open.reasoning_tokens} tokens"))
    if original.gold and pruned.gold:
        first = f"first token {change('first_rank', 'd')} (probability {change('first_probability', '.2f')})"
        lines.append(_labelled("ranks", f"{first}, worst {change('worst_rank', 'd')}"))
    if pruned.recovery and not pruned.open.right:
        lines.append(_labelled("recovered", items.recovered_by(item) or "by nothing"))
    scores = [record.choice.scores for record in (original, pruned) if record.choice]
    for index, option in enumerate(item.options):
        marked = " → ".join(f"{model[index]:6.2f}{'*' if model[index] == max(model) else ' '}" for model in scores)
        verdict = "right" if index == item.gold else ""
        lines.append(_labelled("" if index else "options", f"{marked} {verdict:5} {option}"))
    lines += [
        _labelled("seeing all", f"original {marked_answer(original.prompted)}"),
        _labelled("", f"now {marked_answer(pruned.prompted)}"),
    ]
    return Text("\n").join([*lines, Text(), plain(item.passage or "(no passage)")])
