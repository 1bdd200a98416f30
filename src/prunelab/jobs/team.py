"""The ranks of one job: forming their process group, handing out the first one's requests, and ending together.

The first rank runs the job as a lone worker does. The others wait for its requests on a file and not in a collective,
in which NCCL would keep a core and a card busy.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import count

import torch
from torch import distributed

from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.models.source import locate
from prunelab.progress import Progress
from prunelab.ranks import ALONE, ExchangeFailed, Ranks
from prunelab.runs import presence
from prunelab.runs.folder import Stopped
from prunelab.runs.seats import OVER, Seat
from prunelab.specs.choices import DIGITS_MODEL
from prunelab.specs.jobs import PruneSpec, ShrinkSpec, Spec

POLL_SECONDS = 0.05
WATCH_SECONDS = 0.5
GRACE_SECONDS = 15.0  # for a rank to leave by itself, once the run is over
TIMEOUT = timedelta(days=7)  # A rank may compute for hours between two collectives. The watchdog finds a dead one.
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def takes_ranks(spec: Spec, pinned: Mapping[str, str]) -> bool:
    """Return whether several workers would be ranks of this job: a prune or shrink of a causal language model."""
    if not isinstance(spec, PruneSpec | ShrinkSpec) or spec.model == DIGITS_MODEL:
        return False
    from prunelab.tasks.table import task_class  # A study need not wait for the language half's imports.

    # The job itself says what is wrong with a model, and needs none if only its export is left to publish.
    with suppress(Exception):
        revision = pinned.get("model", spec.revision)
        source = locate(spec.model, revision=revision, trust_remote_code=spec.trust_remote_code, weights=False)
        return task_class(spec, source).rules.name == "language"
    return False


class Team:
    """One rank's view of them all. Close it only after recording a failure, since closing breaks their collectives."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.ranks = ALONE
        self.is_over = False  # The watchdog sets it, so that asking costs nothing.
        self._requests = 0
        self._is_changing_group = False
        self._has_given_way = False
        self._closed = threading.Event()
        self._cleanup = ExitStack()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_first(self) -> bool:
        return self.seat.index == 0

    @contextmanager
    def gathered(self, device: torch.device, progress: Progress) -> Iterator[None]:
        """Wait for all the ranks and form their group. In the block, a broken exchange gives way to its cause."""
        seat = self.seat
        if seat.left_out:
            progress.note(f"Only devices of one kind can work on one model, so {', '.join(seat.left_out)} is not used.")
        try:
            if seat.count > 1:
                self._await_others(progress)
                self._form_group(device)
            yield
        except ExchangeFailed as error:
            self._await_cause()
            raise RunError(f"It lost touch with the other ranks ({error}).") from error

    def call(self, request: Json) -> Ranks:
        if self.ranks.count > 1:
            self._requests += 1
            self.seat.write(f"request-{self._requests}", request)
        return self.ranks

    def requests(self, notes: list[str]) -> Iterator[Json]:
        """Yield the first rank's requests until the run is over. After each, tell it so and pass on these notes."""
        for number in count(1):
            while not (request := self.seat.read(f"request-{number}")):
                if self.seat.is_over:
                    return
                time.sleep(POLL_SECONDS)
            yield request
            self.seat.write(f"served-{self.seat.index}", {"requests": number, "notes": notes})

    def notes_of_others(self) -> list[str]:
        return [note for served in self._served() for note in served.get("notes", [])]

    def close(self) -> None:
        if self.is_first and not self._has_given_way:
            with suppress(OSError):
                (self.seat.folder / OVER).touch()
            for path in self.seat.folder.glob("request-*"):
                path.unlink()
        if self._is_changing_group:  # torch counts a group that was half formed, so no later one would find its peers.
            self._exit()
        self._is_changing_group = True
        try:
            self._cleanup.close()
        finally:
            self._closed.set()

    def _served(self) -> list[Json]:
        return [self.seat.read(f"served-{index}") for index in range(1, self.seat.count)]

    def _await_others(self, progress: Progress) -> None:
        seat, since, shown = self.seat, time.monotonic(), None
        while (absent := seat.awaited(time.monotonic() - since)) and not seat.is_over:
            if seat.gives_way():
                self._has_given_way = True
                raise Stopped
            if absent[0] != shown:  # The wait may take days, and each stage is a line in the events.
                shown = absent[0]
                progress.stage(f"Waiting for rank {seat.describe(shown)}")
            time.sleep(WATCH_SECONDS)
        if seat.is_over:
            raise Stopped

    @property
    def _is_on_one_host(self) -> bool:
        return len({self.seat.occupant(index).get("host") for index in range(self.seat.count)}) == 1

    def _form_group(self, device: torch.device) -> None:
        seat, is_card = self.seat, device.type == "cuda"
        for name in INTERFACE_VARIABLES:
            if self._is_on_one_host and name not in os.environ:
                os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
                self._cleanup.callback(os.environ.pop, name, None)
        store = distributed.FileStore(str(seat.folder / "store"))  # A TCPStore would listen on every interface.
        store.set_timeout(TIMEOUT)
        self._is_changing_group = True
        try:
            distributed.init_process_group(
                "nccl" if is_card else "gloo",
                store=store,
                rank=seat.index,
                world_size=seat.count,
                timeout=TIMEOUT,
                device_id=device if is_card else None,
            )
        except RuntimeError as error:
            raise ExchangeFailed(error) from error
        self._is_changing_group = False
        self._cleanup.callback(distributed.destroy_process_group)
        self.ranks = Ranks(seat.index, seat.count, device)

    def _await_cause(self) -> None:
        """Raise `Stopped` once it is known why a rank has gone. On another host, only its silence may tell."""
        patience = 2 * presence.HEARTBEAT_SECONDS + (0 if self._is_on_one_host else presence.SILENCE_SECONDS)
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            self.seat.check_others()
            if self.seat.is_over:
                raise Stopped
            time.sleep(POLL_SECONDS)

    def _watch(self) -> None:
        """Fail the run when a rank dies, and end this process if it then hangs, as one in NCCL may do for good."""
        over_since = None
        while not self._closed.wait(WATCH_SECONDS):
            with suppress(OSError):  # A shared file system may fail for a moment.
                self.seat.check_others()
                self.is_over = self.seat.is_over
                over_since = (over_since or time.monotonic()) if self.is_over and self._may_hang() else None
            if over_since and time.monotonic() - over_since > GRACE_SECONDS:
                self._exit()

    def _may_hang(self) -> bool:
        """The first rank needs no other between its requests, and so is left to end its export or its timing."""
        is_exchanging = any(served.get("requests", 0) < self._requests for served in self._served())
        return not self.is_first or self._is_changing_group or is_exchanging

    def _exit(self) -> None:
        try:
            print(f"Rank {self.seat.index} cannot leave its process group, so its process ends.", flush=True)
            self.seat.before_exit()
            os.truncate(self.seat.attempt.worker_file(self.seat.occupant(self.seat.index)["worker"]), 0)
        finally:
            os._exit(1)
