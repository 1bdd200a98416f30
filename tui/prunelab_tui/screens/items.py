"""The Items tab: a probe's questions, one by one.

Terminals disagree on the width of Thai, Bengali and Arabic. So such text always ends its line, with no column or
border to its right.
"""

import asyncio
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.widgets import Label, OptionList, Static
from textual.widgets.option_list import Option

from prunelab.report.items import read_items, recovered_by, torn_note
from prunelab.report.terminal import plain
from prunelab.results.probe import ItemRow, OpenAnswer, PromptedAnswer
from prunelab.specs.catalogue import in_language
from prunelab_tui.guard import tell
from prunelab_tui.watched import Watched

FILTERS = {"outcome": "f", "language": "g", "label": "m"}
NO_ITEMS = "No questions to show. Finish a probe (p, illusion-demo, r), or pick one in the Runs tab (l)."


class ItemsTab(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "filter('outcome')", "Filter by outcome", show=False),
        Binding("g", "filter('language')", "Filter by language", show=False),
        Binding("m", "filter('label')", "Filter by model", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(id="items")
        self.items: list[ItemRow] = []
        self.listed: list[ItemRow] = []
        self.filters: dict[str, str | None] = dict.fromkeys(FILTERS)
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield Label(NO_ITEMS, id="filters")
        yield OptionList(compact=True)
        with VerticalScroll(id="item"):
            yield Static()

    async def show(self, watched: Watched | None) -> None:
        if watched and (now := (watched.run, watched.state.status)) != self._shown:
            self._shown, self.filters = now, dict.fromkeys(FILTERS)
            self.items = await asyncio.to_thread(read_items, watched.run)
            self._list()
            for note in torn_note(watched.run, self.items) if watched.state.status == "done" else []:
                tell(self.app, note)

    def action_filter(self, key: str) -> None:
        choices = [None, *sorted({getattr(item, key) for item in self.items})]
        self.filters[key] = choices[(choices.index(self.filters[key]) + 1) % len(choices)]
        self._list()

    def _list(self) -> None:
        self.listed = [
            item for item in self.items if all(want in (None, getattr(item, key)) for key, want in self.filters.items())
        ]
        names = {"outcome": "outcome", "language": "language", "label": "model"}
        said = "   ".join(f"{FILTERS[key]} {names[key]}: {want or 'all'}" for key, want in self.filters.items())
        self.query_one(Label).update(
            plain(f"{len(self.listed)} of {len(self.items)}   {said}" if self.items else NO_ITEMS)
        )
        rows = [
            plain(f"{item.outcome:<13}{in_language(item.language, ' '.join(item.question.split()), '  ')}")
            for item in self.listed
        ]
        self.query_one(OptionList).set_options(map(Option, rows)).highlighted = 0 if rows else None
        self.query_one("#item Static", Static).update(describe(self.listed[0]) if rows else "")

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index < len(self.listed):
            self.query_one("#item Static", Static).update(describe(self.listed[event.option_index]))


def describe(item: ItemRow) -> Text:
    dense, pruned = item.dense, item.pruned

    def line(name: str, text: object) -> Text:
        return Text.assemble((f"{name:<10}", "dim"), plain(text))

    def said(answer: OpenAnswer | PromptedAnswer) -> str:
        return f"{'✓' if answer.right else '✗'} {answer.text}"

    def change(key: str, form: str) -> str:
        return f"{getattr(dense.gold, key):{form}} → {getattr(pruned.gold, key):{form}}"

    lines = [
        line("question", item.question),
        line("gold", " | ".join(item.answers)),
        line("dense", said(dense.open)),
        line("pruned", said(pruned.open)),
        line("outcome", ", ".join(filter(None, [item.label, item.outcome, item.fate]))),
        line(
            "ranks",
            f"first token {change('first_rank', 'd')} (p {change('first_probability', '.2f')}), "
            f"worst {change('worst_rank', 'd')}",
        ),
    ]
    if pruned.recovery and not pruned.open.right:
        lines.append(line("recovered", ", ".join(recovered_by(item)) or "by nothing"))
    for place, option in enumerate(item.options):
        scores = [each.choice.scores for each in (dense, pruned)]
        marked = " → ".join(f"{each[place]:6.2f}{'*' if each[place] == max(each) else ' '}" for each in scores)
        lines.append(line("options" * (place == 0), f"{marked} {'gold' if place == item.gold else '    '} {option}"))
    lines += [line("prompted", f"dense {said(dense.prompted)}"), line("", f"pruned {said(pruned.prompted)}")]
    return Text("\n").join([*lines, Text(), plain(item.passage or "(no passage)")])
