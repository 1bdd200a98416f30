"""The form's fields as a list, and the dialog that edits one."""

from collections.abc import Sequence

from rich.text import Text
from textual.binding import Binding
from textual.message import Message
from textual.widgets.option_list import Option

from prunelab.report.terminal import error_text, plain
from prunelab.report.text import printable
from prunelab.specs.choices import METHODS
from prunelab.specs.load import SOURCE_KEYS
from prunelab_tui.dialogs import Ask
from prunelab_tui.form import Form
from prunelab_tui.library import suggestions
from prunelab_tui.lists import List

LABELS = {"kind": "job", "export_format": "format"}
HEADING = "#"  # It begins the name of a group among the keys.
JOBS = {
    "shrink": "Make a model meet a budget of size, speed or quality.",
    "study": "Test whether any way of choosing what to remove beats magnitude.",
    "probe": "See what a compressed language model has lost.",
    "prune": "Prune or quantise with a method and share of your choice.",
    "finetune": "Fit an image model to your classes.",
}


class FormChanged(Message):
    """A panel posts this when it has changed the form, so that the others are drawn again."""


class Fields(List):
    """A list of fields. Unlike a row of inputs, it leaves the letter keys to the app."""

    BINDINGS = [
        Binding("enter", "select", "Edit", tooltip="Edit the field"),
        Binding("right,space", "step(1)", "Next choice", show=False),
        Binding("left", "step(-1)", "Previous choice", show=False),
        Binding("delete,backspace", "reset", "Back to the default", show=False),
    ]

    def __init__(self, form: Form, *, id: str) -> None:
        super().__init__(id=id)
        self.form = form
        self.keys = list[str]()
        self._problems = dict[str, str]()
        self._kind = form.kind  # The keys are of this kind. A dialog may change the form's before they are drawn again.

    @property
    def key(self) -> str | None:
        return self.highlighted_of(self.keys)

    @property
    def help(self) -> str:
        form, key = self.form, self.key
        if key is None or key == "kind" or self._kind != form.kind:
            return f"{JOBS[form.kind]} ← and → choose another job, and r runs it."
        usual = "channels" if form.values.get("data") and form.kind == "prune" else "weights"
        methods = METHODS.get(form.values.get("structure") or usual, {})
        method = methods.get(form.text(key)) if key == "method" else None
        return f"{method}." if method else form.field(key).description or ""

    def show(self, keys: Sequence[str], problems: dict[str, str]) -> None:
        is_same_list = self.keys == list(keys)
        before = self.key
        self.keys = list(keys)
        self._problems = problems
        self._kind = self.form.kind
        fields = [index for index, key in enumerate(keys) if not key.startswith(HEADING)]
        indent = max((len(LABELS.get(keys[index], keys[index])) for index in fields), default=0) + 1
        rows = [self._row(key, indent) for key in keys]
        if not (is_same_list and self.replace_rows(rows)):
            self.set_options([Option(row, disabled=index not in fields) for index, row in enumerate(rows)])
            self.highlighted = self.keys.index(before) if before and before in keys else next(iter(fields), None)

    def on_resize(self) -> None:
        if self._kind == self.form.kind:
            self.show(self.keys, self._problems)

    def _row(self, key: str, indent: int) -> Text:
        if key.startswith(HEADING):
            return plain(key.removeprefix(HEADING), "underline")
        value = printable(self.form.text(key))
        room = max(12, (self.size.width or 50) - indent - 6)
        if len(value) > room:
            value = "…" + value[-room:]  # A path's end says most.
        row = plain(LABELS.get(key, key).replace("_", " ").ljust(indent))
        row += plain(f"‹ {value or 'default'} ›" if self.form.choices(key) else value or "–", "bold")
        return row + "\n" + error_text(self._problems[key]) if key in self._problems else row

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

    def action_select(self) -> None:
        if (key := self.key) is None:
            return
        if isinstance(next(iter(self.form.choices(key)), None), bool):
            return self.action_step(1)
        self.app.push_screen(field_dialog(self.form, key), lambda value: self._set(key, value))


def field_dialog(form: Form, key: str, about: str | None = None) -> Ask:
    choices = JOBS if key == "kind" else dict.fromkeys(filter(None, form.choices(key)), "")
    offers = suggestions(key, form.kind) if key in SOURCE_KEYS else lambda typed: choices
    about = about or form.field(key).description or "What the bench runs."
    about = about.replace("Repeatable.", "Separate several with ;")
    return Ask(LABELS.get(key, key), about, form.text(key), offers, only_offers=key == "kind")
