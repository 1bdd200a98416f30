"""Step `zeros`: unstructured sparsity by magnitude, Wanda or SparseGPT.

Each block is calibrated on the output of the pruned ones before it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.augmentation import augmented, copies_for
from prunelab.calibration.block_loop import (
    BlockEditor,
    CurrentBlock,
    each_block,
    edit_blocks,
    notes_of,
    outputs_by_block,
)
from prunelab.calibration.memory import REFIT_RECORDINGS
from prunelab.calibration.moments import MomentKind, Moments, gather_moments, hessians_towards_original
from prunelab.calibration.replay import Stream, require_replay
from prunelab.errors import InputError
from prunelab.hardware.devices import HOST
from prunelab.hardware.disk_tensors import DiskTensor, loaded
from prunelab.models.base import Model, TextModel
from prunelab.models.streaming import put_matrices_on_disk
from prunelab.optimizers import DungBeetles
from prunelab.ranks import ALONE, Ranks
from prunelab.results.prune import BlockError, StepResult
from prunelab.solvers.least_squares import damp, nearest_on_mask, sparse_ridge
from prunelab.solvers.masks import Pattern, cast_keeping_nonzeros, magnitude_mask, wanda_mask, wanda_scores
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.sweep import factorise
from prunelab.specs.steps import UnstructuredSpec
from prunelab.specs.values import n_and_m
from prunelab.steps.base import Scope, Step, StepInputs
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import Coverage, Matrix, find_matrices

MEMORY_LIKE = {"magnitude": "Wanda", "wanda": "Wanda", "sparsegpt": "SparseGPT", "refit": "auto"}
ALLOCATION_STAGE = "Spreading the sparsity"
OWL_OUTLIER = 5.0  # The paper's M: an outlier's score is this many times its block's mean.
OWL_REACH = 0.08  # the paper's λ
SEARCH_KNOTS = 4
SEARCH_REACH = 0.12
SEARCH_BUDGET = (5, 3)  # population, steps
SEARCH_ROWS = 8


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
        require_replay(model, remedy="Try --structure channels with a method such as taylor.")
        tensors = {matrix.tensor_name for matrix in coverage.matrices}
        return Scope(tensors, [f"Left dense: {line}." for line in coverage.left_dense()])

    @property
    def estimated_as(self) -> str:
        return MEMORY_LIKE[self.spec.solver]

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        disk = self.inputs.precision.itemsize * sum(matrix.weight.numel() for matrix in self.coverage(model).matrices)
        return self.language_memory(model, disk, self._copies)

    @property
    def _copies(self) -> int:
        """How many copies of each calibration row, with words swapped, it also reads."""
        return copies_for(self.inputs.calibration()) if self.spec.solver == "refit" else 0

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs = self.spec, self.inputs
        coverage, notes = self.coverage(model), []
        allocate = partial(block_sparsities, model, coverage, spec, inputs)
        sparsities = inputs.checkpoints.remembered("allocation", list[float], allocate)
        calibration = inputs.calibration()
        if copies := self._copies:
            assert isinstance(model, TextModel)
            rows = len(calibration.inputs)
            notes.append(f"{rows} passages are few, so the refit also read {copies * rows} copies with words swapped.")
            calibration = augmented(calibration, copies, model.tokenizer, inputs.seed)
        size, refits = calibration.batch_size, spec.solver == "refit"
        # Only the refit can give padding no weight.
        batches, token_weights = calibration.weighted_batches(size) if refits else (calibration.input_batches(size), [])

        def pruner_for(block: CurrentBlock) -> BlockPruner:
            matrices, sparsity = coverage.blocks[block.index], sparsities[block.index]
            pattern = n_and_m(spec.pattern)
            return BlockPruner(block, spec, sparsity, pattern, inputs.precision, matrices, token_weights, inputs.ranks)

        reports = edit_blocks(
            inputs.pass_over(model, batches),
            pruner_for,
            inputs.checkpoints,
            checkpoint_name="block-{}",
            stage=f"Pruning: {spec.label}",
            reads="both" if refits else "edited",
            recordings=REFIT_RECORDINGS if refits else 0,
        )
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


@dataclass
class BlockPruner(BlockEditor):
    spec: UnstructuredSpec
    sparsity: float
    pattern: Pattern
    precision: torch.dtype
    matrices: list[Matrix]
    token_weights: Sequence[Tensor]  # for each batch; only the refit has them
    ranks: Ranks = ALONE

    def edit(self) -> Tensor | None:
        if self.block.original is not None:
            self._refit_block(self.block.original)
            return None
        if self.spec.solver == "magnitude" or not self.sparsity:
            unedited_output = self.block.stream.output(0)
            self._by_magnitude(self.matrices)
            return unedited_output
        kind = MomentKind.NORMS if self.spec.solver == "wanda" else MomentKind.HESSIAN
        statistics, unedited_output = gather_moments(self.block.stream, self.matrices, kind)
        self._prune_unreached([moments.layers for moments in statistics])
        if kind is MomentKind.HESSIAN:
            self._solve(statistics, self._sparsegpt)
        else:
            for moments in statistics:
                self._wanda(moments)
        return unedited_output

    def _solve(self, statistics: Sequence[Moments], prune: Callable[[Moments], None]) -> None:
        """Deal whole matrices among the ranks, since a mask is chosen over all of a matrix's rows."""

        def pruned(moments: Moments) -> dict[str, Tensor]:
            prune(moments)
            moments.sums.clear()  # Each Hessian is freed as it is used.
            return {layer.name: layer.weight for layer in moments.layers} if self.ranks.count > 1 else {}

        results = self.ranks.divided(statistics, pruned, lambda moments: moments.cost)
        for moments, weights in zip(statistics, results, strict=True):
            for layer in moments.layers if weights else ():
                layer.weight.copy_(weights[layer.name])

    def tensors(self) -> dict[str, Tensor]:
        return {matrix.name: loaded(matrix.weight).to(HOST, self.precision) for matrix in self.matrices}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for matrix in self.matrices:
            matrix.weight.copy_(tensors[matrix.name])

    def finish(self, saved: Mapping[str, Tensor]) -> None:
        on_disk = {matrix: saved.get(matrix.name) for matrix in self.matrices}
        put_matrices_on_disk({matrix: weight for matrix, weight in on_disk.items() if isinstance(weight, DiskTensor)})

    def _refit_block(self, original: Stream) -> None:
        first_batch, _ = gather_moments(original, self.matrices, MomentKind.NORMS, batches=1)
        readers = [moments.layers for moments in first_batch]
        by_layer = {matrix.owner: self.token_weights for matrix in self.matrices}
        for moments in hessians_towards_original(self.block, readers, by_layer):
            self._solve([moments], self._refit)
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
        """Find the dense weight that best corrects the output, and then the sparse one that is nearest to that."""
        hessian, weights = moments.gram(), [matrix.weight for matrix in moments.layers]
        stacked, heights = torch.cat(weights).float(), list(map(len, weights))
        if validation := moments.validation_rows():
            ridge = sparse_ridge(stacked, hessian, moments.cross(), validation, self.sparsity, self.pattern)
            hessian.diagonal().add_(ridge)
        del validation
        damped = damp(hessian.clone(), self.spec.damping)
        ideal = stacked + torch.cholesky_solve(moments.cross(), torch.linalg.cholesky(damped)).T
        pruned, _ = self._sweep(ideal.split(heights), hessian, moments.layers[0].name)
        fitted = nearest_on_mask(pruned, ideal, damped)
        for weight, part in zip(weights, fitted.split(heights), strict=True):
            weight.copy_(part)


