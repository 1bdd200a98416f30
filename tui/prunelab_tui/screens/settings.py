"""Every setting of the job, so that the screen can run whatever a command can."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Label

from prunelab.report.terminal import plain
from prunelab_tui.form import Form
from prunelab_tui.widgets.fields import Fields, FormChanged


class Settings(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,o,q", "dismiss", "Close")]

    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form = form

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog", id="settings") as box:
            box.border_title = f"All settings of {self.form.kind}"
            box.border_subtitle = "enter edits · ←→ choose · del resets · esc closes"
            yield Fields(self.form, id="all-fields")
            yield Label()

    def on_mount(self) -> None:
        self.on_form_changed()

    def on_form_changed(self, event: FormChanged | None = None) -> None:
        self.query_one(Fields).show(self.form.all_keys(), self.form.problems())

    def on_option_list_option_highlighted(self) -> None:
        if key := self.query_one(Fields).key:
            self.query_one(Label).update(plain(self.form.field(key).description or "", "dim"))
