"""The engine's async face: start a spec, follow its events, stop it, resume it."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import Json, write_json
from prunelab.runs import folder, slurm
from prunelab.runs.events import Event, EventReader
from prunelab.runs.folder import ACTIVE, Run
from prunelab.runs.inbox import queues_for, wake_workers
from prunelab.specs.jobs import Spec
from prunelab.specs.load import validate

POLL_SECONDS = 0.1
WAKE_SECONDS = 5.0
EVENTS_AT_A_TIME = 2000


async def start(spec: Spec, *, runs_dir: str | Path | None = None, linger: float = 0) -> Run:
    """Queue a run for detached workers, which stay `linger` idle seconds with their model loaded."""

    def queue() -> Run:
        root = folder.runs_dir(runs_dir)
        with writing_to(root):
            run = folder.create_run(root, spec, _queues(spec))
            _place(run, linger)
        return run

    return await asyncio.to_thread(queue)


async def follow(run: Run) -> AsyncIterator[Event]:
    """Every event of the run from its beginning, and a `status` event at each change. Ends when the run does."""
    reader, known, woken = EventReader(run.path / "events"), None, time.monotonic()
    while True:
        # Status first: once it is final, the events read after it are all that there will be.
        status, events = await asyncio.to_thread(lambda: (run.status, reader.read()))
        for count, event in enumerate(events, 1):
            yield event
            if count % EVENTS_AT_A_TIME == 0:
                await asyncio.sleep(0)
        if status != known:
            failure = run.attempt.failure if status == "failed" else None
            yield {"event": "status", "time": time.time(), "status": status, "error": failure and failure["message"]}
        if (known := status) not in ACTIVE:
            return
        if status == "queued" and time.monotonic() - woken > WAKE_SECONDS:
            woken = time.monotonic()
            with suppress(OSError):  # a watcher without write access can still watch
                await asyncio.to_thread(wake_workers, run.attempt)  # the worker ahead of us may have died
        await asyncio.sleep(POLL_SECONDS)


async def wait(run: Run) -> Json:
    """The run's JSON result, once it has ended in any way."""
    async for _ in follow(run):
        pass
    return run.document()


async def stop(run: Run) -> None:
    """Ask the workers to stop after the batch in hand. `wait` tells when they have."""

    def request() -> None:
        if run.status not in ACTIVE:
            return
        with writing_to(run.path):
            run.attempt.request_stop()
        if job := run.attempt.slurm_job:
            slurm.cancel_waiting(job)

    await asyncio.to_thread(request)


async def resume(run: Run, *, device: str | None = None, linger: float = 0) -> None:
    """Go on from the run's last checkpoint, on `device` if given. A run that is active or done is left as it is."""

    def queue() -> None:
        spec, latest = run.spec, run.attempt
        if device:
            spec = validate(spec.model_dump() | {"device": device, "slurm": False})
        status = run.status
        with writing_to(run.path):
            if status == "queued":
                wake_workers(run.attempt, linger)
            if status in (*ACTIVE, "done"):
                return
            try:
                folder.add_attempt(run, int(latest.path.name) + 1, _queues(spec), on_slurm=spec.slurm)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                return  # another resume won
            _place(run, linger)

    await asyncio.to_thread(queue)


def _queues(spec: Spec) -> list[str]:
    if spec.slurm:
        slurm.require_slurm()
    return [] if spec.slurm else queues_for(spec.device)


def _place(run: Run, linger: float) -> None:
    attempt = run.attempt
    try:
        if attempt.request["slurm"]:
            write_json(attempt.path / "slurm.json", {"job": slurm.submit(attempt.path, run.spec)})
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
        raise InputError(
            f"Cannot write to {path}: {error.strerror}. Free space or mend its permissions, or give another --runs-dir."
        ) from error
