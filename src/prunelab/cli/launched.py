"""A command under torchrun or srun. Its processes make one run and are its workers, and the first one shows it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from prunelab import engine
from prunelab.cli.watching import exit_code, watch
from prunelab.errors import InputError
from prunelab.runs import presence
from prunelab.runs.folder import ACTIVE, Attempt, Run, all_runs, create_run
from prunelab.runs.launchers import Launch, current_launch
from prunelab.runs.seats import Seat
from prunelab.specs.jobs import Spec
from prunelab.specs.load import validate
from prunelab.worker import execute, working_on

REFUSAL_SECONDS = 5


@contextmanager
def speaking_once() -> Iterator[None]:
    """Leave the printing to the first process. The first of each other node prints errors, which may be its own."""
    launch = current_launch()
    if not launch or launch.index == 0:
        yield
        return
    with Path(os.devnull).open("w", encoding="utf-8") as nowhere:
        for stream in (sys.stdout, sys.stderr) if launch.local_index else (sys.stdout,):
            os.dup2(nowhere.fileno(), stream.fileno())
    try:
        yield
    except SystemExit as leaving:
        if leaving.code:  # torchrun ends all the processes when one fails, perhaps before the first has said why.
            time.sleep(REFUSAL_SECONDS)
        raise


def start(launch: Launch, spec: Spec, root: Path, name: str, *, detach: bool, as_json: bool, verbose: bool) -> NoReturn:
    if spec.slurm:
        raise InputError(
            f"--slurm would submit a job, but {launch.launcher} has started the workers. Drop one of them."
        )

    def make() -> Run:
        if launch.is_restart and (run := _unfinished_run(spec, root)):
            return _continued(launch, run, spec.device)
        with engine.writing_to(root):
            run = create_run(root, spec, launch.workers)
        if name:
            run.rename(name)
        return run

    _work(launch, root, make, launch.device(spec.device), detach=detach, as_json=as_json, verbose=verbose)


def resume(launch: Launch, run: Run, device: str | None, *, detach: bool, as_json: bool, verbose: bool) -> NoReturn:
    if run.status == "done" and not engine.is_damaged(run):
        if launch.index == 0:
            watch(run, as_json=as_json, verbose=verbose)
        sys.exit(0)
    # The launcher sets how many devices there are, so of the run's own only their kind is kept.
    kind = "cpu" if run.spec.device.startswith("cpu") else "auto"
    devices = validate(run.spec.model_dump() | {"device": device or kind}).device
    root, own = run.path.parent, launch.device(devices)
    _work(launch, root, lambda: _continued(launch, run, devices), own, detach=detach, as_json=as_json, verbose=verbose)


def _unfinished_run(spec: Spec, root: Path) -> Run | None:
    for run in all_runs(root):
        with suppress(InputError):  # Another run's damaged spec is no concern of this one.
            if run.spec == spec:
                return None if run.status == "done" else run
    return None


def _continued(launch: Launch, run: Run, devices: str) -> Run:
    latest = run.attempt
    if run.status in ACTIVE or not engine.add_next_attempt(run, latest, launch.workers, on_slurm=False, device=devices):
        raise InputError(
            f"Run {run.id} has workers already. Stop it first. One that was killed on another host counts as alive "
            f"for {presence.SILENCE_SECONDS:.0f} s."
        )
    return run


def _work(
    launch: Launch, root: Path, make: Callable[[], Run], device: str, *, detach: bool, as_json: bool, verbose: bool
) -> NoReturn:
    if detach:
        raise InputError(f"Under {launch.launcher} the command's own processes do the work, so drop --detach.")
    attempt = make().attempt if launch.index == 0 else launch.invitation(root)
    run, worker = attempt.run, launch.workers[launch.index]
    seat = Seat(attempt, launch.index, launch.count) if launch.count > 1 else None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: _interrupt(attempt, seat))
    watcher = _watcher(run, as_json=as_json, verbose=verbose) if launch.index == 0 else None
    with working_on(attempt, worker):
        try:
            if launch.index == 0:
                launch.invite(attempt)
        except InputError as error:
            attempt.record_failure(str(error), bad_input=True)
        else:
            execute(attempt, worker, device, seat=seat)
    while run.status in ACTIVE and run.attempt == attempt:
        time.sleep(engine.POLL_SECONDS)
    sys.stdout.flush()
    os._exit(watcher.wait() if watcher else exit_code(run, run.status))  # Taking the libraries down takes seconds.


def _watcher(run: Run, *, as_json: bool, verbose: bool) -> subprocess.Popen[bytes]:
    """Show the run from a process apart, which can still say what happened if this one is killed or hangs."""
    flags = ["--runs-dir", str(run.path.parent), *["--json"] * as_json, *["--verbose"] * verbose]
    line = [sys.executable, "-P", "-m", "prunelab", "attach", run.id, *flags]
    return subprocess.Popen(line, stdin=subprocess.DEVNULL, start_new_session=True)


def _interrupt(attempt: Attempt, seat: Seat | None) -> None:
    """Stop the run, unless the launcher is ending this process because another has died or failed."""
    if seat and attempt.has_ranks:
        seat.check_others()
    if not (attempt.failure or attempt.run.result_path.exists() or (seat and seat.is_over)):
        attempt.request_stop()
