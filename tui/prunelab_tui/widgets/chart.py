"""A curve under its title and legend, and a bar."""

from rich.console import Group, RenderableType

from prunelab.report.outline import Curve
from prunelab.report.plot import legend, plot
from prunelab.report.terminal import plain
from prunelab_tui.widgets.lines import Lines

EIGHTHS = " ▏▎▍▌▋▊▉█"


class Chart(Lines, can_focus=True):
    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self.curve: Curve | None = None

    def draw(self, curve: Curve | None, help: str = "") -> None:
        """It takes no room until it has a point."""
        curve = None if curve is None or curve.is_empty else curve
        self.help, self.display = help, curve is not None
        if curve != self.curve:
            self.curve = curve
            self.show(self._plot)

    def _plot(self, width: int, height: int) -> RenderableType:
        if self.curve is None:
            return ""
        title, names = plain(self.curve.title, "bold"), legend(self.curve)
        title.no_wrap, title.overflow = True, "ellipsis"
        head = [title, *(names.wrap(self.app.console, width) if names else ())]
        lines = plot(self.curve, width, height - len(head))
        return Group(*head, *lines) if lines else ""


def bar(share: float, width: int) -> str:
    whole, part = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * whole + EIGHTHS[part].strip()).ljust(width, "·")
