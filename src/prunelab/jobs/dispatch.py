"""Check a run, hand it to the job of its kind, and add the notes that the job made on its way."""

from contextlib import nullcontext
from importlib import import_module

from prunelab.hardware.determinism import exact_kernels
from prunelab.jobs.context import Context
from prunelab.jobs.preflight import check_run
from prunelab.jobs.team import Team
from prunelab.recipe import join_recipe
from prunelab.results.jobs import RESULTS, JobResult
from prunelab.specs.jobs import PruneSpec, ShrinkSpec


def run_job(context: Context) -> JobResult | None:
    """Return the job's result, or None on a rank that only helps the first."""
    team = context.team
    if context.leads:
        check_run(context)
    with team.gathered(context.device, context.progress) if team else nullcontext(), exact_kernels(context.device):
        if team and not context.leads:
            _follow(context, team)
            return None
        # The job is imported by name, so that a study on a timm model does not wait for the language half's imports.
        result = import_module(f"prunelab.jobs.{context.spec.kind}").run(context, context.spec)
    notes = list(dict.fromkeys(context.progress.notes + result.notes + (team.notes_of_others() if team else [])))
    warnings = list(dict.fromkeys(context.progress.warnings + result.warnings))
    return RESULTS[context.spec.kind].model_validate(result.model_dump() | {"notes": notes, "warnings": warnings})


def _follow(context: Context, team: Team) -> None:
    """Do this rank's share of each model that the first rank builds, and hold no model in between."""
    from prunelab.jobs.compression import open_task

    spec, task = context.spec, None
    assert isinstance(spec, PruneSpec | ShrinkSpec)
    context.cache.clear()
    for request in team.requests(context.progress.notes):
        if task is None:  # By now the first rank has fetched and pinned the model, and chosen whether to stream it.
            stream = "always" if context.run.provenance.get("streamed") else "never"
            task = open_task(context, spec.model_copy(update={"stream": stream}))
        join_recipe(request, task, team.ranks)
        context.cache.clear()
