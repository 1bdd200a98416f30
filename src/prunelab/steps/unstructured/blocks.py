"""Zeroing weights block by block: each block is calibrated on the output of the pruned ones before it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

from prunelab.calibration.memory import REFIT_RECORDINGS
from prunelab.calibration.moments import Moments, Need, hessians_towards_dense, moments_as_is
from prunelab.calibration.replay import Stream
from prunelab.calibration.streams import each_block, streams
from prunelab.errors import RunError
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


@dataclass(frozen=True)
class BlockReport:
    error: float  # of the block's output on the first batch, relative to the unpruned block's
    notes: list[str]


@torch.no_grad()
def prune_blocks(
    model: Model, coverage: Coverage, spec: UnstructuredSpec, sparsities: Sequence[float], inputs: StepInputs
) -> list[BlockReport]:
    """In place. Each finished block is saved, so that a stop or a smaller batch loses none."""
    calibration, progress, refits = inputs.calibration(), inputs.progress, spec.solver == "refit"
    # Only the refit can give padding no weight.
    batches, weights = (
        calibration.weighted(calibration.batch_size) if refits else (calibration.plain(calibration.batch_size), [])
    )
    blocks, stage, reports = list(model.blocks.values()), f"Pruning: {spec.label}", []
    progress.stage(stage, 0, len(blocks))
    recordings = REFIT_RECORDINGS * refits
    with streams(model, blocks, batches, inputs.device, 1 + refits, progress.check_stop, recordings) as (
        stream,
        *dense,
    ):
        for index in each_block(stream):
            matrices = coverage.blocks[index]
            if saved := inputs.checkpoints.load_tensors(f"block-{index}"):
                for each in dense:
                    each.advance()
                for matrix in matrices:
                    matrix.weight.copy_(saved[0][matrix.name])
                stream.advance()
                reports.append(BlockReport(**saved[1]))
                continue
            block = BlockPruner(spec, sparsities[index], inputs.precision, matrices, [])
            before = block.refit(stream, dense[0], weights) if refits else block.prune(stream)
            stream.advance()
            reports.append(BlockReport(_error(before, stream.hidden[0], index), list(dict.fromkeys(block.notes))))
            _save_block(index, matrices, reports[-1], inputs)
            progress.block(index, reports[-1].error)
            progress.stage(stage, index + 1, len(blocks))
    return reports


def _save_block(index: int, matrices: Sequence[Matrix], report: BlockReport, inputs: StepInputs) -> None:
    tensors = {matrix.name: matrix.weight.to(inputs.precision) for matrix in matrices}
    inputs.checkpoints.save_tensors(f"block-{index}", tensors, asdict(report))


def _error(before: Tensor, after: Tensor, index: int) -> float:
    before, after = before.float(), after.to(before.device).float()
    if not after.isfinite().all():
        raise RunError(f"The output of block {index} is not finite. Try --dtype bfloat16 or float32.")
    return float((after - before).norm() / before.norm().clamp(min=1e-30))


@dataclass(frozen=True)
class BlockPruner:
    """`prune` and `refit` return the output that the block should give for the first batch."""

    spec: UnstructuredSpec
    sparsity: float
    precision: torch.dtype
    matrices: list[Matrix]
    notes: list[str]

    @property
    def pattern(self) -> Pattern:
        return kept_of_each(self.spec.pattern)

    def prune(self, stream: Stream) -> Tensor:
        if self.spec.solver == "magnitude" or not self.sparsity:
            before = stream.output(0)
            self._by_magnitude(self.matrices)
            return before
        is_wanda = self.spec.solver == "wanda"
        found, before = moments_as_is(stream, self.matrices, Need.NORMS if is_wanda else Need.HESSIAN)
        self._where_unreached([each.layers for each in found])
        while found:  # each Hessian is freed as it is used
            (self._wanda if is_wanda else self._sparsegpt)(found.pop(0))
        return before

    def refit(self, stream: Stream, dense: Stream, weights: Sequence[Tensor]) -> Tensor:
        readers = [each.layers for each in moments_as_is(dense, self.matrices, Need.NORMS, batches=1)[0]]
        by_layer = {matrix.owner: weights for matrix in self.matrices}
        for moments in hessians_towards_dense(stream, dense, readers, by_layer):
            self._refit(moments)
            del moments  # or it would stay while the next are gathered
        for matrix in self.matrices:
            self._store(matrix, matrix.weight)
        self._where_unreached(readers)
        return dense.hidden[0]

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
