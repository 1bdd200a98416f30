"""The positions that a language model keeps of a prompt's keys and values. Each key-value head chooses its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.errors import InputError
from prunelab.features.fusion import Selection
from prunelab.hardware.devices import is_out_of_memory, storage_for, upload
from prunelab.steps.structured.scorers import Scores
from prunelab.structure.attention_override import attending_by
from prunelab.study.problems.base import MaskedEvaluator, RankProblem
from prunelab.tasks.image_evaluator import PerExample, Scorer
from prunelab.tasks.next_token import NextTokenTask, Windows

OBSERVERS = 32  # the prompt's last tokens, whose attention ranks the others, as in SnapKV
SINKS = 4  # the first tokens, which StreamingLLM keeps beside the latest
PROFILE_WINDOWS = 8
SAME_LENGTH = 0.005  # a spread of the keys' lengths, as a share of their mean, that 16-bit rounding can cause
TOLERANCE = {4: 1e-3, 2: 0.2}  # of the mean log-likelihood, by the bytes of a number


@dataclass(frozen=True)
class LayerCache:
    """One layer's cache of some prompts."""

    keys: Tensor  # (prompts, heads, positions, size)
    values: Tensor
    scores: dict[str, Tensor]  # (prompts, heads, positions), by scorer

    @staticmethod
    def joined(parts: Sequence["LayerCache"]) -> "LayerCache":
        scores = {name: torch.cat([part.scores[name] for part in parts]) for name in parts[0].scores}
        return LayerCache(torch.cat([part.keys for part in parts]), torch.cat([part.values for part in parts]), scores)


def position_scores(queries: Tensor, keys: Tensor, scale: float) -> dict[str, Tensor]:
    """Short keys draw the most attention, so by magnitude it is they that stay (Devoto et al., 2024)."""
    length = keys.shape[2]
    places = torch.arange(length, device=keys.device)
    observers = queries[:, :, -OBSERVERS:].unflatten(1, (keys.shape[1], -1)).float()
    unseen = places > places[-OBSERVERS:, None]
    weights = (observers @ keys[:, :, None].float().mT * scale).masked_fill(unseen, -torch.inf).softmax(-1)
    return {
        "magnitude": -keys.float().norm(dim=-1),
        "attention": weights.sum(3).mean(2) / (~unseen).sum(0),
        "recent": (places + length * (places < SINKS)).float().expand(keys.shape[:3]),
    }


def attend(queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
    """The queries are the last of the keys' tokens."""
    count, length, heads = queries.shape[2], keys.shape[2], queries.shape[1] // keys.shape[1]
    visible = torch.ones(count, length, dtype=torch.bool, device=queries.device).tril(length - count)
    keys, values = (each.repeat_interleave(heads, 1) for each in (keys, values))
    scale = options.get("scaling")
    return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale).transpose(1, 2)


