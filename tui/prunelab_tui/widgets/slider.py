"""Panel 3: the sparsity slider, with pins for a sweep and what is left at the cursor."""

from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.widget import Widget

from prunelab.errors import InputError
from prunelab.report.terminal import plain
from prunelab.report.text import parameter_count, shape_name
from prunelab.specs.catalogue import KAPPA_THRESHOLDS, predicted_kappa
from prunelab.specs.values import parse_grid
from prunelab_tui.dialogs import Ask
from prunelab_tui.form import Form
from prunelab_tui.guard import ERROR
from prunelab_tui.library import Size
from prunelab_tui.widgets.fields import FormChanged

VALUE_WIDTH = 6


class SparsitySlider(Widget, can_focus=True):
    BORDER_TITLE = "3 Share to remove"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-0.01)", "Less by 0.01", show=False),
        Binding("right", "move(0.01)", "More by 0.01", show=False),
        Binding("down,shift+left,pagedown", "move(-0.1)", "Less by 0.1", show=False),
        Binding("up,shift+right,pageup", "move(0.1)", "More by 0.1", show=False),
        Binding("enter,0,full_stop", "type", "Type", tooltip="Type values", key_display="enter"),
        Binding("space", "pin", "Pin"),
        Binding("x", "unpin", "Clear the pins", show=False),
        Binding("a", "auto", "Let a study find the range", show=False),
    ]

    def __init__(self, form: Form) -> None:
        super().__init__(classes="panel")
        self.form, self.problem = form, ""
        self.model: Size | None = None

    @property
    def help(self) -> str:
        zones = " At each ┿ the paper says that more complex features are needed." * (self.form.kind == "study")
        return f"Arrows move the share that is removed. Space pins it (◆), and r runs every pin.{zones}"

    def show(self, size: Size | None, problems: dict[str, str]) -> None:
        self.model, self.problem = size, problems.get("sparsity", "")
        self.refresh()

    def render(self) -> Text:
        form = self.form
        if form.fixed_sparsity:
            return plain(f"\n{form.fixed_sparsity}", "dim")
        width = max(10, self.size.width - VALUE_WIDTH)

        def place(sparsity: float) -> int:
            return min(width - 1, int(sparsity * width))

        track = ["━" if cell < place(form.cursor) else "─" for cell in range(width)]
        zones = KAPPA_THRESHOLDS if form.kind == "study" else ()
        is_auto = form.auto and form.kind == "study"
        for marks, symbol in ((zones, "┿"), (() if is_auto else form.sparsities, "◆"), ([form.cursor], "●")):
            for each in marks:
                track[place(each)] = symbol
        sweep = "auto: where the plateau falls" if is_auto else ", ".join(f"{each:g}" for each in form.sparsities)
        zone = f" · the paper needs {shape_name(predicted_kappa(form.cursor))} features" if zones else ""
        lines = [
            Text("".join(track), "#0087d7") + Text(f" {form.cursor:.3g}".ljust(VALUE_WIDTH), "bold"),
            plain(f"✗ {self.problem}", ERROR) if self.problem else plain(f"runs {sweep}{zone}"),
            plain(self._what_is_left(), "dim"),
        ]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)

    def _what_is_left(self) -> str:
        size, sparsity = self.model, self.form.cursor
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

    def _changed(self, *, auto: bool = False) -> None:
        self.form.auto = auto
        self.refresh()
        self.post_message(FormChanged())

    def action_move(self, by: float) -> None:
        self.form.cursor = min(0.99, max(0.0, round(self.form.cursor + by, 2)))
        self._changed()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.action_move(offset.x / max(10, self.size.width - VALUE_WIDTH) - self.form.cursor)

    def action_pin(self) -> None:
        self.form.pins ^= {self.form.cursor}
        self._changed()

    def action_unpin(self) -> None:
        self.form.pins = set()
        self._changed()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.form.fixed_sparsity and (action != "auto" or self.form.kind == "study")

    def action_auto(self) -> None:
        self._changed(auto=not self.form.auto)

    def action_type(self) -> None:
        def take(text: str | None) -> None:
            if text is not None:
                grid = parse_grid(text)
                if isinstance(grid, list):
                    self.form.cursor, self.form.pins = grid[-1], set(grid[:-1])
                self._changed(auto=grid == "auto")

        def check(text: str) -> None:
            if parse_grid(text) == "auto" and self.form.kind != "study":
                raise InputError("Only a study finds its own range. Give a share, such as 0.5.")

        about = "One value such as 0.7 or 70%; for a sweep, several with commas; for a study, auto."
        self.app.push_screen(Ask("share to remove", about, check=check), take)
