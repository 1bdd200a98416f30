"""The Bench tab: the three panels that set up a run, beside its live metrics."""

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from prunelab_tui.form import Form
from prunelab_tui.library import Size, size_of
from prunelab_tui.widgets.budget import BudgetSlider
from prunelab_tui.widgets.feature_panel import FeaturePanel
from prunelab_tui.widgets.live import LivePanel
from prunelab_tui.widgets.model_panel import ModelPanel
from prunelab_tui.widgets.slider import SparsitySlider


class BenchTab(Horizontal):
    def __init__(self, form: Form) -> None:
        super().__init__(id="bench")
        self.form = form
        self._model: tuple[str, str, Size | None] = ("", "", None)

    def compose(self) -> ComposeResult:
        with Vertical(id="setup"):
            yield ModelPanel(self.form)
            yield FeaturePanel(self.form)
            yield SparsitySlider(self.form)
            yield BudgetSlider(self.form)
        yield LivePanel(id="live")

    def on_mount(self) -> None:
        self.show_form()

    def show_form(self, *, edited: bool = False) -> None:
        form, (kind, name, size) = self.form, self._model
        if (form.kind, form.text("model")) != (kind, name):
            earlier, size = size, size_of(form.text("model"))
            self._model = (form.kind, form.text("model"), size)
            if edited and kind == form.kind and earlier and size and earlier.takes_data != size.takes_data:
                form.adopt(takes_data=size.takes_data)
        problems = form.problems()
        self.query_one(ModelPanel).show(size, problems)
        self.query_one(FeaturePanel).show(
            form.panel_keys(takes_data=size.takes_data if size else "data" in form.values), problems
        )
        for each in (self.query_one(SparsitySlider), self.query_one(BudgetSlider)):
            each.display = each is self.slider
        self.slider.show(size, problems)

    @property
    def slider(self) -> SparsitySlider | BudgetSlider:
        return self.query_one(BudgetSlider) if self.form.kind == "shrink" else self.query_one(SparsitySlider)
