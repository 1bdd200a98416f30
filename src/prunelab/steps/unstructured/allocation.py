"""Spreading one sparsity unevenly over the blocks."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.block_loop import CurrentBlock, each_block, outputs_by_block
from prunelab.calibration.moments import MomentKind, gather_moments
from prunelab.models.base import Model
from prunelab.optimizers import DungBeetles
from prunelab.solvers.masks import wanda_mask, wanda_scores
from prunelab.specs.steps import UnstructuredSpec
from prunelab.steps.base import StepInputs
from prunelab.structure.matrices import Coverage, Matrix

STAGE = "Spreading the sparsity"
OWL_OUTLIER = 5.0  # The paper's M: an outlier's score is this many times its block's mean.
OWL_REACH = 0.08  # the paper's λ
SEARCH_KNOTS = 4
SEARCH_REACH = 0.12
SEARCH_BUDGET = (5, 3)  # population, steps
SEARCH_ROWS = 8


def block_sparsities(model: Model, coverage: Coverage, spec: UnstructuredSpec, inputs: StepInputs) -> list[float]:
    sparsity = spec.target or 0.0
    if spec.allocation == "uniform":
        return spec.block_sparsity or [sparsity] * len(coverage.blocks)
    inputs.progress.stage(STAGE)
    norms: dict[Matrix, Tensor] = {}
    for block in each_block(inputs.calibration_pass(model, inputs.calibration().batch_size)):
        for moments in gather_moments(block.stream, coverage.blocks[block.index], MomentKind.NORMS, advance=True)[0]:
            norms |= dict.fromkeys(moments.layers, moments.norms().cpu())
    if spec.allocation == "owl":
        return _owl(coverage, norms, sparsity)
    return _searched(model, coverage, norms, sparsity, inputs)


def _offset(sparsity: float, offsets: np.ndarray, coverage: Coverage) -> list[float]:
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
    return _offset(sparsity, -2 * OWL_REACH * scaled, coverage)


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
        return _offset(sparsity, np.interp(depths, np.arange(len(knots)), knots), coverage)

    def mask_block(sparsities: list[float], block: CurrentBlock) -> None:
        for matrix in [matrix for matrix in coverage.blocks[block.index] if matrix in norms]:
            removed = wanda_mask(matrix.weight, norms[matrix].to(inputs.device), sparsities[block.index], None)
            block.until_advanced.callback(matrix.weight.copy_, matrix.weight.clone())
            matrix.weight.masked_fill_(removed, 0)

    def cost(knots: np.ndarray) -> float:
        outputs = outputs_by_block(inputs.pass_over(model, rows), prepare=partial(mask_block, profile(knots)))
        return 1 - float(torch.cat(list(map(_soft_top_1, outputs, rows, is_answer))).mean())

    reach, uniform = np.full(SEARCH_KNOTS, SEARCH_REACH), np.zeros(SEARCH_KNOTS)
    search, uniform_cost = DungBeetles(-reach, reach, *SEARCH_BUDGET, inputs.seed), cost(uniform)
    while not search.done:
        search.tell([cost(knots) for knots in search.ask()])
        inputs.progress.search("sparsity over blocks", search.step - 1, 1 - search.best_cost)
        inputs.progress.stage(STAGE, search.step, search.steps + 1)
    return profile(search.best if search.best_cost < uniform_cost else uniform)


def _soft_top_1(logits: Tensor, tokens: Tensor, is_answer: Tensor) -> Tensor:
    """Return for each answer token of one row the sigmoid of its logit's lead over the best other token."""
    is_answer = is_answer[None, : tokens.shape[1]]
    rows = logits[:, :-1][is_answer[:, 1:].to(logits.device)].float()
    truth = tokens[is_answer].to(logits.device)[:, None]
    return (rows.gather(1, truth)[:, 0] - rows.scatter(1, truth, -torch.inf).amax(1)).sigmoid()
