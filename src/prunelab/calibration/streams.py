"""Calibration batches on their way through a model, with one block on the device at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import Stream
from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.models.devices import is_out_of_memory, storage_for
from prunelab.models.placement import shell_on, visiting


@contextmanager
def streams(
    model: Model,
    blocks: Sequence[nn.Module],
    batches: Sequence[Tensor],
    device: torch.device,
    count: int = 1,
    before_batch: Callable[[], None] = lambda: None,
    recordings: int = 0,
) -> Iterator[list[Stream]]:
    """With the model's shell on the device, and the activations on the host if need be.

    `recordings` is how many more sets of activations the caller keeps beside them.
    """

    def forward(inputs: Tensor) -> Tensor:
        before_batch()
        return model.logits(inputs)

    keeps_all = _must_keep_all(model, blocks) is True
    with shell_on(model, blocks, device):
        copies = count * (len(blocks) if keeps_all else 1) + recordings
        storage = storage_for(copies * model.activation_bytes(batches), device)
        yield [Stream(forward, blocks, batches, device, storage, keeps_all=keeps_all) for _ in range(count)]


def each_block(stream: Stream) -> Iterator[int]:
    """The blocks' numbers in order. Each is on the device only while it is in hand."""
    for index, block in enumerate(stream.blocks):
        with visiting(block, stream.device):
            yield index


def can_replay(model: Model, blocks: Sequence[nn.Module]) -> bool:
    """False for a model whose blocks pass more to each other than their outputs."""
    return _must_keep_all(model, blocks) is not None


def _must_keep_all(model: Model, blocks: Sequence[nn.Module]) -> bool | None:
    """The first kind of stream that gives the model's own output; None if neither does."""
    if (key := tuple(blocks)) not in model.replays:
        model.replays[key] = next((each for each in (False, True) if _replay_agrees(model, blocks, each)), None)
    return model.replays[key]


@torch.no_grad()
def _replay_agrees(model: Model, blocks: Sequence[nn.Module], keeps_all: bool) -> bool:
    inputs = torch.cat([model.example, model.example.flip(-1)])
    expected = model.logits(inputs).float()
    stream = Stream(model.logits, blocks, [inputs], model.device, keeps_all=keeps_all)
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
