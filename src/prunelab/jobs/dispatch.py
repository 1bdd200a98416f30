"""Check a run, hand it to the job of its kind, and add the notes that the job made on its way."""

from importlib import import_module

from prunelab.hardware.devices import without_cudnn_attention
from prunelab.jobs.context import Context
from prunelab.jobs.preflight import check_run
from prunelab.results.jobs import RESULTS, JobResult


def run_job(context: Context) -> JobResult:
    check_run(context)
    # The job is imported by name, so that a study on a timm model does not wait for the language half's imports.
    job = import_module(f"prunelab.jobs.{context.spec.kind}")
    with without_cudnn_attention():
        result = job.run(context, context.spec)
    notes = list(dict.fromkeys(context.progress.notes + result.notes))
    warnings = list(dict.fromkeys(context.progress.warnings + result.warnings))
    return RESULTS[context.spec.kind].model_validate(result.model_dump() | {"notes": notes, "warnings": warnings})
