"""Keys take effect one after the other, also when they arrive in a burst, as they do over a slow link.

Textual sends each key to the widget that has the focus as it arrives. In `Enter a b c Enter` the dialog is not open
by then, and the letters would reach the app as commands.

Garbage is collected when no key is waiting for it. Textual makes thousands of short-lived strips a frame, and Python's
own collections of the older ones take up to 100 ms.
"""

import asyncio
import gc
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from textual import events
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.drivers import linux_driver
from textual.message import Message
from textual.message_pump import MessagePump

Typed = events.Key | events.Paste
LONE_ESCAPE = re.compile(r"\x1b(?=[^\[O\]P_\\])")  # Those characters begin or end a longer sequence.
ESCAPE_KEY = "\x1b[27u"
DRAWING_SECONDS, PATIENCE_SECONDS = 0.04, 5
CALM_ROUNDS = 2  # A worker that waits for one dialog opens the next a turn of the loop later.
YOUNG_OBJECTS = 2000  # Collecting this many takes about a millisecond.
NEVER = 2**30
QUIET_SECONDS = 3
YOUNG_COLLECTIONS = 100  # before the older objects are worth a look


class KeyQueue:
    def __init__(self, app: App[Any], deliver: Callable[[Typed], Awaitable[None]], after: Callable[[], object]) -> None:
        self.app, self.deliver, self.after = app, deliver, after
        self.last_key = time.monotonic()
        self.waiting: deque[Typed] = deque()
        self._another_came = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def put(self, event: Typed) -> None:
        self.waiting.append(event)
        self.last_key = time.monotonic()
        if self._task is None or self._task.done():
            self._another_came.clear()
            self._task = asyncio.create_task(self._drain())
            self._task.add_done_callback(self._drained)
            await self.deliver(self.waiting.popleft())
        else:
            self._another_came.set()

    async def done(self) -> None:
        """Return when every key so far has taken effect."""
        if self._task:
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        with suppress(TimeoutError):  # A key that came alone is drawn first.
            await asyncio.wait_for(self._another_came.wait(), DRAWING_SECONDS)
        await self._settle()
        while self.waiting and self.app.call_later(self.deliver, self.waiting.popleft()):
            await self._settle()

    def _drained(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.app.call_later(task.result if task.exception() else self.after)  # A fault must not pass unseen.

    async def _settle(self) -> None:
        """Wait until the latest key has bubbled up to the app, and what it set off has been handled."""
        app = self.app
        calm = 0
        deadline = time.monotonic() + PATIENCE_SECONDS
        while calm < CALM_ROUNDS and app.is_running and time.monotonic() < deadline:
            path = self._path()
            for node in path:
                await _handled(node)
            is_calm = app.is_running and path == self._path() and not any(node.message_queue_size for node in path)
            calm = calm + 1 if is_calm else 0

    def _path(self) -> list[MessagePump]:
        if not self.app.screen_stack:
            return [self.app]
        return list((self.app.focused or self.app.screen).ancestors_with_self)


async def _handled(node: MessagePump) -> None:
    """Wait until a node has handled all that is in its queue, or has closed."""
    reached: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    if node.is_running and node.call_later(lambda: reached.set_result(None)):
        closed = [] if isinstance(node, App) else [node.task]
        await asyncio.wait([reached, *closed], timeout=PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    else:
        await asyncio.sleep(0)


class EscapeFirst(XTermParser):
    """A terminal sends Esc and then a key just as it sends Alt with that key, and no key here takes Alt."""

    def feed(self, data: str) -> Iterable[Message]:
        return super().feed(LONE_ESCAPE.sub(ESCAPE_KEY, data))


def read_escape_as_a_key() -> None:
    linux_driver.XTermParser = EscapeFirst  # type: ignore[misc]  # Textual has no setting for it


def collect_only_young() -> None:
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, NEVER, NEVER)


def collect_if_quiet(last_key: float) -> None:
    if gc.get_count()[1] > YOUNG_COLLECTIONS and time.monotonic() > last_key + QUIET_SECONDS:
        gc.collect()
