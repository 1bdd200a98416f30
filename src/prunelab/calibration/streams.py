"""Calibration batches on their way through a model, with one block on the device at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import Stream
from prunelab.errors import InputError
from prunelab.hardware.devices import storage_for
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.placement import InMemoryWeights, WeightStore
from prunelab.progress import SILENT, Progress
from prunelab.structure.layers import suppress_failure


@dataclass(frozen=True)
class CalibrationPass:
    """A model, and the unlabelled batches to pass through its blocks on a device."""

    model: Model
    blocks: Sequence[nn.Module]
    batches: Sequence[Input]
    device: torch.device
    progress: Progress = SILENT
    emphasis: Sequence[Tensor] = ()  # for each batch, how much the output at each position counts

    @property
    def weights(self) -> WeightStore:
        return InMemoryWeights(self.model, self.device)

    def stream(self, batches: Sequence[Input], storage: torch.device | None = None) -> Stream:
        """Return a stream of these batches at the first block. It runs only while the model's shell is loaded."""
        return Stream(self._forward, self.blocks, batches, self.device, storage or self.device, self._reread)

    @contextmanager
    def streams(self, count: int, recordings: int = 0) -> Iterator[list[Stream]]:
        """Load the model's shell, and yield streams whose activations stay on the host if the device lacks room.

        `recordings` is how many more sets of activations the caller keeps beside them.
        """
        copies = count * (1 + len(self._reread)) + recordings
        with self.weights.shell(self.blocks):
            storage = storage_for(copies * self.model.activation_bytes(self.batches), self.device)
            yield [self.stream(self.batches, storage) for _ in range(count)]

    @property
    def _reread(self) -> frozenset[int]:
        return _reread_blocks(self.model, self.blocks) or frozenset()

    def _forward(self, inputs: Input) -> Tensor:
        self.progress.check_stop()
        return self.model.logits(inputs)


def can_replay(model: Model, blocks: Sequence[nn.Module]) -> bool:
    """Return False for a model whose blocks pass more to each other than their outputs."""
    return _reread_blocks(model, blocks) is not None


def _reread_blocks(model: Model, blocks: Sequence[nn.Module]) -> frozenset[int] | None:
    """Return the blocks whose outputs a stream must keep to give the model's own output, or None if even all fail."""
    if (key := tuple(blocks)) not in model.replays:
        towers = model.stacks if model.has_towers else []
        tower_ends = frozenset(blocks.index(tower[-1]) for tower in towers if tower[-1] in blocks)
        choices = (tower_ends, frozenset(range(len(blocks))))
        model.replays[key] = next((reread for reread in choices if _replay_agrees(model, blocks, reread)), None)
    return model.replays[key]


@torch.no_grad()
def _replay_agrees(model: Model, blocks: Sequence[nn.Module], reread: frozenset[int]) -> bool:
    inputs = model.examples
    expected = model.logits(inputs).float()
    stream = Stream(model.logits, blocks, [inputs], model.device, model.device, reread)
    actual = None
    with suppress_failure():  # The model's own code may fail in any way on a block that is passed over.
        for _ in blocks:
            stream.advance()
        actual = stream.model_output(0).float()
    if actual is None or actual.shape != expected.shape:
        return False
    return not ((actual - expected).abs() > 1e-2 * expected.abs().max()).any()


def require_replay(model: Model, blocks: Sequence[nn.Module], remedy: str = "") -> None:
    """Refuse a model that cannot run one block at a time, before it is pruned wrongly."""
    if not can_replay(model, blocks):
        raise InputError(
            f"The blocks of {type(model.module).__name__} share state, such as keys and values, so they cannot be "
            f"calibrated one at a time. {remedy}".strip()
        )
