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
from prunelab.models.placement import shell_on, visiting
from prunelab.progress import Progress


@dataclass(frozen=True)
class CalibrationPass:
    """A model, and the unlabelled batches to pass through its blocks on a device."""

    model: Model
    blocks: Sequence[nn.Module]
    batches: Sequence[Input]
    device: torch.device
    before_batch: Callable[[], None] = lambda: None
    emphasis: Sequence[Tensor] = ()  # for each batch, how much the output at each position counts

    def streams(self, count: int) -> AbstractContextManager[list[Stream]]:
        return streams(self.model, self.blocks, self.batches, self.device, count, self.before_batch)


@contextmanager
def streams(
    model: Model,
    blocks: Sequence[nn.Module],
    batches: Sequence[Input],
    device: torch.device,
    count: int = 1,
    before_batch: Callable[[], None] = lambda: None,
    recordings: int = 0,
) -> Iterator[list[Stream]]:
    """With the model's shell on the device, and the activations on the host if need be.

    `recordings` is how many more sets of activations the caller keeps beside them.
    """

    def forward(inputs: Input) -> Tensor:
        before_batch()
        return model.logits(inputs)

    keeps = _outputs_to_keep(model, blocks) or frozenset()
    with shell_on(model, blocks, device):
        copies = count * (1 + len(keeps)) + recordings
        storage = storage_for(copies * model.activation_bytes(batches), device)
        yield [Stream(forward, blocks, batches, device, storage, keeps=keeps) for _ in range(count)]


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
    """False for a model whose blocks pass more to each other than their outputs."""
    return _outputs_to_keep(model, blocks) is not None


def _outputs_to_keep(model: Model, blocks: Sequence[nn.Module]) -> frozenset[int] | None:
    """The fewest with which a stream gives the model's own output; None if even all do not."""
    if (key := tuple(blocks)) not in model.replays:
        ends = frozenset(blocks.index(each[-1]) for each in model.stacks if model.has_towers and each[-1] in blocks)
        ways = (ends, frozenset(range(len(blocks))))
        model.replays[key] = next((each for each in ways if _replay_agrees(model, blocks, each)), None)
    return model.replays[key]


@torch.no_grad()
def _replay_agrees(model: Model, blocks: Sequence[nn.Module], keeps: frozenset[int]) -> bool:
    inputs = model.examples
    expected = model.logits(inputs).float()
    stream = Stream(model.logits, blocks, [inputs], model.device, keeps=keeps)
    try:
        for _ in blocks:
            stream.advance()
        got = stream.finish(0).float()
    except Exception as error:  # whatever the model's own code makes of a block that is passed over
        if is_out_of_memory(error):
            raise
        return False
    return got.shape == expected.shape and not ((got - expected).abs() > 1e-2 * expected.abs().max()).any()


def require_replay(model: Model, blocks: Sequence[nn.Module], remedy: str = "") -> None:
    """Refuse such a model before it is pruned wrongly."""
    if not can_replay(model, blocks):
        raise InputError(
            f"The blocks of {type(model.module).__name__} share state, such as keys and values, so they cannot be "
            f"calibrated one at a time. {remedy}".strip()
        )
