"""`shrink`: a model and a budget in, a frontier and a checked file out."""

from functools import partial
from pathlib import Path

from prunelab.errors import InputError
from prunelab.formats import FORMATS
from prunelab.hardware.timing import ROUNDS
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.compression import BudgetSearch, assess_final_model, open_task
from prunelab.jobs.context import Context
from prunelab.jobs.recipes import require_disk
from prunelab.recipe import PrunedModel, check_recipe
from prunelab.report.card import card_facts, write_card
from prunelab.report.jobs.shrink import card_summary
from prunelab.results.prune import ExportResult, Speed
from prunelab.results.shrink import Candidate, Costs, ShrinkResult, largest_first
from prunelab.shrink.measure import SPEED_ROUNDS, max_bytes, speedup_of
from prunelab.shrink.search import SearchOutcome
from prunelab.shrink.verdict import finding_on_cost, finding_on_quality
from prunelab.specs.choices import OWN_ANSWERS
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.shrinking import ShrinkSettings
from prunelab.verdicts.limits import all_of, untested_warnings

NO_DATA = "With no --data, quality is judged on 60 built-in questions. Give your own prompts or questions."
ON_TEXT = "The model's own answers to your data usually calibrate better than other text. For that, drop --calibration."
OWN_SHAPES = "It opens with `prunelab.load_pruned(path)`. For shapes that stock {} opens, shrink with --stock."
IN_RESULT = 8  # of the classes and examples that suffered


def run(context: Context, spec: ShrinkSpec) -> ShrinkResult:
    return exporting.exported(context, spec, ShrinkResult, partial(_final_cell, context, spec))


def _final_cell(context: Context, spec: ShrinkSpec) -> Cell[ShrinkResult]:
    for role, fingerprint in spec.fingerprints.items():
        if context.pinned(role) is None:  # Reading an input that has another fingerprint is then refused.
            context.pin(role, role, fingerprint)
    task = open_task(context, spec)
    context.record(sizes={"test_size": task.inputs.test_size, "proxy_size": task.inputs.development_size})
    if task.rules.calibrates_on_text and task.inputs.calibration != OWN_ANSWERS:
        context.progress.note(ON_TEXT if spec.data else NO_DATA)
    search = BudgetSearch(context, task, ShrinkSettings.of_shrink(spec))
    original = search.meter.original
    export_bytes = min(original.bytes, max_bytes(spec.size, original)) if spec.size else original.bytes
    # Unless the model is timed in torch, a trial export is timed beside a file of the original.
    scratch = 0 if FORMATS[spec.format].timing == "model" else original.bytes + export_bytes
    require_disk(context, export=export_bytes, scratch=scratch)
    outcome = _listed_candidate(spec, search) if spec.steps else search.run()
    compute = partial(_test_and_export, spec, search, outcome)
    return Cell("the chosen candidate", "shrink", ShrinkResult, lambda _: compute(), reusable=False)


def _listed_candidate(spec: ShrinkSpec, search: BudgetSearch) -> SearchOutcome:
    recipe = search.builder.recipe(spec.steps)
    if spec.out and recipe.quantising and recipe.quantising.format != spec.format:
        raise InputError(f"Step quantise is for {recipe.quantising.format}, not {spec.format}. Give that --format.")
    exporting.check_formats(search.context, spec, recipe, search.task.original(), check_recipe(recipe, search.task))
    candidate = search.measurer.full(spec.steps)
    return SearchOutcome([candidate], candidate, [])


def _test_and_export(spec: ShrinkSpec, search: BudgetSearch, outcome: SearchOutcome) -> ShrinkResult:
    """Test the chosen candidate, which meets the held-out examples here for the first time, and export it."""
    context, chosen = search.context, outcome.chosen
    original_costs = search.meter.original
    recipe = search.builder.recipe(chosen.steps)
    build = partial(search.builder.full, chosen.steps)
    original = search.task.measure_original(recipe).model_copy(update={"flops": original_costs.flops})
    assessment, general = assess_final_model(context, search.task, search, original, recipe, build)
    score, harm = assessment.score, assessment.harm
    assert score and harm
    pruned = build()
    with exporting.drafting(context, spec) as draft:
        costs, speeds, export = _time_and_write(spec, search, chosen, pruned, draft)
        final = chosen.model_copy(update=dict(costs) | {"bytes_share": costs.bytes / original_costs.bytes})
        candidates = [final if candidate is chosen else candidate for candidate in outcome.frontier]
        frontier = largest_first(candidates, by_bytes=spec.counts_bytes)
        on_cost = finding_on_cost(search.spec, search.meter, costs, speeds)
        finding = all_of([on_cost, finding_on_quality(spec.max_drop, search.held_out, score)])
        export_notes = export.check.notes if export and export.check else []
        result = ShrinkResult(
            verdict=finding.verdict,
            met=finding.verdict == "met",
            budget=spec.budget_words,
            reason=finding.reason,
            format=spec.format,
            measure=score.measure,
            examples=search.held_out.noun,
            dense=assessment.dense,
            pruned=assessment.pruned.model_copy(update={"bytes": costs.bytes, "flops": costs.flops}),
            dense_quality=score.dense,
            quality=score.quality,
            drop=score.drop,
            general=general,
            untested_classes=score.untested,
            test_size=search.held_out.test_size,
            proxy_size=search.development.test_size,
            speedup=costs.speedup,
            speeds=speeds,
            steps=chosen.steps,
            summaries=[*outcome.summaries, *(step.summary for step in pruned.steps)],
            frontier=frontier,
            chosen=1 + frontier.index(final),
            classes=harm.classes[:IN_RESULT],
            harmed=harm.examples[:IN_RESULT],
            warnings=score.warnings + untested_warnings(score.untested, search.held_out.noun),
            out=exporting.path_to_open(spec, export),
            export=export,
            notes=[note for step in pruned.steps for note in step.notes] + export_notes,
        )
        if draft and export:
            facts = card_facts(result, exporting.inherited_metadata(search.task))
            write_card(draft, spec, card_summary(result), export.loading, chosen.steps, facts)
    return result


def _time_and_write(
    spec: ShrinkSpec, search: BudgetSearch, chosen: Candidate, pruned: PrunedModel, draft: Path | None
) -> tuple[Costs, list[Speed], ExportResult | None]:
    rounds = SPEED_ROUNDS if spec.speedup else ROUNDS
    timing = FORMATS[spec.format].timing
    speeds: list[Speed] = []
    if not draft or timing == "model":  # Any other export times itself.
        search.context.progress.stage("Timing it")
        costs, speeds = search.meter.measure(pruned, rounds, repeats_noisy=True)
        if not draft:
            return costs, speeds, None
    recipe = search.builder.recipe(chosen.steps)
    export = exporting.write(search.context, spec, search.task, recipe, pruned, draft, "shrink", rounds)
    if not export.stock:
        export = export.model_copy(update={"loading": OWN_SHAPES.format(pruned.model.library)})
    if timing and not speeds:
        speeds = export.speeds or []
    return Costs(bytes=export.bytes, flops=chosen.flops, speedup=speedup_of(speeds, pruned)), speeds, export
