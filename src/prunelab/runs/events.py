"""A run's events: append-only JSON Lines, a file for each worker of each attempt."""

import json
import time
from pathlib import Path
from typing import Any

from prunelab.results.events import Event


class EventWriter:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path = path

    def write(self, event: Event) -> None:
        # Opened each time: closing is what makes a line visible to other hosts on NFS.
        with self.path.open("a", encoding="utf-8") as file:
            file.write(
                json.dumps({"event": event["event"], "time": round(time.time(), 3), **event}, allow_nan=False) + "\n"
            )


class EventReader:
    """Reads what is new in all of a run's event files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.offsets: dict[Path, int] = {}

    def read(self) -> list[Event]:
        events = []
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self.offsets.get(path, 0))
                data = file.read()
            whole = data[: data.rfind(b"\n") + 1]  # a line without its end is being written, or was torn
            self.offsets[path] = self.offsets.get(path, 0) + len(whole)
            events += _parse(whole)
        return sorted(events, key=lambda event: event["time"])


def _parse(data: bytes) -> list[Event]:
    events: list[Any] = []
    for line in data.decode(errors="replace").split("\n")[:-1]:
        try:
            event = json.loads(line)
        except ValueError:
            continue
        if isinstance(event, dict) and "event" in event and "time" in event:
            events.append(event)
    return events
