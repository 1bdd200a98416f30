"""The channels inside a mixture's experts. Each expert keeps as many as the others, but its own."""

import numpy as np
import torch
from torch import Tensor

from prunelab.files import seed_from
from prunelab.models.base import Model
from prunelab.solvers.least_squares import Regression
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.moe import Routed, cut_in_order, gram_of
from prunelab.steps.structured.reconstruct import best_channels
from prunelab.structure.cuts import Cut, apply_cuts
from prunelab.structure.experts import MoELayer

METHODS = ("reconstruct", "magnitude", "random")


def cut_expert_channels(model: Model, inputs: StepInputs, method: str, widths: list[int], *, refits: bool) -> None:
    counts = dict(zip(model.moe_layers, widths, strict=True))

    def choose(mixture: MoELayer, tokens: Routed | None) -> Tensor:
        # An expert that no token reaches has only its weights to go by.
        kept = _scores(mixture, method, inputs.seed).topk(counts[mixture]).indices.sort().values
        for expert, _, gates, channels in tokens.by_expert(mixture) if tokens and method == "reconstruct" else []:
            gram, weight = gram_of(gates * channels.float()), mixture.weight[..., expert]
            nothing, identity = gram.new_zeros(1), torch.eye(len(weight))
            regression = Regression(gram, gram @ weight.T.to(gram.device).double(), nothing, nothing, weight)
            kept[expert] = best_channels(regression, identity, counts[mixture])
        return kept

    def cut(mixture: MoELayer, kept: Tensor) -> None:
        apply_cuts([mixture], [Cut(kept)])

    if refits or method == "reconstruct":
        data = inputs.through(model, inputs.calibration().batch_size)
        cut_in_order(data, model.moe_layers, choose, cut, inputs.checkpoints, refits=refits)
    else:
        for mixture in model.moe_layers:
            cut(mixture, choose(mixture, None))


def _scores(mixture: MoELayer, method: str, seed: int) -> Tensor:
    if method == "random":
        return torch.from_numpy(
            np.random.default_rng(seed_from(seed, mixture.name)).random((mixture.count, mixture.width))
        )
    rows = mixture.rows_of(torch.arange(mixture.width)[:, None])
    squares = torch.stack([mixture.first_weight(each).float().square().sum(1) for each in range(mixture.count)])
    return squares.cpu()[:, rows].sum(-1)
