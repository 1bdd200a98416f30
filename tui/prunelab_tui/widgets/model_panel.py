"""Panel 1: the kind of job, the model and the data."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Label

from prunelab.report.terminal import plain
from prunelab.report.text import amount, bytes_
from prunelab_tui.form import Form
from prunelab_tui.library import Size
from prunelab_tui.widgets.fields import Fields
from prunelab_tui.widgets.labels import update


class ModelPanel(Vertical):
    BORDER_TITLE = "1 Model"

    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form = form

    def compose(self) -> ComposeResult:
        yield Fields(self.form, id="model-fields")
        yield Label(id="model-size")

    def show(self, size: Size | None, problems: dict[str, str]) -> None:
        self.query_one(Fields).show(["kind", "model", "data", *["structure"] * (self.form.kind == "study")], problems)
        update(self.query_one(Label), plain(self._describe(size), "dim"))

    def _describe(self, size: Size | None) -> str:
        if size is None:
            return "not on this machine yet: the first run fetches it"
        # Training holds gradients and two moments beside the weights; the rest, activations of about half as much.
        memory = size.weight_bytes * (4 if self.form.kind == "finetune" else 1.5)
        shape = f"{size.blocks} blocks" + (f" × {size.channels}" if size.channels else "")
        return f"{shape} · {amount(size.parameters)} params · needs ≈{bytes_(memory)}"
