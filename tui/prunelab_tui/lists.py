"""What all lists share: `j` and `k`, and for the long ones a search and sorting."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual import getters, on
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.widgets import Input, OptionList

ListedRow = TypeVar("ListedRow")


class List(OptionList):
    BINDINGS = [
        Binding("j", "cursor_down", "Down", show=False),
        Binding("k", "cursor_up", "Up", show=False),
    ]

    def highlighted_of(self, rows: Sequence[ListedRow]) -> ListedRow | None:
        """Return the highlighted one of `rows`, which the options stand for in their order."""
        index = self.highlighted
        return rows[index] if index is not None and index < len(rows) else None

    def replace_rows(self, rows: Sequence[Text]) -> bool:
        """Replace the rows in place, which spares a new layout. Return False if that would change the list's height."""
        before = [option.prompt for option in self.options]
        if [str(row).count("\n") for row in before] != [row.plain.count("\n") for row in rows]:
            return False
        for index, (old, new) in enumerate(zip(before, rows, strict=True)):
            if old != new:
                self.replace_option_prompt_at_index(index, new)
        return True


class Scroll(VerticalScroll):
    BINDINGS = [
        Binding("j", "scroll_down", "Down", show=False),
        Binding("k", "scroll_up", "Up", show=False),
    ]


class Search(Input):
    help = "Rows must hold every word. Enter goes back to the list, and Esc clears the search."

    def __init__(self) -> None:
        super().__init__(compact=True, placeholder="type to search", select_on_focus=False)


class Searchable(Vertical):
    """A container of a `Search` and a `List`, which `relist` fills."""

    BINDINGS = [
        Binding("slash", "search", "Search", key_display="/"),
        Binding("escape", "clear", "Clear the search", show=False),
        Binding("down", "leave_search", "Back to the list", show=False),
    ]
    search = getters.query_one(Search)

    def on_mount(self) -> None:
        self.relist()

    def relist(self) -> None:
        raise NotImplementedError

    def holds_words(self, text: str) -> bool:
        return all(word in text.casefold() for word in self.search.value.casefold().split())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "leave_search":
            return self.search.has_focus
        return action != "clear" or self.search.display

    def action_search(self) -> None:
        self.search.display = True
        self.screen.set_focus(self.search)

    def action_clear(self) -> None:
        self.search.value = ""
        self.action_leave_search()

    @on(Input.Submitted)
    def action_leave_search(self) -> None:
        self.screen.set_focus(self.query_one(List))
        self.search.display = bool(self.search.value)

    def on_input_changed(self) -> None:
        self.relist()


class Sortable(Searchable, Generic[ListedRow]):
    BINDINGS = [
        Binding("S", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("D", "reverse", "Sort in the other direction", show=False),
    ]
    ORDERS: ClassVar[Sequence[str]]  # The first is the order that the rows come in.
    listed: Sequence[ListedRow] = ()
    _order = 0
    is_reversed = False

    @property
    def chosen(self) -> ListedRow | None:
        return self.query_one(List).highlighted_of(self.listed)

    def sort_rows(self, rows: Iterable[ListedRow], key: Callable[[ListedRow, str], Any]) -> str:
        """Set `listed` to the rows in the chosen order, whose name `key` takes, and return that order in words."""
        order = self.ORDERS[self._order]
        ordered = sorted(rows, key=lambda row: key(row, order)) if self._order else list(rows)
        self.listed = ordered[::-1] if self.is_reversed else ordered
        return f"sorted by {order}, reversed" if self.is_reversed else f"sorted by {order}"

    def action_sort(self) -> None:
        self._order = (self._order + 1) % len(self.ORDERS)
        self.is_reversed = False
        self.relist()

    def action_reverse(self) -> None:
        self.is_reversed = not self.is_reversed
        self.relist()
