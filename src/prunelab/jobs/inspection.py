"""`inspect`: what would be pruned, what not, and the memory that it takes. No weight is loaded."""

from prunelab.models.devices import dtype_name
from prunelab.models.kinds import task_of
from prunelab.models.layers import parameter_count
from prunelab.models.source import locate
from prunelab.results.inspection import Inspection
from prunelab.specs.catalogue import DIGITS_MODEL
from prunelab.specs.jobs import PruneSpec, RecipeSettings, Spec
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


def host_memory(spec: Spec) -> int:
    """Bytes that one worker needs on its host, at a generous guess."""
    shared = {"model", "revision", "trust_remote_code", "window", "calibration_samples"}
    memory = inspect_model(PruneSpec(method="magnitude", sparsity=0.5, **spec.model_dump(include=shared))).memory
    libraries = 4 << 30
    if "activations" in memory:
        assert isinstance(spec, RecipeSettings)
        # A dense and a pruned copy of each, and float32 on the CPU for weights stored in half that.
        return libraries + 4 * (memory["weights"] + memory["activations"])
    images = sum(getattr(spec, key, 0) for key in ("test_size", "calibration_size", "proxy_size"))
    return libraries + 2 * memory["fine-tuning"] + 2 * memory["1,000 images"] * images // 1000
