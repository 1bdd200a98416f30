"""A ViT's patch tokens. They are dropped once and for good, after the first quarter of its blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.replay import EnoughSeen
from prunelab.errors import InputError
from prunelab.features.fusion import Selection
from prunelab.hardware.devices import is_out_of_memory, storage_for, upload
from prunelab.steps.structured.scorers import Scores
from prunelab.steps.tokens import token_counts
from prunelab.structure.layers import replaced_forwards
from prunelab.structure.tokens import WeightedAttention
from prunelab.study.problems.base import RankProblem
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import Images, PerExample, Scorer

FIRST_SHARE = 0.25  # of the blocks, which see every token; EViT too drops its first ones there


@dataclass(frozen=True)
class EarlyOutput:
    """Some images after the blocks that see every token."""

    hidden: Tensor
    scores: dict[str, Tensor]  # (images, patches), by scorer
    in_tuple: bool  # whether a block returns it so


class TokenProblem(RankProblem[ImageTask]):
    def __init__(self, task: ImageTask) -> None:
        super().__init__(task)
        blocks, (patches, self.prefix) = self.model.image_blocks, token_counts(self.model)
        self.first_blocks, self.widths = blocks[: max(1, round(FIRST_SHARE * len(blocks)))], [patches]
        example = Images(self.model.example, torch.zeros(1, dtype=torch.long))
        try:
            TokensEvaluator(self, example, 1, self._early(example, 1)).score(("magnitude", [np.arange(1)]))
        except Exception as error:  # whatever the model's own code makes of fewer tokens
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{type(self.model.module).__name__} does not run with fewer tokens. Try --structure channels or heads."
            ) from error

    def measure(self, name: str) -> Scores:
        early = self.task.batch.run(partial(self._early, self.task.calibration_images))
        return [early.scores[name].sort().values.mean(0).cpu().numpy()]

    def evaluator(self, examples: Images, batch_size: int, *, repeated: bool = False) -> Scorer:
        early = self.kept_for(examples, partial(self._early, examples, batch_size))
        return TokensEvaluator(self, examples, batch_size, early)

    @torch.no_grad()
    def _early(self, images: Images, batch_size: int) -> EarlyOutput:
        last, parts = self.first_blocks[-1], list[EarlyOutput]()
        forward, storage = last.forward, storage_for(2 * images.pixels.nbytes, self.model.device)

        def watched(*args: Any, **kwargs: Any) -> None:
            with WeightedAttention(None) as attention:
                output = forward(*args, **kwargs)
            hidden = output[0] if isinstance(output, tuple) else output
            queries, keys = attention.given[:2]
            # The class token's attention, or without one that of all tokens.
            weights = queries[:, :, : 1 if self.prefix else None].float() @ keys.float().mT * keys.shape[-1] ** -0.5
            scores = {"magnitude": hidden.float().norm(dim=-1), "attention": weights.softmax(-1).mean((1, 2))}
            of_patches = {name: each[:, self.prefix :] for name, each in scores.items()}
            parts.append(EarlyOutput(hidden.to(storage), of_patches, isinstance(output, tuple)))
            raise EnoughSeen

        with replaced_forwards([(last, watched)]):
            for batch in images.batches(batch_size):
                self.progress.check_stop()
                with suppress(EnoughSeen):
                    self.model.logits(batch.pixels)
        scores = {name: torch.cat([part.scores[name] for part in parts]) for name in parts[0].scores}
        return EarlyOutput(torch.cat([part.hidden for part in parts]), scores, parts[0].in_tuple)


class TokensEvaluator(Scorer):
    batches: list[Images]

    def __init__(self, problem: TokenProblem, images: Images, batch_size: int, early: EarlyOutput) -> None:
        self.problem, self.batches, self.batch_size, self.early = problem, images.batches(batch_size), batch_size, early

    @contextmanager
    def loaded(self, candidates: Sequence[tuple[str, Selection]]) -> Iterator[Callable[[int], PerExample]]:
        ((scorer, (ranks,)),) = candidates
        yield partial(self._score_batch, scorer, upload(ranks, self.problem.model.device))

    @torch.no_grad()
    def _score_batch(self, scorer: str, ranks: Tensor, batch: int) -> PerExample:
        problem, early, part = self.problem, self.early, slice(batch * self.batch_size, (batch + 1) * self.batch_size)
        hidden = upload(early.hidden[part], problem.model.device)
        kept = early.scores[scorer][part].argsort(stable=True)[:, ranks]
        patches = hidden[:, problem.prefix :].take_along_dim(kept[..., None], 1)
        hidden = torch.cat([hidden[:, : problem.prefix], patches], 1)

        def stored(*args: Any, **kwargs: Any) -> Any:
            return (hidden,) if early.in_tuple else hidden

        with replaced_forwards((block, stored) for block in problem.first_blocks):
            return self.batches[batch].scored(problem.model)
