"""The Bench tab: the panels for the model, the method and the slider, beside the live figures."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache, partial

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from prunelab.report.terminal import ACCENT, ERROR, plain
from prunelab.report.text import binary_size, kappa_name, parameter_count
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.choices import FEATURES
from prunelab.specs.values import as_list
from prunelab_tui.form import Form
from prunelab_tui.lists import List
from prunelab_tui.watched import Watched, Watching
from prunelab_tui.widgets.fields import Fields, FormChanged
from prunelab_tui.widgets.lines import Lines
from prunelab_tui.widgets.live import LivePanel, status_line
from prunelab_tui.widgets.sliders import BudgetSlider, Slider, SparsitySlider

LEVELS = " ▁▂▃▄▅▆▇█"
MAX_SHAPE_ROWS = 12
METHOD_TITLES = {"study": "Features", "finetune": "Training", "shrink": "Export"}


class BenchTab(Horizontal):
    def __init__(self, form: Form) -> None:
        super().__init__(id="bench")
        self.form = form
        self.live = LivePanel(id="live", classes="panel")
        self._panels = list[Widget]()
        self.model_fields = Fields(form, id="model-fields")
        self.method = MethodPanel(form)

    def compose(self) -> ComposeResult:
        with Vertical(id="setup"):
            with Vertical(id="model-panel", classes="panel") as panel:
                panel.border_title = "1 Model"
                yield self.model_fields
                yield Lines(id="model-size")
            yield self.method
            yield SparsitySlider(self.form)
            yield BudgetSlider(self.form)
            yield Lines(id="status")  # This shows where the live panel has no room.
        yield self.live

    def on_mount(self) -> None:
        self._panels = list(self.query(".panel"))
        self.show_form()

    def show_form(self) -> None:
        problems = self.form.problems()
        keys = ["kind", "model", "data"]
        self.model_fields.show([*keys, "structure"] if self.form.kind == "study" else keys, problems)
        self.query_one("#model-size", Lines).show(plain(self._size_words(), "dim"))
        self.method.show(self.form.panel_keys(), problems)
        for slider in (self.query_one(SparsitySlider), self.query_one(BudgetSlider)):
            slider.display = slider is self.slider
        self.slider.show(problems)

    def _size_words(self) -> str:
        if (size := self.form.model_size) is None:
            return "not on this machine yet: the first run fetches it"
        # Training holds gradients and two moments beside the weights; the rest, activations of about half as much.
        memory = size.weight_bytes * (4 if self.form.kind == "finetune" else 1.5)
        return f"{size.blocks} blocks · {parameter_count(size.parameters)} parameters · needs ≈{binary_size(memory)}"

    def mark_focus(self) -> None:
        if not self.display or not (focused := self.screen.focused):
            return
        for panel in self._panels:
            if (is_focused := panel in focused.ancestors_with_self) != panel.has_class("focused"):
                panel.set_class(is_focused, "focused", update=False)
                self.app.stylesheet.apply(panel)

    def show_run(self, watched: Watched, watching: Watching) -> bool:
        """Draw the run, and return whether all of it is up to date."""
        if self.live.display:
            return self.live.show(watched, watching)
        brief = watched.outline.brief if watched.outline else ""
        self.query_one("#status", Lines).show(status_line(watched, watching) + plain(brief))
        return True

    @property
    def slider(self) -> Slider:
        return self.query_one(BudgetSlider) if self.form.kind == "shrink" else self.query_one(SparsitySlider)

    @property
    def focus_targets(self) -> list[Widget]:
        """The widget that takes the focus in each panel."""
        method = self.method.query_one(FeatureList if self.form.kind == "study" else Fields)
        return [self.model_fields, method, self.slider]


class FeatureList(List):
    BINDINGS = [Binding("space", "select", "Use or drop")]

    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form = form
        self.names = list(FEATURES)

    @property
    def feature(self) -> str:
        return self.names[self.highlighted or 0]

    @property
    def help(self) -> str:
        known = FEATURES.get(self.feature)
        return f"A shape that the search adds to the ranking. {self.feature}: {known.help if known else 'your own'}."

    def show(self) -> None:
        chosen = as_list(self.form.get("features"))
        self.names = list(dict.fromkeys([*FEATURES, *chosen]))
        groups = [kappa_name(FEATURES[name].kappa) if name in FEATURES else "own" for name in self.names]
        rows = []
        for index, (group, name) in enumerate(zip(groups, self.names, strict=True)):
            heading = "" if group in groups[:index] else group
            rows.append(plain(f"{heading:<7} [{'x' if name in chosen else ' '}] {name}"))
        if not self.replace_rows(rows):
            highlighted = min(self.highlighted or 0, len(rows) - 1)
            self.set_options(rows).highlighted = highlighted

    def action_select(self) -> None:
        chosen = set(as_list(self.form.get("features"))) ^ {self.feature}
        self.form.set("features", [name for name in self.names if name in chosen])
        self.post_message(FormChanged())


def _shape(heights: Sequence[float], boundary: float, width: int, height: int) -> Text:
    """Draw a feature class's indicator over rank, with the boundary between removed and kept units."""
    rows = min(height - 1, MAX_SHAPE_ROWS)
    if not heights or width < 12 or rows < 1:
        return Text()
    cut = min(width - 1, int(boundary * width))
    sampled = [heights[int((column + 0.5) * len(heights) / width)] for column in range(width)]
    columns = [share * (rows * 8 - 1) + 1 for share in sampled]  # in eighths of a row
    text = Text(no_wrap=True)
    for row in reversed(range(rows)):
        line = "".join(LEVELS[int(min(8, max(0, column - 8 * row)))] for column in columns)
        text += Text.assemble((line[:cut], "#8a8a8a"), "┊", (line[cut + 1 :], ACCENT), "\n")
    left = _fitting(cut, "← removed ", "← ")
    right = _fitting(width - cut - 1, " kept →", " kept", "→")
    return text + Text(f"{left:>{cut}}┊{right}", "dim")


