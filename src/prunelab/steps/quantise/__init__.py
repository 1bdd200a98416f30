"""Step `quantise`: round the weights to a runtime's own types, so that what is measured is what is saved."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor

from prunelab.calibration.replay import require_replay
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.exports.base import TensorLimits, export_for
from prunelab.formats import FORMATS, Format, QuantScheme
from prunelab.hardware.devices import HOST, dtype_name
from prunelab.hardware.disk_tensors import parts_of
from prunelab.models.base import Model
from prunelab.models.rounded_inputs import round_inputs
from prunelab.quantisation.gptq import GPTQSolver, plainly_rounded
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.results.prune import StepResult
from prunelab.specs.quantising import QuantiseSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.quantise.blocks import BlockSettings, quantise_blocks
from prunelab.steps.quantise.budget import TypeChooser
from prunelab.steps.quantise.input_ranges import global_input_scales
from prunelab.steps.quantise.storing import keep_quantised
from prunelab.steps.quantise.tensors import (
    QuantTargets,
    divides,
    fixed_rows,
    mean_bits,
    notes_on,
    row_multiple,
    summary_of,
    targets_of,
)
from prunelab.steps.quantise.tuning import TUNED_BELOW_BITS, ScaleTuning
from prunelab.structure.cuts import apply_cuts, resizing
from prunelab.structure.layers import any_index, parameter_count
from prunelab.structure.matrices import Matrix, reorder_inputs

LOST_ZEROS = "The zeros of this export will not stay. To keep them, prune and quantise its original in one run."


class QuantiseStep(Step[QuantiseSpec]):
    fixes_shapes = True
    follows_changes = False  # whether an earlier step changes the model
    original_bytes = 0

    @property
    def format(self) -> Format:
        return FORMATS[self.spec.format]

    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, self.follows_changes = self.spec, bool(earlier)
        targets = targets_of(model, self.format, spec.skip, self._own_limits(model))
        names = {matrix.tensor_name for matrix in (*targets.all, *targets.skipped)}
        if spec.is_float:
            return Scope(names)
        require_replay(model, allows_shared_kv=True)
        model.require_own_weights("precision")
        multiple = row_multiple(spec, model, targets)
        # Where the format has a float type, a layer with short rows can take that.
        for matrix in targets.uncalibrated if self.format.float_type else fixed_rows(model, targets):
            if not divides(multiple, matrix):
                raise InputError(self.format.odd_rows(spec.type, any_index(matrix.name), matrix.weight.shape[1]))
        # After other steps, what will be left is not known yet.
        if (spec.size or spec.preset) and self.inputs.ranks.is_first and not earlier:
            self.prepare(model)
            TypeChooser(model, targets, self.inputs, self.original_bytes).spare_bytes(spec)
        notes = list(targets.notes)
        if model.source and "weights" in model.source.record.get("structure", "") and not self.inputs.keeps_zeros:
            notes.append(LOST_ZEROS)
        return Scope(names | model.block_tensor_names(), notes)

    @property
    def estimated_as(self) -> str | None:
        return None if self.spec.is_float else "quantise" if self.spec.refits else "SparseGPT"

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        if self.spec.is_float:
            return {}
        schemes = [spec.scheme for spec in self.inputs.all_types or [self.spec] if not spec.is_float]
        # Only levels of up to 4 bits are packed.
        bits = sum(max(4, scheme.bits) if scheme and scheme.high - scheme.low < 16 else 8.5 for scheme in schemes)
        disk = int(bits / 8 * sum(matrix.weight.numel() for matrix in targets_of(model, self.format).all))
        return self.language_memory(model, disk)

    def prepare(self, original: Model) -> None:
        self.original_bytes = parameter_count(original.module) * self.inputs.precision.itemsize

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec = self.spec
        notes = self._widen(model)
        if notes or self.follows_changes:
            model.layout = None
        limits = TensorLimits(**self.inputs.ranks.value_from(0, asdict(self._own_limits(model))))
        targets = targets_of(model, self.format, spec.skip, limits)
        for matrix in targets.all:
            if order := limits.input_orders.get(matrix.tensor_name):
                reorder_inputs(matrix, order)
        chooser = TypeChooser(model, targets, self.inputs, self.original_bytes)
        schemes = chooser.schemes(spec)
        notes += notes_on(spec, targets, schemes)
        model.float_type, model.file_type = spec.type if spec.is_float else None, spec.preset
        for name, matrix in {matrix.tensor_name: matrix for matrix in (*targets.all, *targets.skipped)}.items():
            if self.format.float_type and name not in schemes:
                self._to_16_bits(matrix)
        tuning = self._tuning(model, targets, schemes)
        others = [chooser.schemes(other) for other in self.inputs.all_types if self._shares_calibration(other)]
        notes += self._quantise_blocks(model, targets, [schemes, *others], limits)
        # These come last, so that the blocks' calibration does not depend on the embedding's type.
        for matrix in targets.uncalibrated:
            if scheme := schemes.get(matrix.tensor_name):
                hessian = chooser.head_hessian if matrix is targets.head and spec.mixes_types else None
                self._quantise_alone(model, matrix, scheme, hessian)
        types = dict.fromkeys((matrix.tensor_name for matrix in (*targets.all, *targets.skipped)), self._float_name)
        types |= {name: scheme.name for name, scheme in schemes.items()}
        summary = summary_of(types, targets, schemes)
        return self.result(f"{summary} {tuning.apply()}" if tuning else summary, types=types, notes=notes)

    @property
    def _float_name(self) -> str:
        return (self.spec.type if self.spec.is_float else self.format.float_type) or "float"

    def _shares_calibration(self, other: QuantiseSpec) -> bool:
        """A refit needs the activations that its own rounded layers give, so it can share none."""
        return not (self.spec.refits or other.refits or other.is_float) and other.is_coarse == self.spec.is_coarse

    @property
    def _own_checkpoints(self) -> Checkpoints:
        checkpoints = self.inputs.checkpoints
        return checkpoints.within(str(self.spec.type)) if self.inputs.all_types else checkpoints

    def _own_limits(self, model: Model) -> TensorLimits:
        """Only the first rank learns them, since that may convert the whole model."""
        if not self.inputs.ranks.is_first or not (self.inputs.is_written or self.spec.size or self.spec.preset):
            return TensorLimits()
        export = export_for(self.spec.format)
        export.require_setup(dtype_name(model.dtype))
        return export.limits(model, self.inputs.progress)

    def _widen(self, model: Model) -> list[str]:
        """Add channels of zeros until the type can hold each row, and return a note on any."""
        if self.spec.is_float or model.template or export_for(self.spec.format).rules_for(model).is_converted:
            return []
        multiple = row_multiple(self.spec, model, targets_of(model, self.format))
        widths = [math.ceil(group.width / multiple) * multiple for group in model.resizable]
        if not (added := sum(widths) - sum(group.width for group in model.resizable)):
            return []
        apply_cuts(model.resizable, resizing(model.resizable, widths))
        model.changed |= model.tensor_names([module for group in model.resizable for module in group.modules])
        return [f"Added {added:,} channels of zeros, so that each width is a multiple of {multiple}."]

    def _tuning(self, model: Model, targets: QuantTargets, schemes: Mapping[str, QuantScheme]) -> ScaleTuning | None:
        """Prepare the tuning of the scales, if there is to be one. It reads the model before that is rounded."""
        spec = self.spec
        matrices = [matrix for block in targets.blocks for matrix in block if matrix.tensor_name in schemes]
        # An expert is a slice of a tensor, and has no output of its own to scale.
        matrices = [matrix for matrix in matrices if matrix.expert is None]
        if not spec.may_tune or not matrices or spec.tune is False:
            return None
        if not spec.tune and (spec.quick or mean_bits(matrices, schemes) >= TUNED_BELOW_BITS):
            return None
        return ScaleTuning(model, matrices, self.inputs, self._own_checkpoints)

    def _quantise_blocks(
        self, model: Model, targets: QuantTargets, files: Sequence[Mapping[str, QuantScheme]], limits: TensorLimits
    ) -> list[str]:
        """`files` has this step's own schemes, and then those of all the files that share its calibration."""
        spec, (own, *_) = self.spec, files
        blocks = [
            {each: own[each.tensor_name] for each in block if each.tensor_name in own} for block in targets.blocks
        ]
        if not any(blocks):
            return []
        shared = {name: list(dict.fromkeys(schemes[name] for schemes in files[1:] or files)) for name in own}
        loses_much = spec.is_coarse or bool(spec.scheme and spec.scheme.has_fp8_levels)
        weighs_attention = spec.refits or (loses_much and not spec.quick)
        settings = BlockSettings(spec.refits, weighs_attention, shared, set(limits.fixed))
        checkpoints = self._own_checkpoints
        if files[1:]:
            checkpoints = self.inputs.checkpoints.within("coarse" if spec.is_coarse else "fine")
        notes = quantise_blocks(model, blocks, replace(self.inputs, checkpoints=checkpoints), settings)
        if spec.scheme and spec.scheme.input_type == "fp4":
            model.input_scales = global_input_scales(model, [list(block) for block in blocks], self.inputs)
        round_inputs(model, {matrix: scheme.input_type for block in blocks for matrix, scheme in block.items()})
        return notes

    def _quantise_alone(self, model: Model, matrix: Matrix, scheme: QuantScheme, hessian: Tensor | None) -> None:
        checkpoints, device, ranks = self.inputs.checkpoints, self.inputs.device, self.inputs.ranks
        if self.inputs.all_types:  # Files that round it alike do so only once.
            checkpoints = checkpoints.within(f"{scheme.name}-{'plain' if hessian is None else 'calibrated'}")

        def compute() -> dict[str, Tensor]:
            self.inputs.progress.stage("Quantising the layers outside the blocks")
            weight = matrix.weight.flatten(1).to(device)
            if hessian is None:
                return plainly_rounded(weight, scheme, ranks).to(HOST).packed()
            solver = GPTQSolver(hessian.to(device, copy=True), matrix.name, ranks)
            return solver.rounded(weight, scheme).to(HOST).packed()

        tensors = checkpoints.remembered_tensors(matrix.name, compute)
        if model.scratch and (file := checkpoints.own_file(matrix.name)):
            tensors = model.scratch.tensors_in(file)
        quantised = QuantisedWeight.unpacked(scheme, tensors).to(HOST)
        if not model.is_streamed:
            matrix.weight.copy_(quantised.values().view(matrix.weight.shape))
        keep_quantised(model, {matrix: quantised}, {})

    def _to_16_bits(self, matrix: Matrix) -> None:
        """Round the whole tensor that the matrix is part of."""
        weight = matrix.owner.get_parameter(matrix.attribute).detach()
        dtype = torch.bfloat16 if self.spec.type and self.spec.type == self.format.bfloat_type else torch.float16
        for rows in parts_of(weight):
            if not (rounded := weight[rows].to(dtype)).isfinite().all():
                remedy = self.format.bfloat_type or self.format.schemes[0].name
                raise InputError(f"{matrix.name} has weights that float16 cannot hold. Use --quantise {remedy}.")
            weight[rows].copy_(rounded)
