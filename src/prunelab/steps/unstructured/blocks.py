"""Zeroing weights block by block: each block is calibrated on the output of the pruned ones before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prunelab.calibration.block_loop import BlockEditor, BlockReport, CurrentBlock, edit_blocks
from prunelab.calibration.memory import REFIT_RECORDINGS
from prunelab.calibration.moments import Moments, Need, hessians_towards_original, moments_as_is
from prunelab.calibration.replay import Stream
from prunelab.calibration.streams import CalibrationPass
from prunelab.models.base import Model
from prunelab.solvers.least_squares import fit_sparse, sparse_ridge
from prunelab.solvers.masks import Pattern, magnitude_mask, rounded, wanda_mask
from prunelab.solvers.polish import polished
from prunelab.solvers.ridge import HeldBack
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.sweep import factorise
from prunelab.specs.steps import UnstructuredSpec
from prunelab.specs.values import kept_of_each
from prunelab.steps.base import StepInputs
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import Coverage, Matrix


def prune_blocks(
    model: Model, coverage: Coverage, spec: UnstructuredSpec, sparsities: Sequence[float], inputs: StepInputs
) -> list[BlockReport]:
    """Prune each block in place to its own sparsity."""
    calibration, refits = inputs.calibration(), spec.solver == "refit"
    size = calibration.batch_size
    # Only the refit can give padding no weight.
    batches, token_weights = calibration.weighted(size) if refits else (calibration.plain(size), [])

    def pruner_for(block: CurrentBlock) -> BlockPruner:
        matrices, sparsity = coverage.blocks[block.index], sparsities[block.index]
        return BlockPruner(block, spec, sparsity, inputs.precision, matrices, token_weights)

    return edit_blocks(
        CalibrationPass(model, list(model.blocks.values()), batches, inputs.device, inputs.progress),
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
        return kept_of_each(self.spec.pattern)

    def edit(self) -> Tensor | None:
        if self.block.original is not None:
            self._refit_block(self.block.original)
            return None
        if self.spec.solver == "magnitude" or not self.sparsity:
            unedited_output = self.block.stream.output(0)
            self._by_magnitude(self.matrices)
            return unedited_output
        need, prune = (Need.NORMS, self._wanda) if self.spec.solver == "wanda" else (Need.HESSIAN, self._sparsegpt)
        statistics, unedited_output = moments_as_is(self.block.stream, self.matrices, need)
        self._where_unreached([moments.layers for moments in statistics])
        while statistics:  # Each Hessian is freed as it is used.
            prune(statistics.pop(0))
        return unedited_output

    def tensors(self) -> dict[str, Tensor]:
        return {matrix.name: matrix.weight.to(self.precision) for matrix in self.matrices}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for matrix in self.matrices:
            matrix.weight.copy_(tensors[matrix.name])

    def _refit_block(self, original: Stream) -> None:
        readers = [moments.layers for moments in moments_as_is(original, self.matrices, Need.NORMS, batches=1)[0]]
        by_layer = {matrix.owner: self.token_weights for matrix in self.matrices}
        for moments in hessians_towards_original(self.block, readers, by_layer):
            self._refit(moments)
            del moments  # Otherwise it would stay in memory while the next are gathered.
        for matrix in self.matrices:
            self._store(matrix, matrix.weight)
        self._where_unreached(readers)

    def _by_magnitude(self, matrices: Sequence[Matrix]) -> None:
        for matrix in matrices if self.sparsity else []:
            matrix.weight.masked_fill_(magnitude_mask(matrix.weight, self.sparsity, self.pattern), 0)

    def _where_unreached(self, readers: Sequence[list[Matrix]]) -> None:
        reached = {matrix for layers in readers for matrix in layers}
        self._by_magnitude(unreached := [matrix for matrix in self.matrices if matrix not in reached])
        for matrix in unreached:
            self.notes.append(f"No calibration token reached some of {any_index(matrix.name)}: pruned by magnitude.")

    def _wanda(self, moments: Moments) -> None:
        norms = moments.norms()
        for matrix in moments.layers:
            matrix.weight.masked_fill_(wanda_mask(matrix.weight, norms, self.sparsity, self.pattern), 0)

    def _sweep(self, weights: Sequence[Tensor], hessian: Tensor, name: str) -> tuple[Sequence[Tensor], float]:
        factor = factorise(hessian, self.spec.damping, name)
        if factor.damping != self.spec.damping:
            self.notes.append(f"The damping was raised to {factor.damping:g} for {name}, to keep its solution stable.")
        return sparsegpt(weights, factor, self.sparsity, self.pattern), factor.damping

    def _sparsegpt(self, moments: Moments) -> None:
        hessian, weights = moments.gram(), [matrix.weight for matrix in moments.layers]
        pruned, damping = self._sweep(weights, hessian, moments.layers[0].name)
        if self.spec.polish_steps:
            pruned = polished(pruned, weights, hessian, damping, self.spec.polish_steps)
        for matrix, weight in zip(moments.layers, pruned, strict=True):
            self._store(matrix, weight)

    def _refit(self, moments: Moments) -> None:
        layers, hessian = moments.layers, moments.gram()
        heights, weight = [len(each.weight) for each in layers], torch.cat([each.weight for each in layers]).float()

        def sparsify(ideal: Tensor) -> Tensor:
            return torch.cat(list(self._sweep(ideal.split(heights), hessian, layers[0].name)[0]))

        if held := moments.held_back():
            removed = partial(
                wanda_mask, input_norms=hessian.diagonal().sqrt(), sparsity=self.sparsity, pattern=self.pattern
            )
            hessian.diagonal().add_(sparse_ridge(weight, hessian, moments.cross(), HeldBack(*held[:2]), removed))
        del held
        fitted = fit_sparse(weight, hessian, moments.cross(), self.spec.damping, sparsify)
        for matrix, part in zip(layers, fitted.split(heights), strict=True):
            matrix.weight.copy_(part)

    def _store(self, matrix: Matrix, weight: Tensor) -> None:
        matrix.weight.copy_(rounded(weight, self.precision))
