"""Spreading one sparsity unevenly over the blocks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.block_loop import CurrentBlock, each_block, outputs_by_block
from prunelab.calibration.moments import Need, moments_as_is
from prunelab.calibration.streams import CalibrationPass
from prunelab.models.base import Model
from prunelab.models.structures import STRUCTURES
from prunelab.optimizers import DungBeetles
from prunelab.solvers.masks import wanda_mask, wanda_scores
from prunelab.steps.base import StepInputs
from prunelab.structure.matrices import Coverage, Matrix

OWL_OUTLIER = 5.0  # M: an outlier's score is this many times its block's mean
OWL_REACH = 0.08  # λ
SEARCH_KNOTS = 4
SEARCH_REACH = 0.12
SEARCH_BUDGET = (5, 3)  # beetles, steps


def dense_input_norms(
    model: Model, coverage: Coverage, batches: Sequence[Tensor], inputs: StepInputs
) -> dict[Matrix, Tensor]:
    norms: dict[Matrix, Tensor] = {}
    for block in each_block(
        CalibrationPass(model, list(model.blocks.values()), batches, inputs.device, inputs.progress)
    ):
        for moments in moments_as_is(block.stream, coverage.blocks[block.index], Need.NORMS, advance=True)[0]:
            norms |= dict.fromkeys(moments.layers, moments.norms().cpu())
    return norms


def around(sparsity: float, offsets: np.ndarray, coverage: Coverage) -> list[float]:
    """Sparsities that differ by `offsets`, shrunk if need be to stay in range, and remove the same total."""
    sizes = [sum(matrix.weight.numel() for matrix in block) for block in coverage.blocks]
    centred = offsets - np.average(offsets, weights=sizes)
    room = min(sparsity, max(0.0, 0.99 - sparsity))
    shrink = min(1.0, room / max(float(np.abs(centred).max()), 1e-12))
    return [round(float(each), 6) for each in sparsity + shrink * centred]


def owl(coverage: Coverage, norms: dict[Matrix, Tensor], sparsity: float) -> list[float]:
    """Blocks with more outlying Wanda scores lose less (Yin et al., 2024)."""
    shares = []
    for block in coverage.blocks:
        scores = [wanda_scores(matrix.weight, norms[matrix]) for matrix in block if matrix in norms]
        size = max(1, sum(each.numel() for each in scores))
        mean = sum(float(each.sum()) for each in scores) / size
        shares.append(sum(int((each > OWL_OUTLIER * mean).count_nonzero()) for each in scores) / size)
    scaled = (np.array(shares) - min(shares)) / (np.ptp(shares) or 1)
    return around(sparsity, -2 * OWL_REACH * scaled, coverage)


@torch.no_grad()
def searched(
    model: Model,
    coverage: Coverage,
    norms: dict[Matrix, Tensor],
    sparsity: float,
    batches: Sequence[Tensor],
    answers: Sequence[Tensor],
    inputs: StepInputs,
) -> list[float]:
    """The beetles' profile over depth that best keeps the `answers` tokens on top, with Wanda standing in."""

    def profile(knots: np.ndarray) -> list[float]:
        depths = np.linspace(0, len(knots) - 1, len(coverage.blocks))
        return around(sparsity, np.interp(depths, np.arange(len(knots)), knots), coverage)

    def cost(knots: np.ndarray) -> float:
        sparsities = profile(knots)

        def mask_for_now(block: CurrentBlock) -> None:
            for matrix in [matrix for matrix in coverage.blocks[block.index] if matrix in norms]:
                removed = wanda_mask(matrix.weight, norms[matrix].to(inputs.device), sparsities[block.index], None)
                block.until_advanced.callback(STRUCTURES["weights"].cut(matrix, ~removed))

        data = CalibrationPass(model, list(model.blocks.values()), batches, inputs.device)
        on_top = list(map(_on_top, outputs_by_block(data, prepare=mask_for_now), batches, answers))
        return 1 - float(torch.cat(on_top).mean())

    reach = np.full(SEARCH_KNOTS, SEARCH_REACH)
    search, uniform = DungBeetles(-reach, reach, *SEARCH_BUDGET, inputs.seed), cost(0 * reach)
    while not search.done:
        search.tell([cost(knots) for knots in search.ask()])
        inputs.progress.search("sparsity over blocks", search.step - 1, 1 - search.best_cost)
        inputs.progress.stage("Spreading the sparsity", search.step, search.steps + 1)
    return profile(search.best if search.best_cost < uniform else 0 * reach)


def _on_top(logits: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
    """For each answer token, a smooth 'is it first': the sigmoid of its lead over the best other token."""
    rows, truth = logits[:, :-1][answers[:, 1:].to(logits.device)].float(), tokens[answers].to(logits.device)[:, None]
    return (rows.gather(1, truth)[:, 0] - rows.scatter(1, truth, -torch.inf).amax(1)).sigmoid()
