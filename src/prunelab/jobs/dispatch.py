"""From a spec's kind to its job."""

from importlib import import_module

from prunelab.files import Json
from prunelab.jobs.context import Context


def run_job(context: Context) -> Json:
    # By name, so that a study on a timm model does not wait for the language half's imports.
    result = import_module(f"prunelab.jobs.{context.spec.kind}").run(context, context.spec)
    return result | {"notes": list(dict.fromkeys(context.notes + result.get("notes", [])))}
