"""A run's events, and what they tell. They are append-only JSON Lines, a file for each worker of each attempt."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prunelab.results.events import Event, SearchStep, Tally
from prunelab.results.jobs import CellSummary, cell_summary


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


@dataclass
class RunState:
    status: str = "queued"
    error: str | None = None
    device: str = ""
    stage: str = ""
    done: int = 0
    total: int = 0
    planned: int = 0
    label: str = ""  # of the current cell
    cells: dict[str, CellSummary | None] = field(default_factory=dict)
    search: list[SearchStep] = field(default_factory=list)  # the steps of the latest search
    blocks: dict[int, float] = field(default_factory=dict)  # relative error of each pruned block
    losses: dict[int, float] = field(default_factory=dict)  # by step, of the latest training
    tallies: dict[tuple[str, str], Tally] = field(default_factory=dict)  # by (model, language)
    notes: list[str] = field(default_factory=list)
    _searches: dict[str, list[SearchStep]] = field(default_factory=dict)
    _now: float = 0.0
    _stage_start: tuple[float, int] = (0.0, 0)
    _plan_start: float = 0.0
    _effort: dict[str, float] = field(default_factory=dict)  # of the planned cells
    _effort_spent: float = 0.0
    _last_cell_end: float = 0.0

    def apply(self, event: Event) -> None:
        """Update the state. Unknown events are passed over, so that a later release may add some."""
        self._now = event["time"]
        match event["event"]:
            case "status":
                self.status, self.error = event["status"], event.get("error")
            case "started":
                self.device = event["device"]
            case "progress":
                if event["stage"] != self.stage or event["done"] < self.done:
                    self._stage_start = (self._now, event["done"])
                self.stage, self.done, self.total = event["stage"], event["done"], event["total"]
            case "plan":
                self._effort, self.planned = event["effort"], len(event["effort"])
                self._plan_start, self._effort_spent = self._now, 0.0
            case "cell_started":
                self.label = event["label"]
            case "cell":
                if not event["reused"]:
                    self._effort_spent += self._effort.get(event["key"], 0)
                    self._last_cell_end = self._now
                self.cells[event["key"]] = cell_summary(event["summary"])
            case "search":
                self.search = self._searches.setdefault(event["label"], [])
                self.search[event["step"] :] = [event]
            case "block":
                if event["block"] == 0:
                    self.blocks = {}
                self.blocks[event["block"]] = event["error"]
            case "loss":
                # A resumed run goes back to its checkpoint, and a new training to the start.
                while self.losses and next(reversed(self.losses)) >= event["step"]:
                    self.losses.popitem()
                self.losses[event["step"]] = event["loss"]
            case "tally":
                self.tallies[event["model"], event["language"]] = event
            case "note" if event["text"] not in self.notes:
                self.notes.append(event["text"])

    @property
    def finished_cells(self) -> int:
        return sum(key in self.cells for key in self._effort)

    @property
    def stage_seconds_left(self) -> float | None:
        since, done_then = self._stage_start
        if self.done <= done_then:
            return None
        return (self._now - since) / (self.done - done_then) * (self.total - self.done)

    @property
    def seconds_left(self) -> float | None:
        """The time left for the whole run once a cell has been timed, and until then for the current stage."""
        if not self._effort_spent or self.planned == 1:
            return self.stage_seconds_left
        left = sum(effort for key, effort in self._effort.items() if key not in self.cells)
        end = self._last_cell_end + (self._last_cell_end - self._plan_start) / self._effort_spent * left
        # A cell that overruns leaves at least its stage to wait for.
        return max(end - self._now, self.stage_seconds_left or 0)


def time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 90:
        return f"{seconds:.0f} s left"
    return f"{seconds / 60:.0f} min left" if seconds < 5400 else f"{seconds / 3600:.1f} h left"
