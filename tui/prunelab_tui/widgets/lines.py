"""Text and charts that repaint only the lines that changed, so that no key waits for a whole panel."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from rich.console import Group, RenderableType
from rich.style import Style
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from prunelab.report.outline import Curve
from prunelab.report.terminal import legend, plain, plot

Content = RenderableType | Callable[[int, int], RenderableType]  # A function takes the width and height.


class Lines(Widget):
    ALLOW_SELECT = False
    _shown: Content | None = None
    _source: object = None
    _strips: Sequence[Strip] = ()
    _drawn_for = Size(0, 0)
    _style = Style()

    def show(self, content: Content | None) -> None:
        before = self._strips
        self._shown = content
        self._draw(self.size)
        if (self._grows and len(before) != len(self._strips)) or not self.size.width:
            self.refresh(layout=self._grows)
        elif rows := [y for y, (old, new) in enumerate(zip_longest(before, self._strips)) if old != new]:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in rows))

    def show_if_new(self, source: object, content: Content) -> None:
        """Show the content, unless what is shown was made from an equal `source`."""
        if source != self._source:
            self._source = source
            self.show(content)

    @property
    def _grows(self) -> bool:
        return self.styles.height is None or self.styles.height.is_auto

    def _draw(self, size: Size) -> None:
        self._drawn_for = size
        self._strips = []
        if self._shown is not None and size.width:
            content = self._shown(*size) if callable(self._shown) else self._shown
            options = self.app.console_options.update(width=size.width, height=None, highlight=False)
            self._strips = list(map(Strip, self.app.console.render_lines(content, options)))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        if width != self._drawn_for.width:
            self._draw(Size(width, container.height))
        return len(self._strips)

    def render_lines(self, crop: Region) -> list[Strip]:
        size, self._style = self.size, self.rich_style  # Both are slow to look up for every line.
        if size.width != self._drawn_for.width or (not self._grows and size != self._drawn_for):
            self._draw(size)
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        if y < len(self._strips):
            return self._strips[y].apply_style(self._style)
        return Strip.blank(self._drawn_for.width, self._style)


class Chart(Lines, can_focus=True):
    """A curve under its title and legend. It takes no room while it has nothing to plot."""

    def draw(self, curve: Curve | None, help: str = "") -> None:
        self.help = help
        self.display = curve is not None and any(curve.series.values())
        if curve:
            self.show_if_new(curve, partial(self._plot, curve))

    def _plot(self, curve: Curve, width: int, height: int) -> RenderableType:
        title, names = plain(curve.title, "bold"), legend(curve)
        title.no_wrap, title.overflow = True, "ellipsis"
        head = [title, *(names.wrap(self.app.console, width) if names else ())]
        lines = plot(curve, width, height - len(head))
        return Group(*head, *lines) if lines else ""
