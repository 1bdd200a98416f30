"""Scoring candidate selections quickly: only the kept channels are computed, and the model is never copied."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prunelab.calibration.replay import StopForward
from prunelab.errors import RunError
from prunelab.hardware.devices import upload
from prunelab.models.base import Model
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Cut, with_cuts
from prunelab.structure.layers import calls_during, forward_hooks, replaced_forwards

NOT_FINITE = "The model's outputs are not finite. Try --dtype float32 or bfloat16."
ChannelCuts = Sequence[Cut]  # a cut for each group; none at all for the original model


@dataclass(frozen=True)
class LabelledImages:
    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, size: int) -> list["LabelledImages"]:
        return [LabelledImages(*pair) for pair in zip(self.pixels.split(size), self.labels.split(size), strict=True)]

    def scored(self, model: Model) -> "PerExample":
        """Score the model, as one candidate."""
        return score_logits(model.logits(self.pixels)[None], self.labels)


@dataclass(frozen=True)
class PerExample:
    """The result for each image or token, along the last axis."""

    correct: np.ndarray
    log_likelihood: np.ndarray  # of the true class

    @staticmethod
    def joined(parts: Sequence["PerExample"]) -> "PerExample":
        return PerExample(
            np.concatenate([part.correct for part in parts], -1),
            np.concatenate([part.log_likelihood for part in parts], -1),
        )

    def of(self, candidate: int) -> "PerExample":
        return PerExample(self.correct[candidate], self.log_likelihood[candidate])


def score_logits(logits: Tensor, labels: Tensor) -> PerExample:
    log_probs = logits.float().log_softmax(-1)
    truth = upload(labels, logits.device).expand(log_probs.shape[:-1])[..., None]
    others = log_probs.scatter(-1, truth, -torch.inf).amax(-1)
    true = log_probs.gather(-1, truth)[..., 0]
    # All three go in one transfer, which is one wait for the device.
    true, others, finite = torch.stack([true, others, logits.isfinite().all(-1).float()]).cpu()
    if not finite.all():
        raise RunError(NOT_FINITE)
    # The true class must be strictly above the rest, so that a tie is no win for the first class.
    return PerExample((true > others).numpy(), true.numpy())


class Scorer(ABC):
    """Scores candidates on one set of examples, a batch at a time."""

    batches: Sequence[Sized]
    takes_several = False  # candidates in one launch

    @abstractmethod
    def loaded(self, candidates: Sequence[Any]) -> AbstractContextManager[Callable[[int], PerExample]]:
        """Provide a function that scores all the candidates on a batch."""

    def score(self, candidate: Any, after_batch: Callable[[], None] = lambda: None) -> PerExample:
        parts = []
        with self.loaded([candidate]) as score_batch:
            for batch in range(len(self.batches)):
                parts.append(score_batch(batch).of(0))
                after_batch()
        return PerExample.joined(parts)


class ChannelEvaluator(Scorer):
    """Scores selections of channels on images. With `repeated`, what no selection changes is computed once."""

    batches: list[LabelledImages]

    def __init__(self, model: Model, images: LabelledImages, batch_size: int, *, repeated: bool = False) -> None:
        self.model = model
        self.batches = images.batches(batch_size)
        self.takes_several = all(
            isinstance(module, nn.Linear) for group in model.groups for module in (*group.producers, group.consumer)
        )
        self._tokens = _tokens_read(model) if self.takes_several else None
        self._stem = _stem_modules(model) if repeated else []
        self._stem_outputs: dict[tuple[int, nn.Module], Any] = {}

    @contextmanager
    def loaded(self, candidates: Sequence[ChannelCuts]) -> Iterator[Callable[[int], PerExample]]:
        groups = self.model.groups
        with ExitStack() as stack:
            if len(candidates) > 1:
                stack.enter_context(replaced_forwards(_stacked_forwards(groups, candidates)))
            elif candidates[0]:
                stack.enter_context(with_cuts(groups, candidates[0]))
            if self._tokens is not None:
                stack.enter_context(_only_tokens(groups[-1], self._tokens))
            yield partial(self._score_batch, len(candidates))

    @torch.no_grad()
    def _score_batch(self, copies: int, batch: int) -> PerExample:
        images = self.batches[batch]
        if self._stem and (batch, self._stem[0]) not in self._stem_outputs:
            self._remember_stem(batch)

        def recall(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # cat also copies, which guards the stored output against in-place layers.
            return tree_map_only(Tensor, lambda part: torch.cat([part] * copies), self._stem_outputs[batch, module])

        with replaced_forwards((module, partial(recall, module)) for module in self._stem):
            pixels = images.pixels if copies == 1 else torch.cat([images.pixels] * copies)
            logits = self.model.logits(pixels)
        return score_logits(logits.unflatten(0, (copies, -1)), images.labels)

    def _remember_stem(self, batch: int) -> None:
        def remember(module: nn.Module, args: Any, output: Any) -> None:
            self._stem_outputs[batch, module] = tree_map_only(Tensor, torch.clone, output)
            if module is self._stem[-1]:
                raise StopForward

        with forward_hooks(self._stem, remember), suppress(StopForward):
            self.model.logits(self.batches[batch].pixels)


def _stem_modules(model: Model) -> list[nn.Module]:
    """Return the outermost modules with weights that have finished when the first prunable layer starts."""
    first = model.groups[0].producers[0]
    calls = calls_during(lambda: model.logits(model.example), model.module.modules())
    counts = Counter(calls)
    before_first = calls[: calls.index(first)]
    early = [module for module in before_first if counts[module] == 1 and list(module.parameters())]
    inner = {child for module in early for child in module.modules() if child is not module}
    return [module for module in early if module not in inner]


def _tokens_read(model: Model) -> Tensor | None:
    """Return the tokens of the last MLP's output that reach the head, if only a few do."""
    outputs = []

    def expose(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    with torch.enable_grad(), model.groups[-1].consumer.register_forward_hook(expose):
        total = model.logits(model.example).float().square().sum()
        # Several branches may share the MLP, or the head may not read it.
        if len(outputs) != 1 or not total.requires_grad:
            return None
        (gradient,) = torch.autograd.grad(total, outputs)
    if gradient.dim() != 3:
        return None
    read = gradient[0].ne(0).any(-1).nonzero()[:, 0]
    return read if 0 < len(read) <= gradient.shape[1] // 2 else None


@contextmanager
def _only_tokens(group: ChannelGroup, tokens: Tensor) -> Iterator[None]:
    length = 0

    def narrow(module: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor]:
        nonlocal length
        length = args[0].shape[1]
        return (args[0][:, tokens],)

    def widen(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output.new_zeros(len(output), length, output.shape[-1]).index_copy_(1, tokens, output)

    with forward_hooks(group.producers, narrow, before=True), group.consumer.register_forward_hook(widen):
        yield


def _stacked_forwards(
    groups: Sequence[ChannelGroup], candidates: Sequence[ChannelCuts]
) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """Make each MLP layer one batched product over the candidates, whose images lie one after another."""
    for group, cuts in zip(groups, zip(*candidates, strict=True), strict=True):
        width = max(len(cut.kept) for cut in cuts)
        padded = [replace(cut, padding=width - len(cut.kept)) for cut in cuts]
        changes = [{(module, name): tensor for module, name, tensor in group.changes(cut)} for cut in padded]
        for module in (*group.producers, group.consumer):
            weight = torch.stack([tensors[module, "weight"] for tensors in changes])
            bias = None
            if isinstance(module.bias, Tensor):
                bias = torch.stack([tensors.get((module, "bias"), module.bias) for tensors in changes])
            yield module, partial(_stacked_linear, weight, bias)


def _stacked_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(len(weight), -1, x.shape[-1])
    y = torch.bmm(rows, weight.mT) if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)
    return y.view(*x.shape[:-1], -1)