def _fitting(room: int, *labels: str) -> str:
    return next((label for label in labels if len(label) <= room), "")


@lru_cache(maxsize=64)
def _heights(feature: str, sparsity: float) -> list[float]:
    """Return the most complex of a feature class's indicators."""
    from prunelab.features import reference_indicators, shape_of

    return max(reference_indicators(feature, sparsity), key=lambda row: shape_of(row).turning_points).tolist()


class MethodPanel(Vertical):
    """Panel 2: the feature classes of a study, or the method of any other job."""

    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form = form

    def compose(self) -> ComposeResult:
        with Horizontal(id="classes"):
            yield FeatureList(self.form)
            yield Lines(id="shape")
        yield Fields(self.form, id="method-fields")
        yield Lines(id="problems")

    def show(self, keys: Sequence[str], problems: dict[str, str]) -> None:
        is_study = self.form.kind == "study"
        fields = self.query_one(Fields)
        self.border_title = f"2 {METHOD_TITLES.get(self.form.kind, 'Method')}"
        self.query_one("#classes").display = is_study
        fields.display = not is_study
        fields.show(keys, problems)
        if is_study:
            self.query_one(FeatureList).show()
        on_slider = BUDGETS if self.form.kind == "shrink" else ["sparsity"]
        # What is wrong with a setting that no panel lists is said here.
        listed = (*keys, *on_slider, "model", "data")
        unlisted = [_problem_line(key, text) for key, text in problems.items() if key not in listed]
        self.query_one("#problems", Lines).show(plain("\n".join(unlisted), ERROR) if unlisted else None)
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        if self.form.kind == "study":
            self.call_after_refresh(self._draw_shape, self.query_one(FeatureList).feature)

    @work(exclusive=True)
    async def _draw_shape(self, name: str) -> None:
        boundary = self.form.cursor
        # Only Bump moves with the sparsity. A user's own function is never run inside the screen.
        sparsity = boundary if name == "Bump" else 0.5
        heights = await asyncio.to_thread(_heights, name, sparsity) if name in FEATURES else ()
        self.query_one("#shape", Lines).show_if_new((name, boundary), partial(_shape, heights, boundary))


def _problem_line(key: str, problem: str) -> str:
    if not key:
        return f"✗ {problem}"
    return f"✗ {key}: {problem}" if key == "features" else f"✗ {key}: {problem} (o to edit)"
