"""The memory that pruning a language model takes, from shapes alone.

Each figure is what stays on the device, plus the largest of the step's phases. The counts of copies were measured,
and tests hold them to the measured peaks.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import Tensor

from prunelab.calibration.gradients import LOGIT_PARTS
from prunelab.hardware.timing import LATENCY_TOKENS
from prunelab.structure.layers import find_blocks, parameter_count
from prunelab.structure.matrices import Coverage

REFIT_RECORDINGS = 3  # dense inputs that the refit keeps: of attention, of its output layer, and of the MLP
QUANTISE_RECORDINGS = 8  # those, attention's output, and the MLP's channels, which are up to four times as many
DISTIL_ROWS = 2  # a step; not the batch size, which differs between devices and would change the result
HIDDEN_COPIES = 6  # of a batch's hidden states, while it passes through a block
FACTOR_COPIES = 4.75  # of a Hessian, while it is factored
POLISH_COPIES = 10.25  # of a matrix in float32, during conjugate gradients


def optimiser_bytes(weights: Iterable[Tensor]) -> int:
    """For each weight a float32 copy, Adam's two moments and the mask."""
    return 13 * sum(each.numel() for each in weights)


@dataclass(frozen=True)
class Footprint:
    module: Any
    coverage: Coverage
    itemsize: int
    windows: int
    window: int
    batch_size: int

    def estimate(self) -> dict[str, int]:
        """Bytes by purpose. A card with little room keeps the activations on the host, and so needs less."""
        blocks = [matrix.weight for matrix in self.coverage.matrices]
        sizes = {
            "weights": self._weights,
            "activations": self._activations,
            "device, Wanda": self._block_in_hand(1) + self._gathering(),
            "device, SparseGPT": self._block_in_hand(1) + self._sparsegpt(),
            "device, auto": self._refit(),
            "device, quantise": self._refit() + (QUANTISE_RECORDINGS - REFIT_RECORDINGS) * self._activations,
            "device, reconstruct": max(self._sensitivity(), self._selection()),
            "device, taylor": self._backward(1),
            "device, distil": self._backward(DISTIL_ROWS),
            "device, timing": self._weights + self._logits(LATENCY_TOKENS["gpu"]) + self._hidden(LATENCY_TOKENS["gpu"]),
            "distil's optimiser": optimiser_bytes(blocks),
            "disk, checkpoints": self.itemsize * sum(each.numel() for each in blocks),
        }
        return {purpose: int(size) for purpose, size in sizes.items()}

    @cached_property
    def _blocks(self) -> list[int]:
        return [self.itemsize * parameter_count(block) for block in find_blocks(self.module).values()]

    @cached_property
    def _weights(self) -> int:
        return self.itemsize * parameter_count(self.module)

    @cached_property
    def _embedding(self) -> tuple[int, int]:
        """The sizes of the vocabulary and of a hidden state."""
        vocabulary, hidden = next(self.module.get_input_embeddings().parameters()).shape
        return vocabulary, hidden

    @cached_property
    def _readers(self) -> list[tuple[int, int]]:
        """The size of each input of a block, and of all outputs that are computed from it."""
        readers, fullest = [], max(self.coverage.blocks, key=len)
        for _, members in groupby(fullest, key=lambda each: each.name.rpartition(".")[0]):
            *first, last = members  # q, k and v, and then o; gate and up, and then down
            shared = len({each.weight.shape[1] for each in first}) == 1 and last.expert is None
            for layers in [first, [last]] if shared else [[each] for each in (*first, last)]:
                readers.append((layers[0].weight.shape[1], sum(len(each.weight) for each in layers)))
        return readers

    @property
    def _widest(self) -> int:
        return max(inputs for inputs, _ in self._readers)

    @property
    def _batch_tokens(self) -> int:
        return min(self.windows, self.batch_size) * self.window

    def _hidden(self, tokens: int) -> int:
        return self.itemsize * tokens * self._embedding[1]

    @property
    def _activations(self) -> int:
        return self._hidden(self.windows * self.window)

    def _block_in_hand(self, streams: int) -> int:
        return self._weights - sum(self._blocks) + max(self._blocks) + streams * self._activations

    def _gathering(self) -> int:
        """The widest input as it is, and twice in float32."""
        tokens = self._batch_tokens
        return HIDDEN_COPIES * self._hidden(tokens) + (self.itemsize + 8) * tokens * self._widest

    def _sparsegpt(self) -> float:
        hessians = [4 * inputs**2 for inputs, _ in self._readers]
        solving = max(
            sum(hessians[place:]) + max(FACTOR_COPIES * hessians[place], POLISH_COPIES * 4 * inputs * outputs)
            for place, (inputs, outputs) in enumerate(self._readers)
        )
        return max(sum(hessians) + self._gathering(), solving + 2 * self._hidden(self._batch_tokens))

    def _refit(self) -> float:
        tokens = self._batch_tokens
        passing = (HIDDEN_COPIES - 1) * self._hidden(tokens) + 3 * self.itemsize * tokens * self._widest
        gathering = 4 * self._widest**2 + tokens * (12 * self._widest + 10 * self._embedding[1])
        solving = 4 * max(
            max(
                (2 + FACTOR_COPIES) * inputs**2 + 3 * inputs * outputs, 2 * inputs**2 + POLISH_COPIES * inputs * outputs
            )
            for inputs, outputs in self._readers
        )
        return self._block_in_hand(2) + max(
            REFIT_RECORDINGS * self._activations + passing, gathering, solving + self._hidden(tokens)
        )

    def _selection(self) -> int:
        """In float64: the moments, their regularised copy, and the table that is swept."""
        return self._block_in_hand(2) + 8 * self._widest * (3 * self._widest + 4 * self._embedding[1])

    def _logits(self, tokens: int) -> int:
        return self.itemsize * tokens * self._embedding[0]

    def _block_backward(self, tokens: int) -> int:
        return tokens * (6 * self.itemsize * self._widest + (8 * self.itemsize + 24) * self._embedding[1])

    def _backward(self, rows: int) -> float:
        tokens = rows * self.window
        head = 2 * self._logits(tokens) + 16 * tokens * self._embedding[0] / LOGIT_PARTS
        return self._weights + len(self._blocks) * self._hidden(tokens) + max(head, self._block_backward(tokens))

    def _sensitivity(self) -> float:
        """For each block: its input, its MLP's output, the products of that one's gradient, and a weight a token."""
        tokens, (vocabulary, hidden), blocks = self.window, self._embedding, len(self._blocks)
        of_a_block = 2 * self._hidden(tokens) + 4 * hidden**2 + 4 * self.windows * tokens
        head, backward = 20 * tokens * vocabulary / LOGIT_PARTS, self._block_backward(tokens)
        return self._weights + blocks * of_a_block + 2 * self._logits(tokens) + max(head, backward)
