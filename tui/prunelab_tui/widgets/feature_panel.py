"""Panel 2: the feature classes of a study, or the method of any other job."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Label, OptionList, Static
from textual.widgets.option_list import Option

from prunelab.report.terminal import plain
from prunelab.report.text import kappa
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.catalogue import FEATURES
from prunelab.specs.values import as_list
from prunelab_tui.form import Form
from prunelab_tui.widgets.fields import Fields, FormChanged
from prunelab_tui.widgets.labels import update

LEVELS = " ▁▂▃▄▅▆▇█"
MAX_SHAPE_ROWS = 14
TITLES = {"study": "Features", "finetune": "Training", "shrink": "Export"}


class FeatureList(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("space,enter", "select", "Use or drop the class")]


class Shape(Static):
    """A class's most complex indicator over rank, with the keep boundary."""

    heights: Sequence[float] = ()
    boundary = 0.5

    def render(self) -> Text:
        width, rows = self.size.width, min(self.size.height - 1, MAX_SHAPE_ROWS)
        if not self.heights or width < 12 or rows < 1:
            return Text()
        cut = min(width - 1, int(self.boundary * width))
        columns = [
            self.heights[int((place + 0.5) * len(self.heights) / width)] * (rows * 8 - 1) + 1 for place in range(width)
        ]
        text = Text(no_wrap=True)
        for row in reversed(range(rows)):
            line = "".join(LEVELS[int(min(8, max(0, column - 8 * row)))] for column in columns)
            text += Text.assemble((line[:cut], "#8a8a8a"), "┊", (line[cut + 1 :], "#0087d7"), "\n")
        left, right = _fitting(cut, "← removed ", "← "), _fitting(width - cut - 1, " kept →", " kept", "→")
        return text + Text(f"{left:>{cut}}┊{right}", "dim")


def _fitting(room: int, *labels: str) -> str:
    return next((label for label in labels if len(label) <= room), "")


@lru_cache(maxsize=64)
def _heights(feature: str, sparsity: float) -> list[float]:
    from prunelab.features.fusion import reference_indicators
    from prunelab.features.kappa import shape_of

    return max(reference_indicators(feature, sparsity), key=lambda row: shape_of(row).turning_points).tolist()


class FeaturePanel(Vertical):
    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form, self.names = form, list(FEATURES)
        self._chosen: list[str] | None = None
        self._stray = ""

    def compose(self) -> ComposeResult:
        with Horizontal(id="classes"):
            yield FeatureList(compact=True)
            with Vertical():
                yield Label(id="feature-help")
                yield Shape()
        yield Fields(self.form, id="method-fields")
        yield Label(id="field-help")

    @property
    def entry(self) -> OptionList:
        return self.query_one(FeatureList if self.form.kind == "study" else Fields)

    def show(self, keys: Sequence[str], problems: dict[str, str]) -> None:
        is_study, fields = self.form.kind == "study", self.query_one(Fields)
        self.border_title = f"2 {TITLES.get(self.form.kind, 'Method')}"
        self.query_one("#classes").display, fields.display = is_study, not is_study
        fields.show(keys, problems)
        if is_study:
            self._list_classes()
        on_slider = BUDGETS if self.form.kind == "shrink" else ["sparsity"]
        # What is wrong with a setting that no panel lists is said here.
        elsewhere = {key: text for key, text in problems.items() if key not in (*keys, *on_slider, "model", "data")}
        self._stray = "\n".join(
            f"✗ {key}: {text}" + " (o to edit)" * (key != "features") for key, text in elsewhere.items()
        )
        self._explain()

    def _list_classes(self) -> None:
        chosen, classes = as_list(self.form.get("features")), self.query_one(FeatureList)
        if chosen == self._chosen:
            return
        self._chosen, self.names = chosen, list(dict.fromkeys([*FEATURES, *chosen]))
        groups = [kappa(FEATURES[name].kappa) if name in FEATURES else "own" for name in self.names]
        rows = [
            plain(f"{group if groups.index(group) == place else '':<3} [{'x' if name in chosen else ' '}] {name}")
            for place, (group, name) in enumerate(zip(groups, self.names, strict=True))
        ]
        place = classes.highlighted or 0
        classes.set_options([Option(row) for row in rows]).highlighted = min(place, len(rows) - 1)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        chosen = set(as_list(self.form.get("features"))) ^ {self.names[event.option_index]}
        self.form.set("features", [name for name in self.names if name in chosen])
        self.post_message(FormChanged())

    def on_option_list_option_highlighted(self) -> None:
        self._explain()

    def _explain(self) -> None:
        key = self.query_one(Fields).key if self.form.kind != "study" else None
        below = (
            plain(self._stray, "bold #d75f5f")
            if self._stray
            else plain(self.form.field(key).description if key else "", "dim")
        )
        update(self.query_one("#field-help", Label), below)
        self.query_one("#field-help").display = bool(below)
        if self.form.kind == "study":
            name = self.names[self.query_one(FeatureList).highlighted or 0]
            about = FEATURES[name].help if name in FEATURES else "Your own; the meter classes it during the run"
            update(self.query_one("#feature-help", Label), plain(about, "dim"))
            self.call_after_refresh(self._draw_shape, name)

    @work(exclusive=True)
    async def _draw_shape(self, name: str) -> None:
        shape = self.query_one(Shape)
        shape.boundary = self.form.cursor
        shape.refresh()
        # Only Bump moves with the sparsity. A user's own function is never run inside the screen.
        shape.heights = (
            await asyncio.to_thread(_heights, name, shape.boundary if name == "Bump" else 0.5)
            if name in FEATURES
            else ()
        )
        shape.refresh()
