"""Step `tokens`: merge a ViT's most alike tokens as its blocks go."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.evaluate.kl import output_distance
from prunelab.models.base import Model
from prunelab.results.prune import StepResult
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import BlocksSpec, TokensSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.candidates import SHARES, CandidateRequest, Candidates, Effort, StepCandidate
from prunelab.structure.layers import forward_hooks, suppress_failure
from prunelab.structure.tokens import set_merging

TILTS = (0.0, 1.5, 3.0, 6.0, -1.5)  # the last block's rate of merging is e to this power times the first's
SEARCH_TILT = 2.0  # A budget search takes this one.
LOSS_POWER = 3.0  # This is only the shape of the loss curve that it is told. Its trials set the scale.
TRIAL_IMAGES = 256  # on which the schedules are compared


def schedule(patches: int, blocks: int, sparsity: float, tilt: float) -> list[int]:
    """Return how many tokens to merge after each block, so that the blocks see about `sparsity` fewer in all."""

    def at(scale: float) -> list[int]:
        left, exact, counts = patches, float(patches), []
        for index in range(blocks - 1):
            exact *= np.exp(-scale * np.exp(tilt * index / max(1, blocks - 2)))
            counts.append(min(left - max(1, round(exact)), left // 2))
            left -= counts[-1]
        return [*counts, 0]

    low, high = 0.0, 10.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if merged_share(at(middle), patches) < sparsity else (low, middle)
    return at(high if sparsity else 0)


def merged_share(counts: Sequence[int], patches: int) -> float:
    """Return the share of the patches that is gone, as a mean over the blocks."""
    return float(np.cumsum([0, *counts[:-1]]).mean() / patches)


class TokensStep(Step[TokensSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        blocks, sparsity = model.image_blocks, self.spec.sparsity or 0
        patches, prefix = token_counts(model)
        seen = [patches, *self.spec.keep]
        is_gradual = all(before / 2 <= after <= before for before, after in pairwise(seen))
        if self.spec.keep and (seen[1] != patches or not is_gradual):
            raise InputError(
                f"In step tokens, `keep` must start with all {patches} patches, and each later count must lie between "
                "half of the one before it and all of it."
            )
        if (limit := merged_share(schedule(patches, len(blocks), 1, 0), patches)) < sparsity:
            raise InputError(
                f"At most half of the tokens merge after a block, so give a sparsity of {limit:.2f} or less."
            )
        try:
            with suppress_failure(), torch.no_grad():
                set_merging(blocks, schedule(patches, len(blocks), 0.1 if self.spec.keep else sparsity, 0), prefix)
                model.traced_pass()
                return Scope(set(), is_stock=not sparsity and len(set(seen)) == 1)
        finally:
            set_merging(blocks, [], 0)
        raise _refusal(model)

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        blocks, keep = model.image_blocks, self.spec.keep
        patches, prefix = token_counts(model)
        if keep and len(keep) != len(blocks):
            raise InputError(
                f"In step tokens, `keep` needs a count for each of the {len(blocks)} blocks that the model has "
                f"by then, but it lists {len(keep)}."
            )
        if keep:
            counts = [before - after for before, after in pairwise([*keep, keep[-1]])]
        else:
            choose = partial(self._best_counts, model, patches, prefix)
            counts = self.inputs.checkpoints.remembered("merges", list[int], choose)
        set_merging(blocks, counts, prefix)
        share, left = merged_share(counts, patches), patches - sum(counts)
        summary = f"The blocks see {share:.1%} fewer tokens: {patches} are merged down to {left}."
        return self.result(summary, sparsity=share)

    def _best_counts(self, model: Model, patches: int, prefix: int) -> list[int]:
        blocks, inputs = model.image_blocks, self.inputs
        calibration, sparsity = inputs.calibration(), self.spec.sparsity or 0
        batches = calibration.input_batches(calibration.batch_size)[: math.ceil(TRIAL_IMAGES / calibration.batch_size)]
        schedules = dict.fromkeys(tuple(schedule(patches, len(blocks), sparsity, tilt)) for tilt in TILTS)
        # After a step that removed blocks, none may reach the sparsity. The summary then says what was reached.
        reach = min(sparsity, max(merged_share(counts, patches) for counts in schedules))
        tried = [list(counts) for counts in schedules if merged_share(counts, patches) >= reach]

        def outputs(counts: list[int]) -> Tensor:
            set_merging(blocks, counts, prefix)
            inputs.progress.check_stop()
            return torch.cat([model.logits(batch).float() for batch in batches])

        inputs.progress.stage("Choosing where to merge")
        unmerged = outputs([])
        return min(tried, key=lambda counts: float(output_distance(model.output, unmerged, outputs(counts)).mean()))


def _refusal(model: Model) -> InputError:
    return InputError(
        f"The tokens of {type(model.module).__name__} cannot be merged or dropped: that takes a plain ViT, whose "
        "blocks do not depend on where a token lies. Try --structure channels or heads."
    )


@torch.no_grad()
def token_counts(model: Model) -> tuple[int, int]:
    """Return the numbers of patches, and of the class and register tokens before them."""
    grids, shapes = list[int](), set[Any]()

    def note_grid(module: nn.Module, args: Any, output: Tensor) -> None:
        grids.append(output[0, 0].numel())

    def note_shape(block: nn.Module, args: Any) -> None:
        shapes.add(args[0].shape if args and isinstance(args[0], Tensor) else ())

    convolutions = [module for module in model.module.modules() if isinstance(module, nn.Conv2d)]
    with forward_hooks(convolutions, note_grid), forward_hooks(model.image_blocks, note_shape, before=True):
        model.traced_pass()
    attends = any(group.block in model.image_blocks for group in model.heads)
    shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else ()
    if not attends or not grids or len(shape) != 3 or not 2 <= grids[-1] <= shape[1]:
        raise _refusal(model)
    return grids[-1], shape[1] - grids[-1]


def token_candidates(request: CandidateRequest) -> Candidates:
    if request.needs_stock_shapes:
        raise InputError("No stock library merges tokens.")
    model, items = request.model, []
    patches, _ = token_counts(model)
    schedules = {tuple(schedule(patches, len(model.image_blocks), share, SEARCH_TILT)) for share in SHARES}
    for share, merges in sorted((merged_share(merges, patches), merges) for merges in schedules):
        if share:
            seen = list(accumulate(merges[:-1], operator.sub, initial=patches))
            items.append(StepCandidate(TokensSpec(keep=seen), share, share**LOSS_POWER))
    blocks = list(model.blocks.values())
    image_blocks = [blocks.index(block) for block in model.image_blocks]

    def configure(spec: TokensSpec, recipe: Sequence[StepSpec], effort: Effort) -> StepSpec:
        """Drop the counts of the blocks that the recipe removes. At most half of the tokens merge in each other one."""
        staying = next((step.keep for step in recipe if isinstance(step, BlocksSpec)), image_blocks)
        counts = [count for count, block in zip(spec.keep, image_blocks, strict=True) if block in staying]
        return TokensSpec(keep=list(accumulate(counts, lambda before, count: max(count, (before + 1) // 2))))

    return Candidates(items, configure=configure, scales_the_rest=True, has_quick_trials=True)
