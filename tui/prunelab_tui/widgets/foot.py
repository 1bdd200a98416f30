"""The last lines of the screen: help on what has the focus, and the keys that work there."""

from typing import Any

from rich.console import Group
from rich.text import Text
from textual.screen import Screen

from prunelab.report.terminal import plain
from prunelab.report.terms import explanations
from prunelab_tui.widgets.lines import Lines

HELP_LINES = 2
ALWAYS = ("question_mark", "q")


def with_terms(help: str) -> str:
    """And what the terms in it mean, where it does not say so itself."""
    return " ".join([help, *(words for words in explanations(help) if words not in help)])


class Foot(Lines):
    _said: object = None

    def follow(self, screen: Screen[Any]) -> None:
        path = screen.focused.ancestors_with_self if screen.focused else []
        help = next(filter(None, (getattr(each, "help", "") for each in path)), "")
        shown = {each.binding.key: each.binding for each in screen.active_bindings.values() if each.binding.show}
        keys = [
            (key, each.key_display or key.replace("question_mark", "?"), each.description)
            for key, each in shown.items()
        ]
        if (help, keys) != self._said:
            self._said = help, keys
            self.show(lambda width, _: Group(*self._help(help, width), _keys(keys, width)))

    def _help(self, help: str, width: int) -> list[Text]:
        lines = list(plain(f"{help}", "dim").wrap(self.app.console, width))
        if len(longer := plain(with_terms(help), "dim").wrap(self.app.console, width)) <= HELP_LINES:
            lines = list(longer)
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
