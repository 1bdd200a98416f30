"""From a point's steps to its model: quickly for a draft, or with all the calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.files import Json, digest
from prunelab.hardware.devices import HOST
from prunelab.models.placement import is_spread
from prunelab.progress import Progress
from prunelab.recipe import Pruned, Sharing, run_recipe
from prunelab.shrink.choices import without_blocks
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import Sizes
from prunelab.tasks.base import Task


@dataclass(frozen=True)
class Effort:
    """How much calibration the steps read."""

    sizes: Sizes
    epochs: int
    calibration: str | None

    def steps(self, tables: Sequence[Json], *, is_draft: bool) -> list[Json]:
        loses_blocks = any(table["step"] == "blocks" for table in tables)
        tables = [table for table in tables if table["step"] != "distil" or not is_draft]
        return [table | self._settings(table, is_draft, loses_blocks) for table in tables]

    def _settings(self, table: Json, is_draft: bool, loses_blocks: bool) -> Json:
        step, kind, sizes = table["step"], table.get("type"), self.sizes
        source = {"calibration": self.calibration} if self.calibration else {}
        if step == "tokens" or kind == "F16":
            return {}
        if step == "vocabulary":
            return source
        if step == "distil":
            return source | {"epochs": self.epochs, "samples": sizes.distil}
        if step == "quantise":
            samples = sizes.draft if is_draft or kind in ("Q8_0", "W8A16") else sizes.quantising
            is_quick = is_draft and kind not in ("Q8_0", "W8A16", "int8")
            return source | {"samples": samples} | ({"quick": True} if is_quick else {})
        if is_draft and "keep" in table and loses_blocks:  # only a pass can fold a block into the one before
            return source | {"samples": sizes.draft, "reselect": False}
        if is_draft and "keep" in table:
            return source | {"samples": sizes.calibration, "quick": True}
        return source | {"samples": sizes.draft if is_draft else sizes.calibration}


@dataclass
class Builder:
    task: Task
    recipe_of: Callable[[Sequence[Json]], Recipe]
    effort: Effort
    format: str
    seed: int
    shared: Checkpoints  # the survey
    kept: Checkpoints  # the work on finished points, until the run is done
    _latest: tuple[str, Pruned] | None = field(default=None, init=False)

    def steps(self, tables: Sequence[Json], *, is_draft: bool = False) -> list[Json]:
        if {"blocks", "tokens"} <= {table["step"] for table in tables}:
            tables = without_blocks(tables, self.task.original())
        if self.format == "gguf" and all(table["step"] != "quantise" for table in tables):
            tables = [*tables, {"step": "quantise", "type": "F16"}]
        return self.effort.steps(tables, is_draft=is_draft)

    def draft(self, tables: Sequence[Json], progress: Progress) -> Pruned:
        self._latest = None
        recipe = self.recipe_of(self.steps(tables, is_draft=True))
        return run_recipe(recipe, self.task, self.seed, NOT_KEPT, sharing=Sharing(self.shared, progress))

    def finished(self, steps: Sequence[Json]) -> Pruned:
        """The latest stays in memory, and any other comes back from its checkpoints."""
        key = digest(steps)
        if not self._latest or self._latest[0] != key or is_spread(self._latest[1].model):
            self._latest, sharing = None, Sharing(self.shared, self.task.workspace.progress)
            self._latest = (
                key,
                run_recipe(self.recipe_of(steps), self.task, self.seed, self.kept.within(key), sharing=sharing),
            )
        if self.task.rules.calibrates_on_text:  # a judge may have left it on the device
            self._latest[1].model.module.to(HOST)
        return self._latest[1]
