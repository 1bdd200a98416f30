"""What all lists share: `j` and `k`, and for the long ones a search and sorting."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.widgets import Input, OptionList

Row = TypeVar("Row")


class List(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "cursor_down", "Down", show=False),
        Binding("k", "cursor_up", "Up", show=False),
    ]

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id, compact=True)

    def highlighted_of(self, rows: Sequence[Row]) -> Row | None:
        """`rows` are what the options stand for, in their order."""
        place = self.highlighted
        return rows[place] if place is not None and place < len(rows) else None

    def replace_rows(self, rows: Sequence[Text]) -> bool:
        """In place, which spares laying the screen out again. False if that would change the list's height."""
        before = [option.prompt for option in self.options]
        if [str(each).count("\n") for each in before] != [each.plain.count("\n") for each in rows]:
            return False
        for place, (old, new) in enumerate(zip(before, rows, strict=True)):
            if old != new:
                self.replace_option_prompt_at_index(place, new)
        return True


class Scroll(VerticalScroll):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", "Down", show=False),
        Binding("k", "scroll_up", "Up", show=False),
    ]


class Search(Input):
    help = "Rows must hold every word. Enter goes back to the list, and Esc clears the search."

    def __init__(self) -> None:
        super().__init__(compact=True, placeholder="type to search", select_on_focus=False)
        self.display = False


class Searchable(Vertical):
    """Holds a `Search` and a `List`, which `relist` fills."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search", key_display="/"),
        Binding("escape", "clear", "Clear the search", show=False),
        Binding("down", "leave_search", "Back to the list", show=False),
    ]

    def relist(self) -> None:
        raise NotImplementedError

    @property
    def words(self) -> str:
        return self.query_one(Search).value

    def holds_words(self, text: str) -> bool:
        return all(word in text.casefold() for word in self.words.casefold().split())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "leave_search":
            return self.query_one(Search).has_focus
        return action != "clear" or self.query_one(Search).display

    def action_search(self) -> None:
        search = self.query_one(Search)
        search.display = True
        self.screen.set_focus(search)

    def action_clear(self) -> None:
        self.query_one(Search).value = ""
        self.action_leave_search()

    def action_leave_search(self) -> None:
        self.screen.set_focus(self.query_one(List))
        self.query_one(Search).display = bool(self.words)

    def on_input_submitted(self) -> None:
        self.action_leave_search()

    def on_input_changed(self) -> None:
        self.relist()


class Sortable(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("S", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("D", "reverse", "Sort in the other direction", show=False),
    ]
    ORDERS: ClassVar[Sequence[str]]
    _order, is_reversed = 0, False

    @property
    def order(self) -> str:
        return self.ORDERS[self._order]

    @property
    def order_words(self) -> str:
        return f"sorted by {self.order}{', reversed' * self.is_reversed}"

    def action_sort(self) -> None:
        self._order, self.is_reversed = (self._order + 1) % len(self.ORDERS), False
        self.relist()

    def action_reverse(self) -> None:
        self.is_reversed = not self.is_reversed
        self.relist()
