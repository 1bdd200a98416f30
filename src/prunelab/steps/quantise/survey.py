"""What rounding each tensor would cost the model, measured before any is rounded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prunelab.calibration.activations import watching
from prunelab.calibration.block_loop import each_block
from prunelab.calibration.gradients import VocabularyGradients, each_gradient
from prunelab.hardware.disk_tensors import parts_of
from prunelab.hardware.kernels import fast_products, matmul
from prunelab.models.base import Model
from prunelab.models.placement import whole_model_on
from prunelab.steps.base import StepInputs
from prunelab.structure.matrices import Matrix

# Sensitivities are measured on the starts of many windows, so that each kind of text is among them.
PIECE_TOKENS, PIECES_IN_A_BATCH = 256, 4
MIN_PIECES, MAX_PIECES = 16, 64
MEASURED_SHARE = 1 / 16  # of the calibration's tokens, between those limits
HEAD_HESSIAN = "the head's Hessian"
MASSIVE = "{}/massive"
MASSIVE_RATIO = 50  # of the largest norm among a layer's inputs to the median. It is usually under 10.


def sensitivities(model: Model, names: Sequence[str], inputs: StepInputs) -> dict[str, Tensor]:
    """Return how much the loss would grow if each tensor had noise as large as its rows, by the Fisher diagonal.

    Also return the Hessian of the head, whose inputs this pass gives for nothing.
    """
    data = inputs.calibration()
    count = min(MAX_PIECES, max(MIN_PIECES, int(MEASURED_SHARE * data.inputs.numel() / PIECE_TOKENS)))
    # Conversations are not cut, and go one by one.
    batches = data.sample(count if data.lengths is None else count // 2, PIECE_TOKENS).batches(PIECES_IN_A_BATCH)
    by_column: dict[str, Any] = dict.fromkeys(names, 0)
    hessian: Any = 0

    def add(name: str, gradient_of: Callable[[slice], Tensor]) -> None:
        weight = weights[name].detach()
        for rows in parts_of(weight):
            energies = weight[rows].float().square().mean(-1, keepdim=True)
            by_column[name] += (gradient_of(rows).float().square_() * energies).flatten(0, -2).sum(0)

    with whole_model_on(model, inputs.device, recompute=True):
        weights = {name: model.module.get_parameter(name) for name in names}
        vocabulary = VocabularyGradients(model.module, weights.values())
        outside = {name: weight for name, weight in weights.items() if vocabulary.covers(weight)}
        inside = [name for name in names if name not in outside]

        def add_whole(number: int, gradient: Tensor) -> None:
            add(inside[number], gradient.__getitem__)

        with each_gradient([weights[name] for name in inside], add_whole):
            for number, batch in enumerate(batches):
                inputs.progress.stage("Choosing a type for each tensor", number, len(batches))
                with vocabulary.recording():
                    with fast_products(inputs.device):
                        logits = model.logits(batch.inputs)
                    batch.loss(logits).backward()
                    del logits
                    for name, weight in outside.items():
                        add(name, partial(vocabulary.rows_of, weight))
                    x = vocabulary.head_inputs.float()
                    hessian += matmul(x.T, x)
    return {name: _typical_sum(torch.as_tensor(sums)) for name, sums in by_column.items()} | {HEAD_HESSIAN: hessian}


def _typical_sum(by_column: Tensor) -> Tensor:
    """Sum by the geometric mean, since smoothing and GPTQ take care of the few inputs that dominate the plain sum."""
    live = by_column.cpu().float()[by_column.cpu() > 0]
    return len(live) * live.log().mean().exp().nan_to_num(0)


def massive_inputs(model: Model, blocks: Sequence[Sequence[Matrix]], inputs: StepInputs) -> dict[str, Tensor]:
    """Find the tensors that turn a huge input of the attention sink into the model's massive activations.

    A few of their weights must be nearly exact, which the gradients do not show.
    """
    norms: dict[str, list[Tensor]] = {}

    def record(matrix: Matrix, x: Tensor, output: Tensor | None) -> None:
        norms.setdefault(matrix.tensor_name, []).append(x.float().norm(dim=-1).flatten())

    batches = inputs.calibration().sample(PIECES_IN_A_BATCH, PIECE_TOKENS // 4).input_batches(PIECES_IN_A_BATCH)
    for block in each_block(inputs.pass_over(model, batches)):
        with watching(blocks[block.index], record):
            block.advance()
    joined = {name: torch.cat(parts).cpu() for name, parts in norms.items()}
    return {MASSIVE.format(name): each.max() > MASSIVE_RATIO * each.median() for name, each in joined.items()}
