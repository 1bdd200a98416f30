"""Keys in, and the screen's text out."""

import asyncio
import re
import time
from contextlib import asynccontextmanager
from pathlib import Path

import prunelab
from prunelab.specs.load import to_toml
from prunelab_tui.app import Bench
from prunelab_tui.keys import EscapeFirst

SIZES = [(80, 24), (200, 50)]


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.app.keys.done()

    async def send(self, text):
        """All at once, as a slow link delivers it."""
        for event in EscapeFirst().feed(text):
            self.app.post_message(event)
        await self.pilot.pause()
        await self.app.keys.done()

    async def sees(self, text, patience=120):
        deadline = time.monotonic() + patience
        # Text folds inside its panel: a sentence between words, and a path at a place that depends on its length.
        while not any(text in re.sub(r" *[│┃]?\n[│┃]? *", gap, self.screen) for gap in ("", " ")):
            assert time.monotonic() < deadline, f"{text!r} is not on the screen:\n{self.screen}"
            await asyncio.sleep(0.05)

    async def answer(self, key, text):
        """Open a dialog, replace its text, and take it."""
        await self.press(key)
        await self.sees("esc cancels", 10)
        self.app.screen.query_one("Input").value = text
        await self.press("enter")

    async def load(self, spec):
        Path("mine.toml").write_text(to_toml(prunelab.load_spec(spec)))
        await self.answer("p", "mine.toml")


@asynccontextmanager
async def using(runs, size=(80, 24), **options):
    async with Bench(runs).run_test(size=size, **options) as pilot:
        await pilot.pause()
        yield User(pilot)
