"""Step `quantise`: round the weights onto a runtime's own grid, so that what is measured is what is saved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from prunelab.calibration.streams import require_replay
from prunelab.errors import InputError
from prunelab.exports import gguf
from prunelab.exports.base import Planned
from prunelab.models.base import Model
from prunelab.models.cuts import apply_cuts, resizing
from prunelab.models.devices import HOST
from prunelab.models.grids import GRIDS, Grid, Quantised
from prunelab.models.int8 import Int8Linear
from prunelab.models.language import LanguageModel
from prunelab.models.layers import any_index, parameter_count
from prunelab.models.matrices import Matrix
from prunelab.results.prune import StepResult
from prunelab.solvers.gptq import Sweep, plainly_rounded
from prunelab.specs.catalogue import QUANTISED_TYPES
from prunelab.specs.steps import QuantiseSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.quantise import budget
from prunelab.steps.quantise.blocks import Plan, round_blocks
from prunelab.steps.quantise.tensors import Tensors, tensors_to_round

GROUPS = (128, 64, 32)  # that vLLM's kernels take
SHORT_ROWS = {"Q4_K": "IQ4_NL", "Q6_K": "Q8_0"}  # for rows that a K type cannot hold
HEAD_TYPES = ("Q6_K", "Q8_0")  # rounding costs more there, so llama-quantize does the same
HEAD_DAMPING = 0.3  # it is surveyed on few tokens, and may be the embedding too


class Quantise(Step[QuantiseSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, tensors = self.spec, tensors_to_round(model, self.spec.format)
        names = {each.tensor_name for each in tensors.all}
        if spec.type == "F16":
            return Scope(names)
        require_replay(model, list(model.blocks.values()))
        model.require_own_weights("precision")
        multiple, padded = self._multiple(model, tensors), {group.consumer for group in model.resizable}
        if odd := [each for each in tensors.all if each.weight.shape[1] % multiple and each.owner not in padded]:
            raise InputError(
                f"{spec.type or 'Each quantised type of GGUF'} needs rows of a multiple of {multiple} weights, and "
                f"those of {any_index(odd[0].name)} have {odd[0].weight.shape[1]}. "
                f"Use --quantise {'F16' if spec.format == 'gguf' else 'W8A16'}."
            )
        if spec.size:
            gguf.check(model, Planned())
            if not earlier:
                self.prepare(model)
                self._spare_bytes(model, self._choices(tensors))
        return Scope(names | model.block_tensor_names(), tensors.notes)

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
        spec, inputs, hessian = self.spec, self.inputs, None
        notes = self._widen(model) if spec.type != "F16" else []
        found = tensors_to_round(model, spec.format)
        if spec.size:
            grids, hessian = self._within_budget(model, found)
        else:
            grids = self._of_one_type(model, found) if spec.type != "F16" else {}
        notes += self._notes_on(found, grids)
        for matrix in found.all:
            if matrix.tensor_name not in grids and spec.format == "gguf":
                _to_float16(matrix)
        for matrix in (each for each in found.plain if each.tensor_name in grids):
            rounded = self._plain(matrix, grids[matrix.tensor_name], hessian if matrix is found.head else None)
            matrix.weight.copy_(rounded.values().view(matrix.weight.shape))
            model.quantised[matrix.tensor_name] = rounded
        if grids:
            blocks = [[each for each in block if each.tensor_name in grids] for block in found.blocks]
            notes += round_blocks(model, Plan(blocks, grids, spec.refits, inputs.keeps_zeros), inputs, "Quantising")
        for matrix in (each for block in found.blocks for each in block if spec.type == "int8"):
            matrix.owner.__class__ = Int8Linear
        return self._result(found, grids, notes)

    def _multiple(self, model: Model, tensors: Tensors) -> int:
        """Of which the rows must be; for W4A16 the largest group that suits the model as it is, or once widened."""
        if self.spec.type != "W4A16":
            return GRIDS["Q4_0"].multiple if self.spec.format == "gguf" else 1
        padded = {group.consumer for group in model.resizable}
        for matrices in (tensors.all, [each for each in tensors.all if each.owner not in padded]):
            if suited := [size for size in GROUPS if all(each.weight.shape[1] % size == 0 for each in matrices)]:
                return suited[0]
        return GROUPS[-1]

    def _widen(self, model: Model) -> list[str]:
        multiple, own = (
            self._multiple(model, tensors_to_round(model, self.spec.format)),
            [each.width for each in model.resizable],
        )
        if (widths := [-(-each // multiple) * multiple for each in own]) == own:
            return []
        apply_cuts(model.resizable, resizing(model.resizable, widths))
        return [f"Added {sum(widths) - sum(own):,} channels of zeros, so that each width is a multiple of {multiple}."]

    def _of_one_type(self, model: Model, tensors: Tensors) -> dict[str, Grid]:
        name, grids = str(self.spec.type), {}
        if self.spec.format != "gguf":
            group = self._multiple(model, tensors) if GRIDS[name].group else None
            dtype = GRIDS[name].scale_dtype if name == "int8" else self.inputs.precision
            grid = replace(GRIDS[name], group=group, scale_dtype=dtype)
            return {each.tensor_name: grid for each in tensors.all if each.weight[0].numel() % grid.multiple == 0}
        for matrix in tensors.all:
            wanted = HEAD_TYPES if matrix is tensors.head and name != "Q8_0" else (name, SHORT_ROWS.get(name, name))
            if suited := [GRIDS[each] for each in wanted if matrix.weight.shape[1] % GRIDS[each].multiple == 0]:
                grids[matrix.tensor_name] = suited[0]
        return grids

    def _choices(self, tensors: Tensors) -> dict[str, budget.Choice]:
        choices, grids = {}, [GRIDS[name] for name in QUANTISED_TYPES["gguf"] if name in GRIDS]
        for matrix in tensors.all:
            needs_zero = self.inputs.keeps_zeros and matrix not in tensors.plain
            suited = [
                each
                for each in grids
                if matrix.weight.shape[1] % each.multiple == 0 and (each.holds_zero or not needs_zero)
            ]
            if suited:
                choices[matrix.tensor_name] = budget.Choice(
                    matrix.owner.get_parameter(matrix.attribute).numel(), suited
                )
        return choices

    def _spare_bytes(self, model: Model, choices: dict[str, budget.Choice]) -> int:
        size = self.spec.size or 0
        most = int(size if size > 1 else size * self.dense_bytes)
        least = gguf.most_bytes(model, {name: each.smallest for name, each in choices.items()})
        if least > most:
            raise InputError(
                f"The smallest GGUF file of this model has {-(-least // 10**4) / 100:.2f} MB, which is more than "
                f"--size {most / 1e6:.2f} MB. Raise that, or prune first, as with --structure channels --sparsity 0.2."
            )
        return most - least

    def _within_budget(self, model: Model, tensors: Tensors) -> tuple[dict[str, Grid], Tensor]:
        choices, checkpoints = self._choices(tensors), self.inputs.checkpoints
        spare = self._spare_bytes(model, choices)
        if not (found := (checkpoints.load_tensors("survey") or ({},))[0]):
            checkpoints.save_tensors("survey", found := budget.survey(model, list(choices), self.inputs))
        sensitivity = {name: float(found[name]) for name in choices}
        return budget.allocate(choices, sensitivity, spare), found[budget.HEAD_HESSIAN]

    def _plain(self, matrix: Matrix, grid: Grid, hessian: Tensor | None) -> Quantised:
        checkpoints, device = self.inputs.checkpoints, self.inputs.device
        if saved := checkpoints.load_tensors(matrix.name):
            return Quantised(grid, **saved[0])
        self.inputs.progress.stage("Quantising the layers outside the blocks")
        weight = matrix.weight.flatten(1).to(device)
        if hessian is None:
            rounded = plainly_rounded(weight, grid).to(HOST)
        else:
            rounded = Sweep(hessian.to(device), matrix.name, HEAD_DAMPING).rounded(weight, grid).to(HOST)
        checkpoints.save_tensors(matrix.name, rounded.tensors)
        return rounded

    def _notes_on(self, tensors: Tensors, grids: dict[str, Grid]) -> list[str]:
        wanted, notes = self.spec.type, []
        if wanted != "F16" and (left := [each for each in tensors.all if each.tensor_name not in grids]):
            notes.append(f"Not quantised, since pruning left rows of an odd length: {_listed(left)}.")
        if wanted in SHORT_ROWS:
            short = [each for each in tensors.all if grids.get(each.tensor_name) is GRIDS[SHORT_ROWS[wanted]]]
            notes += [
                f"{wanted} needs rows of a multiple of 256, so these are {SHORT_ROWS[wanted]}: {_listed(short)}."
            ] * bool(short)
        return notes

    def _result(self, tensors: Tensors, grids: dict[str, Grid], notes: list[str]) -> StepResult:
        rest = "F16" if self.spec.format == "gguf" else "float"
        types = {
            each.tensor_name: grids[each.tensor_name].name if each.tensor_name in grids else rest
            for each in tensors.all
        }
        weights = Counter[str]()
        for matrix in tensors.all:
            weights[types[matrix.tensor_name]] += matrix.weight.numel()
        shares = [f"{name} ({count / weights.total():.0%})" for name, count in weights.most_common()]
        listed = next(iter(weights)) if len(weights) == 1 else f"{', '.join(shares[:-1])} and {shares[-1]}"
        groups = {f", in groups of {each.group}" for each in grids.values() if each.name == "W4A16"}
        return self.result(f"The weights are rounded to {listed}{''.join(groups)}.", types=types, notes=notes)


STEP = Quantise


def _listed(matrices: Sequence[Matrix]) -> str:
    return ", ".join(dict.fromkeys(any_index(each.name).rpartition(".")[2] for each in matrices))


def _to_float16(matrix: Matrix) -> None:
    if not (half := matrix.weight.half()).isfinite().all():
        raise InputError(f"{matrix.name} has weights that float16 cannot hold. Use --quantise Q8_0.")
    matrix.weight.copy_(half)
