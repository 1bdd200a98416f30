"""What each event carries. They are typed dictionaries, since `follow` hands them to users' programs as such."""

from typing import Any, Literal, NotRequired, TypedDict


class TimedEvent(TypedDict):
    time: NotRequired[float]  # set as it is written


class StartedEvent(TimedEvent):
    event: Literal["started"]
    device: str
    host: str


class PlanEvent(TimedEvent):
    event: Literal["plan"]
    effort: dict[str, float]


class ProgressEvent(TimedEvent):
    event: Literal["progress"]
    stage: str
    done: int
    total: int


class CellStarted(TimedEvent):
    event: Literal["cell_started"]
    key: str
    label: str


class CellDone(TimedEvent):
    event: Literal["cell"]
    key: str
    label: str
    reused: bool
    summary: dict[str, Any]


class CellFailed(TimedEvent):
    event: Literal["cell_failed"]
    key: str
    label: str
    message: str


class SearchStep(TimedEvent):
    event: Literal["search"]
    label: str
    step: int
    best: float
    plateau: float | None


class BlockDone(TimedEvent):
    event: Literal["block"]
    block: int
    error: float


class LossEvent(TimedEvent):
    event: Literal["loss"]
    step: int
    loss: float


class Tally(TimedEvent):
    event: Literal["tally"]
    model: str
    language: str
    items: int
    open: float
    prompted: float
    choice: float | None


class NoteEvent(TimedEvent):
    event: Literal["note"]
    text: str


class StatusEvent(TimedEvent):
    event: Literal["status"]
    status: str
    error: str | None


CellEvent = PlanEvent | CellStarted | CellDone | CellFailed
Event = StartedEvent | ProgressEvent | CellEvent | SearchStep | BlockDone | LossEvent | Tally | NoteEvent | StatusEvent
