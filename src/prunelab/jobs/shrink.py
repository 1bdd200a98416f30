"""`shrink`: a model and a budget in, a frontier and a checked file out."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prunelab.calibration.answers import asked_in
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.exports.base import ROUNDS
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import base_source, fitted_source
from prunelab.jobs.prune import rules_for
from prunelab.jobs.recipes import require_disk
from prunelab.jobs.shrinking import SPEED_ROUNDS, Shrinking, discard_points
from prunelab.models.kinds.language import load_config, position_limit
from prunelab.recipe import Pruned, check_recipe
from prunelab.report.card import write_card
from prunelab.report.jobs.harm import write_harm
from prunelab.report.jobs.shrink import card_summary
from prunelab.report.text import megabytes
from prunelab.results.prune import ExportResult, GeneralText, Speed
from prunelab.results.shrink import Costs, Point, ShrinkResult, in_order
from prunelab.shrink.landing import most_bytes
from prunelab.shrink.meter import speedup_of
from prunelab.shrink.search import Found
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import TEXT_WINDOW, as_prune, sizes_for
from prunelab.stats import Interval
from prunelab.tasks.general_text import GeneralDistance
from prunelab.tasks.judges import Assessment
from prunelab.tasks.language import LanguageTask
from prunelab.tasks.table import TASKS
from prunelab.verdicts.budgets import MET, Finding, all_of, on_speed, untested_warnings

NO_DATA = "With no --data, quality is judged on 60 built-in questions. Give your own prompts or questions."
ON_TEXT = "The model's own answers to your data usually calibrate better than other text. For that, drop --calibration."
OWN_SHAPES = "It opens with `prunelab.load_pruned(path)`. For shapes that stock {} opens, shrink with --stock."
IN_RESULT = 8  # of the classes and examples that suffered


def run(context: Context, spec: ShrinkSpec) -> ShrinkResult:
    result = exporting.exported(context, spec, "shrink", ShrinkResult, partial(_final_cell, context, spec))
    discard_points(context)
    return result


def _final_cell(context: Context, spec: ShrinkSpec) -> Cell[ShrinkResult]:
    shrinking = _open(context, spec)
    for warning in shrinking.too_few():
        context.progress.announce(warning)
    _require_disk(shrinking)
    if spec.steps:
        recipe = shrinking.points.builder.recipe_of(spec.steps)
        exporting.check_formats(
            context, shrinking.base, recipe, shrinking.task.original(), check_recipe(recipe, shrinking.task)
        )
        point = shrinking.points.of_steps(spec.steps)
        found = Found([point], point, [])
    else:
        found = shrinking.search()
    return Cell("the chosen point", "shrink", ShrinkResult, FinalPoint(shrinking, found).compute, reusable=False)


def _require_disk(shrinking: Shrinking) -> None:
    spec, dense = shrinking.spec, shrinking.points.meter.dense
    export = min(dense.bytes, most_bytes(spec.size, dense)) if spec.size else dense.bytes
    # In any other format, a trial export is timed beside a file of the original.
    scratch = 0 if spec.format == "safetensors" else dense.bytes + export
    require_disk(shrinking.context, export=export, scratch=scratch)


def _open(context: Context, spec: ShrinkSpec) -> Shrinking:
    for role, fingerprint in spec.fingerprints.items():
        if context.pinned(role) is None:  # Reading an input that has another fingerprint is then refused.
            context.pin(role, role, fingerprint)
    source, note = base_source(context), context.progress.note
    rules = rules_for(context, source, spec)
    if not spec.data and not rules.calibrates_on_text:
        raise InputError(f"{rules.words.capitalize()} needs --data: {rules.data} to calibrate and test it on.")
    holds, positions = "recordings" if rules.data == "recordings" else "examples", TEXT_WINDOW
    if rules.calibrates_on_text:
        holds = "questions" if asked_in([spec.data or BUILT_IN], spec).questions else "prompts"
        positions = position_limit(load_config(source) if source else context.cache.given.module.config)
    sizes = sizes_for(spec, holds, on_gpu=context.device.type != "cpu")
    context.record(sizes={"test_size": sizes.test, "proxy_size": sizes.development})
    base = as_prune(spec, rules, sizes, positions)
    if rules.calibrates_on_text and base.calibration != OWN_ANSWERS:
        note(ON_TEXT if spec.data else NO_DATA)
    task = TASKS[rules.name](context, base, fitted_source(context, source, base), sizes.development)
    return Shrinking(context, spec, base, task, sizes)


@dataclass(frozen=True)
class Delivery:
    costs: Costs
    speeds: list[Speed]
    export: ExportResult | None


@dataclass(frozen=True)
class FinalPoint:
    """The chosen point meets the held-out examples, for the first time, and is exported."""

    shrinking: Shrinking
    found: Found

    def compute(self, _: Checkpoints) -> ShrinkResult:
        shrinking, steps = self.shrinking, self.found.chosen.steps
        builder, spec = shrinking.points.builder, shrinking.spec
        recipe, flops = builder.recipe_of(steps), shrinking.points.meter.dense.flops
        dense = shrinking.task.measure_dense(recipe).model_copy(update={"flops": flops})
        assessment = shrinking.held_out.assess(dense, builder.finished(steps).model, recipe)
        write_harm(shrinking.context.run, assessment.harm)
        general = None
        if isinstance(shrinking.task, LanguageTask):
            general = GeneralDistance(shrinking.task).of(builder.finished(steps).model)
        pruned = builder.finished(steps)  # again, since a judge may have spread it over devices
        with exporting.drafting(shrinking.context, spec) as draft:
            result = self._result(assessment, general, pruned, self._delivered(pruned, recipe, draft))
            if draft and result.export:
                write_card(draft, spec, card_summary(result), result.export.loading, steps)
        return result

    def _delivered(self, pruned: Pruned, recipe: Recipe, draft: Path | None) -> Delivery:
        context, spec, meter = self.shrinking.context, self.shrinking.spec, self.shrinking.points.meter
        rounds, speeds = SPEED_ROUNDS if spec.speedup else ROUNDS, list[Speed]()
        if not draft or spec.format == "safetensors":  # any other export times itself
            context.progress.stage("Timing it")
            costs, speeds = meter.costs(pruned, rounds, context.progress.quietly(), repeats_noisy=True)
            if not draft:
                return Delivery(costs, speeds, None)
        record = {"structure": "+".join(recipe.structures), "sparsity": pruned.sparsity, "method": "shrink"}
        written = exporting.write(context, self.shrinking.base, meter.task, recipe, pruned.model, draft, record, rounds)
        if not written.stock:
            written = written.model_copy(update={"loading": OWN_SHAPES.format(pruned.model.library)})
        if spec.format != "compressed-tensors":  # whose speed in transformers says nothing of vLLM's
            speeds = speeds or written.speeds or []
        costs = Costs(bytes=written.bytes, flops=self.found.chosen.flops, speedup=speedup_of(speeds, pruned))
        return Delivery(costs, speeds, written)

    def _result(
        self, assessment: Assessment, general: GeneralText | None, pruned: Pruned, delivery: Delivery
    ) -> ShrinkResult:
        shrinking, spec, costs, score = self.shrinking, self.shrinking.spec, delivery.costs, assessment.score
        frontier, chosen = self._frontier(costs)
        finding = all_of([self._finding_on_cost(delivery), shrinking.finding_on_quality(score)])
        check = delivery.export.check if delivery.export else None
        return ShrinkResult(
            verdict=finding.verdict,
            met=finding.verdict == "met",
            budget=spec.budget_words,
            reason=finding.reason,
            format=spec.format,
            measure=score.measure,
            examples=shrinking.held_out.noun,
            dense=assessment.dense,
            pruned=assessment.pruned.model_copy(update={"bytes": costs.bytes, "flops": costs.flops}),
            dense_quality=score.dense,
            quality=score.quality,
            drop=score.drop,
            general=general,
            untested_classes=score.untested,
            test_size=shrinking.held_out.size,
            proxy_size=shrinking.development.size,
            speedup=costs.speedup,
            speeds=delivery.speeds,
            steps=self.found.chosen.steps,
            summaries=[*self.found.summaries, *(step.summary for step in pruned.steps)],
            frontier=frontier,
            chosen=chosen,
            classes=assessment.harm.classes[:IN_RESULT],
            harmed=assessment.harm.examples[:IN_RESULT],
            warnings=score.warnings + untested_warnings(score.untested, shrinking.held_out.noun),
            out=spec.out,
            export=delivery.export,
            notes=[note for step in pruned.steps for note in step.notes] + (check.notes if check else []),
        )

    def _frontier(self, costs: Costs) -> tuple[list[Point], int]:
        """With the chosen point as it was exported and timed, and that point's number."""
        dense, chosen = self.shrinking.points.meter.dense, self.found.chosen
        final = chosen.model_copy(update=dict(costs) | {"bytes_share": costs.bytes / dense.bytes})
        frontier = in_order(
            [final if each is chosen else each for each in self.found.frontier],
            by_bytes=self.shrinking.spec.counts_bytes,
        )
        return frontier, 1 + frontier.index(final)

    def _finding_on_cost(self, delivery: Delivery) -> Finding:
        spec, dense, costs = self.shrinking.spec, self.shrinking.points.meter.dense, delivery.costs
        model = "This model" if spec.steps else "The nearest model that the steps can make"
        if spec.size and costs.bytes > most_bytes(spec.size, dense):
            return Finding("missed", f"{model} has {megabytes(costs.bytes)}.{self._remedy()}")
        if spec.flops and costs.flops > spec.flops * dense.flops:
            return Finding("missed", f"{model} has {costs.flops / dense.flops:.1%} of the FLOPs.{self._remedy()}")
        if not spec.speedup:
            return MET
        if costs.speedup is None:
            return Finding("undecided", "The model could not be timed on this machine.")
        timed = delivery.speeds[-1]
        scale = costs.speedup / timed.speedup  # It is below 1 where a smaller vocabulary needs more tokens.
        return on_speed(Interval(costs.speedup, scale * timed.low, scale * timed.high), spec.speedup)

    def _remedy(self) -> str:
        spec, rules = self.shrinking.spec, self.shrinking.task.rules
        if spec.steps:
            return ""
        if spec.limits_steps:
            return " Allow more steps in --use."
        if spec.size and spec.format == "safetensors" and rules.formats:
            return " A quantised --format would go further."
        if spec.size and "vocabulary" in rules.structures and "vocabulary" not in spec.steps_to_use:
            return " --use +vocabulary would go further, but the model would do worse on text unlike yours."
        return ""
