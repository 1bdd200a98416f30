"""Panel 3: the slider for the sparsity, with pins for a sweep, or for a shrink's budget."""

from contextlib import suppress

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.widget import Widget

from prunelab.errors import InputError
from prunelab.report.terminal import ACCENT, error_text, plain
from prunelab.report.text import kappa_name, megabytes, parameter_count
from prunelab.specs.budgets import BUDGETS, BudgetSettings
from prunelab.specs.choices import KAPPA_THRESHOLDS, predicted_kappa
from prunelab.specs.values import parse_grid
from prunelab_tui.dialogs import Ask
from prunelab_tui.form import Form
from prunelab_tui.widgets.fields import FormChanged

VALUE_WIDTH = 6
SHARES = [percent / 100 for percent in range(1, 100)]
BUDGET_STOPS = {
    "size": SHARES,
    "flops": SHARES,
    "speedup": [tenths / 10 for tenths in range(11, 81)],
    "max_drop": [thousandths / 1000 for thousandths in range(1, 101)],
}
USUAL_BUDGETS = {"size": 0.5, "flops": 0.5, "speedup": 2.0, "max_drop": 0.01}
BUDGET_NAMES = {"size": "size", "flops": "FLOPs", "speedup": "speed", "max_drop": "quality"}


class Slider(Widget, can_focus=True):
    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form = form
        self.problems: dict[str, str] = {}

    def show(self, problems: dict[str, str]) -> None:
        self.problems = problems
        self.refresh()

    def changed(self) -> None:
        self.show({})
        self.post_message(FormChanged())


class SparsitySlider(Slider):
    BORDER_TITLE = "3 Share to remove"
    BINDINGS = [
        Binding("left", "move(-0.01)", "Less by 0.01", show=False),
        Binding("right", "move(0.01)", "More by 0.01", show=False),
        Binding("down,shift+left,pagedown", "move(-0.1)", "Less by 0.1", show=False),
        Binding("up,shift+right,pageup", "move(0.1)", "More by 0.1", show=False),
        Binding("enter,0,full_stop", "type", "Type", tooltip="Type values", key_display="enter"),
        Binding("space", "pin", "Pin"),
        Binding("x", "unpin", "Clear the pins", show=False),
        Binding("a", "auto", "Let a study find the range", show=False),
    ]

    @property
    def help(self) -> str:
        zones = " At each ┿ the paper says that more complex features are needed." if self.form.kind == "study" else ""
        return f"Arrows move the share that is removed. Space pins it (◆), and r runs every pin.{zones}"

    def render(self) -> Text:
        form = self.form
        if form.fixed_sparsity:
            return plain(f"\n{form.fixed_sparsity}", "dim")
        width = max(10, self.size.width - VALUE_WIDTH)

        def column(sparsity: float) -> int:
            return min(width - 1, int(sparsity * width))

        track = ["━" if cell < column(form.cursor) else "─" for cell in range(width)]
        zones = KAPPA_THRESHOLDS if form.kind == "study" else ()
        is_auto = form.auto and form.kind == "study"
        for marks, symbol in ((zones, "┿"), (() if is_auto else form.sparsities, "◆"), ([form.cursor], "●")):
            for sparsity in marks:
                track[column(sparsity)] = symbol
        sweep = "auto: where the plateau falls" if is_auto else ", ".join(f"{pin:g}" for pin in form.sparsities)
        zone = f" · the paper needs {kappa_name(predicted_kappa(form.cursor))} features" if zones else ""
        lines = [
            Text("".join(track), ACCENT) + Text(f" {form.cursor:.3g}".ljust(VALUE_WIDTH), "bold"),
            error_text(self.problems["sparsity"]) if "sparsity" in self.problems else plain(f"runs {sweep}{zone}"),
            plain(self._what_is_left(), "dim"),
        ]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)

    def _what_is_left(self) -> str:
        size, sparsity = self.form.model_size, self.form.cursor
        if size is None:
            return ""
        structure = self.form.values.get("structure") or ("channels" if size.takes_data else "weights")
        if structure not in ("channels", "weights"):
            return f"keeps {1 - sparsity:.0%} of the {structure}"
        if structure == "weights":
            left = parameter_count(size.parameters - sparsity * size.block_weights)
            return f"{left} non-zero weights · no smaller, no faster"
        if not size.channels:
            return f"keeps {1 - sparsity:.0%} of the inner channels"
        gone = sparsity * size.mlp_weights
        kept = f"{max(1, round((1 - sparsity) * size.channels))} of {size.channels} channels"
        flops = 1 - gone / size.block_weights
        return f"{kept} · {parameter_count(size.parameters - gone)} parameters · ≈{flops:.0%} FLOPs"

    def changed(self, *, auto: bool = False) -> None:
        self.form.auto = auto
        super().changed()

    def action_move(self, by: float) -> None:
        self.form.cursor = min(0.99, max(0.0, round(self.form.cursor + by, 2)))
        self.changed()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.action_move(offset.x / max(10, self.size.width - VALUE_WIDTH) - self.form.cursor)

    def action_pin(self) -> None:
        self.form.pins ^= {self.form.cursor}
        self.changed()

    def action_unpin(self) -> None:
        self.form.pins = set()
        self.changed()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.form.fixed_sparsity and (action != "auto" or self.form.kind == "study")

    def action_auto(self) -> None:
        self.changed(auto=not self.form.auto)

    def action_type(self) -> None:
        def take(text: str | None) -> None:
            if text is not None:
                grid = parse_grid(text)
                if isinstance(grid, list):
                    self.form.cursor = grid[-1]
                    self.form.pins = set(grid[:-1])
                self.changed(auto=grid == "auto")

        def check(text: str) -> None:
            if parse_grid(text) == "auto" and self.form.kind != "study":
                raise InputError("Only a study finds its own range. Give a share, such as 0.5.")

        about = "One value such as 0.7 or 70%; for a sweep, several with commas; for a study, auto."
        self.app.push_screen(Ask("share to remove", about, check=check), take)


