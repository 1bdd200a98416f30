"""`prune --max-drop`: the search of `shrink`, over an image classifier's channels alone."""

from dataclasses import dataclass, replace

from prunelab.checkpoints import Checkpoints
from prunelab.files import digest
from prunelab.jobs.context import Context
from prunelab.jobs.shrinking import Shrinking
from prunelab.models.base import Model
from prunelab.recipe import Sharing
from prunelab.results.prune import AutoChoice, MethodTrial, PruneCell
from prunelab.results.shrink import Point, in_order
from prunelab.specs.jobs import PruneSpec, ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import as_prune, sizes_for
from prunelab.specs.steps import ChannelsSpec
from prunelab.tasks.base import Task
from prunelab.verdicts.budgets import untested_warnings


@dataclass(frozen=True)
class Searched:
    recipe: Recipe  # with the channels that it chose
    choice: AutoChoice
    checkpoints: Checkpoints  # that hold their repair
    sharing: Sharing
    shrinking: Shrinking

    def judged(self, result: PruneCell, model: Model) -> PruneCell:
        """Return the result with its verdict on --max-drop."""
        judge = self.shrinking.held_out
        score = judge.score(model)
        finding = self.shrinking.finding_on_quality(score)
        warnings = [*result.warnings, *score.warnings, *untested_warnings(score.untested, judge.noun)]
        return result.model_copy(
            update={
                "measure": score.measure,
                "drop": score.drop,
                "verdict": finding.verdict,
                "met": finding.verdict == "met",
                "reason": finding.reason,
                "untested_classes": score.untested,
                "warnings": list(dict.fromkeys(warnings)),
            }
        )


def search_to_drop(context: Context, spec: PruneSpec, task: Task, recipe: Recipe) -> Searched:
    step = recipe.steps[0]
    assert isinstance(step, ChannelsSpec)
    settings = spec.model_dump(include={"model", "data", "seed", "test_size", "proxy_size"})
    settings |= step.model_dump(include={"population", "iterations"}, exclude_defaults=True)
    settings |= {"calibration_size": step.samples or spec.calibration_size, "use": ["channels"], "max_drop": 0}
    wanted = ShrinkSpec(**settings).model_copy(update={"max_drop": step.max_drop})
    sizes = sizes_for(wanted, "examples")
    shrinking = Shrinking(context, wanted, as_prune(wanted, task.rules, sizes), task, sizes, step)
    for warning in shrinking.too_few():
        context.progress.announce(warning)
    found, builder = shrinking.search(), shrinking.points.builder
    chosen = _trial(found.chosen)
    reason = (
        f"Chose {chosen.trial}, at {chosen.proxy_accuracy:.1%} on the images that guide the search: "
        f"the search found none smaller within {100 * (step.max_drop or 0):g} points of the original, "
        "with room for noise."
    )
    trials = list(map(_trial, in_order(found.frontier, by_bytes=True)))
    return Searched(
        replace(recipe, steps=(*builder.recipe_of(found.chosen.steps).steps, *recipe.steps[1:])),
        AutoChoice(chose=chosen.trial, reason=reason, trials=trials),
        builder.kept.within(digest(found.chosen.steps)),
        Sharing(builder.shared, context.progress),
        shrinking,
    )


def _trial(point: Point) -> MethodTrial:
    widths = point.steps[0]["keep"]
    return MethodTrial(trial=f"{sum(widths):,} channels", proxy_accuracy=point.quality, widths=widths)
