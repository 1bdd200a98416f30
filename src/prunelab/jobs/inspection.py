"""`inspect`: what would be pruned, what not, and the memory that it takes. Only an export of cut heads is loaded."""

from functools import partial

from prunelab.calibration.memory import REFIT_RECORDINGS
from prunelab.hardware.devices import dtype_name
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.towers import Towers
from prunelab.models.source import locate
from prunelab.results.inspection import Inspection
from prunelab.specs.catalogue import DIGITS_MODEL
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ShrinkSpec, Spec
from prunelab.specs.shrinking import TEXT_WINDOW, sizes_for
from prunelab.specs.steps import DistilSpec
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.layers import parameter_count
from prunelab.tasks.table import TASKS

WORKING_BYTES = 8 << 30  # the libraries, and a batch on its way
USUAL_THOUSAND = 1 << 30  # examples of another kind: as much as the features of recordings


def inspect_model(spec: PruneSpec) -> Inspection:
    located = partial(locate, spec.model, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    source = None if spec.model == DIGITS_MODEL else located(weights=False)
    model, facts = TASKS[task_of(source) if source else "image"].inspect(source, spec)
    record = source.record if source else {}
    may_have_cut_heads = record.keys() & {"heads", "head_sizes"} or isinstance(model, Towers)
    if source and record.get("needs_load_pruned") and may_have_cut_heads:
        model = TASKS[task_of(source)].open(located())
    architecture, parameters = type(model.module).__name__, parameter_count(model.module)
    return Inspection(
        model=spec.model, architecture=architecture, parameters=parameters, dtype=dtype_name(model.dtype), **facts
    )


def host_memory(spec: Spec, *, distils: bool = False) -> int:
    """Bytes that one worker needs on its host, at a generous guess."""
    if isinstance(spec, ShrinkSpec):  # it keeps the dense model beside the pruned one, and may distil
        like = spec.model_dump(include={"model", "revision", "trust_remote_code", "device", "slurm_gpus"})
        sizes = sizes_for(spec, "examples")
        like |= {"window": spec.window or TEXT_WINDOW, "test_size": sizes.test, "calibration_size": sizes.distil}
        return 3 * host_memory(PruneSpec(**like, structure="channels", sparsity=0.5), distils=True) // 2
    shared = {"model", "revision", "trust_remote_code", "window", "calibration_samples"}
    memory = inspect_model(PruneSpec(method="magnitude", sparsity=0.5, **spec.model_dump(include=shared))).memory
    if "activations" not in memory:
        images = sum(getattr(spec, key, 0) for key in ("test_size", "calibration_size", "proxy_size"))
        return (
            WORKING_BYTES + 2 * memory["fine-tuning"] + 2 * memory.get("1,000 images", USUAL_THOUSAND) * images // 1000
        )
    assert isinstance(spec, PruneSpec | ProbeSpec)
    # An export is checked beside the pruned model and its source. Activations come here when the card is full.
    size = 3 * memory["weights"] + (2 + REFIT_RECORDINGS) * memory["activations"]
    if spec.device == "cpu" or not spec.slurm_gpus:  # it works in float32, on weights that may be stored in half that
        size = 2 * (size + memory["device, SparseGPT"])
    distils = distils or any(
        isinstance(step, DistilSpec) for recipe in recipes_of(spec, TASK_RULES["language"]) for step in recipe.steps
    )
    return WORKING_BYTES + size + memory["distil's optimiser"] * distils
