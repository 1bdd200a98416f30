"""Help: the page of keys and terms, and the screen's last lines, which explain what has the focus.

Both are made from the bindings themselves, so that they cannot fall behind them.
"""

import re
from typing import Any

from rich.console import Group
from rich.text import Text
from textual.binding import Binding
from textual.dom import DOMNode
from textual.screen import Screen

from prunelab.report.outline import Table, prose_table
from prunelab.report.terminal import plain, rich_table
from prunelab.report.terms import TERMS, with_terms
from prunelab_tui.dialogs import Page
from prunelab_tui.lists import List, Searchable, Sortable
from prunelab_tui.screens.bench import FeatureList
from prunelab_tui.screens.items import ItemsTab
from prunelab_tui.screens.runs import RunsTab
from prunelab_tui.widgets.fields import Fields
from prunelab_tui.widgets.lines import Lines
from prunelab_tui.widgets.live import LivePanel
from prunelab_tui.widgets.sliders import BudgetSlider, SparsitySlider

HELP_LINES = 2
SPELLINGS = {"question_mark": "?", "full_stop": ".", "slash": "/"}
ALWAYS_SHOWN = ("question_mark", "q")
KEY_SECTIONS: dict[str, type[DOMNode]] = {
    "Any list": List,
    "Options, Items and Runs": Searchable,
    "Items and Runs": Sortable,
    "A field": Fields,
    "Features": FeatureList,
    "Sparsity slider": SparsitySlider,
    "Budget slider": BudgetSlider,
    "A shrink's candidates (4)": LivePanel,
    "Items": ItemsTab,
    "Runs": RunsTab,
}


def help_page(app: type[DOMNode]) -> Page:
    def row(binding: Binding) -> list[str]:
        keys = " ".join(SPELLINGS.get(key, key) for key in binding.key.split(","))
        return [keys, binding.tooltip or binding.description]

    tables = [
        Table(name, ["key", ""], [row(binding) for binding in node.BINDINGS if isinstance(binding, Binding)])
        for name, node in ({"Anywhere": app} | KEY_SECTIONS).items()
    ]
    return Page("Keys and terms", Group(*map(rich_table, [*tables, prose_table("Terms", list(TERMS.values()))])))


class HelpFooter(Lines):
    def follow(self, screen: Screen[Any]) -> None:
        if not screen.is_running:
            return
        path = screen.focused.ancestors_with_self if screen.focused else []
        help = next(filter(None, (getattr(node, "help", "") for node in path)), "")
        by_action: dict[str, Binding] = {}  # Each action is shown with its first key.
        for active in screen.active_bindings.values():
            if active.binding.show:
                by_action.setdefault(active.binding.action, active.binding)
        bindings = list(by_action.values())
        self.show_if_new(
            (help, bindings), lambda width, _: Group(*self._help_lines(help, width), _key_line(bindings, width))
        )

    def _help_lines(self, help: str, width: int) -> list[Text]:
        """Return as many whole sentences as there is room for."""
        sentences = re.split(r"(?<=\.) (?=\S)", with_terms(help))
        lines = list[Text]()
        for count in range(len(sentences), 0, -1):
            lines = list(plain(" ".join(sentences[:count]), "dim").wrap(self.app.console, width))
            if len(lines) <= HELP_LINES:
                break
        return [lines[row] if row < len(lines) else Text() for row in range(HELP_LINES)]


def _key_line(bindings: list[Binding], width: int) -> Text:
    """Return the keys that fit, first those of the focused widget. Help and Quit stay, whatever else must go."""
    entries = {}
    for binding in bindings:
        name = binding.key_display or SPELLINGS.get(binding.key, binding.key)
        entry = Text.assemble((name, "bold #d7875f"), f" {binding.description}")
        entries[binding.key] = entry.on(click=f"app.simulate_key('{binding.key}')")
    last = [entries.pop(key) for key in ALWAYS_SHOWN if key in entries]
    first = list(entries.values())
    while first and sum(entry.cell_len + 2 for entry in (*first, *last)) > width + 2:
        first.pop()
    return Text("  ", no_wrap=True).join([*first, *last])
