"""One method, sparsity and repair applied to the channels of an image or language model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from prunelab.channels import reconstruct, repair, scorers
from prunelab.features.fusion import Selection, global_widths, kept_count, top
from prunelab.files import staged
from prunelab.jobs.context import Context
from prunelab.models.channels import ChannelGroup, Cut
from prunelab.models.devices import halving

T = TypeVar("T")
MEMORY_REMEDY = "Use less calibration data or a smaller model, or --dtype bfloat16."


@dataclass
class ChannelPruner:
    context: Context
    forward: Callable[[Tensor], Tensor]
    groups: list[ChannelGroup]
    inputs: Callable[[], Tensor]  # the calibration images or windows, read when first needed
    loss: Callable[[Tensor, slice], Tensor]  # summed, from the logits of these inputs
    batch_size: int
    least_width: float = 0.0
    round_to: int = 1

    def __post_init__(self) -> None:
        self._scores: dict[tuple[str, int], scorers.Scores] = {}
        self._sensitivities: dict[int, reconstruct.Sensitivity] = {}
        self._gains: tuple[float, scorers.Scores] = (0.0, [])

    def within_memory(self, work: Callable[[int], T]) -> T:
        """`work(batch size)`; a batch that proved too large stays halved."""

        def remembering(size: int) -> T:
            self.batch_size = size
            return work(size)

        return halving(remembering, self.batch_size, self.context.note, MEMORY_REMEDY)

    def _losses(self, size: int) -> Iterator[Tensor]:
        inputs = self.inputs()
        for start in range(0, len(inputs), size):
            self.context.check_stop()
            part = slice(start, start + size)
            yield self.loss(self.forward(inputs[part]), part)

    def _calibration(self, size: int) -> repair.Calibration:
        context = self.context
        return repair.Calibration(
            self.forward, self.groups, self.inputs().split(size), context.device, context.check_stop
        )

    def scores(self, name: str, seed: int = 0) -> scorers.Scores:
        if (name, seed) not in self._scores:
            self._scores[name, seed] = self.within_memory(
                lambda size: scorers.channel_scores(name, self.groups, partial(self._losses, size), seed)
            )
        return self._scores[name, seed]

    @cached_property
    def _means(self) -> list[Tensor]:
        moments = self.within_memory(lambda size: scorers.activation_moments(self.groups, partial(self._losses, size)))
        return [mean for mean, _ in moments]

    @cached_property
    def _dense_moments(self) -> list[repair.Moments]:
        return self.within_memory(lambda size: repair.dense_moments(self._calibration(size)))

    def repaired(
        self, selection: Selection, how: str, *, quickly: bool = False, saves: Path | None = None
    ) -> list[Cut]:
        """With `quickly`, least squares fits each group alone, from moments that are gathered once."""
        kept = [torch.as_tensor(each) for each in selection]
        if how == "none":
            return [Cut(each) for each in kept]
        if how == "mean":
            return [repair.mean_repair(*each) for each in zip(self.groups, self._means, kept, strict=True)]
        if quickly:
            return [repair.least_squares(*each) for each in zip(self._dense_moments, kept, strict=True)]
        return self.within_memory(lambda size: self._refit(size, lambda index, _: kept[index], None, saves))

    def widths(self, sparsity: float, scores: scorers.Scores | None = None) -> list[int]:
        """Uniform, or by one Top-K over `scores`."""
        full = [group.width for group in self.groups]
        exact = global_widths(scores, sparsity, self.least_width) if scores else [kept_count(n, sparsity) for n in full]
        return reconstruct.rounded(exact, full, self.round_to)

    def _sensitivity(self, size: int) -> reconstruct.Sensitivity:
        if size not in self._sensitivities:
            self.context.progress("Measuring what the head reads")
            self._sensitivities = {size: reconstruct.sensitivity(self._calibration(size))}
        return self._sensitivities[size]

    def gains(self, sparsity: float) -> scorers.Scores:
        """Reconstruction's ranking, deep enough for any block's share at this sparsity."""

        def rank(size: int) -> scorers.Scores:
            sensitive = self._sensitivity(size)
            self.context.progress("Ranking the channels")
            return reconstruct.channel_gains(self._calibration(size), sensitive, depth)

        if self._gains[0] != (depth := min(1.0, 3 * (1 - sparsity))):
            self._gains = (depth, self.within_memory(rank))
        return self._gains[1]

    def reconstructed(self, widths: list[int], how: str, saves: Path | None = None) -> list[Cut]:
        def attempt(size: int) -> list[Cut]:
            sensitive = self._sensitivity(size)

            def choose(index: int, moments: repair.Moments) -> Tensor:
                return reconstruct.best_channels(moments, sensitive.metrics[index], widths[index])

            return self._refit(size, choose, sensitive.token_weights, saves)

        cuts = self.within_memory(attempt)
        return cuts if how == "least-squares" else self.repaired([cut.kept.numpy() for cut in cuts], how)

    def pruned(self, method: str, sparsity: float, how: str, *, uneven: bool, saves: Path | None = None) -> list[Cut]:
        if method == "reconstruct":
            return self.reconstructed(self.widths(sparsity, self.gains(sparsity) if uneven else None), how, saves)
        self.context.progress(f"Scoring by {method}")
        scores = self.scores(method, self.context.spec.seed)
        # Scores have a scale of their own in each block, so each is set against its block's mean.
        widths = self.widths(sparsity, [each / (np.mean(each) or 1) for each in scores] if uneven else None)
        return self.repaired([top(*pair) for pair in zip(scores, widths, strict=True)], how, saves=saves)

    def _refit(
        self,
        size: int,
        choose: Callable[[int, repair.Moments], Tensor],
        weights: list[list[Tensor]] | None,
        saves: Path | None,
    ) -> list[Cut]:
        """With a folder for `saves`, it reports each block and can resume at it."""
        if saves is None:
            return repair.refit_in_order(self._calibration(size), choose, weights)
        finished = load_cuts(saves)
        blocks = list(dict.fromkeys(group.block for group in self.groups))

        def on_block(cuts: list[Cut], error: float) -> None:
            block = blocks.index(self.groups[len(cuts) - 1].block)
            save_cuts(
                [cut for cut, group in zip(cuts, self.groups, strict=False) if group.block is blocks[block]],
                saves,
                block,
            )
            self.context.emit("block", block=block, error=error)
            self.context.progress("Repairing", block + 1, len(blocks))

        self.context.progress("Repairing", 0, len(blocks))
        return repair.refit_in_order(self._calibration(size), choose, weights, on_block, finished)


def save_cuts(cuts: list[Cut], folder: Path, block: int) -> None:
    tensors = {
        f"{place}.{name}": getattr(cut, name) for place, cut in enumerate(cuts) for name in ("kept", "weight", "shift")
    }
    with staged(folder / f"cuts-{block:04d}.safetensors") as draft:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft)


def load_cuts(folder: Path) -> list[Cut]:
    files = [load_file(path) for path in sorted(folder.glob("cuts-*.safetensors"))]
    return [
        Cut(each[f"{n}.kept"], each[f"{n}.weight"], each[f"{n}.shift"]) for each in files for n in range(len(each) // 3)
    ]
