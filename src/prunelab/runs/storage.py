"""What runs keep outside their own folders, and how `rm` and `clean` free the disk."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import cache_dir, digest, staged
from prunelab.runs.destination import Destination, destination_for
from prunelab.runs.folder import ACTIVE, DAMAGE, Run, all_runs

USES = "uses.txt"  # in a run's folder: the cached cells and fine-tuned models that it has read or written


def _models_dir() -> Path:
    return cache_dir() / "models"


def record_use(run: Run, path: Path) -> None:
    """Note that the run uses a cached cell or a fine-tuned model, which other runs may use too."""
    with (run.path / USES).open("a", encoding="utf-8") as file:
        file.write(f"{path.name}\n")
    if path.parent == _models_dir():  # One cache may serve several runs folders.
        with staged(_models_dir() / ".runs-folders" / digest(str(run.path.parent))) as temporary:
            temporary.write_bytes(os.fsencode(run.path.parent))


def _used_by(runs: Iterable[Run]) -> set[str]:
    names: set[str] = set()
    for run in runs:
        with suppress(*DAMAGE):
            names.update((run.path / USES).read_text(encoding="utf-8").splitlines())
        with suppress(*DAMAGE):  # A cached model may also have been given as --model, or used by an earlier release.
            inputs = (Path(source["name"]) for source in run.provenance.get("inputs", {}).values())
            names.update(path.name for path in inputs if path.parent.resolve() == _models_dir().resolve())
    return names


def _runs_sharing_the_cache(root: Path) -> list[Run]:
    others = (Path(os.fsdecode(path.read_bytes())) for path in _models_dir().glob(".runs-folders/[!.]*"))
    return [run for folder in dict.fromkeys([root, *others]) for run in all_runs(folder)]


def _status(run: Run) -> str:
    try:
        return run.status
    except DAMAGE:
        return "failed"


def _destination(run: Run) -> Destination | None:
    with suppress(InputError):
        return destination_for(run.spec, run.id)
    return None


def _can_be_exported(run: Run) -> bool:
    """Return whether it is a shrink, whose other candidates `export` builds from the model that it began with."""
    with suppress(InputError):
        return run.spec.kind == "shrink"
    return False


def _model_drafts(run: Run) -> Iterator[Path]:
    return _models_dir().glob(f".*.{run.id}.partial")


def remove_run(run: Run) -> int:
    """Remove a run, the draft of its export, and the cached results that no other run uses. Return the bytes freed."""
    if (status := _status(run)) in ACTIVE:
        raise InputError(f"Run {run.id} is {status}. Stop it first.")
    paths = list(_model_drafts(run))
    if destination := _destination(run):
        if destination.is_half_moved:  # Without its draft, neither the old model nor the new one would be whole.
            destination.publish()
        paths += destination.drafts()
    root, used = run.path.parent, _used_by([run])
    if used:
        used -= _used_by(other for other in _runs_sharing_the_cache(root) if other != run)
        paths += [path for folder in (root / "cells", _models_dir()) for path in _entries(folder) if path.name in used]
    return sum(map(_delete, [*paths, run.path]))


def clean(root: Path, *, dry_run: bool = False) -> dict[str, int]:
    """Delete the cached cells, fine-tuned models and temporary files that no run needs. Return the bytes of each."""
    # These are listed before the runs are asked, so that nothing that a run adds meanwhile is among them.
    cells, models = _entries(root / "cells"), _entries(_models_dir())
    statuses = {run: _status(run) for run in _runs_sharing_the_cache(root)}
    unfinished = [run for run, status in statuses.items() if status != "done"]
    needed_cells = _used_by(unfinished)
    needed_models = _used_by([*unfinished, *filter(_can_be_exported, statuses)])
    inactive = [run for run in all_runs(root) if statuses.get(run, "queued") not in ACTIVE]
    temporary = [path for run in inactive for path in _leftovers(run, is_done=statuses[run] == "done")]
    if not any(status in ACTIVE for status in statuses.values()):
        temporary += (root / "cells").glob(".*.partial")
        # These are hashes and Arrow copies of local data. The other files are hub data, which offline runs need.
        temporary += [path for name in ("hashes-*.npy", "tables-*") for path in (cache_dir() / "data").glob(name)]
    free = _size if dry_run else _delete
    return {
        "cached cells": sum(free(path) for path in cells if path.name not in needed_cells),
        "fine-tuned models": sum(free(path) for path in models if path.name not in needed_models),
        "temporary files": sum(map(free, temporary)),
    }


def _leftovers(run: Run, *, is_done: bool) -> Iterator[Path]:
    """Yield what a killed worker left behind and a resume would not use."""
    yield from run.path.glob("attempts/*/scratch")
    yield from _model_drafts(run)
    if is_done:
        yield run.path / "checkpoints"
    if (destination := _destination(run)) and not destination.finished_draft:
        yield from destination.drafts()


def _entries(folder: Path) -> list[Path]:
    return list(folder.glob("[!.]*"))


def _size(path: Path) -> int:
    """Return the bytes of a file or of the files in a folder. Links are not followed."""
    if path.is_symlink() or not path.exists():
        return 0
    return sum(map(_size, path.iterdir())) if path.is_dir() else path.stat().st_size


def _delete(path: Path) -> int:
    size = _size(path)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
    return size
