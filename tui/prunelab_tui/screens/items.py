"""The Items tab: one by one, a probe's questions and prompts, or the classes and examples that pruning broke."""

import asyncio
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets.option_list import Option

from prunelab.report.terminal import plain
from prunelab_tui.guard import tell
from prunelab_tui.lists import List, Scroll, Search, Sortable
from prunelab_tui.screens.item_views import ItemView, items_of
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.lines import Lines

FILTERS = {"outcome": "f", "group": "g", "model": "m"}
NO_RUN = "Nothing to show yet. Finish a shrink, a prune or a probe, or pick one in the Runs tab (l)."
NO_ITEMS = {
    "shrink": "No held-out example suffered.",
    "prune": "No broken example is recorded. For a language model's answers, probe it: n.",
    "study": "A study keeps no model. To see what one breaks, prune it: n.",
}


class ItemsTab(Sortable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "filter('outcome')", "Filter by outcome", show=False),
        Binding("g", "filter('group')", "Filter by language, suite or class", show=False),
        Binding("m", "filter('model')", "Filter by model", show=False),
    ]
    ORDERS = ("harm", "outcome", "group", "text")

    def __init__(self) -> None:
        super().__init__(id="items")
        self.items: list[ItemView] = []
        self.listed: list[ItemView] = []
        self.filters: dict[str, str | None] = dict.fromkeys(FILTERS)
        self._shown: object = None
        self._why_empty = NO_RUN

    def compose(self) -> ComposeResult:
        yield Search()
        yield Lines(id="filters")
        yield List()
        with Scroll(id="item"):
            yield Lines()

    def on_mount(self) -> None:
        self.relist()

    @property
    def chosen(self) -> ItemView | None:
        return self.query_one(List).highlighted_of(self.listed)

    @property
    def help(self) -> str:
        return self.chosen.help if self.chosen else ""

    async def show(self, watched: Watched | None) -> None:
        if watched and (now := (watched.run, watched.result is None)) != self._shown:
            self._shown, self.filters = now, dict.fromkeys(FILTERS)
            self.items, notes = await asyncio.to_thread(items_of, watched.run) if watched.result else ([], [])
            self._why_empty = NO_ITEMS.get(watched.spec.kind, NO_RUN) if watched.result else NO_RUN
            self.relist()
            for note in notes:
                tell(self.app, note)

    def action_filter(self, key: str) -> None:
        choices = [None, *self._values(key)]
        self.filters[key] = choices[(choices.index(self.filters[key]) + 1) % len(choices)]
        self.relist()

    def _values(self, key: str) -> list[str]:
        return sorted({getattr(item, key) for item in self.items} - {""})

    def relist(self) -> None:
        found = [
            item
            for item in self.items
            if all(want in (None, getattr(item, key)) for key, want in self.filters.items())
            and self.holds_words(f"{item.outcome} {item.group} {item.model} {item.text}")
        ]
        if self.order != "harm":
            found.sort(key=lambda item: getattr(item, self.order).casefold())
        self.listed = found[::-1] if self.is_reversed else found
        filters = [f"{FILTERS[key]} {key}: {want or 'all'}" for key, want in self.filters.items() if self._values(key)]
        head = "  ".join([f"{len(found)} of {len(self.items)}, {self.order_words}", *filters])
        self.query_one("#filters", Lines).show(plain(head if self.items else self._why_empty))
        width = max((len(item.outcome) for item in found), default=0) + 2
        rows = [Option(plain(f"{item.outcome:<{width}}{item.figure}{item.text}")) for item in self.listed]
        self.query_one(List).set_options(rows).highlighted = 0 if rows else None
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        self.query_one("#item Lines", Lines).show(self.chosen.full() if self.chosen else None)