def block_sparsities(model: Model, coverage: Coverage, spec: UnstructuredSpec, inputs: StepInputs) -> list[float]:
    sparsity = spec.target or 0.0
    if spec.allocation == "uniform":
        return spec.block_sparsity or [sparsity] * len(coverage.blocks)
    inputs.progress.stage(ALLOCATION_STAGE)
    norms: dict[Matrix, Tensor] = {}
    for block in each_block(inputs.calibration_pass(model, inputs.calibration().batch_size)):
        for moments in gather_moments(block.stream, coverage.blocks[block.index], MomentKind.NORMS, advance=True)[0]:
            norms |= dict.fromkeys(moments.layers, moments.norms().cpu())
    if spec.allocation == "owl":
        return _owl(coverage, norms, sparsity)
    return _searched(model, coverage, norms, sparsity, inputs)


def _with_offsets(sparsity: float, offsets: np.ndarray, coverage: Coverage) -> list[float]:
    """Return sparsities that differ by `offsets`, shrunk if need be to stay in range, and remove the same total."""
    sizes = [sum(matrix.weight.numel() for matrix in block) for block in coverage.blocks]
    centred = offsets - np.average(offsets, weights=sizes)
    room = min(sparsity, max(0.0, 0.99 - sparsity))
    shrink = min(1.0, room / max(float(np.abs(centred).max()), 1e-12))
    return [round(float(share), 6) for share in sparsity + shrink * centred]


