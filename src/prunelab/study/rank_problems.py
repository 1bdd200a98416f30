"""The problems whose units are new in each example: a ViT's patch tokens, and the positions of a KV cache."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.replay import StopForward
from prunelab.errors import InputError
from prunelab.features import Selection, selection_hash
from prunelab.files import digest
from prunelab.hardware.devices import is_out_of_memory, storage_for, upload
from prunelab.steps.structured.scorers import Scores
from prunelab.steps.tokens import token_counts
from prunelab.structure.attention_override import custom_attention
from prunelab.structure.layers import replaced_forwards
from prunelab.structure.tokens import WeightedAttention
from prunelab.study.problems import AnyTask, Examples, MaskedEvaluator, Problem
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import LabelledImages, PerExample, Scorer
from prunelab.tasks.next_token import NextTokenTask, Windows

EARLY_SHARE = 0.25  # This share of a ViT's blocks sees every token. EViT too drops its first ones there.
OBSERVERS = 32  # The attention of so many last tokens of a prompt ranks the others, as in SnapKV.
SINKS = 4  # StreamingLLM keeps so many first tokens beside the latest.
PROFILE_WINDOWS = 8
SAME_LENGTH = 0.005  # 16-bit rounding can spread the keys' lengths by this share of their mean.
TOLERANCE = {4: 1e-3, 2: 0.2}  # The mean log-likelihood may be off by this much, by the bytes of a number.


class LayerActivations(NamedTuple):
    """What one layer computes before any unit is dropped. Examples are on the first axis."""

    tensors: list[Tensor]
    scores: dict[str, Tensor]  # They are by scorer, with the units on the last axis.

    @staticmethod
    def joined(parts: Sequence["LayerActivations"]) -> "LayerActivations":
        tensors = [torch.cat(column) for column in zip(*(part.tensors for part in parts), strict=True)]
        scores = {name: torch.cat([part.scores[name] for part in parts]) for name in parts[0].scores}
        return LayerActivations(tensors, scores)


Activations = dict[nn.Module, LayerActivations]
KeptUnits = Callable[[nn.Module], tuple[list[Tensor], Tensor]]  # It gives a layer's tensors, and the indices to keep.


class RankProblem(Problem[AnyTask]):
    """A problem whose selections name ranks, such as "the 3rd and 9th token by their norms".

    A scorer's scores are those at each rank, as a mean over calibration examples. A random selection takes random
    ranks by magnitude.
    """

    refusal: str  # It says why a model that fails the trial cannot be studied.

    def __init__(self, task: AnyTask, calibration: Callable[[], Examples]) -> None:
        super().__init__(task)
        self._calibration = calibration
        self._cached: dict[bool, tuple[Examples, Activations]] = {}

    @abstractmethod
    def read(self, examples: Any, batch_size: int) -> Activations:
        """Compute what no selection changes."""

    @abstractmethod
    def score_batch(self, batch: Any, kept_units: KeptUnits) -> PerExample:
        """Run the rest of the model on the units that stay."""

    def trial(self, example: Examples, units: int) -> tuple[Activations, PerExample]:
        """Score one example with so many units in each layer, and refuse a model whose own code fails on that."""
        try:
            activations = self.read(example, 1)
            candidate = ("magnitude", [np.arange(units)] * len(activations))
            return activations, RankEvaluator(self, example, 1, activations).score(candidate)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(self.refusal) from error

    def measure(self, name: str) -> Scores:
        activations = self.task.batch.run(partial(self.read, self._calibration()))
        by_rank = (layer.scores[name].sort().values for layer in activations.values())
        return [scores.flatten(0, -2).mean(0).cpu().numpy() for scores in by_rank]

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> tuple[str, Selection]:
        return "magnitude" if scorer == "random" else scorer, selection

    def key_of(self, selection: Selection, scorer: str) -> str:
        return digest(self.candidate(selection, scorer)[0], selection_hash(selection))

    def evaluator(self, examples: Examples, batch_size: int, *, repeated: bool = False) -> Scorer:
        # Activations are kept for the held-out examples and for the latest proxy set.
        is_held_out = examples is self.task.held_out
        if is_held_out not in self._cached or self._cached[is_held_out][0] is not examples:
            self._cached.pop(is_held_out, None)  # The new ones need its memory.
            self._cached[is_held_out] = (examples, self.read(examples, batch_size))
        return RankEvaluator(self, examples, batch_size, self._cached[is_held_out][1])


class RankEvaluator(Scorer):
    def __init__(self, problem: RankProblem[Any], examples: Examples, batch_size: int, layers: Activations) -> None:
        self.problem, self.layers = problem, layers
        self.batches, self.batch_size = examples.batches(batch_size), batch_size

    @contextmanager
    def loaded(self, candidates: Sequence[tuple[str, Selection]]) -> Iterator[Callable[[int], PerExample]]:
        ((scorer, selection),) = candidates
        pairs = zip(self.layers, selection, strict=True)
        ranks = {layer: upload(kept, self.layers[layer].scores[scorer].device) for layer, kept in pairs}

        def kept_units(batch: int, layer: nn.Module) -> tuple[list[Tensor], Tensor]:
            tensors, scores = self.layers[layer]
            rows = slice(batch * self.batch_size, (batch + 1) * self.batch_size)
            indices = scores[scorer][rows].argsort(stable=True)[..., ranks[layer], None]
            return [tensor[rows] for tensor in tensors], indices

        with torch.no_grad():
            yield lambda batch: self.problem.score_batch(self.batches[batch], partial(kept_units, batch))


class TokenProblem(RankProblem[ImageTask]):
    """A ViT's patch tokens. They are dropped once and for good, after the first quarter of its blocks."""

    def __init__(self, task: ImageTask) -> None:
        super().__init__(task, lambda: task.calibration_images)
        self.refusal = f"{self.model_name} does not run with fewer tokens. Try --structure channels or heads."
        blocks = self.model.image_blocks
        patches, self.prefix = token_counts(self.model)
        self.early_blocks = blocks[: max(1, round(EARLY_SHARE * len(blocks)))]
        self.widths = [patches]
        self.trial(LabelledImages(self.model.example, torch.zeros(1, dtype=torch.long)), 1)

    @torch.no_grad()
    def read(self, examples: LabelledImages, batch_size: int) -> Activations:
        last = self.early_blocks[-1]
        parts = []
        forward = last.forward
        storage = storage_for(2 * examples.pixels.nbytes, self.model.device)

        def store(*args: Any, **kwargs: Any) -> None:
            with WeightedAttention(None) as attention:
                output = forward(*args, **kwargs)
            self._returns_tuple = isinstance(output, tuple)
            hidden = output[0] if self._returns_tuple else output
            queries, keys = attention.qkv[:2]
            # The class token's attention counts, or without one that of all tokens.
            observers = queries[:, :, :1] if self.prefix else queries
            weights = observers.float() @ keys.float().mT * keys.shape[-1] ** -0.5
            scores = {"magnitude": hidden.float().norm(dim=-1), "attention": weights.softmax(-1).mean((1, 2))}
            of_patches = {name: values[:, self.prefix :] for name, values in scores.items()}
            parts.append(LayerActivations([hidden.to(storage)], of_patches))
            raise StopForward

        with replaced_forwards([(last, store)]):
            for batch in examples.batches(batch_size):
                self.progress.check_stop()
                with suppress(StopForward):
                    self.model.logits(batch.pixels)
        return {last: LayerActivations.joined(parts)}

    def score_batch(self, batch: LabelledImages, kept_units: KeptUnits) -> PerExample:
        (hidden,), kept = kept_units(self.early_blocks[-1])
        hidden = upload(hidden, self.model.device)
        hidden = torch.cat([hidden[:, : self.prefix], hidden[:, self.prefix :].take_along_dim(kept, 1)], 1)
        output = (hidden,) if self._returns_tuple else hidden
        with replaced_forwards((block, lambda *args, **kwargs: output) for block in self.early_blocks):
            return batch.scored(self.model)


