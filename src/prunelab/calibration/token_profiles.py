"""How much each kind of token matters to a layer, so that one measurement weighs any calibration."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from prunelab.calibration.moments import RowWeights
from prunelab.calibration.streams import CalibrationPass
from prunelab.hardware.devices import upload

OTHER, FIRST, LAST, ANSWER = KINDS = range(4)


def _kinds(data: CalibrationPass, number: int, rows_an_image: int) -> Tensor | None:
    """Of each row of a batch. A patch's kind is its place. None for a model with several streams of tokens."""
    batch = data.batches[number]
    if isinstance(batch, Tensor) and batch.is_floating_point():
        return torch.arange(rows_an_image).repeat(len(batch))
    if not isinstance(batch, Tensor) and data.model.has_towers:
        return None
    kinds = torch.full((batch if isinstance(batch, Tensor) else batch["input_ids"]).shape, OTHER)
    kinds[:, -1], kinds[:, 0] = LAST, FIRST
    return (kinds.masked_fill(data.emphasis[number] > 1, ANSWER) if data.emphasis else kinds).flatten()


def profile_of(data: CalibrationPass, measured: Sequence[Tensor]) -> Tensor:
    """The mean of the weights `measured` on these batches, for each kind of token. Empty if they have no kinds."""
    rows_an_image = len(measured[0]) // len(data.batches[0])
    kinds = [_kinds(data, number, rows_an_image) for number in range(len(measured))]
    known = [own for own, weights in zip(kinds, measured, strict=True) if own is not None and len(own) == len(weights)]
    if len(known) < len(kinds):
        return torch.zeros(0)
    every, is_image = torch.cat(known), isinstance(first := data.batches[0], Tensor) and first.is_floating_point()
    counts = every.bincount(minlength=0 if is_image else len(KINDS))
    sums = torch.zeros(len(counts)).index_add_(0, every, torch.cat(list(measured)).float().cpu())
    return torch.where(counts > 0, sums / counts, 1.0)


def token_weights(data: CalibrationPass, profiles: Mapping[nn.Module, Tensor]) -> RowWeights | None:
    if not all(map(len, profiles.values())):
        return None
    numbers = range(len(data.batches))
    return {
        layer: [upload(profile[_kinds(data, number, len(profile))], data.device) for number in numbers]
        for layer, profile in profiles.items()
    }
