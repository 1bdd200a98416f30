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
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from prunelab.report.terminal import plain
from prunelab.report.text import shape_name
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.catalogue import FEATURES
from prunelab.specs.values import as_list
from prunelab_tui.form import Form
from prunelab_tui.guard import ERROR
from prunelab_tui.lists import List
from prunelab_tui.widgets.fields import Fields, FormChanged
from prunelab_tui.widgets.lines import Lines

LEVELS = " ▁▂▃▄▅▆▇█"
MAX_SHAPE_ROWS = 12
TITLES = {"study": "Features", "finetune": "Training", "shrink": "Export"}


class FeatureList(List):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("space", "select", "Use or drop")]
    names: Sequence[str] = tuple(FEATURES)

    @property
    def feature(self) -> str:
        return self.names[self.highlighted or 0]

    @property
    def help(self) -> str:
        known = FEATURES.get(self.feature)
        return f"A shape that the search adds to the ranking. {self.feature}: {known.help if known else 'your own'}."


class Shape(Lines):
    """A class's most complex indicator over rank, with the keep boundary."""

    heights: Sequence[float] = ()
    boundary = 0.5
    drawn: tuple[str, float] | None = None  # the feature and boundary

    def draw(self, width: int, height: int) -> Text:
        rows = min(height - 1, MAX_SHAPE_ROWS)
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
        self.form = form
        self._chosen: list[str] | None = None

    def compose(self) -> ComposeResult:
        with Horizontal(id="classes"):
            yield FeatureList()
            yield Shape()
        yield Fields(self.form, id="method-fields")
        yield Lines(id="problems")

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
        strays = [
            f"✗ {key}: {text}" + " (o to edit)" * (key != "features") if key else f"✗ {text}"
            for key, text in elsewhere.items()
        ]
        self.query_one("#problems", Lines).show(plain("\n".join(strays), ERROR) if strays else None)
        self.on_option_list_option_highlighted()

    def _list_classes(self) -> None:
        chosen, classes = as_list(self.form.get("features")), self.query_one(FeatureList)
        if chosen == self._chosen:
            return
        self._chosen, classes.names = chosen, list(dict.fromkeys([*FEATURES, *chosen]))
        groups = [shape_name(FEATURES[name].kappa) if name in FEATURES else "own" for name in classes.names]
        rows = [
            plain(f"{group if groups.index(group) == place else '':<7} [{'x' if name in chosen else ' '}] {name}")
            for place, (group, name) in enumerate(zip(groups, classes.names, strict=True))
        ]
        if not classes.replace_rows(rows):
            place = classes.highlighted or 0
            classes.set_options([Option(row) for row in rows]).highlighted = min(place, len(rows) - 1)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        names = self.query_one(FeatureList).names
        chosen = set(as_list(self.form.get("features"))) ^ {names[event.option_index]}
        self.form.set("features", [name for name in names if name in chosen])
        self.post_message(FormChanged())

    def on_option_list_option_highlighted(self) -> None:
        if self.form.kind == "study":
            self.call_after_refresh(self._draw_shape, self.query_one(FeatureList).feature)

    @work(exclusive=True)
    async def _draw_shape(self, name: str) -> None:
        shape = self.query_one(Shape)
        if shape.drawn == (wanted := (name, self.form.cursor)):
            return
        shape.boundary = self.form.cursor
        # Only Bump moves with the sparsity. A user's own function is never run inside the screen.
        shape.heights = (
            await asyncio.to_thread(_heights, name, shape.boundary if name == "Bump" else 0.5)
            if name in FEATURES
            else ()
        )
        shape.drawn = wanted
        shape.show(shape.draw)