def _owl(coverage: Coverage, norms: dict[Matrix, Tensor], sparsity: float) -> list[float]:
    """Take less from blocks with more outlying Wanda scores (Yin et al., 2024)."""
    shares = []
    for block in coverage.blocks:
        scores = [wanda_scores(matrix.weight, norms[matrix]) for matrix in block if matrix in norms]
        size = max(1, sum(part.numel() for part in scores))
        mean = sum(float(part.sum()) for part in scores) / size
        shares.append(sum(int((part > OWL_OUTLIER * mean).count_nonzero()) for part in scores) / size)
    scaled = (np.array(shares) - min(shares)) / (np.ptp(shares) or 1)
    return _with_offsets(sparsity, -2 * OWL_REACH * scaled, coverage)


@torch.no_grad()
def _searched(
    model: Model, coverage: Coverage, norms: dict[Matrix, Tensor], sparsity: float, inputs: StepInputs
) -> list[float]:
    """Search for the profile over depth that best keeps the answers' tokens on top, with Wanda standing in."""
    calibration = inputs.calibration()
    rows = calibration.input_batches(1)[:SEARCH_ROWS]
    is_answer = calibration.is_answer
    if is_answer is None:  # In plain text, every token that is predicted counts.
        is_answer = (torch.arange(calibration.inputs.shape[1]) > 0).expand_as(calibration.inputs)

    def profile(knots: np.ndarray) -> list[float]:
        depths = np.linspace(0, len(knots) - 1, len(coverage.blocks))
        return _with_offsets(sparsity, np.interp(depths, np.arange(len(knots)), knots), coverage)

    def mask_block(sparsities: list[float], block: CurrentBlock) -> None:
        for matrix in [matrix for matrix in coverage.blocks[block.index] if matrix in norms]:
            removed = wanda_mask(matrix.weight, norms[matrix].to(inputs.device), sparsities[block.index], None)
            block.until_advanced.callback(matrix.weight.copy_, matrix.weight.clone())
            matrix.weight.masked_fill_(removed, 0)

    def cost(knots: np.ndarray) -> float:
        outputs = outputs_by_block(inputs.pass_over(model, rows), prepare=partial(mask_block, profile(knots)))
        return 1 - float(torch.cat(list(map(_soft_top_1, outputs, rows, is_answer))).mean())

    reach, uniform = np.full(SEARCH_KNOTS, SEARCH_REACH), np.zeros(SEARCH_KNOTS)
    search = DungBeetles(-reach, reach, *SEARCH_BUDGET, inputs.seed)
    uniform_cost = cost(uniform)
    while not search.done:
        search.tell([cost(knots) for knots in search.ask()])
        inputs.progress.search("sparsity over blocks", search.step - 1, 1 - search.best_cost)
        inputs.progress.stage(ALLOCATION_STAGE, search.step, search.steps + 1)
    return profile(search.best if search.best_cost < uniform_cost else uniform)


def _soft_top_1(logits: Tensor, tokens: Tensor, is_answer: Tensor) -> Tensor:
    """Return for each answer token of one row the sigmoid of its logit's lead over the best other token."""
    is_answer = is_answer[None, : tokens.shape[1]]
    rows = logits[:, :-1][is_answer[:, 1:].to(logits.device)].float()
    truth = tokens[is_answer].to(logits.device)[:, None]
    return (rows.gather(1, truth)[:, 0] - rows.scatter(1, truth, -torch.inf).amax(1)).sigmoid()
