"""Record the bench as an animated SVG: real keys on the real app, with the waiting cut short.

python benchmarks/app/record_bench.py --out docs/bench.svg
"""

import argparse
import asyncio
import os
import tempfile
from html import escape
from pathlib import Path

from rich.segment import Segment

from prunelab_tui.app import Bench

COLUMNS, ROWS, CELL_WIDTH, CELL_HEIGHT = 100, 28, 8.4, 17
BACKGROUND, FOREGROUND = "#121212", "#e0e0e0"
FONT = "'DejaVu Sans Mono',Menlo,Consolas,monospace"


def screen_of(app):
    return [list(Segment.simplify(strip)) for strip in app.screen._compositor.render_strips()]


async def frames_of(runs):
    """Each with the seconds that it stays."""
    frames = []
    async with Bench(runs, linger=0).run_test(size=(COLUMNS, ROWS)) as pilot:
        app = pilot.app

        async def show(seconds, *keys):
            await pilot.press(*keys)
            await app.keys.done()
            await asyncio.sleep(0.5)
            frames.append((screen_of(app), seconds))

        await show(2.5)
        await show(1.5, "enter", *"digi")
        await show(1.2, "enter", *"digi")
        await show(1.2, "enter")
        await show(0.8, "space")
        await show(1.5, "down", "down", "down")
        await show(0.8, "r")
        watched, shown = app.watching.in_view, 0
        while watched.state.status in ("queued", "running"):
            await asyncio.sleep(0.3)
            if len(watched.candidates) > shown:
                shown = len(watched.candidates)
                await show(0.8)
        assert watched.state.status == "done", watched.state.error
        assert not watched.outline.warnings, watched.outline.warnings
        await show(4)
        await show(3, "i", *"j" * sum(item.outcome == "class" for item in await items_of(app)))
        await show(2.5, "n")
    return frames


async def items_of(app):
    await app.action_tab("items")
    return app.query_one("ItemsTab").items


def drawn(lines):
    parts = []
    for row, segments in enumerate(lines):
        column = 0
        for segment in segments:
            style, x, width = segment.style, column * CELL_WIDTH, segment.cell_length * CELL_WIDTH
            column += segment.cell_length
            ink, paper = (
                colour.get_truecolor().hex if colour and not colour.is_default else usual
                for colour, usual in ((style and style.color, FOREGROUND), (style and style.bgcolor, BACKGROUND))
            )
            if style and style.reverse:
                ink, paper = paper, ink
            if paper != BACKGROUND:
                place = f'x="{x:g}" y="{row * CELL_HEIGHT}" width="{width:g}" height="{CELL_HEIGHT}"'
                parts.append(f'<rect {place} fill="{paper}"/>')
            if segment.text.strip():
                weight = ' font-weight="bold"' * bool(style and style.bold)
                place = f'x="{x:g}" y="{row * CELL_HEIGHT + 13}" textLength="{width:g}"'
                parts.append(f'<text {place} fill="{ink}"{weight}>{escape(segment.text)}</text>')
    return "".join(parts)


def animation(frames):
    total, start, rules, groups = sum(seconds for _, seconds in frames), 0, [], []
    for number, (lines, seconds) in enumerate(frames):
        shown, hidden = 100 * start / total, 100 * (start + seconds) / total
        rules.append(
            f"@keyframes f{number}{{0%{{opacity:0}}{shown:.2f}%{{opacity:1}}{hidden:.2f}%,100%{{opacity:0}}}}"
            f"#f{number}{{animation:f{number} {total:g}s step-end infinite}}"
        )
        groups.append(f'<g id="f{number}" opacity="{int(number == 0)}">{drawn(lines)}</g>')
        start += seconds
    size = f"{COLUMNS * CELL_WIDTH:g} {ROWS * CELL_HEIGHT}"
    style = f"text{{font-family:{FONT};font-size:14px;white-space:pre}}rect{{shape-rendering:crispEdges}}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" width="{COLUMNS * CELL_WIDTH:g}">'
    background = f'<rect width="100%" height="100%" fill="{BACKGROUND}"/>'
    return "\n".join([head, f"<style>{style}{''.join(rules)}</style>", background, *groups, "</svg>\n"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("docs/bench.svg"))
out = parser.parse_args().out.absolute()
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    os.chdir(folder)  # so that the pickers list no files of this machine
    os.environ["HF_HUB_CACHE"] = folder
    out.write_text(animation(asyncio.run(frames_of(Path(folder).resolve() / ".runs"))), encoding="utf-8")
