"""The range of each quantised layer's inputs, for a runtime that rounds them with a scale from the file."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prunelab.calibration.activations import watching
from prunelab.calibration.block_loop import each_block
from prunelab.hardware.kernels import fast_products
from prunelab.models.base import Model
from prunelab.quantisation.inputs import fp4_global_scale
from prunelab.steps.base import StepInputs
from prunelab.structure.matrices import Matrix

# The largest inputs come at the first token of any window, and the scale has room to spare, so a sample will do.
WINDOWS, MAX_TOKENS = 12, 512


def global_input_scales(model: Model, blocks: Sequence[Sequence[Matrix]], inputs: StepInputs) -> dict[str, float]:
    """Return the scale for each tensor's inputs. An MoE layer's experts share one, as they do in vLLM's kernels."""
    peaks: dict[str, Tensor] = {}

    def record(matrix: Matrix, x: Tensor, output: Tensor | None) -> None:
        peak = x.abs().amax().float()
        peaks[matrix.tensor_name] = peak.maximum(peaks.get(matrix.tensor_name, peak))

    batches = inputs.calibration().sample(WINDOWS, MAX_TOKENS).input_batches(4)
    for block in each_block(inputs.pass_over(model, batches), "Measuring the ranges of the activations"):
        with watching(blocks[block.index], record), fast_products(inputs.device):
            block.advance()
    own = dict(zip(peaks, torch.stack(list(peaks.values())).tolist(), strict=True)) if peaks else {}
    by_rank = inputs.ranks.all_values(own)
    names = {matrix.tensor_name for block in blocks for matrix in block}
    # A layer that no token reached has no range. The scale 1 suits inputs of up to a few thousand.
    largest = {name: max(each.get(name, 0.0) for each in by_rank) for name in names}
    return {name: fp4_global_scale(peak) if peak else 1.0 for name, peak in largest.items()}
