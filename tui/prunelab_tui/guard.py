"""Bad input and file trouble become a notice on the screen, not a crash."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from textual.app import App
from textual.css.query import NoMatches
from textual.widget import Widget

from prunelab.errors import InputError
from prunelab.report.text import printable

ERROR = "bold #d75f5f"


def tell(node: App[Any] | Widget, text: object, *, is_error: bool = False) -> None:
    node.notify(printable(text), markup=False, severity="error" if is_error else "information", timeout=8)


def guarded(action: Callable[..., Awaitable[None]]) -> Callable[..., Any]:
    @wraps(action)
    async def guarding(node: App[Any] | Widget, *args: Any) -> None:
        try:
            await action(node, *args)
        except (InputError, OSError) as error:
            tell(node, error, is_error=True)
        except NoMatches:
            if node.app.is_running:  # while the app quits, a timer may find its widgets gone
                raise

    return guarding