class KVCacheProblem(RankProblem[NextTokenTask]):
    """The positions that a language model keeps of a prompt's KV cache. Each key-value head chooses its own."""

    def __init__(self, task: NextTokenTask) -> None:
        super().__init__(task, lambda: task.calibration_windows.batches(PROFILE_WINDOWS)[0])
        self.refusal = (
            f"The cache of {self.model_name} cannot be studied: that takes a decoder whose layers all have plain "
            "attention. Try --structure heads."
        )
        self.prompt_tokens = task.window
        example = task.calibration_windows.batches(1)[0]
        layers, from_cache = self.trial(example, self.prompt_tokens)
        self.widths = [self.prompt_tokens] * len(layers)
        plain = MaskedEvaluator(self.model, example, 1).score(nullcontext)
        error = np.abs(from_cache.log_likelihood - plain.log_likelihood).mean()
        if not layers or error > TOLERANCE[self.model.dtype.itemsize]:
            raise InputError(self.refusal)
        lengths = [-layer.scores["magnitude"] for layer in layers.values()]
        if tied := sum(bool((keys.std(-1) < SAME_LENGTH * keys.mean(-1)).all()) for keys in lengths):
            self.progress.note(
                f"In {tied} of {len(lengths)} layers all keys have the same length, so only rounding ranks them by "
                "magnitude. --signal attention does not use their lengths."
            )

    @torch.no_grad()
    def read(self, examples: Windows, batch_size: int) -> Activations:
        parts: dict[nn.Module, list[LayerActivations]] = {}
        storages: dict[nn.Module, torch.device] = {}
        length = examples.tokens.shape[1]
        layers = len(self.model.blocks)

        def store(layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            if options.get("softcap") or options.get("s_aux") is not None:
                raise InputError(self.refusal)
            if (seen := options.get("sliding_window") or length) < length:
                raise InputError(
                    f"Some layers see only {seen} tokens, of a window's {length}. Give a smaller --window."
                )
            # Each layer asks for all layers' room, since it cannot know what the later ones will find.
            storage = storages.setdefault(layer, storage_for(2 * keys[0].nbytes * len(examples) * layers, keys.device))
            scores = _position_scores(queries, keys, options.get("scaling") or queries.shape[-1] ** -0.5)
            parts.setdefault(layer, []).append(LayerActivations([keys.to(storage), values.to(storage)], scores))
            return _causal_attention(queries, keys, values, options)

        with custom_attention(self.model.module, store):
            for batch in examples.tokens[:, : self.prompt_tokens].split(batch_size):
                self.progress.check_stop()
                self.model.module.base_model(input_ids=upload(batch, self.model.device), use_cache=False)
        return {layer: LayerActivations.joined(parts.pop(layer)) for layer in list(parts)}

    def score_batch(self, batch: Windows, kept_units: KeptUnits) -> PerExample:
        def attend(layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            cached, kept = kept_units(layer)
            keys, values = (
                torch.cat([upload(old, new.device).take_along_dim(kept, 2), new], 2)
                for old, new in zip(cached, (keys, values), strict=True)
            )
            return _causal_attention(queries, keys, values, options)

        start = self.prompt_tokens
        positions = torch.arange(start, batch.tokens.shape[1], device=self.model.device)
        with custom_attention(self.model.module, attend):
            logits = self.task.model.logits(batch.tokens[:, start:], position_ids=positions.expand(len(batch), -1))
        return batch.judged(logits)


def _position_scores(queries: Tensor, keys: Tensor, scale: float) -> dict[str, Tensor]:
    length = keys.shape[2]
    positions = torch.arange(length, device=keys.device)
    observers = queries[:, :, -OBSERVERS:].unflatten(1, (keys.shape[1], -1)).float()
    unseen = positions > positions[-OBSERVERS:, None]
    weights = (observers @ keys[:, :, None].float().mT * scale).masked_fill(unseen, -torch.inf).softmax(-1)
    return {
        # Short keys draw the most attention, so it is they that stay (Devoto et al., 2024).
        "magnitude": -keys.float().norm(dim=-1),
        "attention": weights.sum(3).mean(2) / (~unseen).sum(0),
        "recent": torch.where(positions < SINKS, positions + length, positions).float().expand(keys.shape[:3]),
    }


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
    """Attend with queries that belong to the last of the keys' tokens."""
    count = queries.shape[2]
    length = keys.shape[2]
    heads = queries.shape[1] // keys.shape[1]
    visible = torch.ones(count, length, dtype=torch.bool, device=queries.device).tril(length - count)
    keys, values = keys.repeat_interleave(heads, 1), values.repeat_interleave(heads, 1)
    scale = options.get("scaling")
    return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale).transpose(1, 2)
