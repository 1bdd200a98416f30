"""`inspect`: what would be pruned, what not, and the memory that it takes. Only an export of cut heads is loaded."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prunelab.calibration.memory import REFIT_RECORDINGS
from prunelab.estimates.footprint import footprint_of, workload_for
from prunelab.estimates.space import LIBRARY_BYTES, space_of
from prunelab.estimates.workload import Workload
from prunelab.files import Json
from prunelab.formats import format_of_type
from prunelab.hardware.devices import dtype_name, pick_device
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.image import new_digits_vit
from prunelab.models.source import locate
from prunelab.results.machine import Inspection
from prunelab.specs.choices import DIGITS_MODEL, is_served
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ShrinkSpec, Spec
from prunelab.specs.resolve import recipes_of
from prunelab.specs.settings import RecipeSettings
from prunelab.specs.shrinking import TEXT_WINDOW, sizes_for
from prunelab.specs.steps import DistilSpec
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.layers import parameter_count
from prunelab.tasks.multi_input import MultiInputTask
from prunelab.tasks.table import TASKS

WORKING_BYTES = 8 << 30  # for the libraries, and a batch on its way
SMALL_CARD = 24 * 10**9  # bytes; a login node cannot see the cards
THOUSAND_EXAMPLES = 1 << 30  # bytes of examples other than images: as much as the features of recordings
USUAL_JOBS: tuple[Json, ...] = (
    {"quantise": format_of_type(None).search_types[-1]},
    {"sparsity": 0.5},
    {"structure": "channels", "sparsity": 0.25},
)


def inspect_model(spec: PruneSpec) -> Inspection:
    return _inspect(spec, spec)


def with_footprints(facts: Inspection, spec: PruneSpec) -> Inspection:
    """Add what the usual jobs take with a language model, under the spec's device and calibration."""
    if facts.window is None:
        return facts
    source = locate(spec.model, revision=spec.revision, trust_remote_code=spec.trust_remote_code, weights=False)
    device = pick_device(spec.device.partition(",")[0])
    shared = spec.model_dump(include={"model", "dtype", "stream", "window", "calibration_samples"}) | {"out": "out"}
    footprints = {}
    for settings in USUAL_JOBS:
        if work := workload_for(PruneSpec.model_validate(shared | settings), source, device):
            footprints[" ".join(f"--{key} {value}" for key, value in settings.items())] = footprint_of(work)
    return facts.model_copy(update={"footprints": footprints or None})


def _inspect(spec: Spec, settings: RecipeSettings) -> Inspection:
    located = partial(locate, spec.model, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    source = None if spec.model == DIGITS_MODEL else located(weights=False)
    kind = TASKS[task_of(source) if source else "image"]
    model: Any = kind.open(source, weights=False) if source else new_digits_vit(list("0123456789"))
    facts = kind.describe(model, settings)
    record = source.record if source else {}
    may_have_cut_heads = "heads" in record or "head_sizes" in record or issubclass(kind, MultiInputTask)
    if record.get("needs_load_pruned") and may_have_cut_heads:  # Only the weights show the heads that are left.
        model = kind.open(located())
    architecture = type(model.module).__name__
    parameters = parameter_count(model.module)
    return Inspection(
        model=spec.model, architecture=architecture, parameters=parameters, dtype=dtype_name(model.dtype), **facts
    )


def host_memory(spec: Spec) -> int:
    """Return a generous guess at the bytes that one worker needs on its host."""
    if isinstance(spec, PruneSpec | ShrinkSpec) and spec.model != DIGITS_MODEL:
        source = locate(spec.model, revision=spec.revision, trust_remote_code=spec.trust_remote_code, weights=False)
        on_gpu = spec.device != "cpu" and spec.slurm_gpus
        work = workload_for(spec, source, torch.device("meta" if on_gpu else "cpu"))
        if work and not work.inputs.needs_whole_model and spec.stream != "never":
            return _streamed_host_memory(work, on_gpu=bool(on_gpu))
    if isinstance(spec, ProbeSpec) and is_served(spec.model):  # Its files are mapped, and one model runs at a time.
        sizes_on_disk = [
            Path(name).stat().st_size for name in (spec.model, *spec.pruned_models) if Path(name).is_file()
        ]
        return WORKING_BYTES + 2 * max(sizes_on_disk, default=0)
    if isinstance(spec, ShrinkSpec):
        sizes = sizes_for(spec, "examples")
        settings = RecipeSettings.model_validate({"window": spec.window or TEXT_WINDOW})
        # It keeps the original beside the pruned model.
        return 3 * _host_memory(spec, settings, sizes.test + sizes.development + sizes.distil, distils=True) // 2
    settings = RecipeSettings.model_validate(spec.model_dump(include={"window", "calibration_samples"}))
    examples = sum(getattr(spec, key, 0) for key in ("test_size", "calibration_size", "proxy_size"))
    return _host_memory(spec, settings, examples)


def _streamed_host_memory(work: Workload, *, on_gpu: bool) -> int:
    """A task that gets this much holds a small model in memory, and streams a large one."""
    inputs = work.inputs.model_copy(update={"stream": "always"})
    space = space_of(replace(work, inputs=inputs), WORKING_BYTES, SMALL_CARD if on_gpu else None)
    return WORKING_BYTES + space.host - LIBRARY_BYTES


def _host_memory(spec: Spec, settings: RecipeSettings, examples: int, *, distils: bool = False) -> int:
    memory = _inspect(spec, settings).memory
    if "activations" not in memory:
        data = memory.get("1,000 images", THOUSAND_EXAMPLES) * examples
        return WORKING_BYTES + 2 * memory["fine-tuning"] + 2 * data // 1000
    # An export is checked beside the pruned model and its source. Activations come here when the card is full.
    size = 3 * memory["weights"] + (2 + REFIT_RECORDINGS) * memory["activations"]
    if spec.device == "cpu" or not spec.slurm_gpus:  # It works in float32, on weights that may be stored in half that.
        size = 2 * (size + memory["device, SparseGPT"])
    recipes = recipes_of(spec, TASK_RULES["language"]) if isinstance(spec, PruneSpec | ProbeSpec) else []
    if distils or any(isinstance(step, DistilSpec) for recipe in recipes for step in recipe.steps):
        size += memory["distil's optimiser"]
    return WORKING_BYTES + size
