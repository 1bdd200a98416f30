"""`shrink`: a model and a budget in, a frontier and a checked file out."""

from dataclasses import dataclass
from functools import partial

from prunelab.calibration.answers import asked_in
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.exports.base import ROUNDS
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import base_source, fitted_source
from prunelab.jobs.prune import rules_for
from prunelab.jobs.shrinking import SPEED_ROUNDS, Shrinking, discard_points
from prunelab.models.language import load_config, position_limit
from prunelab.recipes.budget.landing import most_bytes
from prunelab.recipes.budget.meter import others_are_busy, speedup_of
from prunelab.recipes.budget.search import Found
from prunelab.recipes.run import check_recipe
from prunelab.report.card import write_card
from prunelab.report.shrink import card_summary, megabytes
from prunelab.results.prune import Measurement, Speed
from prunelab.results.shrink import Costs, Point, ShrinkResult, in_order
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.idle import idle_warnings
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.shrinking import TEXT_WINDOW, as_prune, ignored, sizes_for
from prunelab.tasks.table import TASKS

NO_DATA = "With no --data, quality is judged on 60 built-in questions. Give your own prompts or questions."
ON_TEXT = "The model's own answers to your data usually calibrate better than other text. For that, drop --calibration."
OWN_SHAPES = "It opens with `prunelab.load_pruned(path)`. For shapes that stock {} opens, shrink with --stock."
BUSY = "The machine was too busy to tell the speed well. Time it again when it is idle."
UNSTEADY = 1.3  # the ratio of the ends of a speed-up's interval


def run(context: Context, spec: ShrinkSpec) -> ShrinkResult:
    result = exporting.exported(context, spec, "shrink", ShrinkResult, partial(_final_cell, context, spec))
    discard_points(context)
    return result


def _final_cell(context: Context, spec: ShrinkSpec) -> Cell[ShrinkResult]:
    shrinking = _open(context, spec)
    for warning in shrinking.too_few():
        context.progress.note(warning)
    if spec.steps:
        recipe = shrinking.points.builder.recipe_of(spec.steps)
        exporting.check_formats(
            context, shrinking.base, recipe, shrinking.task.dense(), check_recipe(recipe, shrinking.task)
        )
        point = shrinking.points.of_steps(spec.steps)
        found = Found([point], point, [])
    else:
        found = shrinking.search()
    return Cell("the chosen point", "shrink", ShrinkResult, Ending(shrinking, found).compute, reusable=False)


def _open(context: Context, spec: ShrinkSpec) -> Shrinking:
    source, note = base_source(context), context.progress.note
    rules = rules_for(context, source, spec)
    if not spec.data and not rules.calibrates_on_text:
        raise InputError(f"{rules.words.capitalize()} needs --data: {rules.data} to calibrate and test it on.")
    holds, positions = "recordings" if rules.data == "recordings" else "examples", TEXT_WINDOW
    if rules.calibrates_on_text:
        holds = "questions" if asked_in([spec.data or BUILT_IN], spec).questions else "prompts"
        positions = position_limit(load_config(source) if source else context.cache.given.module.config)
    sizes = sizes_for(spec, holds, on_gpu=context.device.type != "cpu")
    base = as_prune(spec, rules, sizes, positions)
    if rules.calibrates_on_text and base.calibration != OWN_ANSWERS:
        note(ON_TEXT if spec.data else NO_DATA)
    for warning in idle_warnings(spec):
        note(warning)
    if flags := ignored(spec, rules):
        note(f"Ignored: {', '.join(flags)}. That has no effect on this run.")
    task = TASKS[rules.name](context, base, fitted_source(context, source, base), sizes.development)
    return Shrinking(context, spec, base, task, sizes)


