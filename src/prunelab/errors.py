"""The errors that users see. Each message names the cause and the remedy."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

FETCH_FIRST = "Go online and run `prunelab fetch SPEC` first"


class InputError(ValueError):
    """Something that the user gave cannot be used. Exit code 2."""


class NotFetchedError(InputError):
    """The hub did not give something here. It might on another machine."""


class SpecError(InputError):
    """A spec is invalid; `problems` maps each key to what is wrong with it."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("\n".join(f"{key}: {text}" if key else text for key, text in problems.items()))
        self.problems = problems


class RunError(RuntimeError):
    """The work failed for a known reason. Exit code 1."""


def without_tokens(text: str) -> str:
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+", "[token]", text)


def shortened(text: str, limit: int = 300) -> str:
    """Return the text on one line, cut between words if it is too long."""
    line = " ".join(text.split())
    if len(line) <= limit:
        return line
    return (line[:limit].rpartition(" ")[0] or line[: limit - 1]) + "…"


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Return a message for a mistyped name that offers the nearest real one."""
    by_folded = {choice.casefold(): choice for choice in known}
    if nearest := get_close_matches(name.casefold(), by_folded, n=1):
        return f"unknown {what} {name!r}. Did you mean {by_folded[nearest[0]]!r}?"
    return f"unknown {what} {name!r}. Choose from: {', '.join(by_folded.values()) or 'none'}."
