"""The memory that pruning a language model takes, from shapes alone.

Each figure is what stays on the device, plus the largest of the step's phases. The counts of copies were measured,
and tests hold them to the measured peaks.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

from torch import Tensor

from prunelab.calibration.gradients import LOGIT_PARTS
from prunelab.errors import InputError
from prunelab.hardware.timing import LATENCY_TOKENS
from prunelab.structure.layers import find_blocks, parameter_count
from prunelab.structure.matrices import Coverage, Matrix, find_matrices

REFIT_RECORDINGS = 3  # sets of the original's inputs that it keeps: of attention, of its output layer, and of the MLP
QUANTISE_RECORDINGS = 8  # those, attention's output, and the MLP's channels, which are up to four times as many
DISTIL_ROWS = 2  # for each step. It is not the batch size, which differs between devices and would change the result.
HIDDEN_COPIES = 6  # of a batch's hidden states, while it passes through a block
FACTOR_COPIES = 4.75  # of a Hessian, while it is factored
HEADROOM = 1.3  # for fragmentation and kernels' workspaces, which the counts leave out
POLISH_COPIES = 10.25  # of a matrix in float32, during conjugate gradients


def optimiser_bytes(weights: Iterable[Tensor]) -> int:
    """Count a float32 copy, Adam's two moments and the mask for each weight."""
    return 13 * sum(weight.numel() for weight in weights)


def _reader_sizes(block: list[Matrix]) -> list[tuple[int, int]]:
    """Return the size of each input inside a block, and of all the outputs that are computed from it."""
    sizes = []
    for _, sublayer in groupby(block, key=lambda matrix: matrix.name.rpartition(".")[0]):
        *first, last = sublayer  # q, k and v, and then o; gate and up, and then down
        shared = len({matrix.weight.shape[1] for matrix in first}) == 1 and last.expert is None
        for layers in [first, [last]] if shared else [[matrix] for matrix in (*first, last)]:
            sizes.append((layers[0].weight.shape[1], sum(len(matrix.weight) for matrix in layers)))
    return sizes


def estimate_memory(
    module: Any, coverage: Coverage, itemsize: int, windows: int, window: int, batch_size: int
) -> dict[str, int]:
    """Return bytes by purpose. A card with little room keeps the activations on the host, and so needs less."""
    vocabulary, width = next(module.get_input_embeddings().parameters()).shape
    blocks = [itemsize * parameter_count(block) for block in find_blocks(module).values()]
    matrices = [matrix.weight for matrix in coverage.matrices]
    readers = _reader_sizes(max(coverage.blocks, key=len))
    widest = max(inputs for inputs, _ in readers)
    tokens = min(windows, batch_size) * window  # in one batch
    weights = itemsize * parameter_count(module)
    activations = itemsize * windows * window * width
    hidden = itemsize * tokens * width
    one_stream = weights - sum(blocks) + max(blocks) + activations  # One block is loaded at a time.
    two_streams = one_stream + activations

    # Gathering statistics holds the widest input as it is, and twice in float32.
    gathering = HIDDEN_COPIES * hidden + (itemsize + 8) * tokens * widest
    hessians = [4 * inputs**2 for inputs, _ in readers]
    solving = max(
        sum(hessians[index:]) + max(FACTOR_COPIES * hessians[index], POLISH_COPIES * 4 * inputs * outputs)
        for index, (inputs, outputs) in enumerate(readers)
    )
    sparsegpt = one_stream + max(sum(hessians) + gathering, solving + 2 * hidden)

    recording = REFIT_RECORDINGS * activations + (HIDDEN_COPIES - 1) * hidden + 3 * itemsize * tokens * widest
    summing = 4 * widest**2 + tokens * (12 * widest + 10 * width)
    factoring = max((2 + FACTOR_COPIES) * inputs**2 + 3 * inputs * outputs for inputs, outputs in readers)
    polishing = max(2 * inputs**2 + POLISH_COPIES * inputs * outputs for inputs, outputs in readers)
    refit = two_streams + max(recording, summing, 4 * max(factoring, polishing) + hidden)

    # A backward pass holds the whole model. The next figures are for each window that it takes.
    logits = itemsize * window * vocabulary
    logit_part = window * vocabulary / LOGIT_PARTS
    in_block = window * (6 * itemsize * widest + (8 * itemsize + 24) * width)
    backward = len(blocks) * itemsize * window * width + max(2 * logits + 16 * logit_part, in_block)

    # The sensitivity keeps each block's input, its MLP's output, the products of that one's gradient, and its token
    # weights. Selection keeps the moments, their regularised copy and the table that is swept, in float64.
    for_each_block = 2 * itemsize * window * width + 4 * width**2 + 4 * windows * window
    sensitivity = weights + len(blocks) * for_each_block + 2 * logits + max(20 * logit_part, in_block)
    selection = two_streams + 8 * widest * (3 * widest + 4 * width)

    sizes = {
        "weights": weights,
        "activations": activations,
        "device, Wanda": one_stream + gathering,
        "device, SparseGPT": sparsegpt,
        "device, auto": refit,
        "device, quantise": refit + (QUANTISE_RECORDINGS - REFIT_RECORDINGS) * activations,
        "device, reconstruct": max(sensitivity, selection),
        "device, selection": selection,
        "device, taylor": weights + backward,
        "device, distil": weights + DISTIL_ROWS * backward,
        "device, timing": weights + itemsize * LATENCY_TOKENS["gpu"] * (vocabulary + width),
        "distil's optimiser": optimiser_bytes(matrices),
        "disk, checkpoints": itemsize * sum(weight.numel() for weight in matrices),
    }
    return {purpose: int(size) for purpose, size in sizes.items()}


def working_bytes(module: Any, tokens: int) -> int | None:
    """Return what any edit of one block takes beside the shell and the activations, for batches of so many tokens."""
    with suppress(InputError):  # A model whose blocks have no plain matrices is not estimated.
        itemsize = module.dtype.itemsize
        sizes = estimate_memory(module, find_matrices(module), itemsize, 1, tokens, 1)
        blocks = sum(map(parameter_count, find_blocks(module).values()))
        shell = sizes["weights"] - itemsize * blocks
        edits = (sizes[name] for name in ("device, SparseGPT", "device, auto", "device, selection"))
        return int(HEADROOM * (max(edits) - shell))
    return None
