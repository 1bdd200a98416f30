"""Panel 3 of a shrink: the slider that sets its budget."""

from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.widget import Widget

from prunelab.report.terminal import plain
from prunelab.report.text import megabytes
from prunelab.specs.budgets import BUDGETS, BudgetSettings
from prunelab_tui.dialogs import Ask
from prunelab_tui.form import Form
from prunelab_tui.guard import ERROR
from prunelab_tui.library import Size
from prunelab_tui.widgets.fields import FormChanged

SHARES = [each / 100 for each in range(1, 100)]
STOPS = {
    "size": SHARES,
    "flops": SHARES,
    "speedup": [each / 10 for each in range(11, 81)],
    "max_drop": [each / 1000 for each in range(1, 101)],
}
USUAL = {"size": 0.5, "flops": 0.5, "speedup": 2.0, "max_drop": 0.01}
NAMES = {"size": "size", "flops": "FLOPs", "speedup": "speed", "max_drop": "quality"}


class BudgetSlider(Widget, can_focus=True):
    BORDER_TITLE = "3 Budget"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", "Less", show=False),
        Binding("right", "move(1)", "More", show=False),
        Binding("down,shift+left,pagedown", "move(-10)", "Much less", show=False),
        Binding("up,shift+right,pageup", "move(10)", "Much more", show=False),
        Binding("enter", "type", "Type", tooltip="Type a value"),
        Binding("space", "switch", "Other budget", tooltip="Size, FLOPs, speed or quality"),
    ]

    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form, self.problem = form, ""
        self.model: Size | None = None

    @property
    def help(self) -> str:
        return f"{self.form.field(self.key).description} Arrows change it, and r runs."

    def show(self, size: Size | None, problems: dict[str, str]) -> None:
        self.model, self.problem = size, problems.get(self.key, "")
        self.refresh()

    @property
    def key(self) -> str:
        return next((key for key in BUDGETS if key in self.form.values), "size")

    def _budget(self, value: object) -> BudgetSettings:
        return BudgetSettings.model_validate({self.key: value})

    @property
    def _value(self) -> float:
        """On the slider's scale."""
        if self.problem or self.key not in self.form.values:
            return USUAL[self.key]
        value: float = getattr(self._budget(self.form.values[self.key]), self.key)
        if self.key == "size" and value > 1:
            return value / self.model.weight_bytes if self.model else USUAL["size"]
        return value

    @property
    def _stop(self) -> int:
        stops, value = STOPS[self.key], self._value
        return min(range(len(stops)), key=lambda place: abs(stops[place] - value))

    def render(self) -> Text:
        if self.form.values.get("steps"):
            return plain("\nset by steps", "dim")
        width = max(10, self.size.width)
        place = self._stop * (width - 1) // (len(STOPS[self.key]) - 1)
        kinds = [Text(f"[{name}]", "bold") if key == self.key else Text(name, "dim") for key, name in NAMES.items()]
        lines = [Text("━" * place + "●" + "─" * (width - 1 - place), "#0087d7"), self._words(), Text(" · ").join(kinds)]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)

    def _words(self) -> Text:
        if self.problem or self.key not in self.form.values:
            return plain(f"✗ {self.problem or 'move the slider to set one'}", ERROR)
        budget = self._budget(self.form.values[self.key])
        is_share = self.model and budget.size and budget.size <= 1
        exact = f": {megabytes(self._value * self.model.weight_bytes)}" if self.model and is_share else ""
        return plain(budget.budget_words + exact, "bold")

    def _set(self, key: str, value: object) -> None:
        self.form.set(key, value)
        self.problem = ""
        self.refresh()
        self.post_message(FormChanged())

    def action_move(self, by: int) -> None:
        stops = STOPS[self.key]
        self._set(self.key, stops[min(len(stops) - 1, max(0, self._stop + by))])

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.action_move(offset.x * len(STOPS[self.key]) // max(10, self.size.width) - self._stop)

    def action_switch(self) -> None:
        key = BUDGETS[(BUDGETS.index(self.key) + 1) % len(BUDGETS)]
        self._set(key, USUAL[key])

    def action_type(self) -> None:
        about = self.form.field(self.key).description
        self.app.push_screen(Ask(NAMES[self.key], about), lambda text: self._set(self.key, text) if text else None)
