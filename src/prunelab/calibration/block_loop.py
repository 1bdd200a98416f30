"""The loop over a model's blocks: load a block, read or edit it, advance the activations, and unload it.

`each_block` and `outputs_by_block` only read. `edit_blocks` also saves each block's edit, so a stopped run resumes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import chain, takewhile
from typing import Literal

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import CalibrationPass, Stream, can_replay
from prunelab.checkpoints import Checkpoints
from prunelab.errors import RunError
from prunelab.hardware.disk_tensors import is_on_disk, loaded
from prunelab.hardware.host_memory import trim_heap_if_grown
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.placement import WeightStore, whole_model_on
from prunelab.progress import Progress
from prunelab.ranks import ALONE, Ranks


@dataclass(frozen=True)
class CurrentBlock:
    """The block that is on the device, and the activations at its input."""

    index: int
    module: nn.Module
    weights: WeightStore
    stream: Stream  # through the earlier blocks as they were edited
    original: Stream | None = None  # through the earlier blocks as they were before
    removed_after: Sequence[nn.Module] = ()  # the next blocks, if they are to be removed
    until_advanced: ExitStack = field(default_factory=ExitStack)  # closed once the activations have passed the block

    def advance_original(self) -> None:
        """Pass the original's activations through this block and those in `removed_after`.

        Both streams run the same modules, so this must come before any change to the block.
        """
        if self.original is not None:
            self.original.advance()
            for removed in self.removed_after:
                with self.weights.block(removed):
                    self.original.advance()

    def advance(self) -> None:
        """Pass `stream` through the block, unless a pass that gathered statistics has done so."""
        assert self.original is None or self.original.position > self.index, "The original was not advanced in time."
        if self.stream.position == self.index:
            self.stream.advance()
        self.until_advanced.close()


def _visit_blocks(
    data: CalibrationPass,
    stage: str,
    stream: Stream,
    original: Stream | None = None,
    removed: Container[nn.Module] = (),
) -> Iterator[CurrentBlock]:
    progress = data.progress if stage else data.progress.quietly()
    total = len(data.blocks)
    for index, module in enumerate(data.blocks):
        progress.stage(stage, index, total)
        if module in removed:
            stream.skip()
            continue
        removed_after = list(takewhile(lambda later: later in removed, data.blocks[index + 1 :]))
        block = CurrentBlock(index, module, data.weights, stream, original, removed_after)
        with data.weights.block(module), block.until_advanced:
            yield block
            block.advance()
    progress.stage(stage, total, total)


def each_block(data: CalibrationPass, stage: str = "") -> Iterator[CurrentBlock]:
    """Yield the blocks in order, for a pass that changes none. Progress is reported if a `stage` is named."""
    with data.streams(1) as (stream,):
        yield from _visit_blocks(data, stage, stream)


def outputs_by_block(
    data: CalibrationPass, stage: str = "", prepare: Callable[[CurrentBlock], None] = lambda block: None
) -> Iterator[Tensor]:
    """Yield the model's output for each batch. `prepare` may change each block until it has run."""
    with data.streams(1) as (stream,):
        for block in _visit_blocks(data, stage, stream):
            prepare(block)
        with data.weights.head():
            for batch in range(len(stream)):
                if data.model.is_streamed:  # Beside a large head, the gaps that each batch leaves would set the peak.
                    trim_heap_if_grown()
                yield stream.model_output(batch)


def outputs_of(
    model: Model, batches: Sequence[Input], device: torch.device, progress: Progress, stage: str
) -> Iterator[Tensor]:
    """Yield the model's output for each batch. A model that is not on the device goes there by blocks, if it can."""
    is_whole = model.device.type == device.type and not any(map(is_on_disk, model.module.parameters()))
    if not is_whole and can_replay(model):
        data = CalibrationPass(model, list(model.blocks.values()), batches, device, progress)
        yield from outputs_by_block(data, stage)
        return
    with whole_model_on(model, device):
        for number, batch in enumerate(batches):
            progress.stage(stage, number, len(batches))
            yield model.logits(batch)


