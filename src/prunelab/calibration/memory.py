"""The memory that pruning a language model takes, from shapes alone.

Each figure is what stays on the device, plus the largest of the step's phases. The counts of copies were measured,
and tests hold them to the measured peaks.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

from prunelab.calibration.gradients import LOGIT_PARTS
from prunelab.errors import InputError
from prunelab.hardware.timing import LATENCY_TOKENS
from prunelab.solvers.least_squares import MAX_INPUTS_FOR_FLOAT64
from prunelab.structure.layers import find_blocks, parameter_count
from prunelab.structure.matrices import Coverage, Matrix, find_matrices

REFIT_RECORDINGS = 3  # sets of the original's inputs that it keeps: of attention, of its output layer, and of the MLP
QUANTISE_RECORDINGS = 8  # those, attention's output, and the MLP's channels, which are up to four times as many
DISTIL_ROWS = 2  # for each step. It is not the batch size, which differs between devices and would change the result.
HIDDEN_COPIES = 6  # of a batch's hidden states, while it passes through a block
ACTIVATION_SETS = {
    "Wanda": 1,
    "SparseGPT": 1,
    "auto": 2 + REFIT_RECORDINGS,
    "quantise": 2 + QUANTISE_RECORDINGS,
    "reconstruct": 2,
}
OPTIMISER_BYTES = 13
MAX_PRODUCT_BYTES = 2 << 30
SKETCH_SIZE = 256
FACTOR_COPIES = 2  # of a Hessian beside itself, while it is factored
ROUNDING_COPIES = 3  # of a matrix in float32, while it is refitted and rounded
HEADROOM = 1.3  # for fragmentation and kernels' workspaces, which the counts leave out
POLISH_COPIES = 10.25  # of a matrix in float32, during conjugate gradients


def optimiser_bytes(weights: Iterable[Tensor]) -> int:
    """Count a float32 copy, Adam's two moments and the mask for each weight."""
    return OPTIMISER_BYTES * sum(weight.numel() for weight in weights)


def _reader_sizes(block: list[Matrix]) -> list[tuple[int, int]]:
    """Return the size of each input inside a block, and of all the outputs that are computed from it."""
    sizes = []
    for _, sublayer in groupby(block, key=lambda matrix: matrix.name.rpartition(".")[0]):
        *first, last = sublayer  # q, k and v, and then o; gate and up, and then down
        shared = len({matrix.weight.shape[1] for matrix in first}) == 1 and last.expert is None
        for layers in [first, [last]] if shared else [[matrix] for matrix in (*first, last)]:
            sizes.append((layers[0].weight.shape[1], sum(len(matrix.weight) for matrix in layers)))
    return sizes


