"""Keys take effect one after the other, also when they arrive in a burst, as they do over a slow link.

Textual sends each key to the widget that has the focus as it arrives. In `Enter a b c Enter` the dialog is not open
by then, and the letters would reach the app as commands.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from textual import events
from textual.app import App
from textual.message_pump import MessagePump

Typed = events.Key | events.Paste
PATIENCE_SECONDS = 5
CALM_ROUNDS = 2  # a worker that waits for one dialog opens the next a turn of the loop later


class KeyQueue:
    def __init__(self, app: App[Any], deliver: Callable[[Typed], Awaitable[None]], after: Callable[[], object]) -> None:
        self.app, self.deliver, self.after = app, deliver, after
        self._waiting: deque[Typed] = deque()
        self._task: asyncio.Task[None] | None = None

    async def put(self, event: Typed) -> None:
        self._waiting.extend(_as_typed(event))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
            await self.deliver(self._waiting.popleft())

    async def done(self) -> None:
        """Returns when every key so far has taken effect."""
        if self._task:
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        await self._settle()
        while self._waiting and self.app.call_later(self.deliver, self._waiting.popleft()):
            await self._settle()
        self.app.call_later(self.after)

    async def _settle(self) -> None:
        """Wait until the latest key has bubbled up to the app, and what it set off has been handled."""
        app, calm, deadline = self.app, 0, time.monotonic() + PATIENCE_SECONDS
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
    """Wait for all that is in its queue, or until it closes."""
    reached: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    if node.is_running and node.call_later(reached.set_result, None):
        await asyncio.wait([reached, node.task], timeout=PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    else:
        await asyncio.sleep(0)


def _as_typed(event: Typed) -> list[Typed]:
    """A terminal sends Esc and then a letter just as it sends Alt with that letter, and no key here takes Alt."""
    if isinstance(event, events.Key) and event.key.startswith("alt+") and len(letter := event.key[4:]) == 1:
        return [events.Key("escape", "\x1b"), events.Key(letter, letter)]
    return [event]
