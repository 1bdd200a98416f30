"""Processes that torchrun or srun has started together, and how the others learn of the run that the first makes."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import digest, json_object_in, write_json
from prunelab.runs import presence
from prunelab.runs.folder import Attempt
from prunelab.runs.gpus import usable_gpu_count
from prunelab.runs.seats import ARRIVAL_SECONDS

POLL_SECONDS = 0.05
TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
SHARED_FOLDER = "Every node must run the same command, and see the same runs folder."


@dataclass(frozen=True)
class Launch:
    """This process's place among them."""

    launcher: str
    key: str  # All the processes of one launch have the same.
    index: int
    count: int
    local_index: int  # on its node
    is_restart: bool

    @property
    def workers(self) -> list[str]:
        return [f"{self.launcher}-{index}" for index in range(self.count)]

    def device(self, devices: str) -> str:
        """Return this process's device, among those that the spec names for each node."""
        names = devices.split(",")
        if names[0].startswith("cpu") and len(names) == 1:
            return "cpu"
        if devices in ("auto", "all", "cuda"):
            cards = usable_gpu_count()
            if not cards and devices != "cuda":
                return "cpu"
            # Slurm may show each task only its own card.
            return "cuda:0" if cards == 1 and self.launcher == "srun" else f"cuda:{self.local_index}"
        if int(os.environ.get("LOCAL_WORLD_SIZE", self.local_index + 1)) > len(names):
            raise InputError(f"--device {devices} names too few devices for {self.launcher}'s processes. Drop it.")
        return names[self.local_index]

    def _notice(self, root: Path) -> Path:
        return root / "launches" / f"{self.key}.json"

    def invite(self, attempt: Attempt) -> None:
        """Tell the other processes of this attempt, and wait until they have come or it is stopped."""
        notice, deadline = self._notice(attempt.run.path.parent), time.monotonic() + ARRIVAL_SECONDS
        write_json(notice, {"run": attempt.run.id, "attempt": attempt.path.name})
        try:
            while (absent := attempt.awaited_queues()) and not attempt.stop_requested:
                if time.monotonic() > deadline:
                    raise InputError(f"{', '.join(absent)} did not come in {ARRIVAL_SECONDS} s. {SHARED_FOLDER}")
                time.sleep(POLL_SECONDS)
        finally:
            notice.unlink(missing_ok=True)

    def invitation(self, root: Path) -> Attempt:
        """Wait for the first process's attempt. A killed launch may have left a notice under the same key."""
        deadline = time.monotonic() + ARRIVAL_SECONDS
        while time.monotonic() < deadline:
            if notice := json_object_in(self._notice(root)):
                attempt = Attempt(root / notice["run"] / "attempts" / notice["attempt"])
                first, own = (attempt.worker_file(self.workers[index]) for index in (0, self.index))
                if presence.is_alive(first) and not own.exists():
                    return attempt
            time.sleep(POLL_SECONDS)
        raise InputError(f"Rank 0 made no run in {root} within {ARRIVAL_SECONDS} s. {SHARED_FOLDER}")


def current_launch() -> Launch | None:
    """Return this process's launch. One that only inherits a launcher's variables, as from a script, has none."""
    variables = os.environ
    requeues = int(variables.get("SLURM_RESTART_COUNT", 0))
    if "TORCHELASTIC_RUN_ID" in variables and _is_child_of_torchrun():
        key = digest([variables.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")])
        index, count, local_index = (int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        restarts = requeues + int(variables.get("TORCHELASTIC_RESTART_COUNT", 0))
        return Launch("torchrun", key, index, count, local_index, restarts > 0)
    if int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and variables.get("SLURM_TASK_PID") == str(os.getpid()):
        return slurm_launch()
    return None


def slurm_launch() -> Launch:
    """Return this process's place among the tasks of its Slurm step."""
    variables = os.environ
    key = digest([variables.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")])
    index, count, local = (int(variables[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
    return Launch("srun", key, index, count, local, int(variables.get("SLURM_RESTART_COUNT", 0)) > 0)


def _is_child_of_torchrun() -> bool:
    import psutil

    try:
        return any(Path(word).name in TORCHRUN for word in psutil.Process(os.getppid()).cmdline())
    except psutil.Error:
        return False
