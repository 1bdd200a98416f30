"""The dialogs: ask for a value, confirm, and show a page."""

import os
from collections.abc import Callable
from typing import ClassVar

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Label, OptionList, Static
from textual.widgets.option_list import Option

from prunelab.report.terminal import plain
from prunelab.report.text import printable
from prunelab_tui.guard import ERROR
from prunelab_tui.lists import Scroll
from prunelab_tui.matching import best_matches

AS_TYPED = "as typed"


class Ask(ModalScreen[str | None]):
    """A typed value, or one of those on offer. Enter takes the best match, and the text as typed comes last."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss(None)", "Cancel"),
        Binding("down,ctrl+n", "move(1)", "Next offer"),
        Binding("up", "move(-1)", "Previous offer"),
        Binding("tab", "complete", "Complete", priority=True),
    ]

    def __init__(
        self,
        title: str,
        about: str,
        value: str = "",
        offers: Callable[[str], dict[str, str]] = lambda typed: {},
        *,
        only_offers: bool = False,
        check: Callable[[str], object] = lambda text: None,
    ) -> None:
        super().__init__()
        self.heading, self.about, self.initial = title, about, "" if only_offers else printable(value)
        self.offers, self.only_offers, self.check = offers, only_offers, check
        self.offered: list[str] = []

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title, box.border_subtitle = plain(self.heading), "enter takes it · esc cancels"
            yield Label(plain(self.about, "dim"))
            yield Input(self.initial, compact=True, placeholder="type to search" if self.only_offers else "")
            yield Label(id="problem")
            yield OptionList(compact=True)

    def on_mount(self) -> None:
        self.query_one(OptionList).can_focus = False
        self.query_one(Input).cursor_blink = False
        self._offer("")

    def on_input_changed(self, event: Input.Changed) -> None:
        self._offer("" if event.value == self.initial else event.value)

    def _offer(self, typed: str) -> None:
        known, typed = self.offers(typed), typed.strip()
        offers = {name: known[name] for name in best_matches(typed, known)}
        if offers and typed and not self.only_offers and typed not in offers:
            # A path that exists is meant as it stands, though it may begin a longer one.
            is_there = os.path.exists(os.path.expanduser(typed))  # noqa: PTH110, PTH111 (these never raise)
            offers = {typed: AS_TYPED} | offers if is_there else offers | {typed: AS_TYPED}
        self.offered, options = list(offers), self.query_one(OptionList)
        width = min(48, max(map(len, offers), default=0))
        options.set_options([Option(plain(f"{name:<{width}}  ") + plain(note, "dim")) for name, note in offers.items()])
        options.display, options.highlighted = bool(offers), 0 if offers and (typed or self.only_offers) else None
        self.query_one("#problem").display = False

    def action_move(self, by: int) -> None:
        if self.offered:
            options = self.query_one(OptionList)
            options.highlighted = 0 if options.highlighted is None else (options.highlighted + by) % len(self.offered)

    def action_complete(self) -> None:
        if self.offered:
            field = self.query_one(Input)
            field.value = printable(self.offered[self.query_one(OptionList).highlighted or 0])
            field.action_end()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._take(self.offered[event.option_index])

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if (place := self.query_one(OptionList).highlighted) is not None:
            self._take(self.offered[place])
        elif not self.only_offers:
            self._take(event.value.strip())

    def _take(self, text: str) -> None:
        try:
            self.check(text)
        except ValueError as error:
            problem = self.query_one("#problem", Label)
            problem.display = True
            problem.update(plain(f"✗ {error}", ERROR))
        else:
            self.dismiss(text)


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape", "dismiss(False)", "No"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_subtitle = "y yes · n no"
            yield Label(plain(self.question))


class Page(ModalScreen[None]):
    AUTO_FOCUS = "Scroll"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark,enter", "dismiss", "Close")]

    def __init__(self, title: str, content: RenderableType, *, from_end: bool = False) -> None:
        super().__init__()
        self.heading, self.page, self.from_end = title, content, from_end

    def compose(self) -> ComposeResult:
        with Scroll(classes="dialog page") as box:
            box.border_title, box.border_subtitle = plain(self.heading), "↑↓ scroll · esc closes"
            yield Static(self.page)

    def on_mount(self) -> None:
        if self.from_end:
            self.query_one(Scroll).scroll_end(animate=False)
