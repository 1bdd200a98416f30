"""A shrink's frontier as it grows: its points, the one in hand, and a map of what each block has left."""

from collections.abc import Callable, Sequence

from rich.console import RenderableType
from rich.text import Text

from prunelab.report.jobs.shrink import gain_and_loss, steps_in
from prunelab.report.terminal import plain
from prunelab.report.text import megabytes
from prunelab.results.shrink import BlockLeft, Point, ShrinkResult, in_order
from prunelab.specs.jobs import ShrinkSpec
from prunelab_tui.watched import Watched

LEVELS = "▁▂▃▄▅▆▇█"
GONE = "·"
LABEL_WIDTH, MAP_WIDTH = 11, 48


def points_of(watched: Watched) -> list[Point]:
    cells, spec = watched.state.cells.values(), watched.spec
    if done := [cell for cell in cells if isinstance(cell, ShrinkResult)]:
        return done[0].frontier
    latest = {
        repr(cell.steps): cell for cell in cells if isinstance(cell, Point)
    }  # a finished point replaces its draft
    return in_order(latest.values(), by_bytes=isinstance(spec, ShrinkSpec) and spec.counts_bytes)


def chosen_of(watched: Watched) -> Point | None:
    done = (cell for cell in watched.state.cells.values() if isinstance(cell, ShrinkResult))
    return next((each.frontier[each.chosen - 1] for each in done), None)


def described(points: Sequence[Point], point: Point) -> list[RenderableType]:
    state = "a quick draft" if point.is_draft else "finished"
    return [
        plain(f"‹ {points.index(point) + 1} of {len(points)} › {state}: {steps_in(point)}", "bold"),
        plain(f"{megabytes(point.bytes)}, {gain_and_loss(point.speedup, point.bytes_share, point.drop)} in the search"),
        *block_map(point.blocks, MAP_WIDTH),
    ]


def block_map(blocks: Sequence[BlockLeft | None], width: int) -> list[Text]:
    """A column for each block, the first on the left. A full one has lost nothing."""
    each = min(3, max(1, width // max(1, len(blocks))))
    shares: dict[str, Callable[[BlockLeft], float | None]] = {
        "channels": lambda block: block.channels,
        "attention": lambda block: block.attention,
        "tokens": lambda block: block.tokens,
        "bits of 16": lambda block: block.bits / 16 if block.bits < 16 else None,
    }

    def column(block: BlockLeft | None, share: float | None) -> str:
        mark = GONE if block is None else " " if share is None else LEVELS[min(7, int(8 * share))]
        return (mark * max(1, each - 1)).ljust(each)

    rows = {name: [share(block) if block else None for block in blocks] for name, share in shares.items()}
    lines = [
        plain(name.ljust(LABEL_WIDTH), "dim") + Text("".join(map(column, blocks, row)), "#0087d7")
        for name, row in rows.items()
        if any(share is not None for share in row)
    ]
    return [plain(f"What each block has left, from the first to the last ({GONE} is gone):", "dim"), *lines]
