"""Each device has an inbox in the runs folder, which detached workers empty, one at a time."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from prunelab.cores import allotted_cores
from prunelab.errors import InputError
from prunelab.runs import presence
from prunelab.runs.folder import Attempt
from prunelab.runs.gpus import card_names, usable_gpu_count

WORKER_DEFAULTS = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # This is the driver's order, which the bench shows.
    "GOMP_SPINCOUNT": "3000",  # With OpenMP's long default spin, a busy neighbour slows small models tenfold.
}
# It leaves at once, so that the worker is nobody's child. A fork without exec would break MPS on macOS.
LAUNCHER = "import os, sys; os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)"


@dataclass(frozen=True)
class Inbox:
    path: Path

    @property
    def queue(self) -> str:
        return self.path.name

    def device_for(self, attempt: Attempt) -> str:
        """Return this queue's torch device, or `auto`: only torch can tell whether a card works, and why not."""
        if attempt.request.get("device") in ("auto", "all") and len(attempt.request["queues"]) == 1:
            return "auto"
        slot = self.queue.rpartition("@")[0]
        return "cpu" if slot.startswith("cpu") else slot.partition("=")[0].replace("-", ":")

    def _ticket(self, attempt: Attempt) -> Path:
        return self.path / f"{attempt.run.id}.{attempt.path.name}.ticket"

    def post(self, attempt: Attempt) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._ticket(attempt).touch()

    def withdraw(self, attempt: Attempt) -> None:
        self._ticket(attempt).unlink(missing_ok=True)

    def posted(self) -> list[Attempt]:
        """Return the attempts that have a ticket here, oldest first."""
        names = [ticket.stem.rsplit(".", 1) for ticket in sorted(self.path.glob("*.ticket"))]
        return [Attempt(self.path.parents[1] / run / "attempts" / number) for run, number in names]

    def start_worker(
        self, environment: str, linger: float, variables: dict[str, str], folder: Path | None = None
    ) -> None:
        """Start a worker that belongs to no terminal or parent, and return once it can be seen."""
        for path in (self.path / "workers").glob("[!.]*"):
            if not presence.is_alive(path):
                path.unlink(missing_ok=True)
        log_path = self.path / "worker.log"
        reading, writing = os.pipe()
        worker = [sys.executable, "-P", "-m", "prunelab.worker", str(self.path), str(linger), environment, str(writing)]
        with os.fdopen(reading, "rb") as from_worker:
            with os.fdopen(writing, "wb"), log_path.open("ab") as log:
                subprocess.run(
                    [sys.executable, "-I", "-S", "-c", LAUNCHER, *worker],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[writing],
                    start_new_session=True,
                    env=variables,
                    cwd=folder,
                    check=False,
                )
            if not from_worker.read(1):
                raise InputError(f"The worker did not start. Mend what {log_path} shows, then resume the run.")


def queues_for(devices: str) -> list[str]:
    """Return the queue of each device. `auto` and `cuda:0` are one GPU, so they must be one queue."""
    gpus, names = card_names(), devices.split(",")
    if devices in ("auto", "all"):
        usable = [f"cuda:{index}" for index in range(usable_gpu_count())]
        usable = usable or ["mps" if sys.platform == "darwin" else "cpu"]
        names = usable if devices == "all" else usable[:1]
    slots = []
    for position, name in enumerate(names):
        kind, _, number = name.partition(":")
        index = int(number or (names[:position].count(name) if kind == "cpu" else 0))
        # Shells with different CUDA_VISIBLE_DEVICES mean different GPUs by cuda:0.
        card = f"={gpus[index].replace('/', '_')}" if kind == "cuda" and index < len(gpus) else ""
        slots.append(f"{kind}-{index}{card}" if kind in ("cpu", "cuda") else kind)
    return [f"{slot}@{presence.host()}" for slot in dict.fromkeys(slots)]


def wake_workers(attempt: Attempt, linger: float = 0) -> None:
    """Put the attempt in this host's inboxes that still owe it a worker, and start the workers that are absent."""
    cpu_workers = sum(queue.startswith("cpu") for queue in attempt.request["queues"])
    variables = dict(WORKER_DEFAULTS)
    if cpu_workers > 1:
        variables["OMP_NUM_THREADS"] = str(max(1, allotted_cores() // cpu_workers))
    for queue in attempt.awaited_queues():
        if not queue.endswith(f"@{presence.host()}"):
            continue
        inbox = Inbox(attempt.run.path.parent / "inbox" / queue)
        inbox.post(attempt)
        if not attempt.workers_of(queue):
            # An import may have set a variable since the attempt was made, so its own fingerprint is used.
            environment = attempt.environment or presence.environment_fingerprint()
            inbox.start_worker(environment, linger, variables | dict(os.environ))
    (attempt.path / "placed").touch()
