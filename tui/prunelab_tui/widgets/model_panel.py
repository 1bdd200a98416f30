"""Panel 1: the kind of job, the model and the data."""

from textual.app import ComposeResult
from textual.containers import Vertical

from prunelab.report.terminal import plain
from prunelab.report.text import bytes_, parameter_count
from prunelab_tui.form import Form
from prunelab_tui.library import Size
from prunelab_tui.widgets.fields import Fields
from prunelab_tui.widgets.lines import Lines


class ModelPanel(Vertical):
    BORDER_TITLE = "1 Model"

    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form = form

    def compose(self) -> ComposeResult:
        yield Fields(self.form, id="model-fields")
        yield Lines(id="model-size")

    def show(self, size: Size | None, problems: dict[str, str]) -> None:
        self.query_one(Fields).show(["kind", "model", "data", *["structure"] * (self.form.kind == "study")], problems)
        self.query_one(Lines).show(plain(self._describe(size), "dim"))

    def _describe(self, size: Size | None) -> str:
        if size is None:
            return "not on this machine yet: the first run fetches it"
        # Training holds gradients and two moments beside the weights; the rest, activations of about half as much.
        memory = size.weight_bytes * (4 if self.form.kind == "finetune" else 1.5)
        return f"{size.blocks} blocks · {parameter_count(size.parameters)} parameters · needs ≈{bytes_(memory)}"
