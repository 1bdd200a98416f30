"""Step `zeros`: unstructured sparsity by magnitude, Wanda or SparseGPT.

Each block is calibrated on the output of the pruned ones before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prunelab.calibration.augmentation import augmented, copies_for
from prunelab.calibration.block_loop import BlockEditor, BlockReport, CurrentBlock, edit_blocks, notes_of
from prunelab.calibration.memory import REFIT_RECORDINGS
from prunelab.calibration.moments import MomentKind, Moments, gather_moments, hessians_towards_original
from prunelab.calibration.replay import Stream, require_replay
from prunelab.errors import InputError
from prunelab.models.base import Model, TextModel
from prunelab.results.prune import BlockError, StepResult
from prunelab.solvers.least_squares import ValidationRows, damp, fit_sparse, nearest_on_mask, sparse_ridge
from prunelab.solvers.masks import Pattern, cast_keeping_nonzeros, magnitude_mask, wanda_mask
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.sweep import factorise
from prunelab.specs.steps import UnstructuredSpec
from prunelab.specs.values import n_and_m
from prunelab.steps.base import Scope, Step
from prunelab.steps.unstructured.allocation import block_sparsities
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import Coverage, Matrix, find_matrices

MEMORY_LIKE = {"magnitude": "Wanda", "wanda": "Wanda", "sparsegpt": "SparseGPT", "refit": "auto"}


class UnstructuredStep(Step[UnstructuredSpec]):
    def coverage(self, model: Model) -> Coverage:
        pattern = n_and_m(self.spec.pattern)
        return find_matrices(model.module, self.spec.include, self.spec.skip, pattern[1] if pattern else None)

    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, coverage = self.spec, self.coverage(model)
        listed = len(spec.block_sparsity or ())
        if listed and listed != len(coverage.blocks):
            raise InputError(f"--block-sparsity has {listed} values for {len(coverage.blocks)} blocks.")
        if spec.solver == "refit" and any(matrix.is_routed for matrix in coverage.matrices):
            raise InputError("The refit does not work on a mixture of experts. Add --no-refit.")
        if spec.allocation == "search":
            model.require_token_head("--allocation search")
        require_replay(model, list(model.blocks.values()), "Try --structure channels with a method such as taylor.")
        tensors = {matrix.tensor_name for matrix in coverage.matrices}
        return Scope(tensors, [f"Left dense: {line}." for line in coverage.left_dense()])

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        disk = self.inputs.precision.itemsize * sum(matrix.weight.numel() for matrix in self.coverage(model).matrices)
        return self.language_memory(model, MEMORY_LIKE[self.spec.solver], disk, self._copies)

    @property
    def _copies(self) -> int:
        """How many copies of each calibration row, with words swapped, it also reads."""
        return copies_for(self.inputs.calibration()) if self.spec.solver == "refit" else 0

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, coverage, notes = self.spec, self.coverage(model), []
        allocate = partial(block_sparsities, model, coverage, spec, self.inputs)
        sparsities = self.inputs.checkpoints.remembered("allocation", list[float], allocate)
        if copies := self._copies:
            rows = len(self.inputs.calibration().inputs)
            notes.append(f"{rows} passages are few, so the refit also read {copies * rows} copies with words swapped.")
        reports = self.prune_blocks(model, coverage, sparsities)
        errors = [report.error for report in reports if report.error is not None]
        zeros, size = coverage.zero_counts()
        return self.result(
            f"{zeros / size:.1%} of the blocks' linear weights are zero, by {spec.method}.",
            sparsity=zeros / size,
            pattern=spec.pattern,
            zeros=zeros,
            block_weights=size,
            blocks=[BlockError(sparsity=share, error=error) for share, error in zip(sparsities, errors, strict=True)],
            left_dense=coverage.left_dense(),
            notes=notes + notes_of(reports),
        )

    def prune_blocks(self, model: Model, coverage: Coverage, sparsities: Sequence[float]) -> list[BlockReport]:
        """Prune each block in place to its own sparsity."""
        spec, inputs, calibration = self.spec, self.inputs, self.inputs.calibration()
        if copies := self._copies:
            assert isinstance(model, TextModel)
            calibration = augmented(calibration, copies, model.tokenizer, inputs.seed)
        size, refits = calibration.batch_size, spec.solver == "refit"
        # Only the refit can give padding no weight.
        batches, token_weights = calibration.weighted_batches(size) if refits else (calibration.input_batches(size), [])

        def pruner_for(block: CurrentBlock) -> BlockPruner:
            matrices, sparsity = coverage.blocks[block.index], sparsities[block.index]
            return BlockPruner(block, spec, sparsity, inputs.precision, matrices, token_weights)

        return edit_blocks(
            inputs.pass_over(model, batches),
            pruner_for,
            inputs.checkpoints,
            checkpoint_name="block-{}",
            stage=f"Pruning: {spec.label}",
            reads="both" if refits else "edited",
            recordings=REFIT_RECORDINGS if refits else 0,
        )


@dataclass
class BlockPruner(BlockEditor):
    spec: UnstructuredSpec
    sparsity: float
    precision: torch.dtype
    matrices: list[Matrix]
    token_weights: Sequence[Tensor]  # for each batch; only the refit has them

    @property
    def pattern(self) -> Pattern:
        return n_and_m(self.spec.pattern)

    def edit(self) -> Tensor | None:
        if self.block.original is not None:
            self._refit_block(self.block.original)
            return None
        if self.spec.solver == "magnitude" or not self.sparsity:
            unedited_output = self.block.stream.output(0)
            self._by_magnitude(self.matrices)
            return unedited_output
        need, prune = (
            (MomentKind.NORMS, self._wanda) if self.spec.solver == "wanda" else (MomentKind.HESSIAN, self._sparsegpt)
        )
        statistics, unedited_output = gather_moments(self.block.stream, self.matrices, need)
        self._prune_unreached([moments.layers for moments in statistics])
        while statistics:  # Each Hessian is freed as it is used.
            prune(statistics.pop(0))
        return unedited_output

    def tensors(self) -> dict[str, Tensor]:
        return {matrix.name: matrix.weight.to(self.precision) for matrix in self.matrices}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for matrix in self.matrices:
            matrix.weight.copy_(tensors[matrix.name])

    def _refit_block(self, original: Stream) -> None:
        readers = [
            moments.layers for moments in gather_moments(original, self.matrices, MomentKind.NORMS, batches=1)[0]
        ]
        by_layer = {matrix.owner: self.token_weights for matrix in self.matrices}
        for moments in hessians_towards_original(self.block, readers, by_layer):
            self._refit(moments)
            del moments  # Otherwise it would stay in memory while the next are gathered.
        for matrix in self.matrices:
            matrix.weight.copy_(cast_keeping_nonzeros(matrix.weight, self.precision))
        self._prune_unreached(readers)

    def _by_magnitude(self, matrices: Sequence[Matrix]) -> None:
        if self.sparsity:
            for matrix in matrices:
                matrix.weight.masked_fill_(magnitude_mask(matrix.weight, self.sparsity, self.pattern), 0)

    def _prune_unreached(self, readers: Sequence[list[Matrix]]) -> None:
        reached = {matrix for layers in readers for matrix in layers}
        for matrix in [matrix for matrix in self.matrices if matrix not in reached]:
            self._by_magnitude([matrix])
            self.notes.append(f"No calibration token reached some of {any_index(matrix.name)}: pruned by magnitude.")

    def _wanda(self, moments: Moments) -> None:
        norms = moments.norms()
        for matrix in moments.layers:
            matrix.weight.masked_fill_(wanda_mask(matrix.weight, norms, self.sparsity, self.pattern), 0)

    def _sweep(self, weights: Sequence[Tensor], hessian: Tensor, name: str) -> tuple[Tensor, float]:
        """Return SparseGPT's pruned weights, one under the other, and the damping that it took."""
        factor = factorise(hessian, self.spec.damping, name)
        if factor.damping != self.spec.damping:
            self.notes.append(f"The damping was raised to {factor.damping:g} for {name}, to keep its solution stable.")
        return torch.cat(sparsegpt(weights, factor, self.sparsity, self.pattern)), factor.damping

    def _sparsegpt(self, moments: Moments) -> None:
        hessian, weights = moments.gram(), [matrix.weight for matrix in moments.layers]
        pruned, damping = self._sweep(weights, hessian, moments.layers[0].name)
        if steps := self.spec.polish_steps:  # One sweep only approaches the best values for the weights that stay.
            pruned = nearest_on_mask(pruned, torch.cat(weights).float(), damp(hessian, damping), steps)
        for weight, part in zip(weights, pruned.split(list(map(len, weights))), strict=True):
            weight.copy_(cast_keeping_nonzeros(part, self.precision))

    def _refit(self, moments: Moments) -> None:
        hessian, weights = moments.gram(), [matrix.weight for matrix in moments.layers]
        stacked, heights = torch.cat(weights).float(), list(map(len, weights))

        def sparsify(ideal: Tensor) -> Tensor:
            return self._sweep(ideal.split(heights), hessian, moments.layers[0].name)[0]

        if validation := moments.validation_rows():
            norms = hessian.diagonal().sqrt()
            mask_of = partial(wanda_mask, input_norms=norms, sparsity=self.sparsity, pattern=self.pattern)
            hessian.diagonal().add_(
                sparse_ridge(stacked, hessian, moments.cross(), ValidationRows(*validation[:2]), mask_of)
            )
        del validation
        fitted = fit_sparse(stacked, hessian, moments.cross(), self.spec.damping, sparsify)
        for weight, part in zip(weights, fitted.split(heights), strict=True):
            weight.copy_(part)
