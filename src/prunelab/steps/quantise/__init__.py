"""Step `quantise`: round the weights onto a runtime's own grid, so that what is measured is what is saved."""

from dataclasses import replace

import torch
from torch import Tensor

from prunelab.calibration.streams import require_replay
from prunelab.errors import InputError
from prunelab.exports import gguf
from prunelab.exports.base import PlannedChanges
from prunelab.files import digest
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.quantisation.gptq import Sweep, plainly_rounded
from prunelab.quantisation.int8 import Int8Linear
from prunelab.quantisation.weights import QuantisedWeight, QuantScheme
from prunelab.results.prune import StepResult
from prunelab.specs.steps import QuantiseSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.quantise import budget
from prunelab.steps.quantise.blocks import QuantisationPlan, round_blocks
from prunelab.steps.quantise.tensors import Tensors, tensors_to_round
from prunelab.steps.quantise.types import divides, fixed_rows, grids_of_type, notes_on, row_multiple, summary_of
from prunelab.structure.cuts import apply_cuts, resizing
from prunelab.structure.layers import any_index, parameter_count
from prunelab.structure.matrices import Matrix

LOST_ZEROS = "The zeros of this export will not stay. To keep them, prune and quantise its original in one run."


class QuantiseStep(Step[QuantiseSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, tensors = self.spec, tensors_to_round(model, self.spec.format)
        names = {each.tensor_name for each in tensors.all}
        if spec.type == "F16":
            return Scope(names)
        require_replay(model, list(model.blocks.values()))
        model.require_own_weights("precision")
        multiple = row_multiple(spec, model, tensors)
        if odd := next((each for each in fixed_rows(model, tensors) if not divides(multiple, each)), None):
            raise InputError(
                f"{spec.type or 'Each quantised type of GGUF'} needs rows of a multiple of {multiple} weights, and "
                f"those of {any_index(odd.name)} have {odd.weight.shape[1]}. "
                f"Use --quantise {'F16' if spec.format == 'gguf' else 'W8A16'}."
            )
        if spec.size:
            gguf.check(model, PlannedChanges())
            if not earlier:  # else what will be left is not known yet
                self.prepare(model)
                self._spare_bytes(model, budget.choices_for(tensors, self.inputs.keeps_zeros))
        loses_zeros = (
            model.source and "weights" in model.source.record.get("structure", "") and not self.inputs.keeps_zeros
        )
        return Scope(names | model.block_tensor_names(), tensors.notes + [LOST_ZEROS] * bool(loses_zeros))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        if not self.spec.reads_data:
            return {}
        disk = sum(each.weight.numel() for each in tensors_to_round(model, self.spec.format).all)
        like = "quantise" if self.spec.refits else "SparseGPT"
        return self.language_memory(model, like, disk) if isinstance(model, LanguageModel) else {"disk": disk}

    def prepare(self, dense: Model) -> None:
        self.dense_bytes = parameter_count(dense.module) * self.inputs.precision.itemsize

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs = self.spec, self.inputs
        notes = self._widen(model) if spec.type != "F16" else []
        found = tensors_to_round(model, spec.format)
        grids, head_hessian = (
            self._within_budget(model, found)
            if spec.type is None
            else (grids_of_type(spec, model, found, inputs.precision), None)
        )
        notes += notes_on(spec.type, found, grids)
        grids = {name: replace(grid, is_quick=True) for name, grid in grids.items()} if spec.quick else grids
        for matrix in found.all if spec.format == "gguf" else []:
            if matrix.tensor_name not in grids:
                _to_float16(matrix)
        for matrix in (each for each in found.plain if each.tensor_name in grids):
            rounded = self._plain(matrix, grids[matrix.tensor_name], head_hessian if matrix is found.head else None)
            matrix.weight.copy_(rounded.values().view(matrix.weight.shape))
            model.quantised[matrix.tensor_name] = rounded
        blocks = [[each for each in block if each.tensor_name in grids] for block in found.blocks]
        if any(blocks):
            plan = QuantisationPlan(
                blocks, grids, spec.refits, inputs.keeps_zeros, is_decoder=isinstance(model, LanguageModel)
            )
            notes += round_blocks(model, plan, inputs)
        for matrix in (each for block in blocks for each in block if spec.type == "int8"):
            matrix.owner.__class__ = Int8Linear
        types = dict.fromkeys((each.tensor_name for each in found.all), "F16" if spec.format == "gguf" else "float")
        types |= {name: grid.name for name, grid in grids.items()}
        return self.result(summary_of(types, found, grids), types=types, notes=notes)

    def _widen(self, model: Model) -> list[str]:
        multiple = row_multiple(self.spec, model, tensors_to_round(model, self.spec.format))
        own = [each.width for each in model.resizable]
        if (widths := [-(-each // multiple) * multiple for each in own]) == own:
            return []
        apply_cuts(model.resizable, resizing(model.resizable, widths))
        return [f"Added {sum(widths) - sum(own):,} channels of zeros, so that each width is a multiple of {multiple}."]

    def _spare_bytes(self, model: Model, choices: dict[str, budget.TensorOptions]) -> int:
        if bits := self.spec.bits:
            return max(0, sum(int(each.weights * (bits - each.smallest.bits) / 8) for each in choices.values()))
        size = self.spec.size or 0
        most = int(size if size > 1 else size * self.dense_bytes)
        least = gguf.most_bytes(model, {name: each.smallest for name, each in choices.items()})
        if least > most:
            raise InputError(
                f"The smallest GGUF file of this model has {-(-least // 10**4) / 100:.2f} MB, which is more than "
                f"--size {most / 1e6:.2f} MB. Raise that, or prune more, as with --structure channels."
            )
        return most - least

    def _within_budget(self, model: Model, tensors: Tensors) -> tuple[dict[str, QuantScheme], Tensor]:
        choices, checkpoints = budget.choices_for(tensors, self.inputs.keeps_zeros), self.inputs.checkpoints
        spare = self._spare_bytes(model, choices)
        name = "survey"
        if self.spec.quick:  # any model with these tensors will do
            checkpoints, name = self.inputs.shared, f"rounding-{digest(list(choices))}"
        found, _ = checkpoints.load_tensors(name) or ({}, {})
        if not found:
            checkpoints.save_tensors(name, found := budget.survey(model, list(choices), self.inputs))
        sensitivity = {name: float(found[name]) for name in choices}
        return budget.allocate(choices, sensitivity, spare), found[budget.HEAD_HESSIAN]

    def _plain(self, matrix: Matrix, grid: QuantScheme, hessian: Tensor | None) -> QuantisedWeight:
        checkpoints, device = self.inputs.checkpoints, self.inputs.device
        if saved := checkpoints.load_tensors(matrix.name):
            return QuantisedWeight(grid, **saved[0])
        self.inputs.progress.stage("Quantising what needs no calibration")
        weight = matrix.weight.flatten(1).to(device)
        if hessian is None:
            rounded = plainly_rounded(weight, grid).to(HOST)
        else:
            rounded = Sweep(hessian.to(device), matrix.name).rounded(weight, grid).to(HOST)
        checkpoints.save_tensors(matrix.name, rounded.tensors)
        return rounded


def _to_float16(matrix: Matrix) -> None:
    if not (half := matrix.weight.half()).isfinite().all():
        raise InputError(f"{matrix.name} has weights that float16 cannot hold. Use --quantise Q8_0.")
    matrix.weight.copy_(half)
