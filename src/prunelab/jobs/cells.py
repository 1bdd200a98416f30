"""Cells: the unit of work, resume and placement. They are shared out among workers, saved and reused."""

import shutil
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, RunError
from prunelab.files import digest, read_json, write_json
from prunelab.hardware.devices import is_out_of_memory
from prunelab.progress import Progress
from prunelab.results.base import Result
from prunelab.results.events import Event
from prunelab.runs import presence
from prunelab.runs.folder import Attempt
from prunelab.runs.migration import adopt_cell
from prunelab.runs.storage import record_use

WAIT_SECONDS = 0.1
R = TypeVar("R", bound=Result, covariant=True)


def memory_message(error: Exception) -> str | None:
    """Return what to tell the user, if the error is a lack of memory."""
    advice = "Out of memory. Free the device, or use a smaller --batch-size, --dtype or model."
    return advice if is_out_of_memory(error) else None


@dataclass(frozen=True)
class Cell(Generic[R]):
    label: str
    identity: Any  # JSON of all that decides the result
    kind: type[R]
    compute: Callable[[Checkpoints], R]
    effort: float = 1.0  # relative to the other cells, for estimating the time left
    reusable: bool = True  # False if computing it also leaves files elsewhere
    rekeyed: bool = False  # whether the first release had another identity for it; its label is then unique

    @cached_property
    def key(self) -> str:
        return digest(self.identity)


@dataclass(frozen=True)
class CellRunner:
    attempt: Attempt
    worker: str
    progress: Progress
    software: str  # all else that must agree for another run's cell to be reused
    after_failure: Callable[[], None]
    outlives_failures: bool = True  # Ranks cannot, since a failure leaves the others waiting for this one.

    def complete(self, cells: Sequence[Cell[R]]) -> list[R]:
        """Compute the cells that no other worker has taken, wait for the rest, and return all their results."""
        self.progress.emit({"event": "plan", "effort": {cell.key: cell.effort for cell in cells}})
        for cell in cells:
            if cell.rekeyed:
                adopt_cell(self.attempt.run.path, cell.label, cell.key)
        results: dict[str, R] = {}
        failures: dict[str, str] = {}
        while waiting := [cell for cell in cells if cell.key not in results and cell.key not in failures]:
            for cell in waiting:
                self.progress.check_stop()
                failure = self.attempt.path / "failed" / f"{cell.key}.json"
                result = self.find(cell)
                if result is None and not failure.exists() and self._claim(cell):
                    result = self.find(cell) or self._compute(cell, failure)
                if result is not None:
                    results[cell.key] = result
                elif failure.exists():
                    failures[cell.key] = f"{cell.label}: {read_json(failure)['message']}"
            if any(cell.key not in results and cell.key not in failures for cell in waiting):
                time.sleep(WAIT_SECONDS)
        if failures:
            run, first = self.attempt.run, next(iter(failures.values()))
            count = f"{len(failures)} of {len(cells)} parts failed; the first is " if len(cells) > 1 else ""
            raise RunError(f"{count}{first}\n`prunelab resume {run.id}` tries again; see {run.log_path}.")
        return [results[cell.key] for cell in cells]

    def _path(self, cell: Cell[R]) -> Path:
        return self.attempt.run.path / "cells" / f"{cell.key}.json"

    def _shared_path(self, cell: Cell[R]) -> Path:
        return self.attempt.run.path.parent / "cells" / f"{digest(cell.key, self.software)}.json"

    def shared_folder(self, identity: Any) -> Path:
        """Return a folder for results that are too large for a cell. Other runs reuse them as they do cells."""
        folder = self.attempt.run.path.parent / "cells" / digest(identity, self.software)
        record_use(self.attempt.run, folder)
        return folder

    def find(self, cell: Cell[R]) -> R | None:
        """Return the cell's result if it is finished, in this run or in an earlier one."""
        result = self._read(cell, self._path(cell))
        if result is None and cell.reusable and (result := self._read(cell, self._shared_path(cell))):
            record_use(self.attempt.run, self._shared_path(cell))
            write_json(self._path(cell), result.model_dump())
        if result is not None:
            self._announce(cell, result, reused=True)
        return result

    def forget(self, cell: Cell[R]) -> None:
        self._path(cell).unlink(missing_ok=True)

    def _read(self, cell: Cell[R], path: Path) -> R | None:
        try:
            return cell.kind.model_validate(read_json(path))
        except FileNotFoundError:
            return None
        except ValueError:
            self.progress.note(f"The saved result of {cell.label!r} was damaged ({path.name}), so it is not used.")
            return None

    def _claim(self, cell: Cell[R]) -> bool:
        """Try to claim a cell, by an atomic link to this worker. The next number outbids a dead worker's claim."""
        folder = self.attempt.path / "claims"
        folder.mkdir(exist_ok=True)
        number = 0
        while True:
            claim = folder / f"{cell.key}.{number}"
            with suppress(FileExistsError):
                claim.symlink_to(Path("..", "workers", self.worker))
                return True
            if presence.is_alive(claim):
                return claim.readlink().name == self.worker
            number += 1

    def _compute(self, cell: Cell[R], failure: Path) -> R | None:
        self.progress.emit({"event": "cell_started", "key": cell.key, "label": cell.label})
        folder = self.attempt.run.path / "checkpoints" / cell.key
        folder.mkdir(parents=True, exist_ok=True)
        try:
            result = cell.compute(Checkpoints(folder, self.progress))
        except (InputError, OSError):
            raise  # Every other cell would meet it too.
        except Exception as error:
            if "No space left" in str(error) or not self.outlives_failures:
                raise
            traceback.print_exc()
            message = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            message = memory_message(error) or message
            write_json(failure, {"message": message})
            self.progress.emit({"event": "cell_failed", "key": cell.key, "label": cell.label, "message": message})
        else:
            write_json(self._path(cell), result.model_dump())
            if cell.reusable:
                record_use(self.attempt.run, self._shared_path(cell))
                write_json(self._shared_path(cell), result.model_dump())
            self._announce(cell, result, reused=False)
            shutil.rmtree(folder, ignore_errors=True)
            return result
        self.after_failure()  # This is outside the handler, whose traceback holds the tensors.
        return None

    def _announce(self, cell: Cell[R], result: Result, *, reused: bool) -> None:
        summary = result.model_dump(exclude={"detail", "per_example"})
        event: Event = {"event": "cell", "key": cell.key, "label": cell.label, "reused": reused, "summary": summary}
        self.progress.emit(event)
