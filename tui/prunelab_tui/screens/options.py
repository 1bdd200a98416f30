"""The dialog with all of a job's settings in groups, so that the bench can run whatever a command can."""

from contextlib import suppress

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Label

from prunelab.errors import InputError
from prunelab.report.terminal import plain
from prunelab.report.terms import with_terms
from prunelab.specs.probing import AskingSettings, GateSettings, ServerSettings
from prunelab.specs.settings import Job
from prunelab.specs.unused import needs_of
from prunelab_tui.dialogs import Dialog
from prunelab_tui.form import Form
from prunelab_tui.lists import Search, Searchable
from prunelab_tui.widgets.fields import HEADING, Fields

DEFAULT_GROUP = "Method"
NO_EFFECT = "No effect as the bench is set"
# A group takes the keys that begin with one of its entries.
GROUPS = {
    "Export": ("out", "export_format", "quantise", "embedding_type", "template", "onnx", "pad", "stock", "overwrite"),
    DEFAULT_GROUP: (),
    "Data": (
        *("calibration", "window", "test_size", "proxy_size", "perplexity", "limit", "suite", "language"),
        *("encoding", "columns", "answer_key"),
    ),
    "Search": ("population", "iterations", "least_width", "racing", "seeds", "controls"),
    "Asking": (*AskingSettings.model_fields.keys() - {"batch_size"}, "demotion_rank"),
    "Limits for CI": tuple(GateSettings.model_fields),
    "Server": tuple(ServerSettings.model_fields),
    "Machine": (*(key for key in Job.model_fields if not key.startswith("slurm")), "batch_size"),
    "Slurm": ("slurm",),
    "Fine-tune first": ("finetune.",),
    "Wording": ("prompts.",),
    NO_EFFECT: (),
}


def without_effect(form: Form) -> dict[str, str]:
    """Return what each setting would need to have an effect. Nothing is ruled out while the form has errors."""
    needs: dict[str, str] = {}
    with suppress(InputError):
        spec = form.spec()
        needs = needs_of(spec)  # These remain if the kind of model refuses the spec.
        needs = needs_of(spec, form.rules)
    if not form.values.get("pruned"):
        needs.pop("distil_epochs", None)  # Setting it is what turns distillation on.
    return needs


class SettingsList(Searchable):
    """A job's settings. One that would have no effect is listed only if it has been set, or is searched for."""

    def __init__(self, form: Form) -> None:
        super().__init__(id="settings")
        self.form = form
        self.needs: dict[str, str] = {}

    def compose(self) -> ComposeResult:
        yield Search()
        yield Fields(self.form, id="all-fields")
        yield Label()

    def on_form_changed(self) -> None:
        self.relist()

    def on_input_changed(self) -> None:
        self.call_later(self.query_one(Fields).action_first)

    def relist(self) -> None:
        form = self.form
        self.needs = without_effect(form)
        keys = [key for key in form.all_keys() if self.holds_words(key.replace("_", " ") + key)]
        keys = keys or [key for key in form.all_keys() if self.holds_words(form.field(key).description or "")]
        groups: dict[str, list[str]] = {name: [] for name in GROUPS}
        for key in keys:
            top_key = key.partition(".")[0]
            if not self.needs.get(top_key):
                group = next((name for name, starts in GROUPS.items() if key.startswith(starts)), DEFAULT_GROUP)
                groups[group].append(key)
            elif self.search.value or top_key in form.values:
                groups[NO_EFFECT].append(key)
        groups["Export"].sort(key=GROUPS["Export"].index)
        listed = [row for name, members in groups.items() if members for row in (HEADING + name, *members)]
        self.query_one(Fields).show(listed, form.problems())
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        fields = self.query_one(Fields)
        help = with_terms(fields.help)
        if fields.key and (need := self.needs.get(fields.key.partition(".")[0])):
            help += f" To have an effect, it needs {need}."
        self.query_one(Label).update(plain(help if fields.key else "No setting matches.", "dim"))


class SettingsDialog(Dialog[None]):
    AUTO_FOCUS = "Fields"
    BINDINGS = [Binding("escape,o,q", "dismiss", "Close")]

    def __init__(self, form: Form) -> None:
        keys = "/ searches · enter edits · ←→ choose · del resets · esc closes"
        super().__init__(SettingsList(form), f"Options of {form.kind}", keys)
