"""What interrupts the user: dialogs that ask, confirm or show a page, and notices of bad input."""

import os
import re
from collections.abc import Awaitable, Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

from rich.console import RenderableType
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.css.query import NoMatches
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, Static

from prunelab.errors import InputError
from prunelab.report.terminal import error_text, plain
from prunelab.report.text import printable
from prunelab_tui.lists import Scroll

Answer = TypeVar("Answer")


def notify(node: App[Any] | Widget, text: object, *, is_error: bool = False) -> None:
    node.notify(printable(text), markup=False, severity="error" if is_error else "information", timeout=8)


def guarded(action: Callable[..., Awaitable[None]]) -> Callable[..., Any]:
    """Make bad input and file trouble in an action a notice on the screen, rather than a crash."""

    @wraps(action)
    async def guarding(node: App[Any] | Widget, *args: Any) -> None:
        try:
            await action(node, *args)
        except (InputError, OSError) as error:
            notify(node, error, is_error=True)
        except NoMatches:
            if node.app.is_running:  # While the app quits, a timer may find its widgets gone.
                raise

    return guarding


def with_dialogs(action: Callable[..., Awaitable[None]]) -> Callable[..., Any]:
    """Guard an action and run it in a worker, which it needs in order to wait for a dialog."""
    return work(guarded(action))


async def pick(app: App[Any], title: str, about: str, offers: dict[str, str]) -> str | None:
    return await app.push_screen_wait(Ask(title, about, "", lambda _: offers, only_offers=True))


class Dialog(ModalScreen[Answer]):
    """A box over the screen, with a title in its upper border and its keys in the lower one."""

    def __init__(self, box: Widget, title: str, keys: str) -> None:
        super().__init__()
        self.box = box.add_class("dialog")
        box.border_title = plain(title)
        box.border_subtitle = keys

    def compose(self) -> ComposeResult:
        yield self.box


class Ask(Dialog[str | None]):
    """A typed value, or one of those on offer. Enter takes the best match, and the text as typed comes last."""

    AUTO_FOCUS = "Input"
    BINDINGS = [
        Binding("escape", "dismiss(None)", "Cancel"),
        Binding("down,ctrl+n", "move('down')", "Next offer"),
        Binding("up", "move('up')", "Previous offer"),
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
        self.initial = "" if only_offers else printable(value)
        self.offers, self.only_offers, self.check = offers, only_offers, check
        self.offered: list[str] = []
        self.field = Input(self.initial, compact=True, placeholder="type to search" if only_offers else "")
        self.problem, self.options = Label(), OptionList(compact=True)
        box = Vertical(Label(plain(about, "dim")), self.field, self.problem, self.options)
        super().__init__(box, title, "enter takes it · esc cancels")

    def on_mount(self) -> None:
        self.options.can_focus = self.field.cursor_blink = False
        self._offer("")

    def on_input_changed(self, event: Input.Changed) -> None:
        self._offer("" if event.value == self.initial else event.value)

    def _offer(self, typed: str) -> None:
        known = self.offers(typed)
        typed = typed.strip()
        offers = {name: known[name] for name in best_matches(typed, known)}
        if offers and typed and not self.only_offers and typed not in offers:
            # A path that exists is meant as it stands, though it may begin a longer one.
            exists = os.path.exists(os.path.expanduser(typed))  # noqa: PTH110, PTH111 (these never raise)
            offers = {typed: "as typed"} | offers if exists else offers | {typed: "as typed"}
        self.offered = list(offers)
        width = min(48, max(map(len, offers), default=0))
        self.options.set_options(plain(f"{name:<{width}}  ") + plain(note, "dim") for name, note in offers.items())
        self.options.display = bool(offers)
        self.problem.display = False
        self.options.highlighted = 0 if offers and (typed or self.only_offers) else None

    async def action_move(self, direction: str) -> None:
        await self.options.run_action(f"cursor_{direction}")

    def action_complete(self) -> None:
        if self.offered:
            self.field.value = printable(self.offered[self.options.highlighted or 0])
            self.field.action_end()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._take(self.offered[event.option_index])

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.options.highlighted is not None:
            self._take(self.offered[self.options.highlighted])
        elif not self.only_offers:
            self._take(event.value.strip())

    def _take(self, text: str) -> None:
        try:
            self.check(text)
        except ValueError as error:
            self.problem.display = True
            self.problem.update(error_text(error))
        else:
            self.dismiss(text)


def best_matches(typed: str, names: Iterable[str]) -> list[str]:
    """Return the names that hold the typed characters in order and in any case. Equal matches keep their order."""
    wanted = typed.strip().casefold()
    ranks = {name: rank for name in names if (rank := _match_rank(wanted, name.casefold())) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def _match_rank(wanted: str, name: str) -> tuple[int, int] | None:
    if wanted.rstrip("/") == name.rstrip("/") or not wanted:
        return 0, 0
    if wanted in name:
        starts_a_word = re.search(rf"(?<![^\W_]){re.escape(wanted)}", name)
        return 1 if starts_a_word else 2, 0
    indices = [-1]
    for character in wanted.replace(" ", ""):
        indices.append(name.find(character, indices[-1] + 1))
        if indices[-1] < 0:
            return None
    return 3, indices[-1] - indices[1]


class Confirm(Dialog[bool]):
    BINDINGS = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape", "dismiss(False)", "No"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__(Vertical(Label(plain(question))), "", "y yes · n no")


class Page(Dialog[None]):
    AUTO_FOCUS = "Scroll"
    BINDINGS = [Binding("escape,q,question_mark,enter", "dismiss", "Close")]

    def __init__(self, title: str, content: RenderableType, *, from_end: bool = False) -> None:
        super().__init__(Scroll(Static(content)), title, "↑↓ scroll · esc closes")
        self.box.anchor(from_end)
