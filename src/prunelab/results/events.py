"""What each event carries. They are typed dictionaries, since `follow` hands them to users' programs as such."""

from typing import Any, Literal, NotRequired, TypedDict


class Stamped(TypedDict):
    time: NotRequired[float]  # set as it is written


class Started(Stamped):
    event: Literal["started"]
    device: str
    host: str


class PlanEvent(Stamped):
    event: Literal["plan"]
    effort: dict[str, float]


class Stage(Stamped):
    event: Literal["progress"]
    stage: str
    done: int
    total: int


class CellStarted(Stamped):
    event: Literal["cell_started"]
    key: str
    label: str


class CellDone(Stamped):
    event: Literal["cell"]
    key: str
    label: str
    reused: bool
    summary: dict[str, Any]


class CellFailed(Stamped):
    event: Literal["cell_failed"]
    key: str
    label: str
    message: str


class SearchStep(Stamped):
    event: Literal["search"]
    label: str
    step: int
    best: float
    plateau: float | None


class BlockDone(Stamped):
    event: Literal["block"]
    block: int
    error: float


class Loss(Stamped):
    event: Literal["loss"]
    step: int
    loss: float


class Tally(Stamped):
    event: Literal["tally"]
    model: str
    language: str
    items: int
    open: float
    prompted: float
    choice: float | None


class Note(Stamped):
    event: Literal["note"]
    text: str


class Status(Stamped):
    event: Literal["status"]
    status: str
    error: str | None


CellEvent = PlanEvent | CellStarted | CellDone | CellFailed
Event = Started | Stage | CellEvent | SearchStep | BlockDone | Loss | Tally | Note | Status
