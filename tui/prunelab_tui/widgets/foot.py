"""The last lines of the screen: help on what has the focus, and the keys that work there."""

import re
from typing import Any

from rich.console import Group
from rich.text import Text
from textual.binding import Binding
from textual.screen import Screen

from prunelab.report.terminal import plain
from prunelab.report.terms import explanations
from prunelab_tui.widgets.lines import Lines

HELP_LINES = 2
SPELLINGS = {"question_mark": "?", "full_stop": ".", "slash": "/"}
ALWAYS = ("question_mark", "q")


def key_name(binding: Binding) -> str:
    return binding.key_display or SPELLINGS.get(binding.key, binding.key)


def with_terms(help: str) -> str:
    """And what the terms in it mean, where it does not say so itself."""
    return " ".join([help, *(words for words in explanations(help) if words not in help)])


class Foot(Lines):
    _said: object = None

    def follow(self, screen: Screen[Any]) -> None:
        if not screen.is_running:
            return
        path = screen.focused.ancestors_with_self if screen.focused else []
        help = next(filter(None, (getattr(each, "help", "") for each in path)), "")
        shown: dict[str, Binding] = {}  # by action, each with its first key
        for each in (active.binding for active in screen.active_bindings.values() if active.binding.show):
            shown.setdefault(each.action, each)
        keys = [(each.key, key_name(each), each.description) for each in shown.values()]
        if (help, keys) != self._said:
            self._said = help, keys
            self.show(lambda width, _: Group(*self._help(help, width), _keys(keys, width)))

    def _help(self, help: str, width: int) -> list[Text]:
        """As many whole sentences as there is room for."""
        sentences, lines = re.split(r"(?<=\.) (?=\S)", with_terms(help)), list[Text]()
        for count in range(len(sentences), 0, -1):
            lines = list(plain(" ".join(sentences[:count]), "dim").wrap(self.app.console, width))
            if len(lines) <= HELP_LINES:
                break
        return [*lines, *[Text()] * HELP_LINES][:HELP_LINES]


def _keys(keys: list[tuple[str, str, str]], width: int) -> Text:
    """Those of the focused widget come first. Help and Quit stay, whatever else must go."""
    entries = {
        key: Text.assemble((shown, "bold #d7875f"), f" {words}").on(click=f"app.simulate_key('{key}')")
        for key, shown, words in keys
    }
    last = [entries.pop(key) for key in ALWAYS if key in entries]
    first = list(entries.values())
    while first and sum(each.cell_len + 2 for each in (*first, *last)) > width + 2:
        first.pop()
    return Text("  ", no_wrap=True).join([*first, *last])
