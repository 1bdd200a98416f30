"""Pruning a block towards the dense model's outputs, so that each layer also mends the errors made before it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.models.kernels import matmul
from prunelab.models.replay import EnoughSeen, Stream
from prunelab.models.rows import residual_gain, through_gain
from prunelab.weights.inputs import InputSums, sum_inputs, watching
from prunelab.weights.matrices import Matrix
from prunelab.weights.polish import damp, nearest_on_mask

GRADIENT_STEPS = 12
Solver = Callable[[Sequence[Tensor], Tensor, str], list[Tensor]]


@torch.no_grad()
def refit_block(
    stream: Stream,
    dense: Stream,
    matrices: Sequence[Matrix],
    solve: Solver,
    damping: float,
    token_weights: Sequence[Tensor] | None,
    restore: Callable[[], bool],
) -> bool:
    """Advances `dense`, then prunes the block input by input. False if `restore` supplied its weights instead."""
    if any(matrix.is_routed for matrix in matrices):
        raise InputError("The refit cannot follow tokens through an expert router. Add --no-refit.")
    readers = [each.matrices for each in sum_inputs(dense, matrices, full=False, batches=1)[0]]
    dense_inputs: dict[Matrix, list[Tensor]] = {shared[0]: [] for shared in readers}
    with watching(list(dense_inputs), lambda matrix, x: dense_inputs[matrix].append(x.to(dense.storage, copy=True))):
        dense.advance()
    if restore():
        return False
    for shared in readers:
        gain = residual_gain(stream, shared[0].owner) if shared is readers[-1] and len(shared) == 1 else None
        weight = torch.cat([matrix.weight for matrix in shared]).float()
        sums, recorded = InputSums(True, shared), dense_inputs.pop(shared[0])
        cross = weight.new_zeros(weight.shape[1] if gain is None else len(weight), weight.shape[1])
        for batch in range(len(stream)):
            x, output = _input_and_output(stream, batch, shared[0], to_the_end=gain is not None)
            # What the layer's output lacks: the dense model's, or all that the block's output lacks if it can add that.
            if gain is None or output is None:
                lacking = recorded[batch].to(x).reshape(x.shape) - x  # goes through the weights once, after the sum
            else:
                lacking = through_gain(shared[0].owner, dense.hidden[batch].to(x) - output.float(), gain)
            root = token_weights[batch].to(x).reshape(-1, 1).sqrt() if token_weights else x.new_ones(1, 1)
            sums.add(x * root)
            cross += matmul(lacking.T, x * root.square())
        cross = matmul(weight, cross) if gain is None else cross
        for matrix, fitted in zip(shared, _fit(shared, weight, sums.result(), cross, solve, damping), strict=True):
            matrix.weight.copy_(fitted)
    return True


def _input_and_output(stream: Stream, batch: int, matrix: Matrix, *, to_the_end: bool) -> tuple[Tensor, Tensor | None]:
    seen = []

    def on_input(_: Matrix, x: Tensor) -> None:
        seen.append(x.reshape(-1, x.shape[-1]).float())
        if not to_the_end:
            raise EnoughSeen

    with watching([matrix], on_input):
        output = stream.peek(batch)
    return seen[0], output


def _fit(
    shared: Sequence[Matrix], weight: Tensor, hessian: Tensor, cross: Tensor, solve: Solver, damping: float
) -> Sequence[Tensor]:
    heights, damped = [len(matrix.weight) for matrix in shared], damp(hessian.clone(), damping)
    ideal = weight + torch.cholesky_solve(cross.T, torch.linalg.cholesky(damped)).T
    sparse = torch.cat(solve(ideal.split(heights), hessian, shared[0].name))
    return nearest_on_mask(sparse, ideal, damped, GRADIENT_STEPS).split(heights)
