"""Step `tokens`: merge a ViT's most alike tokens as its blocks go."""

from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.evaluate.divergence import distance
from prunelab.hardware.devices import is_out_of_memory
from prunelab.models.base import Model
from prunelab.results.prune import StepResult
from prunelab.specs.steps import TokensSpec
from prunelab.steps.base import Scope, Step
from prunelab.structure.tokens import set_merging

TILTS = (0.0, 1.5, 3.0, 6.0, -1.5)  # the last block's rate of merging is e to this power times the first's
TRIED_ON = 256  # images


def schedule(patches: int, blocks: int, sparsity: float, tilt: float) -> list[int]:
    """Tokens to merge after each block, so that the blocks see about `sparsity` fewer in all."""

    def at(scale: float) -> list[int]:
        left, exact, counts = patches, float(patches), []
        for place in range(blocks - 1):
            exact *= np.exp(-scale * np.exp(tilt * place / max(1, blocks - 2)))
            counts.append(min(left - max(1, round(exact)), left // 2))
            left -= counts[-1]
        return [*counts, 0]

    low, high = 0.0, 10.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if share_gone(at(middle), patches) < sparsity else (low, middle)
    return at(high if sparsity else 0)


def share_gone(counts: list[int], patches: int) -> float:
    """Of the patches, as a mean over the blocks."""
    return float(np.cumsum([0, *counts[:-1]]).mean() / patches)


class TokensStep(Step[TokensSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        blocks, (patches, prefix), sparsity = model.image_blocks, token_counts(model), self.spec.sparsity or 0
        seen = [patches, *self.spec.keep]
        if self.spec.keep and (seen[1] != patches or any(not (a + 1) // 2 <= b <= a for a, b in pairwise(seen))):
            raise InputError(
                f"In step tokens, `keep` must start with all {patches} patches, and each later count must lie between "
                "half of the one before it and all of it."
            )
        if (most := share_gone(schedule(patches, len(blocks), 1, 0), patches)) < sparsity:
            raise InputError(
                f"At most half of the tokens merge after a block, so give a sparsity of {most:.2f} or less."
            )
        try:
            set_merging(blocks, schedule(patches, len(blocks), sparsity or 0.1 * bool(seen[1:]), 0), prefix)
            with torch.no_grad():
                model.traced_pass()
        except Exception as error:  # whatever the model's own code makes of fewer tokens
            if is_out_of_memory(error):
                raise
            raise _refusal(model) from error
        finally:
            set_merging(blocks, [], 0)
        return Scope(set(), is_stock=not sparsity and len(set(seen)) == 1)

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        blocks, (patches, prefix), keep = model.image_blocks, token_counts(model), self.spec.keep
        if keep and len(keep) != len(blocks):
            raise InputError(
                f"In step tokens, `keep` needs a count for each of the {len(blocks)} blocks that the model has "
                f"by then, but it lists {len(keep)}."
            )
        counts = [a - b for a, b in pairwise([*keep, keep[-1]])] if keep else self._best_counts(model, patches, prefix)
        set_merging(blocks, counts, prefix)
        share, left = share_gone(counts, patches), patches - sum(counts)
        return self.result(
            f"The blocks see {share:.1%} fewer tokens: {patches} are merged down to {left}.", sparsity=share
        )

    def _best_counts(self, model: Model, patches: int, prefix: int) -> list[int]:
        blocks, inputs = model.image_blocks, self.inputs
        calibration, sparsity = inputs.calibration(), self.spec.sparsity or 0
        batches = calibration.plain(calibration.batch_size)[: -(-TRIED_ON // calibration.batch_size)]
        schedules = dict.fromkeys(tuple(schedule(patches, len(blocks), sparsity, tilt)) for tilt in TILTS)
        # After a step that removed blocks, none may reach the sparsity. The summary then says what was reached.
        reach = min(sparsity, max(share_gone(list(each), patches) for each in schedules))
        tried = [each for each in map(list, schedules) if share_gone(each, patches) >= reach]

        def outputs(counts: list[int]) -> Tensor:
            set_merging(blocks, counts, prefix)
            inputs.progress.check_stop()
            return torch.cat([model.logits(batch).float() for batch in batches])

        def best() -> list[int]:
            inputs.progress.stage("Choosing where to merge")
            whole = outputs([])
            return min(tried, key=lambda counts: float(distance(model.output, whole, outputs(counts)).mean()))

        return inputs.checkpoints.remembered("merges", list[int], best)


def _refusal(model: Model) -> InputError:
    return InputError(
        f"The tokens of {type(model.module).__name__} cannot be merged or dropped: that takes a plain ViT, whose "
        "blocks do not depend on where a token lies. Try --structure channels or heads."
    )


@torch.no_grad()
def token_counts(model: Model) -> tuple[int, int]:
    """Of patches, and of the class and register tokens before them."""
    grids, shapes = list[int](), set[Any]()

    def note_grid(module: nn.Module, args: Any, output: Tensor) -> None:
        grids.append(output[0, 0].numel())

    def note_shape(block: nn.Module, args: Any) -> None:
        shapes.add(args[0].shape if args and isinstance(args[0], Tensor) else ())

    with ExitStack() as hooks:
        for module in model.module.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(note_grid))
        for block in model.image_blocks:
            hooks.enter_context(block.register_forward_pre_hook(note_shape))
        model.traced_pass()
    attends = {group.block for group in model.heads}.intersection(model.image_blocks)
    if (
        len(shapes) != 1
        or len(shape := shapes.pop()) != 3
        or not grids
        or not 2 <= grids[-1] <= shape[1]
        or not attends
    ):
        raise _refusal(model)
    return grids[-1], shape[1] - grids[-1]
