"""From a point's steps to its model: quickly for a draft, or with all the calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.files import Json, digest
from prunelab.models.devices import HOST
from prunelab.models.placement import is_spread
from prunelab.progress import Progress
from prunelab.recipes.budget.choices import without_blocks
from prunelab.recipes.run import Pruned, Sharing, run_recipe
from prunelab.specs.recipes import Recipe
from prunelab.tasks.base import Task

CHANGES_LITTLE = ("vocabulary", "quantise")  # distillation has nothing to win back from these alone


@dataclass(frozen=True)
class Effort:
    """How much calibration the steps read."""

    full: int
    draft: int
    quantising: int
    distil: Json | None = None  # the step, if it is to be used
    calibration: str | None = None

    def steps(self, tables: Sequence[Json], *, is_draft: bool) -> list[Json]:
        loses_blocks = any(table["step"] == "blocks" for table in tables)
        steps = [table | self._settings(table, is_draft, loses_blocks) for table in tables]
        if self.distil and not is_draft and any(table["step"] not in CHANGES_LITTLE for table in tables):
            steps.insert(len(steps) - (steps[-1]["step"] == "quantise"), self.distil | self._source)
        return steps

    @property
    def _source(self) -> Json:
        return {"calibration": self.calibration} if self.calibration else {}

    def _settings(self, table: Json, is_draft: bool, loses_blocks: bool) -> Json:
        step, kind = table["step"], table.get("type")
        if step == "tokens" or kind == "F16":
            return {}
        if step == "vocabulary":
            return self._source
        if step == "quantise":
            is_fine = kind in ("Q8_0", "W8A16", "int8")
            samples = self.draft if is_draft or (is_fine and kind != "int8") else self.quantising
            return self._source | {"samples": samples} | ({"refit": False} if is_draft and not is_fine else {})
        if is_draft and "keep" in table and not loses_blocks:  # only a pass can fold a block into the one before
            return self._source | {"samples": self.full, "quick": True}
        return self._source | {"samples": self.draft if is_draft else self.full}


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
            tables = without_blocks(tables, self.task.dense())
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
