"""What `prune` and `probe` both do with their recipes before any work."""

from collections.abc import Sequence
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import free_disk, nearest_existing
from prunelab.jobs.context import Context
from prunelab.models.counts import left_whole
from prunelab.recipe import check_recipe, memory_needed
from prunelab.report.text import binary_size
from prunelab.results.prune import WholePart
from prunelab.specs.recipes import Recipe
from prunelab.steps.base import Scope
from prunelab.tasks.base import Task

LARGE_BYTES = 1 << 30
PARTS_NAMED = 3


def check_scope(context: Context, task: Task, recipe: Recipe) -> tuple[Scope, list[WholePart]]:
    """Refuse what cannot work, and say what will stay as it is. Return what may change, and the rest."""
    scope = check_recipe(recipe, task)
    parts = left_whole(task.original(), scope.tensors)
    whole_share = sum(part.share for part in parts)
    for note in scope.notes:
        context.progress.note(note)
    if recipe.structures or (recipe.steps and whole_share >= 0.01):
        context.progress.note(_left_whole_note(parts))
    return scope, parts


def read_calibration(context: Context, task: Task, recipe: Recipe, export_bytes: int = 0) -> None:
    """Read the steps' calibration now, so that bad data and a lack of disk are met before any work."""
    memory = memory_needed(recipe, task)
    require_disk(context, export=export_bytes, checkpoints=memory.get("disk", 0))
    if memory:
        context.record(memory_estimate=memory)
    if memory.get("device", 0) > LARGE_BYTES and context.device.type != "cpu":
        context.progress.note(f"Pruning takes up to {binary_size(memory['device'])} on {context.device}.")
    if memory.get("disk", 0) > LARGE_BYTES:
        context.progress.announce(f"Checkpoints take {binary_size(memory['disk'])} of disk until the run is done.")


def require_disk(context: Context, *, export: int, checkpoints: int = 0, scratch: int = 0) -> None:
    """Refuse unless there is room for these bytes: the export's at --out, and the others in the run's folder."""
    run, out = context.run.path, getattr(context.spec, "out", None)
    saved = sum(path.stat().st_size for path in (run / "checkpoints").rglob("*.safetensors"))
    in_run = max(checkpoints - saved, 0) + scratch
    needs = [(run.parent, in_run, "--runs-dir")]
    if out:
        is_same_disk = nearest_existing(Path(out)).stat().st_dev == run.stat().st_dev
        needs.append((Path(out), export + in_run if is_same_disk else export, "--out"))
    for folder, needed, flag in needs:
        if needed > (free := free_disk(folder)):
            raise InputError(
                f"The run needs {binary_size(needed)} on the disk of {folder}, which has {binary_size(free)} free. "
                f"Free some space, or give another {flag}."
            )


def _left_whole_note(parts: Sequence[WholePart]) -> str:
    total = sum(part.share for part in parts)
    if total < 0.01:
        return "Under 1% of the parameters are left whole."
    named = [part for rank, part in enumerate(parts) if part.share >= (0.01 if rank < PARTS_NAMED else 0.05)]
    listed = [f"{part.name} {part.share:.0%}" for part in named]
    if total - sum(part.share for part in named) >= 0.01:
        listed.append("smaller parts")
    return f"{total:.0%} of the parameters are left whole: {', '.join(listed)}."