@dataclass(frozen=True)
class Ending:
    """The chosen point meets the held-out examples, for the first time, and is exported."""

    shrinking: Shrinking
    found: Found

    def compute(self, _: Checkpoints) -> ShrinkResult:
        shrinking, steps = self.shrinking, self.found.chosen.steps
        context, spec, task, points = shrinking.context, shrinking.spec, shrinking.task, shrinking.points
        recipe = points.builder.recipe_of(steps)
        dense: Measurement = task.measure_dense(recipe).model_copy(update={"flops": points.meter.dense.flops})
        verdict = shrinking.held_out.verdict(dense, points.builder.finished(steps).model, recipe)
        pruned, is_busy = points.builder.finished(steps), context.device.type == "cpu" and others_are_busy()
        with exporting.drafting(context, spec) as draft:
            rounds, written = SPEED_ROUNDS if spec.speedup else ROUNDS, None
            if not draft or spec.format == "safetensors":
                context.progress.stage("Timing it")
                costs, speeds = points.meter.costs(pruned, rounds, context.progress.quietly())
            if draft:
                record = {"structure": "+".join(recipe.structures), "sparsity": pruned.sparsity, "method": "shrink"}
                written = exporting.write(context, shrinking.base, task, recipe, pruned.model, draft, record, rounds)
                if not written.stock:
                    written = written.model_copy(update={"loading": OWN_SHAPES.format(pruned.model.library)})
                if spec.format != "safetensors":
                    speeds = (written.speeds or []) * (spec.format != "compressed-tensors")
                speedup = speedup_of(speeds, pruned)
                costs = Costs(bytes=written.bytes, flops=self.found.chosen.flops, speedup=speedup)
            frontier, chosen = self._frontier(costs)
            reason = self._missed(costs, verdict.score.drop.mean)
            result = ShrinkResult(
                met=reason is None,
                budget=spec.budget_words,
                reason=reason,
                format=spec.format,
                measure=verdict.score.measure,
                examples=shrinking.held_out.noun,
                dense=verdict.dense,
                pruned=verdict.pruned.model_copy(update={"bytes": costs.bytes, "flops": costs.flops}),
                dense_quality=verdict.score.dense,
                quality=verdict.score.quality,
                drop=verdict.score.drop.summary(0.05),
                test_size=shrinking.held_out.size,
                proxy_size=shrinking.development.size,
                speedup=costs.speedup,
                speeds=speeds,
                steps=steps,
                summaries=[*self.found.summaries, *(step.summary for step in pruned.steps)],
                frontier=frontier,
                chosen=chosen,
                classes=verdict.classes,
                harmed=verdict.harmed,
                warnings=shrinking.too_few() + [BUSY] * _is_unsure(speeds, is_busy),
                out=spec.out,
                export=written,
                notes=[note for step in pruned.steps for note in step.notes]
                + (written.check.notes if written and written.check else []),
            )
            if draft and written:
                write_card(draft, spec, card_summary(result), written.loading, steps)
        return result

    def _frontier(self, costs: Costs) -> tuple[list[Point], int]:
        """With the chosen point as it was exported and timed, and that point's number."""
        dense, chosen = self.shrinking.points.meter.dense, self.found.chosen
        final = chosen.model_copy(update=dict(costs) | {"bytes_share": costs.bytes / dense.bytes})
        frontier = in_order(
            [final if each is chosen else each for each in self.found.frontier],
            by_bytes=self.shrinking.spec.counts_bytes,
        )
        return frontier, 1 + frontier.index(final)

    def _missed(self, costs: Costs, drop: float) -> str | None:
        spec, dense = self.shrinking.spec, self.shrinking.points.meter.dense
        more = " Allow more steps in --use." if spec.use else ""
        if spec.size and costs.bytes > most_bytes(spec.size, dense):
            other = " A quantised --format would go further." * (
                spec.format == "safetensors" and bool(self.shrinking.task.rules.formats)
            )
            return f"The smallest model that the steps can make has {megabytes(costs.bytes)}.{more}{other}"
        if spec.flops and costs.flops > spec.flops * dense.flops:
            return f"The steps can go no lower than {costs.flops / dense.flops:.1%} of the FLOPs.{more}"
        if spec.speedup and (costs.speedup or 0) < spec.speedup:
            if costs.speedup is None:
                return "The model could not be timed on this machine."
            return f"The nearest model that the search found is {costs.speedup:.2f}× as fast on this machine.{more}"
        if spec.max_drop is not None and drop > spec.max_drop:
            return f"On the held-out {self.shrinking.held_out.noun} it lost {100 * drop:.1f} points."
        return None


def _is_unsure(speeds: list[Speed], is_busy: bool) -> bool:
    return bool(speeds) and (is_busy or speeds[-1].high > UNSTEADY * speeds[-1].low)
