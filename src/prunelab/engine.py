"""The async half of the Python API: start a spec, follow its events, stop it, resume it."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import Json, write_json
from prunelab.report.jobs.items import is_torn
from prunelab.results.events import Event
from prunelab.results.machine import Prepared
from prunelab.runs import folder, presence, slurm
from prunelab.runs.events import EventReader, append_event
from prunelab.runs.folder import ACTIVE, Attempt, Run
from prunelab.runs.inbox import queues_for, wake_workers
from prunelab.runs.login import prepare
from prunelab.specs.jobs import Spec
from prunelab.specs.load import validate
from prunelab.worker import ArrayTask

POLL_SECONDS = 0.1
EVENTS_AT_A_TIME = 2000


async def start(spec: Spec, *, runs_dir: str | Path | None = None, linger: float = 0) -> Run:
    """Queue a run for detached workers, which stay `linger` idle seconds with their model loaded."""

    def queue() -> Run:
        root = folder.runs_dir(runs_dir)
        queues, prepared = _queues(spec), prepare(spec)
        with writing_to(root):
            run = folder.create_run(root, spec, queues)
            _hand_to_workers(run, linger, prepared)
        return run

    return await asyncio.to_thread(queue)


async def follow(run: Run) -> AsyncIterator[Event]:
    """Yield every event of the run from its beginning, and a `status` event at each change, until the run ends."""
    reader, last_status = EventReader(run.path / "events"), None
    while True:
        # The status is read first: once it is final, the events read after it are all that there will be.
        status, events = await asyncio.to_thread(lambda: (_revived_status(run), reader.read()))
        for count, event in enumerate(events, 1):
            yield event
            if count % EVENTS_AT_A_TIME == 0:
                await asyncio.sleep(0)
        if status != last_status:
            error = run.attempt.error if status == "failed" else None
            yield {"event": "status", "time": time.time(), "status": status, "error": error}
        if status not in ACTIVE:
            return
        last_status = status
        await asyncio.sleep(POLL_SECONDS)


def _revived_status(run: Run) -> str:
    """Return the status. If the worker ahead of the run has died, first start another in the run's environment."""
    status = run.status
    if status != "interrupted" or not run.attempt.abandoned_queues():
        return status
    if run.attempt.accepts(presence.environment_fingerprint()):
        with suppress(OSError):  # A watcher without write access can still watch.
            wake_workers(run.attempt)
    return run.status


async def wait(run: Run) -> Json:
    """Return the run's JSON result, once it has ended in any way."""
    async for _ in follow(run):
        pass
    return run.document()


async def stop(run: Run) -> None:
    """Ask the workers to stop after their current batch. `wait` tells when they have."""

    def request() -> None:
        if run.status in ACTIVE or (run.status == "interrupted" and run.attempt.abandoned_queues()):
            with writing_to(run.path):
                run.attempt.request_stop()
            slurm.cancel_waiting(run.attempt.slurm_job)

    await asyncio.to_thread(request)


async def resume(run: Run, *, device: str | None = None, linger: float = 0) -> None:
    """Go on from the run's last checkpoint, on `device` if given.

    A run that is active is left as it is, and so is one that is done, unless its result or items are damaged.
    """

    def queue() -> None:
        spec, latest = run.spec, run.attempt
        if device:
            spec = validate(spec.model_dump() | {"device": device, "slurm": False})
        status = run.status
        if status in ACTIVE or (status == "done" and not is_damaged(run)):
            return
        queues, prepared = _queues(spec), prepare(spec, run)
        if run.attempt != latest:
            return  # Another resume won while this one fetched.
        if add_next_attempt(run, latest, queues, on_slurm=spec.slurm, device=spec.device):
            with writing_to(run.path):
                _hand_to_workers(run, linger, prepared)

    await asyncio.to_thread(queue)


def add_next_attempt(run: Run, latest: Attempt, queues: list[str], *, on_slurm: bool, device: str) -> bool:
    """Add the attempt after `latest` to a run that is not active. Return False if another resume has done so."""
    with writing_to(run.path):
        if _has_sound_result(run):
            run.result_path.rename(run.kept_result)
        run.result_path.unlink(missing_ok=True)
        try:
            folder.add_attempt(run, int(latest.path.name) + 1, queues, on_slurm=on_slurm, device=device)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
    return True


def is_damaged(run: Run) -> bool:
    """Return whether a finished run's result or items are torn. Its cells can make both anew."""
    return not _has_sound_result(run) or is_torn(run)


def _has_sound_result(run: Run) -> bool:
    with suppress(InputError):
        return bool(run.typed_result())
    return False


def _queues(spec: Spec) -> list[str]:
    if spec.slurm:
        slurm.require_slurm()
    return [] if spec.slurm else queues_for(spec.device)


def _hand_to_workers(run: Run, linger: float, prepared: Prepared) -> None:
    """Hand the run's latest attempt to Slurm, or to the workers of this host."""
    attempt = run.attempt
    try:
        if attempt.request["slurm"]:
            as_ranks = prepared.takes_ranks and slurm.rank_count(run.spec) > 1
            job, notes = slurm.submit(ArrayTask(prepared.caches, as_ranks), attempt.path, run.spec, prepared.memory)
            write_json(attempt.path / "slurm.json", {"job": job, "notes": prepared.notes + notes})
            for note in attempt.slurm_notes:
                append_event(attempt.events_file("login"), {"event": "note", "text": note})
        else:
            wake_workers(attempt, linger)
    except Exception as error:
        attempt.record_failure(str(error), bad_input=True)
        raise


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free space or mend its permissions, or give another --runs-dir."
        raise InputError(f"Cannot write to {path}: {error.strerror}. {remedy}") from error
