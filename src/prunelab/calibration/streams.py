"""Calibration batches on their way through a model, with one block on the device at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import Stream
from prunelab.errors import InputError
from prunelab.hardware.devices import is_out_of_memory, storage_for
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.placement import InMemoryWeights, WeightStore, visiting
from prunelab.progress import SILENT, Progress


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

    def before_batch(self) -> None:
        self.progress.check_stop()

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


def streams(
    model: Model,
    blocks: Sequence[nn.Module],
    batches: Sequence[Input],
    device: torch.device,
    count: int = 1,
    before_batch: Callable[[], None] = lambda: None,
    recordings: int = 0,
) -> AbstractContextManager[list[Stream]]:
    progress = getattr(before_batch, "__self__", SILENT)
    return CalibrationPass(model, blocks, batches, device, progress).streams(count, recordings)


def each_block(stream: Stream) -> Iterator[int]:
    """The blocks' numbers in order. Each is on the device only while it is in hand."""
    for index, block in enumerate(stream.blocks):
        with visiting(block, stream.device):
            yield index


def outputs_of(
    model: Model, batches: Sequence[Input], device: torch.device, progress: Progress, stage: str
) -> Iterator[Tensor]:
    """A model that lives on the host goes to the device a block at a time."""
    if model.device.type == device.type:
        for number, batch in enumerate(batches):
            progress.stage(stage, number, len(batches))
            yield model.logits(batch)
        return
    blocks = list(model.blocks.values())
    with streams(model, blocks, batches, device, before_batch=progress.check_stop) as (stream,):
        for index in each_block(stream):
            progress.stage(stage, index, len(blocks))
            stream.advance()
        yield from map(stream.finish, range(len(stream)))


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
    try:
        for _ in blocks:
            stream.advance()
        got = stream.finish(0).float()
    except Exception as error:  # The model's own code may fail in any way on a block that is passed over.
        if is_out_of_memory(error):
            raise
        return False
    return got.shape == expected.shape and not ((got - expected).abs() > 1e-2 * expected.abs().max()).any()


def require_replay(model: Model, blocks: Sequence[nn.Module], remedy: str = "") -> None:
    """Refuse a model that cannot run one block at a time, before it is pruned wrongly."""
    if not can_replay(model, blocks):
        raise InputError(
            f"The blocks of {type(model.module).__name__} share state, such as keys and values, so they cannot be "
            f"calibrated one at a time. {remedy}".strip()
        )
