"""A job on a language model, reduced to the sizes and the methods that decide what it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from prunelab.calibration.batches import Calibration, windows_per_batch
from prunelab.calibration.memory import DecoderSizes
from prunelab.formats import FORMATS, Format, QuantScheme
from prunelab.hardware.devices import HOST, pick_dtype
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.streaming import should_stream
from prunelab.specs.inputs import TaskInputs, prune_inputs, shrink_inputs
from prunelab.specs.jobs import PruneSpec, ShrinkSpec
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.resolve import format_of, recipe_of, recipes_of
from prunelab.specs.shrinking import sizes_for
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import ChannelsSpec, DistilSpec
from prunelab.specs.tasks import TASK_RULES
from prunelab.steps.base import Step, StepInputs, step_for
from prunelab.structure.matrices import find_matrices
from prunelab.tasks.own_answers import calibration_window

RULES = TASK_RULES["language"]
SEARCHED_BITS = 4.5  # A search is estimated by a typical candidate: this many bits, and half of the channels.


@dataclass(frozen=True)
class Workload:
    skeleton: LanguageModel  # on the meta device, in the checkpoint's dtype
    inputs: TaskInputs
    specs: list[StepSpec]
    format: Format | None  # of the export, if there is one
    device: torch.device
    dtype: torch.dtype  # that the work is done in
    all_types: Sequence[QuantiseSpec] = ()  # if it makes several files

    @cached_property
    def sizes(self) -> DecoderSizes:
        module, inputs = self.skeleton.module, self.inputs
        window = calibration_window(module.config, inputs)
        batch_size = inputs.batch_size or windows_per_batch("cpu" if self.device.type == "cpu" else "gpu", window)
        windows = max((spec.samples or inputs.calibration_samples for spec in self.specs if spec.reads_data), default=1)
        return DecoderSizes.of(module, find_matrices(module), self.dtype.itemsize, windows, window, batch_size)

    @cached_property
    def streams(self) -> bool:
        return should_stream(self.inputs, self.sizes.parameters, self.dtype)

    @cached_property
    def steps(self) -> list[Step[StepSpec]]:
        inputs = StepInputs(lambda: Calibration([]), HOST, self.skeleton.dtype, all_types=self.all_types)
        return [step_for(spec, inputs) for spec in self.specs]

    @property
    def methods(self) -> list[str]:
        """The methods of `DecoderSizes` that its steps take as much as."""
        return [step.estimated_as for step in self.steps if step.estimated_as]

    @property
    def quantising(self) -> QuantiseSpec | None:
        return next((spec for spec in self.specs if isinstance(spec, QuantiseSpec) and not spec.is_float), None)

    @property
    def scheme(self) -> QuantScheme | None:
        """The scheme of most weights."""
        return typical_scheme(self.quantising) if self.quantising else None


def typical_scheme(spec: QuantiseSpec) -> QuantScheme:
    """Return the step's scheme, or for mixed types one of about their bits. A preset's name has its whole bits."""
    bits = spec.bits or (int(next(filter(str.isdigit, spec.preset))) + 0.5 if spec.preset else SEARCHED_BITS)
    return spec.scheme or min(reversed(FORMATS[spec.format].mixed_schemes), key=lambda scheme: abs(scheme.bits - bits))


def workload_of(spec: PruneSpec | ShrinkSpec, skeleton: LanguageModel, device: torch.device) -> Workload:
    dtype = pick_dtype(spec.dtype, device, skeleton.dtype)
    if isinstance(spec, PruneSpec):
        recipe, *_ = recipes_of(spec, RULES)
        target = FORMATS[format_of(spec, recipe)] if spec.out else None
        return Workload(
            skeleton, prune_inputs(spec, RULES), list(recipe.steps), target, device, dtype, recipe.all_types
        )
    inputs = shrink_inputs(spec, RULES, sizes_for(spec, "questions", on_gpu=device.type != "cpu"))
    target, steps = FORMATS[spec.format], list[StepSpec]()
    if spec.steps:
        steps += recipe_of(spec.steps, RULES, inputs.calibration, inputs.calibration_samples).steps
    else:
        if set(spec.steps_to_use) & {"channels", "heads", "blocks"}:
            steps.append(ChannelsSpec.model_validate({"sparsity": 0.5}))
        if DistilSpec.name in spec.named_steps:  # Otherwise a search leaves it out where it does not fit.
            steps.append(DistilSpec(epochs=spec.distil_epochs))
        if target.schemes and QuantiseSpec.name in spec.steps_to_use:
            options, _ = min(target.candidates(for_speed=False), key=lambda pair: abs(pair[1] - SEARCHED_BITS))
            steps.append(QuantiseSpec(**options))
    return Workload(skeleton, inputs, steps, target if spec.out else None, device, dtype)
