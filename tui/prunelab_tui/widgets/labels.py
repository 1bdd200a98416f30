"""Changing a label's text without laying the whole screen out again, which would keep keys waiting."""

from rich.text import Text
from textual.widgets import Static


def update(label: Static, text: Text) -> None:
    if text != label.content:
        is_one_line = label.size.height == 1 and 0 < text.cell_len <= label.size.width and "\n" not in text.plain
        label.update(text, layout=not is_one_line)
