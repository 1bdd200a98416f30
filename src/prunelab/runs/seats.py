"""A worker's place among the ranks of a run, and the files through which they find and watch each other."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prunelab.files import Json, json_object_in, write_json
from prunelab.runs import presence
from prunelab.runs.folder import Attempt
from prunelab.runs.inbox import Inbox

ARRIVAL_SECONDS = 300  # for processes that a launcher has started together
OVER, FAILED = "over", "failed"


@dataclass(frozen=True)
class Seat:
    """One of several workers of an attempt. They become ranks if the job can use ranks, and else share its cells."""

    attempt: Attempt
    index: int  # It is `count` or more for a device that is left out.
    count: int
    queues: Sequence[str] = ()  # by index, if the workers come from inboxes
    restart: int = 0  # Slurm starts the ranks of one attempt anew each time that it requeues them.
    before_exit: Callable[[], None] = lambda: None  # It is called if the process hangs and must end itself.

    @classmethod
    def at_queue(cls, attempt: Attempt, queue: str, before_exit: Callable[[], None]) -> "Seat | None":
        """Return the seat of an inbox's worker. Only devices of the first one's kind can be ranks together."""
        queues = attempt.request["queues"]
        if len(queues) < 2:
            return None
        alike = [each for each in queues if _kind(each) == _kind(queues[0])]
        queues = alike + [each for each in queues if each not in alike]
        return cls(attempt, queues.index(queue), len(alike), queues, before_exit=before_exit)

    @property
    def folder(self) -> Path:
        return self.attempt.path / "ranks" / str(self.restart)

    @property
    def left_out(self) -> list[str]:
        return [_device(queue) for queue in self.queues[self.count :]]

    def take(self, worker: str, device: str) -> None:
        if self.restart and self.index == 0 and not self.has(FAILED):  # A rank may have seen the others being ended.
            (self.attempt.path / "failure.json").unlink(missing_ok=True)
        device = _device(worker) if self.queues else device
        self.write(f"rank-{self.index}", {"worker": worker, "device": device, "host": presence.host()})

    def write(self, name: str, value: Json) -> None:
        write_json(self.folder / f"{name}.json", value)

    def read(self, name: str) -> Json:
        return json_object_in(self.folder / f"{name}.json") if self.has(f"{name}.json") else {}

    def has(self, name: str) -> bool:
        """Look in a listing, since NFS remembers for up to a minute that a name was absent."""
        with suppress(FileNotFoundError):
            return any(path.name == name for path in self.folder.iterdir())
        return False

    def occupant(self, index: int) -> Json:
        """Return a rank's worker, device and host, or nothing if it has not come."""
        return self.read(f"rank-{index}")

    def describe(self, index: int) -> str:
        if occupant := self.occupant(index):
            return f"{index} ({occupant['device']} on {occupant['host']})"
        if self.queues:
            return f"{index} ({_device(self.queues[index])} on {self.queues[index].rpartition('@')[2]})"
        return str(index)

    @property
    def is_over(self) -> bool:
        """Whether the ranks have no reason to stay: the first has left, or the run is done, stopped or failed."""
        attempt = self.attempt
        has_ended = attempt.stop_requested or attempt.run.result_path.exists() or not attempt.path.is_dir()
        return has_ended or self.has(OVER) or self.has(FAILED)

    def fail(self, message: str, *, bad_input: bool = False) -> None:
        """Record why the ranks end, unless they were ending already. What the others meet then only follows from it."""
        if self.is_over:
            return
        try:
            (self.folder / FAILED).touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:
            pass  # The disk may be full, and the message has room of its own.
        self.attempt.record_failure(message, bad_input=bad_input)

    def fail_for(self, index: int, cause: str) -> None:
        resume = f"`prunelab resume {self.attempt.run.id}` goes on from the last checkpoint"
        self.fail(f"Rank {self.describe(index)} {cause}. {resume}, also with another --device.")

    def check_others(self) -> None:
        """Fail the run if one of its ranks has died."""
        for index in range(self.count):
            worker = self.queues[index] if self.queues else self.occupant(index).get("worker")
            path = self.attempt.worker_file(worker) if worker else None
            # The file is looked for again, since a worker that gives way removes it.
            if path and path.exists() and not presence.is_alive(path) and path.exists():
                if failure := self.attempt.failure:  # It failed before it knew that it was a rank.
                    self.fail(failure["message"], bad_input=failure["bad_input"])
                self.fail_for(index, "has died: it was killed, as for lack of memory, or crashed, or its host is down")

    def awaited(self, waited: float) -> list[int]:
        """Return the ranks that have not come in so many seconds. Fail the run if one of them never will."""
        absent = [index for index in range(self.count) if not self.occupant(index)]
        abandoned = self.attempt.abandoned_queues() if self.queues else []
        for index in absent:
            if not self.queues and waited > ARRIVAL_SECONDS:
                self.fail_for(index, f"has not come in {ARRIVAL_SECONDS} s. Every node must see the runs folder")
            elif self.queues and self.queues[index] in abandoned:
                self.fail_for(index, "will not come, since the worker of its device has died")
        return absent

    def gives_way(self) -> bool:
        """Leave the seat if an older run's ranks wait for this device. Else each could hold what the other needs."""
        if not self.queues:
            return False
        queue, run = self.queues[self.index], self.attempt.run
        for other in Inbox(run.path.parent / "inbox" / queue).posted():
            with suppress(OSError):  # The run may just have been removed.
                is_ahead = other.run.id < run.id and other.has_ranks and not other.stop_requested and not other.failure
                if is_ahead and other.live_workers() and queue in other.awaited_queues():
                    (self.folder / f"rank-{self.index}.json").unlink()
                    self.attempt.worker_file(queue).unlink()  # The attempt so awaits this queue again.
                    return True
        return False


def _device(queue: str) -> str:
    return queue.rpartition("@")[0].partition("=")[0].replace("-", ":")


def _kind(queue: str) -> str:
    return _device(queue).partition(":")[0]