@dataclass(frozen=True)
class DecoderSizes:
    """What decides the memory and the time of a step, for a decoder and its calibration."""

    itemsize: int
    windows: int
    window: int
    batch_size: int
    vocabulary: int
    width: int
    parameters: int
    blocks: list[int]  # their parameters
    matrices: int  # the weights of the blocks' matrices
    readers: list[tuple[int, int]]  # of the largest block: see `_reader_sizes`
    expert_readers: int  # how many of those, at the end of the list, are an expert's
    routed_share: float  # of the tokens, which each expert gets

    @staticmethod
    def of(
        module: Any, coverage: Coverage, itemsize: int, windows: int, window: int, batch_size: int
    ) -> "DecoderSizes":
        vocabulary, width = next(module.get_input_embeddings().parameters()).shape
        block = max(coverage.blocks, key=len)
        experts = [matrix for matrix in block if matrix.expert is not None]
        chosen = getattr(module.config.get_text_config(), "num_experts_per_tok", None) or 1
        return DecoderSizes(
            *(itemsize, windows, window, batch_size, vocabulary, width, parameter_count(module)),
            blocks=[parameter_count(block) for block in find_blocks(module).values()],
            matrices=sum(matrix.weight.numel() for matrix in coverage.matrices),
            readers=_reader_sizes([matrix for matrix in block if matrix.expert is None]) + _reader_sizes(experts),
            expert_readers=len(experts),
            routed_share=chosen / len({matrix.expert for matrix in experts}) if experts else 1,
        )

    @property
    def weights(self) -> int:
        return self.itemsize * self.parameters

    @property
    def shell(self) -> int:
        """The bytes outside the blocks."""
        return self.weights - self.itemsize * sum(self.blocks)

    @property
    def block(self) -> int:
        return self.itemsize * max(self.blocks)

    @property
    def activations(self) -> int:
        """The bytes of the whole calibration between two blocks."""
        return self.itemsize * self.windows * self.window * self.width

    @property
    def widest(self) -> int:
        return max(inputs for inputs, _ in self.readers)

    @property
    def dense_readers(self) -> list[tuple[int, int]]:
        return self.readers[: len(self.readers) - self.expert_readers]

    @property
    def expert_hessians(self) -> int:
        return sum(4 * inputs**2 for inputs, _ in self.readers[len(self.dense_readers) :])

    @property
    def refitted_inputs(self) -> int:
        """The inputs of the widest layer that a cut refits."""
        return max((inputs for inputs, outputs in self.readers if outputs == self.width), default=self.widest)

    @property
    def refit_moment_bytes(self) -> int:
        """The bytes of that layer's moments, in float64. They wait elsewhere if the device has little room."""
        return 8 * self.refitted_inputs * (self.refitted_inputs + self.width)

    @property
    def batch_tokens(self) -> int:
        return min(self.windows, self.batch_size) * self.window

    @property
    def recording(self) -> int:
        """The bytes that a batch takes while a refit records the original's inputs."""
        return self.itemsize * self.batch_tokens * ((HIDDEN_COPIES - 1) * self.width + 3 * self.widest)

    @property
    def gradient_products(self) -> int:
        """The bytes of the sensitivity's Gram matrices. They wait on the host if a card has little room."""
        blocks, width = len(self.blocks), self.width
        return 4 * blocks * width * (SKETCH_SIZE if is_sketched(blocks, width) else width)

    def block_work(self) -> dict[str, float]:
        """Return what each method needs for one block, beside the weights and what waits between passes."""
        itemsize, width, widest, readers = self.itemsize, self.width, self.widest, self.readers
        tokens, recording, refitted = self.batch_tokens, self.recording, self.refitted_inputs
        hidden = itemsize * tokens * width
        # Gathering statistics holds the widest input as it is, and twice in float32.
        gathering = HIDDEN_COPIES * hidden + (itemsize + 8) * tokens * widest
        hessians = sum(4 * inputs**2 for inputs, _ in self.dense_readers)
        solving = max(
            sum(4 * later**2 for later, _ in self.dense_readers[index:])
            + 4 * max(FACTOR_COPIES * inputs**2, POLISH_COPIES * inputs * outputs)
            for index, (inputs, outputs) in enumerate(readers[: len(self.dense_readers) + 1])
        )
        summing = 4 * widest**2 + tokens * (12 * widest + 10 * width)
        factoring = max((2 + FACTOR_COPIES) * inputs**2 + 3 * inputs * outputs for inputs, outputs in readers)
        polishing = max(2 * inputs**2 + POLISH_COPIES * inputs * outputs for inputs, outputs in readers)
        rounding = max(
            (1 + FACTOR_COPIES) * inputs**2 + ROUNDING_COPIES * inputs * outputs for inputs, outputs in readers
        )
        # A fit works on copies of the moments. Those that choose a wide layer's ridge are in float32.
        square_bytes, cross_bytes = (12, 8) if refitted > MAX_INPUTS_FOR_FLOAT64 else (16, 24)
        return {
            "Wanda": gathering,
            "SparseGPT": max(hessians + gathering, solving + 2 * hidden),
            "auto": max(recording, summing, 4 * max(factoring, polishing) + hidden),
            "quantise": max(recording, summing, 4 * rounding + hidden),
            "reconstruct": refitted * (square_bytes * refitted + cross_bytes * width),
        }

    def backward_work(self) -> dict[str, float]:
        """Return what each method's backward passes need beside the weights."""
        itemsize, width, window, blocks = self.itemsize, self.width, self.window, len(self.blocks)
        # These figures are for each window that a pass takes.
        logits = itemsize * window * self.vocabulary
        logit_part = window * self.vocabulary / LOGIT_PARTS
        in_block = window * (6 * itemsize * self.widest + (8 * itemsize + 24) * width)
        backward = blocks * itemsize * window * width + max(2 * logits + 16 * logit_part, in_block)
        # The sensitivity keeps each block's input, its MLP's output and its token weights.
        for_each_block = 2 * itemsize * window * width + 4 * self.windows * window
        return {
            "reconstruct": blocks * for_each_block + 2 * logits + max(20 * logit_part, in_block),
            "taylor": backward,
            "distil": DISTIL_ROWS * backward,
        }

    def on_device(self) -> dict[str, int]:
        """Return bytes by purpose. A card with little room keeps the activations on the host, and so needs less."""
        loaded, work, backward = self.shell + self.block, self.block_work(), self.backward_work()
        peaks = {name: loaded + ACTIVATION_SETS[name] * self.activations + size for name, size in work.items()}
        for name in ("SparseGPT", "quantise"):
            peaks[name] += self.expert_hessians
        peaks["reconstruct"] += self.refit_moment_bytes
        # A refit has used up its recordings by the time that it solves the widest layer.
        peaks["auto"] -= min(REFIT_RECORDINGS * self.activations, work["auto"] - self.recording)
        backward["reconstruct"] += self.gradient_products
        peaks |= {name: max(peaks.get(name, 0), self.weights + size) for name, size in backward.items()}
        peaks["timing"] = self.weights + self.itemsize * LATENCY_TOKENS["gpu"] * (self.vocabulary + self.width)
        return {
            "weights": self.weights,
            "activations": self.activations,
            **{f"device, {name}": int(size) for name, size in peaks.items()},
            "distil's optimiser": OPTIMISER_BYTES * self.matrices,
            "disk, checkpoints": self.itemsize * self.matrices,
        }


def is_sketched(layers: int, width: int) -> bool:
    """Return whether so many layers' Gram matrices of gradients are too large to be kept whole."""
    return 4 * layers * width**2 > MAX_PRODUCT_BYTES and width > 2 * SKETCH_SIZE


def working_bytes(module: Any, tokens: int) -> int | None:
    """Return what any edit of one block takes beside the shell and the activations, for batches of so many tokens."""
    with suppress(InputError):  # A model whose blocks have no plain matrices is not estimated.
        sizes = DecoderSizes.of(module, find_matrices(module), module.dtype.itemsize, 1, tokens, 1)
        return int(HEADROOM * (sizes.block + max(sizes.block_work().values())))
    return None
