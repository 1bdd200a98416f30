"""The Bench tab: the three panels that set up a run, beside its live figures."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from prunelab.report.terminal import plain
from prunelab_tui.form import Form
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.budget import BudgetSlider
from prunelab_tui.widgets.feature_panel import FeaturePanel
from prunelab_tui.widgets.lines import Lines
from prunelab_tui.widgets.live import LivePanel, status_line
from prunelab_tui.widgets.model_panel import ModelPanel
from prunelab_tui.widgets.slider import SparsitySlider


class BenchTab(Horizontal):
    def __init__(self, form: Form) -> None:
        super().__init__(id="bench")
        self.form, self.live, self._panels = form, LivePanel(), list[Widget]()

    def compose(self) -> ComposeResult:
        with Vertical(id="setup"):
            yield ModelPanel(self.form)
            yield FeaturePanel(self.form)
            yield SparsitySlider(self.form)
            yield BudgetSlider(self.form)
            yield Lines(id="status")  # where the live panel has no room
        yield self.live

    def on_mount(self) -> None:
        self._panels = list(self.query(".panel"))
        self.show_form()

    def show_form(self) -> None:
        size, problems = self.form.size, self.form.problems()
        self.query_one(ModelPanel).show(size, problems)
        self.query_one(FeaturePanel).show(self.form.panel_keys(), problems)
        for each in (self.query_one(SparsitySlider), self.query_one(BudgetSlider)):
            each.display = each is self.slider
        self.slider.show(size, problems)

    def mark_focus(self) -> None:
        if not self.display or not (focused := self.screen.focused):
            return
        for panel in self._panels:
            if (is_focused := panel in focused.ancestors_with_self) != panel.has_class("focused"):
                panel.set_class(is_focused, "focused", update=False)
                self.app.stylesheet.apply(panel)

    def show_run(self, watched: Watched, history: Sequence[Watched], waiting: int) -> bool:
        """Whether nothing is left to draw."""
        if self.live.display:
            return self.live.show(watched, history, waiting)
        brief = watched.outline.brief if watched.outline else ""
        self.query_one("#status", Lines).show(status_line(watched, waiting) + plain(brief))
        return True

    @property
    def slider(self) -> SparsitySlider | BudgetSlider:
        return self.query_one(BudgetSlider) if self.form.kind == "shrink" else self.query_one(SparsitySlider)

    @property
    def entries(self) -> list[Widget]:
        """Where the focus goes in each panel."""
        return [self.query_one("#model-fields"), self.query_one(FeaturePanel).entry, self.slider]
