"""Method `reconstruct`: keep the channels that explain what the head reads of the dense output. It needs no labels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.sensitivity import Sensitivity, ranking_part
from prunelab.calibration.streams import CalibrationPass
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.subset import Subset
from prunelab.steps.structured.refit import dense_regressions
from prunelab.structure.cuts import Group


def subset_of(regression: Regression, metric: Tensor, taps: int | None = None) -> Subset:
    gram, cross = regression.regularised()
    return Subset(torch.cat([gram, cross @ metric.to(cross)], 1), taps or regression.taps)


def best_channels(regression: Regression, metric: Tensor, count: int) -> Tensor:
    subset = subset_of(regression, metric)
    subset.grow(count)
    return subset.swapped()


def channel_gains(
    data: CalibrationPass, groups: Sequence[Group], sensitive: Sensitivity, depth: float = 1.0
) -> list[np.ndarray]:
    """Each channel's worth when forward selection reaches it in the dense model, comparable across groups.

    Only the first `depth` of each group's channels are ranked; the rest get 0.
    """

    def ranked(regression: Regression, group: Group) -> np.ndarray:
        subset = subset_of(regression, sensitive.metric(group.consumer))
        scores = np.zeros(len(subset.inside))
        order, gains = subset.grow(min(len(scores), max(1, round(depth * len(scores)))))
        scores[order.cpu()] = np.sort(gains.cpu())[::-1]
        return scores

    # Not a loop, whose variable would keep one block's moments while the next block's are gathered.
    return list(map(ranked, dense_regressions(ranking_part(data, sensitive), groups, sensitive.token_weights), groups))


def rounded_widths(widths: Sequence[int], full: Sequence[int], multiple: int) -> list[int]:
    return [min(limit, multiple * max(1, round(width / multiple))) for width, limit in zip(widths, full, strict=True)]
