"""Every setting of the job, so that the screen can run whatever a command can."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Label

from prunelab.report.terminal import plain
from prunelab_tui.form import Form
from prunelab_tui.lists import Search, Searchable
from prunelab_tui.options import grouped, without_effect
from prunelab_tui.widgets.fields import HEADING, Fields
from prunelab_tui.widgets.foot import with_terms

NO_EFFECT = "No effect as the bench is set"


class SettingsList(Searchable):
    """What would do nothing is listed only if it has been set, or is searched for."""

    def __init__(self, form: Form) -> None:
        super().__init__(classes="dialog", id="settings")
        self.form, self.needs = form, dict[str, str]()
        self.border_title = f"Options of {form.kind}"
        self.border_subtitle = "/ searches · enter edits · ←→ choose · del resets · esc closes"

    def compose(self) -> ComposeResult:
        yield Search()
        yield Fields(self.form, id="all-fields")
        yield Label()

    def on_mount(self) -> None:
        self.relist()

    def on_form_changed(self) -> None:
        self.relist()

    def on_input_changed(self) -> None:
        self.call_later(self.query_one(Fields).action_first)

    def relist(self) -> None:
        form, self.needs = self.form, without_effect(self.form)
        keys = [key for key in form.all_keys() if self.holds_words(key.replace("_", " ") + key)] or [
            key for key in form.all_keys() if self.holds_words(form.field(key).description or "")
        ]
        groups = grouped([key for key in keys if not self._need(key)])
        groups[NO_EFFECT] = [key for key in keys if self._need(key) and (self.words or form.is_set(key))]
        listed = [each for name, own in groups.items() if own for each in (HEADING + name, *own)]
        self.query_one(Fields).show(listed, form.problems())
        self.on_option_list_option_highlighted()

    def _need(self, key: str) -> str | None:
        return self.needs.get(key.partition(".")[0])

    def on_option_list_option_highlighted(self) -> None:
        fields = self.query_one(Fields)
        need = fields.key and self._need(fields.key)
        help = with_terms(fields.help) + f" To have an effect, it needs {need}." * bool(need)
        self.query_one(Label).update(plain(help if fields.key else "No setting matches.", "dim"))


class Settings(ModalScreen[None]):
    AUTO_FOCUS = "Fields"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,o,q", "dismiss", "Close")]

    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form = form

    def compose(self) -> ComposeResult:
        yield SettingsList(self.form)
