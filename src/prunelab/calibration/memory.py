"""The memory that pruning a language model takes, from shapes alone.

Each figure is what stays on the device, plus the largest of the step's phases. The counts of copies were measured,
and tests hold them to the measured peaks.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

from prunelab.calibration.gradients import LOGIT_PARTS
from prunelab.hardware.timing import LATENCY_TOKENS
from prunelab.structure.layers import find_blocks, parameter_count
from prunelab.structure.matrices import Coverage, Matrix

REFIT_RECORDINGS = (
    3  # sets of the original's inputs that the refit keeps: of attention, of its output layer, and of the MLP
)
QUANTISE_RECORDINGS = 8  # those, attention's output, and the MLP's channels, which are up to four times as many
DISTIL_ROWS = 2  # for each step. It is not the batch size, which differs between devices and would change the result.
HIDDEN_COPIES = 6  # of a batch's hidden states, while it passes through a block
FACTOR_COPIES = 4.75  # of a Hessian, while it is factored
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


@dataclass
class MemoryEstimator:
    module: Any
    coverage: Coverage
    itemsize: int
    windows: int
    window: int
    batch_size: int

    def __post_init__(self) -> None:
        self._vocabulary, self._width = next(self.module.get_input_embeddings().parameters()).shape
        self._blocks = [self.itemsize * parameter_count(block) for block in find_blocks(self.module).values()]
        self._weights = self.itemsize * parameter_count(self.module)
        self._activations = self._hidden(self.windows * self.window)
        self._batch_tokens = min(self.windows, self.batch_size) * self.window
        self._readers = _reader_sizes(max(self.coverage.blocks, key=len))
        self._widest = max(inputs for inputs, _ in self._readers)

    def estimate(self) -> dict[str, int]:
        """Return bytes by purpose. A card with little room keeps the activations on the host, and so needs less."""
        weights, timed_tokens = [matrix.weight for matrix in self.coverage.matrices], LATENCY_TOKENS["gpu"]
        sizes = {
            "weights": self._weights,
            "activations": self._activations,
            "device, Wanda": self._one_block_loaded(1) + self._gathering(),
            "device, SparseGPT": self._one_block_loaded(1) + self._sparsegpt(),
            "device, auto": self._refit(),
            "device, quantise": self._refit() + (QUANTISE_RECORDINGS - REFIT_RECORDINGS) * self._activations,
            "device, reconstruct": max(self._sensitivity(), self._selection()),
            "device, taylor": self._backward(1),
            "device, distil": self._backward(DISTIL_ROWS),
            "device, timing": self._weights + self._logits(timed_tokens) + self._hidden(timed_tokens),
            "distil's optimiser": optimiser_bytes(weights),
            "disk, checkpoints": self.itemsize * sum(weight.numel() for weight in weights),
        }
        return {purpose: int(size) for purpose, size in sizes.items()}

    def _hidden(self, tokens: int) -> int:
        return self.itemsize * tokens * self._width

    def _one_block_loaded(self, streams: int) -> int:
        return self._weights - sum(self._blocks) + max(self._blocks) + streams * self._activations

    def _gathering(self) -> int:
        """Count the widest input as it is, and twice in float32."""
        tokens = self._batch_tokens
        return HIDDEN_COPIES * self._hidden(tokens) + (self.itemsize + 8) * tokens * self._widest

    def _sparsegpt(self) -> float:
        hessians = [4 * inputs**2 for inputs, _ in self._readers]
        solving = max(
            sum(hessians[index:]) + max(FACTOR_COPIES * hessians[index], POLISH_COPIES * 4 * inputs * outputs)
            for index, (inputs, outputs) in enumerate(self._readers)
        )
        return max(sum(hessians) + self._gathering(), solving + 2 * self._hidden(self._batch_tokens))

    def _refit(self) -> float:
        tokens = self._batch_tokens
        passing = (HIDDEN_COPIES - 1) * self._hidden(tokens) + 3 * self.itemsize * tokens * self._widest
        gathering = 4 * self._widest**2 + tokens * (12 * self._widest + 10 * self._width)
        factoring = max((2 + FACTOR_COPIES) * inputs**2 + 3 * inputs * outputs for inputs, outputs in self._readers)
        polishing = max(2 * inputs**2 + POLISH_COPIES * inputs * outputs for inputs, outputs in self._readers)
        solving = 4 * max(factoring, polishing) + self._hidden(tokens)
        return self._one_block_loaded(2) + max(REFIT_RECORDINGS * self._activations + passing, gathering, solving)

    def _selection(self) -> int:
        """Count the moments, their regularised copy and the table that is swept, in float64."""
        return self._one_block_loaded(2) + 8 * self._widest * (3 * self._widest + 4 * self._width)

    def _logits(self, tokens: int) -> int:
        return self.itemsize * tokens * self._vocabulary

    def _block_backward(self, tokens: int) -> int:
        return tokens * (6 * self.itemsize * self._widest + (8 * self.itemsize + 24) * self._width)

    def _backward(self, rows: int) -> float:
        tokens = rows * self.window
        head = 2 * self._logits(tokens) + 16 * tokens * self._vocabulary / LOGIT_PARTS
        return self._weights + len(self._blocks) * self._hidden(tokens) + max(head, self._block_backward(tokens))

    def _sensitivity(self) -> float:
        """Count each block's input, its MLP's output, the products of that one's gradient, and its token weights."""
        tokens = self.window
        for_each_block = 2 * self._hidden(tokens) + 4 * self._width**2 + 4 * self.windows * tokens
        peak = max(20 * tokens * self._vocabulary / LOGIT_PARTS, self._block_backward(tokens))
        return self._weights + len(self._blocks) * for_each_block + 2 * self._logits(tokens) + peak