@dataclass
class BlockEditor(ABC):
    """What a step does to one block. The loop makes one for each block, before anything has changed that block."""

    block: CurrentBlock
    notes: list[str] = field(default_factory=list, init=False)  # for the user; they are saved with the edit

    @abstractmethod
    def edit(self) -> Tensor | None:
        """Compute the edit and apply it. An original stream must be advanced first, as `RefitTargets` does.

        Without an original stream, it may return the unedited block's output for the first batch, which the block's
        error is then measured against.
        """

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Return the edit as tensors, for the checkpoint."""

    @abstractmethod
    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Apply a saved edit, whose tensors are on the host. The original stream has been advanced."""

    def finish(self, saved: Mapping[str, Tensor]) -> None:
        """Give the block its final form, once it has been edited or restored and the activations have passed it.

        For a streamed model, `saved` has the checkpoint's tensors, unread. Weights may refer to them.
        """
        return


@dataclass(frozen=True)
class BlockReport:
    error: float | None = None  # of the block's output for the first batch, relative to what it should be
    notes: list[str] = field(default_factory=list)


@torch.no_grad()
def edit_blocks(
    data: CalibrationPass,
    editor_for: Callable[[CurrentBlock], BlockEditor],
    checkpoints: Checkpoints,
    *,
    checkpoint_name: str,
    stage: str,
    reads: Literal["edited", "original", "both"],
    recordings: int = 0,
    removed: Container[nn.Module] = (),
    divides: bool = True,
) -> list[BlockReport]:
    """Edit the blocks in order and in place, or restore the edits that were saved.

    `checkpoint_name` is formatted with a block's index. `reads` says whose activations the editors calibrate on, and
    `recordings` how many more sets of activations they keep. Blocks in `removed` get no editor, and only the
    original's activations pass through them. With `divides`, each rank takes a share of the batches, and the editors
    must sum what they gather over `Stream.ranks`.
    """
    with data.streams(2 if reads == "both" else 1, recordings, data.ranks if divides else ALONE) as streams:
        # Where the editors read the original alone, one batch is enough to measure the error.
        stream = data.stream(data.batches[:1]) if reads == "original" else streams[-1]
        original = None if reads == "edited" else streams[0]
        return [
            _edit_or_restore(editor_for(block), checkpoints, checkpoint_name.format(block.index), data)
            for block in _visit_blocks(data, stage, stream, original, removed)
        ]


def _edit_or_restore(editor: BlockEditor, checkpoints: Checkpoints, name: str, data: CalibrationPass) -> BlockReport:
    block, ranks = editor.block, data.ranks
    _require_same_weights(block, ranks)
    if saved := checkpoints.load_tensors(name):
        tensors, report = saved[0], BlockReport(**saved[1])
        block.advance_original()
        editor.restore(tensors)
        block.advance()
    else:
        unedited_output = editor.edit()
        block.advance()
        notes = dict.fromkeys(chain(*ranks.all_values(editor.notes)))
        report = BlockReport(_relative_error(block, unedited_output), list(notes))
        checkpoints.save_tensors(name, editor.tensors(), asdict(report))
        if report.error is not None:
            data.progress.block(block.index, report.error)
    scratch, file = data.model.scratch, checkpoints.own_file(name)
    editor.finish(scratch.tensors_in(file) if scratch and file else {})
    return report


def _require_same_weights(block: CurrentBlock, ranks: Ranks) -> None:
    """Statistics that were summed over different models would fit none of them."""
    if ranks.count > 1:
        weights = (loaded(weight.detach()).contiguous() for weight in block.module.parameters() if weight.dim())
        total = sum(int(weight.view(torch.int16).sum()) for weight in weights if weight.numel())
        if len(set(ranks.all_values(total))) > 1:
            raise RunError(
                f"The ranks hold different weights for block {block.index}, since their devices computed an earlier "
                "step differently. Resume on one device, or on cards of one kind."
            )


def _relative_error(block: CurrentBlock, unedited_output: Tensor | None) -> float | None:
    expected = unedited_output if block.original is None else block.original.hidden[0]
    if expected is None:
        return None
    expected, actual = loaded(expected).float(), loaded(block.stream.hidden[0], expected.device)
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    if not math.isfinite(error):
        raise RunError(f"The output of block {block.index} is not finite. Try --dtype bfloat16 or float32.")
    return error


def notes_of(reports: Sequence[BlockReport]) -> list[str]:
    """Return the blocks' notes in order, each once."""
    return list(dict.fromkeys(note for report in reports for note in report.notes))
