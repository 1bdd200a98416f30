"""Submitting a run's workers to Slurm, and asking Slurm about it. Neither needs `sacct`."""

import importlib.util
import math
import shutil
import subprocess
import time
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

from prunelab.errors import InputError
from prunelab.specs.jobs import Spec

ASK_EVERY_SECONDS = 5
SUBMISSION_SECONDS = 60
MAX_REQUEUES = 1000


class Submitted(Protocol):
    as_ranks: bool

    def __call__(self, path: str, index: int) -> None: ...


def require_slurm() -> None:
    if importlib.util.find_spec("submitit") is None:
        raise InputError("--slurm needs submitit. Install it with `pip install submitit`.")
    if shutil.which("sbatch") is None:
        raise InputError("--slurm needs sbatch, which is not on PATH. Run this on the cluster's login node.")


def rank_count(spec: Spec) -> int:
    """Return how many ranks a job that takes ranks gets: one for each GPU of each node."""
    return spec.slurm_width * max(1, spec.slurm_gpus)


def submit(task: Submitted, attempt: Path, spec: Spec, estimate: int | None) -> tuple[str, list[str]]:
    """Submit an array, or one job whose tasks are ranks. Return its id and a note on its memory, given in bytes."""
    submitted = partial(_submit, task, attempt, spec)
    if spec.slurm_memory or not estimate:
        return submitted(spec.slurm_memory), []
    size = math.ceil(estimate / 2**30)
    with suppress(InputError):
        note = f"Each task asks for {size} GiB of memory, an estimate. --slurm-memory sets another amount."
        return submitted(size), [note]
    # The estimate may be high, and some clusters declare no memory. Any other cause is met again here.
    return submitted(None), [
        f"Slurm has no node for the estimated {size} GiB of memory, so each task gets the cluster's default. "
        "If that runs out, give --slurm-memory or another --slurm-partition."
    ]


def _submit(task: Submitted, attempt: Path, spec: Spec, memory_gib: int | None) -> str:
    import submitit

    executor = submitit.SlurmExecutor(folder=attempt / "slurm", max_num_timeout=MAX_REQUEUES)
    as_ranks = task.as_ranks
    tasks_per_node = rank_count(spec) // spec.slurm_width if as_ranks else 1
    optional = {
        "nodes": as_ranks and spec.slurm_width,
        "ntasks_per_node": as_ranks and tasks_per_node,
        # Some releases of srun do not inherit this from the job.
        "srun_args": as_ranks and [f"--cpus-per-task={spec.slurm_cpus}"],
        "partition": spec.slurm_partition,
        "gpus_per_node": spec.slurm_gpus,
        "mem": memory_gib and f"{memory_gib * tasks_per_node}G",
    }
    executor.update_parameters(
        job_name="prunelab",
        time=spec.slurm_time,
        cpus_per_task=spec.slurm_cpus,
        signal_delay_s=min(90, spec.slurm_time * 10),
        array_parallelism=spec.slurm_width,
        additional_parameters={"requeue": True},
        wckey=None,
        **{key: value for key, value in optional.items() if value},
    )
    try:
        if as_ranks:
            return str(executor.submit(task, str(attempt), 0).job_id)
        jobs = executor.map_array(task, [str(attempt)] * spec.slurm_width, range(spec.slurm_width))
    except submitit.core.utils.FailedJobError as error:
        hint = f"that a node has the {memory_gib} GiB of --slurm-memory, and " if memory_gib else ""
        hint += f"that the partition has the {spec.slurm_width} nodes of --slurm-width, and " if as_ranks else ""
        raise InputError(f"Slurm refused the job: {str(error).strip()}\nCheck {hint}the --slurm-* options.") from error
    return str(jobs[0].job_id).partition("_")[0]


def cancel_waiting(job: str | None) -> None:
    """Cancel the job's pending tasks. Running ones see the stop request themselves, and save first."""
    if job and shutil.which("scancel"):
        subprocess.run(["scancel", "--state=PENDING", job], capture_output=True, check=False)


def is_waiting(job: str | None, requested: float) -> bool:
    """Return whether Slurm still holds a task of this job."""
    if job is None:
        return time.time() - requested < SUBMISSION_SECONDS
    return _in_queue(job, int(time.time() / ASK_EVERY_SECONDS))


@lru_cache(maxsize=64)
def _in_queue(job: str, period: int) -> bool:
    try:
        reply = subprocess.run(["squeue", "-h", "-j", job, "-o", "%T"], capture_output=True, text=True, timeout=20)
    except FileNotFoundError:
        return False
    except subprocess.TimeoutExpired:
        return True
    # A controller that does not answer has not said that the job is gone.
    return bool(reply.stdout.strip()) if reply.returncode == 0 else "Invalid job id" not in reply.stderr