class BudgetSlider(Slider):
    BORDER_TITLE = "3 Budget"
    BINDINGS = [
        Binding("left", "move(-1)", "Less", show=False),
        Binding("right", "move(1)", "More", show=False),
        Binding("down,shift+left,pagedown", "move(-10)", "Much less", show=False),
        Binding("up,shift+right,pageup", "move(10)", "Much more", show=False),
        Binding("enter", "type", "Type", tooltip="Type a value"),
        Binding("space", "switch", "Other budget", tooltip="Size, FLOPs, speed or quality"),
    ]

    @property
    def help(self) -> str:
        return f"{self.form.field(self.key).description} Arrows change it, and r runs."

    @property
    def key(self) -> str:
        return next((key for key in BUDGETS if key in self.form.values), "size")

    @property
    def _budget(self) -> BudgetSettings | None:
        if self.key in self.form.values and self.key not in self.problems:
            with suppress(ValueError):  # A typed value is drawn once before the form's problems are known.
                return BudgetSettings.model_validate({self.key: self.form.values[self.key]})
        return None

    @property
    def _stop(self) -> int:
        """The index of the stop that is nearest to the budget."""
        stops, model = BUDGET_STOPS[self.key], self.form.model_size
        value = getattr(self._budget, self.key, USUAL_BUDGETS[self.key])
        if self.key == "size" and value > 1:  # It is in bytes, and the stops are shares.
            value = value / model.weight_bytes if model else USUAL_BUDGETS["size"]
        return min(range(len(stops)), key=lambda index: abs(stops[index] - value))

    def render(self) -> Text:
        if self.form.values.get("steps"):
            return plain("\nset by steps", "dim")
        width = max(10, self.size.width)
        column = self._stop * (width - 1) // (len(BUDGET_STOPS[self.key]) - 1)
        track = Text(("━" * column + "●").ljust(width, "─"), ACCENT)
        chosen = BUDGET_NAMES[self.key]
        kinds = [Text(f"[{name}]", "bold") if name == chosen else Text(name, "dim") for name in BUDGET_NAMES.values()]
        return Text("\n", no_wrap=True, overflow="ellipsis").join([track, self._words(), Text(" · ").join(kinds)])

    def _words(self) -> Text:
        budget, model = self._budget, self.form.model_size
        if budget is None:
            return error_text(self.problems.get(self.key, "move the slider to set one"))
        if model and budget.size and budget.size <= 1:
            return plain(f"{budget.budget_words}: {megabytes(budget.size * model.weight_bytes)}", "bold")
        return plain(budget.budget_words, "bold")

    def _set(self, key: str, value: object) -> None:
        if value:
            self.form.set(key, value)
            self.changed()

    def action_move(self, by: int) -> None:
        stops = BUDGET_STOPS[self.key]
        self._set(self.key, stops[min(len(stops) - 1, max(0, self._stop + by))])

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.action_move(offset.x * len(BUDGET_STOPS[self.key]) // max(10, self.size.width) - self._stop)

    def action_switch(self) -> None:
        key = BUDGETS[(BUDGETS.index(self.key) + 1) % len(BUDGETS)]
        self._set(key, USUAL_BUDGETS[key])

    def action_type(self) -> None:
        dialog = Ask(BUDGET_NAMES[self.key], self.form.field(self.key).description)
        self.app.push_screen(dialog, lambda text: self._set(self.key, text))
