"""Step `quantise`: round the weights to a runtime's own types, so that what is measured is what is saved."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from prunelab.calibration.replay import require_replay
from prunelab.errors import InputError
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.files import digest
from prunelab.formats import FORMATS, Format, QuantScheme
from prunelab.hardware.devices import HOST
from prunelab.hardware.disk_tensors import parts_of
from prunelab.models.base import Model
from prunelab.quantisation.gptq import GPTQSolver, plainly_rounded
from prunelab.quantisation.weights import Int8Linear, QuantisedWeight
from prunelab.results.prune import StepResult
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import QuantiseSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.candidates import CandidateRequest, Candidates, Effort, Phase, StepCandidate
from prunelab.steps.quantise import budget
from prunelab.steps.quantise.blocks import quantise_blocks
from prunelab.steps.quantise.storing import keep_quantised
from prunelab.steps.quantise.tensors import (
    QuantTargets,
    divides,
    fixed_rows,
    notes_on,
    row_multiple,
    schemes_of_type,
    summary_of,
    targets_of,
)
from prunelab.structure.cuts import apply_cuts, resizing
from prunelab.structure.layers import any_index, parameter_count
from prunelab.structure.matrices import Matrix

LOST_ZEROS = "The zeros of this export will not stay. To keep them, prune and quantise its original in one run."


class QuantiseStep(Step[QuantiseSpec]):
    fixes_shapes = True

    @property
    def format(self) -> Format:
        return FORMATS[self.spec.format]

    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec = self.spec
        keeps_zeros = self.inputs.keeps_zeros
        targets = targets_of(model, self.format)
        names = {matrix.tensor_name for matrix in targets.all}
        if spec.is_float:
            return Scope(names)
        require_replay(model)
        model.require_own_weights("precision")
        multiple = row_multiple(spec, model, targets)
        for matrix in fixed_rows(model, targets):
            if not divides(multiple, matrix):
                raise InputError(self.format.odd_rows(spec.type, any_index(matrix.name), matrix.weight.shape[1]))
        if spec.size:
            export_for(spec.format).check(model, PlannedChanges())
            if not earlier:  # Otherwise what will be left is not known yet.
                self.prepare(model)
                self._spare_bytes(model, budget.options_for(targets, self.format, keeps_zeros))
        notes = list(targets.notes)
        if model.source and "weights" in model.source.record.get("structure", "") and not keeps_zeros:
            notes.append(LOST_ZEROS)
        return Scope(names | model.block_tensor_names(), notes)

    @property
    def estimated_as(self) -> str | None:
        return None if self.spec.is_float else "quantise" if self.spec.refits else "SparseGPT"

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        if self.spec.is_float:
            return {}
        scheme = self.spec.scheme
        bits = scheme.bits if scheme and scheme.high - scheme.low < 16 else 8.5  # Only 4-bit levels are packed.
        disk = int(bits / 8 * sum(matrix.weight.numel() for matrix in targets_of(model, self.format).all))
        return self.language_memory(model, disk)

    def prepare(self, original: Model) -> None:
        self.original_bytes = parameter_count(original.module) * self.inputs.precision.itemsize

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec = self.spec
        notes = self._widen(model)
        targets = targets_of(model, self.format)
        head_hessian = None
        if spec.type:
            schemes = schemes_of_type(spec, model, targets, self.inputs.precision)
        else:
            schemes, head_hessian = self._within_budget(model, targets)
        notes += notes_on(spec, targets, schemes)
        schemes = {name: replace(scheme, is_quick=spec.quick) for name, scheme in schemes.items()}
        for name, matrix in {matrix.tensor_name: matrix for matrix in targets.all}.items():
            if self.format.float_type and name not in schemes:
                self._to_float16(matrix)
        for matrix in targets.uncalibrated:
            if scheme := schemes.get(matrix.tensor_name):
                self._quantise_alone(model, matrix, scheme, head_hessian if matrix is targets.head else None)
        blocks = [
            {matrix: schemes[matrix.tensor_name] for matrix in block if matrix.tensor_name in schemes}
            for block in targets.blocks
        ]
        if any(blocks):
            notes += quantise_blocks(model, blocks, self.inputs, refits=spec.refits)
        for block in blocks:
            for matrix, scheme in block.items():
                if scheme.rounds_inputs:
                    matrix.owner.__class__ = Int8Linear
        types = dict.fromkeys((matrix.tensor_name for matrix in targets.all), self.format.float_type or "float")
        types |= {name: scheme.name for name, scheme in schemes.items()}
        return self.result(summary_of(types, targets, schemes), types=types, notes=notes)

    def _widen(self, model: Model) -> list[str]:
        """Add channels of zeros until the type can hold each row, and return a note on any."""
        if self.spec.is_float:
            return []
        multiple = row_multiple(self.spec, model, targets_of(model, self.format))
        widths = [math.ceil(group.width / multiple) * multiple for group in model.resizable]
        if not (added := sum(widths) - sum(group.width for group in model.resizable)):
            return []
        apply_cuts(model.resizable, resizing(model.resizable, widths))
        return [f"Added {added:,} channels of zeros, so that each width is a multiple of {multiple}."]

    def _spare_bytes(self, model: Model, options: dict[str, budget.TensorOptions]) -> int:
        """Return the bytes that the budget leaves once each tensor has its smallest type."""
        if bits := self.spec.bits:
            spare = [int(tensor.weights * (bits - tensor.schemes[0].bits) / 8) for tensor in options.values()]
            return max(0, sum(spare))
        size = self.spec.size or 0
        smallest = {name: tensor.schemes[0] for name, tensor in options.items()}
        limit = int(size if size > 1 else size * self.original_bytes)
        needed = export_for(self.spec.format).max_bytes(model, smallest)
        if needed > limit:
            raise InputError(
                f"The smallest {self.spec.format.upper()} file of this model has {math.ceil(needed / 1e4) / 100:.2f} "
                f"MB, which is more than --size {limit / 1e6:.2f} MB. Raise that, or prune more, as with --structure "
                "channels."
            )
        return limit - needed

    def _within_budget(self, model: Model, targets: QuantTargets) -> tuple[dict[str, QuantScheme], Tensor]:
        """Return a scheme for each tensor, and the Hessian of the head."""
        options = budget.options_for(targets, self.format, self.inputs.keeps_zeros)
        spare = self._spare_bytes(model, options)
        measure = partial(budget.sensitivities, model, list(options), self.inputs)
        if self.spec.quick:  # Any model with these tensors will do.
            measured = self.inputs.shared.remembered_tensors(f"rounding-{digest(list(options))}", measure)
        else:
            measured = self.inputs.checkpoints.remembered_tensors("survey", measure)
        sensitivity = {name: float(measured[name]) for name in options}
        return budget.choose_schemes(options, sensitivity, spare), measured[budget.HEAD_HESSIAN]

    def _quantise_alone(self, model: Model, matrix: Matrix, scheme: QuantScheme, hessian: Tensor | None) -> None:
        checkpoints, device, ranks = self.inputs.checkpoints, self.inputs.device, self.inputs.ranks

        def compute() -> dict[str, Tensor]:
            self.inputs.progress.stage("Quantising what needs no calibration")
            weight = matrix.weight.flatten(1).to(device)
            if hessian is None:
                return plainly_rounded(weight, scheme, ranks).to(HOST).packed()
            return GPTQSolver(hessian.to(device), matrix.name, ranks).rounded(weight, scheme).to(HOST).packed()

        tensors = checkpoints.remembered_tensors(matrix.name, compute)
        if model.scratch and (file := checkpoints.own_file(matrix.name)):
            tensors = model.scratch.tensors_in(file)
        quantised = QuantisedWeight.unpacked(scheme, tensors).to(HOST)
        if not model.is_streamed:
            matrix.weight.copy_(quantised.values().view(matrix.weight.shape))
        keep_quantised(model, {matrix: quantised}, {})

    def _to_float16(self, matrix: Matrix) -> None:
        """Round the whole tensor that the matrix is part of."""
        weight = matrix.owner.get_parameter(matrix.attribute).detach()
        for rows in parts_of(weight):
            if not (half := weight[rows].half()).isfinite().all():
                finest = self.format.schemes[0].name
                raise InputError(f"{matrix.name} has weights that float16 cannot hold. Use --quantise {finest}.")
            weight[rows].copy_(half)


def quantise_candidates(request: CandidateRequest) -> Candidates:
    settings, target = request.settings, FORMATS[request.settings.format]
    if not target.schemes:
        raise InputError(f"{target.name} holds no quantised weights. Give another --format.")
    items: list[StepCandidate] = []
    for options, bits in target.candidates(for_speed=bool(settings.speedup)):
        spec = QuantiseSpec(**options)
        # The finest type is always offered, so that the step's own check can say why it does not fit.
        if not items or not spec.type or spec.type in request.rules.types:
            items.append(StepCandidate(spec, 16 - bits, 4.0**-bits))
    return Candidates(
        items,
        Phase.QUANTISATION,
        _configure,
        # Quantising saves no FLOPs, so a search for fewer would never choose it.
        is_required=target.always_quantises or bool(settings.flops and QuantiseSpec.name in settings.use),
        scales_the_rest=True,
        is_recoverable=False,
        # Where one type is no faster, the other may be. Among mixed types, the second trial has about 5.6 bits.
        trial_depths=(1.0, 0.0 if len(items) == 2 else 0.9),
        fill_size=lambda spec, max_bytes: QuantiseSpec(size=max_bytes) if spec.bits else spec,
    )


def _configure(spec: QuantiseSpec, recipe: Sequence[StepSpec], effort: Effort) -> StepSpec:
    if effort.is_quick:
        return effort.with_calibration(spec, effort.sizes.quick, quick=spec.is_coarse or None)
    gains_from_data = spec.is_coarse or (spec.scheme and spec.scheme.rounds_inputs)
    return effort.with_calibration(spec, effort.sizes.quantising if gains_from_data else effort.sizes.quick)
