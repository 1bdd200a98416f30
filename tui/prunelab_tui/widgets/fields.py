"""A list of the form's fields. Being a list and not a row of inputs, it leaves the letter keys to the app."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from prunelab.report.terminal import plain
from prunelab.report.text import printable
from prunelab.specs.load import SOURCE_KEYS
from prunelab_tui.dialogs import Ask
from prunelab_tui.form import Form
from prunelab_tui.library import suggestions

LABELS = {"kind": "job", "export_format": "format"}


class FormChanged(Message):
    """Any panel's way of saying that the others must be drawn again."""


class Fields(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "edit", "Edit the field"),
        Binding("right,space", "step(1)", "Next choice", show=False),
        Binding("left", "step(-1)", "Previous choice", show=False),
        Binding("delete,backspace", "reset", "Back to the default", show=False),
    ]

    def __init__(self, form: Form, *, id: str) -> None:
        super().__init__(id=id, compact=True)
        self.form, self.keys, self._problems = form, list[str](), dict[str, str]()
        self._rows: list[Text] = []

    @property
    def key(self) -> str | None:
        return self.keys[self.highlighted] if self.keys and self.highlighted is not None else None

    def show(self, keys: Sequence[str], problems: dict[str, str]) -> None:
        self.keys, self._problems = list(keys), problems
        indent = max((len(LABELS.get(key, key)) for key in keys), default=0) + 1
        rows = [self._row(key, indent) for key in keys]
        if rows != self._rows:
            self._rows, place = rows, self.highlighted or 0
            self.set_options([Option(row) for row in rows])
            self.highlighted = min(place, len(rows) - 1) if rows else None

    def on_resize(self) -> None:
        self.show(self.keys, self._problems)

    def _row(self, key: str, indent: int) -> Text:
        value, room = printable(self.form.text(key)), max(12, (self.size.width or 50) - indent - 6)
        value = value if len(value) <= room else "…" + value[-room:]  # a path's end says most
        row = plain(LABELS.get(key, key).replace("_", " ").ljust(indent))
        row += plain(f"‹ {value or 'default'} ›" if self.form.choices(key) else value or "–", "bold")
        return row + plain(f"\n✗ {self._problems[key]}", "bold #d75f5f") if key in self._problems else row

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()
        self.action_edit()

    def _set(self, key: str, value: object) -> None:
        if value is not None:
            self.form.set(key, value)
            self.post_message(FormChanged())

    def action_reset(self) -> None:
        if self.key and self.key != "kind":
            self._set(self.key, "")

    def action_step(self, by: int) -> None:
        if self.key and (choices := self.form.choices(self.key)):
            now = self.form.get(self.key) if isinstance(choices[0], bool) else self.form.text(self.key)
            self._set(self.key, choices[(choices.index(now) + by) % len(choices) if now in choices else 0])

    def action_edit(self) -> None:
        if (key := self.key) is None:
            return
        form, choices = self.form, self.form.choices(key)
        if choices and isinstance(choices[0], bool):
            return self.action_step(1)

        def offers(typed: str) -> dict[str, str]:
            return (
                suggestions(key, form.kind, typed) if key in SOURCE_KEYS else dict.fromkeys(filter(None, choices), "")
            )

        about = form.field(key).description or "What the bench runs."
        if key == "data" and form.kind == "probe":
            about = about.replace("Repeatable.", "Separate several with ;")
        dialog = Ask(LABELS.get(key, key), about, form.text(key), offers, only_offers=key == "kind")
        self.app.push_screen(dialog, lambda value: self._set(key, value))
