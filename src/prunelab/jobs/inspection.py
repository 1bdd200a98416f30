"""`inspect`: what would be pruned, what not, and the memory that it takes. No weight is loaded."""

from prunelab.models.devices import dtype_name
from prunelab.models.kinds import task_of
from prunelab.models.layers import parameter_count
from prunelab.models.source import locate
from prunelab.results.inspection import Inspection
from prunelab.specs.catalogue import DIGITS_MODEL
from prunelab.specs.jobs import PruneSpec
from prunelab.tasks.table import TASKS


def inspect_model(spec: PruneSpec) -> Inspection:
    source = None
    if spec.model != DIGITS_MODEL:
        source = locate(spec.model, revision=spec.revision, trust_remote_code=spec.trust_remote_code, weights=False)
    model, facts = TASKS[task_of(source) if source else "image"].inspect(source, spec)
    architecture, parameters = type(model.module).__name__, parameter_count(model.module)
    return Inspection(
        model=spec.model, architecture=architecture, parameters=parameters, dtype=dtype_name(model.dtype), **facts
    )
