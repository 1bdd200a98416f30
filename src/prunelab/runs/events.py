"""A run's events, and what they tell. They are append-only JSON Lines, a file for each worker of each attempt."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from prunelab.results.events import Event


def append_event(path: Path, event: Event) -> None:
    line = json.dumps({"event": event["event"], "time": round(time.time(), 3), **event}, allow_nan=False)
    # The file is opened each time, since closing it is what shows a line to other hosts on NFS.
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


class EventReader:
    """A reader of what is new in all of a run's event files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.offsets: dict[Path, int] = {}

    def read(self) -> list[Event]:
        events: list[Any] = []
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self.offsets.get(path, 0))
                # A line without its end is being written, or was torn.
                *lines, unfinished = file.read().split(b"\n")
                self.offsets[path] = file.tell() - len(unfinished)
            for line in lines:
                with suppress(ValueError):
                    event = json.loads(line.decode(errors="replace"))
                    if isinstance(event, dict) and "event" in event and "time" in event:
                        events.append(event)
        return sorted(events, key=lambda event: event["time"])
