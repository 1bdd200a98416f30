"""The block-by-block driver: each block is calibrated on the output of the pruned ones before it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.errors import InputError, RunError
from prunelab.models.devices import storage_for
from prunelab.models.language import LanguageModel, shell_on, visiting
from prunelab.models.replay import Stream
from prunelab.weights.inputs import sum_inputs
from prunelab.weights.masks import Pattern, magnitude_mask, rounded, wanda_mask
from prunelab.weights.matrices import Coverage, Matrix, any_index
from prunelab.weights.polish import polished
from prunelab.weights.refit import refit_block
from prunelab.weights.sparsegpt import factorise, sparsegpt

CHECK_TOKENS = 8


@dataclass(frozen=True)
class Recipe:
    method: str  # magnitude, wanda, sparsegpt, or refit: SparseGPT towards the dense model's outputs
    sparsities: Sequence[float]  # one for each block
    pattern: Pattern = None
    damping: float = 0.01
    precision: torch.dtype | None = None  # to round updated weights to, as the export will
    polish_steps: int = 0


@dataclass(frozen=True)
class BlockReport:
    index: int
    error: float  # of the block's output on the first batch, relative to the unpruned block's
    notes: list[str]


@contextmanager
def streams(
    model: LanguageModel,
    batches: Sequence[Tensor],
    device: torch.device,
    count: int = 1,
    before_batch: Callable[[], None] = lambda: None,
) -> Iterator[list[Stream]]:
    """Streams of these tokens, with the model's shell on the device, and activations on the host if need be."""

    def forward(tokens: Tensor) -> Tensor:
        before_batch()
        return model.logits(tokens)

    size = count * sum(batch.numel() for batch in batches) * model.module.get_input_embeddings().weight[0].nbytes
    with shell_on(model, device):
        blocks = list(model.blocks.values())
        yield [Stream(forward, blocks, batches, device, storage_for(size, device)) for _ in range(count)]


def each_block(model: LanguageModel, device: torch.device) -> Iterator[tuple[int, nn.Module]]:
    """The blocks in order, each on the device only while it is in hand."""
    for index, block in enumerate(model.blocks.values()):
        with visiting(block, device):
            yield index, block


@torch.no_grad()
def check_replay(model: LanguageModel, tokens: Tensor) -> None:
    """Refuse a model whose blocks pass more to each other than their output, before it is pruned wrongly."""
    tokens = tokens[:1, :CHECK_TOKENS]
    expected = model.logits(tokens).float()
    stream = Stream(model.logits, list(model.blocks.values()), [tokens], model.device)
    try:
        for _ in model.blocks:
            stream.advance()
        agrees = not ((stream.finish(0).float() - expected).abs() > 1e-2 * expected.abs().max()).any()
    except (KeyError, TypeError, ValueError, AttributeError, IndexError):
        agrees = False
    if not agrees:
        raise InputError(
            f"The blocks of {type(model.module).__name__} share state, such as keys and values, so they cannot be "
            "calibrated one at a time."
        )


def prune_blocks(
    model: LanguageModel,
    coverage: Coverage,
    batches: Sequence[Tensor],
    recipe: Recipe,
    device: torch.device,
    *,
    token_weights: Sequence[Tensor] | None = None,
    restore: Callable[[int], bool] = lambda index: False,
    before_batch: Callable[[], None] = lambda: None,
) -> Iterator[BlockReport]:
    """Prunes in place, and yields after each block. `restore` may fill a block from a checkpoint instead."""
    check_replay(model, batches[0])
    with streams(model, batches, device, 1 + (recipe.method == "refit"), before_batch) as (stream, *dense):
        for index, _ in each_block(model, device):
            matrices, sparsity = coverage.blocks[index], recipe.sparsities[index]
            if dense:
                report = _refit(index, stream, dense[0], matrices, recipe, token_weights, restore)
            elif restore(index):
                report = None
            else:
                before, notes = _prune_block(stream, matrices if sparsity else [], sparsity, recipe)
                report = (before, notes)
            stream.advance()
            if report:
                before, after = report[0].float(), stream.hidden[0].to(report[0].device).float()
                if not after.isfinite().all():
                    raise RunError(f"The output of block {index} is not finite. Try --dtype bfloat16 or float32.")
                yield BlockReport(index, float((after - before).norm() / before.norm().clamp(min=1e-30)), report[1])


def _refit(
    index: int,
    stream: Stream,
    dense: Stream,
    matrices: list[Matrix],
    recipe: Recipe,
    token_weights: Sequence[Tensor] | None,
    restore: Callable[[int], bool],
) -> tuple[Tensor, list[str]] | None:
    def solve(weights: Sequence[Tensor], hessian: Tensor, name: str) -> list[Tensor]:
        return sparsegpt(weights, factorise(hessian, recipe.damping, name), recipe.sparsities[index], recipe.pattern)

    changed = refit_block(stream, dense, matrices, solve, recipe.damping, token_weights, lambda: restore(index))
    for matrix in matrices if changed else []:
        _store(matrix, matrix.weight, recipe)
    return (dense.hidden[0], []) if changed else None


@torch.no_grad()
def _prune_block(stream: Stream, matrices: list[Matrix], sparsity: float, recipe: Recipe) -> tuple[Tensor, list[str]]:
    calibrated = matrices if recipe.method != "magnitude" else []
    sums, before = sum_inputs(stream, calibrated, full=recipe.method == "sparsegpt", batches=None if calibrated else 1)
    notes, waiting = [], dict.fromkeys(matrices)
    while sums:
        shared = sums.pop(0)
        if recipe.method == "wanda":
            norms = shared.result()
            for matrix in shared.matrices:
                matrix.weight.masked_fill_(wanda_mask(matrix.weight, norms, sparsity, recipe.pattern), 0)
        else:
            hessian, weights = shared.result(), [matrix.weight for matrix in shared.matrices]
            factor = factorise(hessian, recipe.damping, shared.matrices[0].name)
            if factor.damping != recipe.damping:
                notes.append(f"{shared.matrices[0].name} needed a damping of {factor.damping:g}.")
            pruned: Sequence[Tensor] = sparsegpt(weights, factor, sparsity, recipe.pattern)
            if recipe.polish_steps:
                pruned = polished(pruned, weights, hessian, factor.damping, recipe.polish_steps)
            for matrix, weight in zip(shared.matrices, pruned, strict=True):
                _store(matrix, weight, recipe)
        for matrix in shared.matrices:
            del waiting[matrix]
    for matrix in waiting:
        matrix.weight.masked_fill_(magnitude_mask(matrix.weight, sparsity, recipe.pattern), 0)
        if calibrated:
            notes.append(f"No calibration token reached some of {any_index(matrix.name)}: pruned by magnitude.")
    return before, list(dict.fromkeys(notes))


def _store(matrix: Matrix, weight: Tensor, recipe: Recipe) -> None:
    matrix.weight.copy_(rounded(weight, recipe.precision or matrix.weight.dtype))