class KVCacheProblem(RankProblem[NextTokenTask]):
    def __init__(self, task: NextTokenTask) -> None:
        super().__init__(task)
        self.prompt, example = task.window, task.calibration_windows.batches(1)[0]
        try:
            stored = self._read(example, 1)
            self.widths = [self.prompt] * len(stored)
            everything = ("magnitude", [np.arange(self.prompt)] * len(stored))
            found = CacheEvaluator(self, example, 1, stored).score(everything).log_likelihood
        except Exception as error:  # whatever the model's own code makes of another attention
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise self._refusal() from error
        plain = MaskedEvaluator(self.model, example, 1).score(nullcontext).log_likelihood
        if not stored or np.abs(found - plain).mean() > TOLERANCE[self.model.dtype.itemsize]:
            raise self._refusal()
        lengths = [-each.scores["magnitude"] for each in stored.values()]
        if tied := sum(bool((each.std(-1) < SAME_LENGTH * each.mean(-1)).all()) for each in lengths):
            self.progress.note(
                f"In {tied} of {len(lengths)} layers all keys have the same length, so only rounding ranks them by "
                "magnitude. --signal attention does not use their lengths."
            )

    def _refusal(self) -> InputError:
        return InputError(
            f"The cache of {type(self.model.module).__name__} cannot be studied: that takes a decoder whose layers "
            "all have plain attention. Try --structure heads."
        )

    def measure(self, name: str) -> Scores:
        stored = self.task.batch.run(partial(self._read, self.task.calibration_windows.batches(PROFILE_WINDOWS)[0]))
        return [each.scores[name].sort().values.mean((0, 1)).cpu().numpy() for each in stored.values()]

    def evaluator(self, examples: Windows, batch_size: int, *, repeated: bool = False) -> Scorer:
        stored = self.kept_for(examples, partial(self._read, examples, batch_size))
        return CacheEvaluator(self, examples, batch_size, stored)

    @torch.no_grad()
    def _read(self, windows: Windows, batch_size: int) -> dict[nn.Module, LayerCache]:
        parts: dict[nn.Module, list[LayerCache]] = {}
        homes: dict[nn.Module, torch.device] = {}
        whole, layers = windows.tokens.shape[1], len(self.model.blocks)

        def storing(layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            if options.get("softcap") or options.get("s_aux") is not None:
                raise self._refusal()
            if (reach := options.get("sliding_window") or whole) < whole:
                raise InputError(
                    f"Some layers see only {reach} tokens, of a window's {whole}. Give a smaller --window."
                )
            # Each layer asks for all layers' room, since it cannot know what the later ones will find.
            home = homes.setdefault(layer, storage_for(2 * keys[0].nbytes * len(windows) * layers, keys.device))
            scores = position_scores(queries, keys, options.get("scaling") or queries.shape[-1] ** -0.5)
            parts.setdefault(layer, []).append(LayerCache(keys.to(home), values.to(home), scores))
            return attend(queries, keys, values, options)

        with attending_by(self.model.module, storing):
            for batch in windows.tokens[:, : self.prompt].split(batch_size):
                self.progress.check_stop()
                self.model.module.base_model(input_ids=upload(batch, self.model.device), use_cache=False)
        return {layer: LayerCache.joined(parts.pop(layer)) for layer in list(parts)}


class CacheEvaluator(Scorer):
    """Only the tokens after the prompt run, against what is left of its cache."""

    batches: list[Windows]

    def __init__(
        self, problem: KVCacheProblem, windows: Windows, batch_size: int, stored: dict[nn.Module, LayerCache]
    ) -> None:
        self.model, self.prompt, self.stored = problem.task.model, problem.prompt, stored
        self.batches, self.batch_size = windows.batches(batch_size), batch_size

    @contextmanager
    def loaded(self, candidates: Sequence[tuple[str, Selection]]) -> Iterator[Callable[[int], PerExample]]:
        ((scorer, selection),) = candidates
        ranks = {
            layer: upload(kept, stored.scores[scorer].device)
            for (layer, stored), kept in zip(self.stored.items(), selection, strict=True)
        }
        yield partial(self._score_batch, scorer, ranks)

    @torch.no_grad()
    def _score_batch(self, scorer: str, ranks: dict[nn.Module, Tensor], batch: int) -> PerExample:
        windows, part = self.batches[batch], slice(batch * self.batch_size, (batch + 1) * self.batch_size)

        def after(layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            stored = self.stored[layer]
            kept = stored.scores[scorer][part].argsort(stable=True)[..., ranks[layer], None]
            keys, values = (
                torch.cat([upload(old[part], new.device).take_along_dim(kept, 2), new], 2)
                for old, new in ((stored.keys, keys), (stored.values, values))
            )
            return attend(queries, keys, values, options)

        positions = torch.arange(self.prompt, windows.tokens.shape[1], device=self.model.device)
        with attending_by(self.model.module, after):
            logits = self.model.logits(
                windows.tokens[:, self.prompt :], position_ids=positions.expand(len(windows), -1)
            )
        return windows.judged(logits)
