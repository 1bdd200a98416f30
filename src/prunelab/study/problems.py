"""The selection problems of a study: which units there are, what ranks them, and how a selection runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.features import Selection, kept_masks, selection_hash
from prunelab.hardware.devices import upload
from prunelab.models.base import Model
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.experts import Routed, expert_scores
from prunelab.steps.structured.head_channels import tied_heads_notes
from prunelab.steps.structured.pruner import ChannelPruner
from prunelab.steps.structured.scorers import Scores, as_scores, calibration_losses, gated, taylor
from prunelab.structure.experts import MoELayer, router_groups
from prunelab.structure.layers import forward_hooks
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import ChannelCuts, ChannelEvaluator, LabelledImages, PerExample, Scorer
from prunelab.tasks.next_token import NextTokenTask, Windows

StudyTask = ImageTask | NextTokenTask
AnyTask = TypeVar("AnyTask", bound=StudyTask)
Examples = LabelledImages | Windows
Masking = Callable[[], AbstractContextManager[Any]]  # While it is entered, the model runs under one selection.
REMEDY = "Try another --structure."


class Problem(ABC, Generic[AnyTask]):
    widths: list[int]  # Each layer has this many units.
    min_units = 1  # A layer must keep at least this many.
    searches_exactly = True  # It is False if a candidate that is made `quickly` scores otherwise.

    def __init__(self, task: AnyTask) -> None:
        self.task, self.model, self.progress = task, task.model, task.workspace.progress
        self.model_name = type(self.model.module).__name__
        self._scores: dict[str, Scores] = {}

    def scores(self, name: str, seed: int = 0) -> Scores:
        """Return the named scorer's importance of each unit. Higher means keep."""
        if name == "random":
            rng = np.random.default_rng(seed)
            return [rng.random(width) for width in self.widths]
        if name not in self._scores:
            self._scores[name] = self.measure(name)
        return self._scores[name]

    @abstractmethod
    def measure(self, name: str) -> Scores: ...

    @abstractmethod
    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Any:
        """Turn a selection that was made from `scorer` into what `evaluator` scores. A search passes `quickly`."""

    def key_of(self, selection: Selection, scorer: str) -> str:
        """Return a key that is equal for candidates that keep the same units."""
        return selection_hash(selection)

    def evaluator(self, examples: Any, batch_size: int, *, repeated: bool = False) -> Scorer:
        """Return a scorer of maskings, unless the problem has a quicker way."""
        return MaskedEvaluator(self.model, examples, batch_size)

    def score(self, candidate: Any, examples: Examples) -> PerExample:
        check_stop = self.progress.check_stop
        return self.task.batch.run(lambda size: self.evaluator(examples, size).score(candidate, check_stop))

    def score_original(self, examples: Examples) -> PerExample:
        return self.score(self.candidate([np.arange(width) for width in self.widths], "magnitude"), examples)


class MaskedEvaluator(Scorer):
    batches: Sequence[Examples]

    def __init__(self, model: Model, examples: Examples, batch_size: int) -> None:
        self.model, self.batches = model, examples.batches(batch_size)

    @contextmanager
    def loaded(self, candidates: Sequence[Masking]) -> Iterator[Callable[[int], PerExample]]:
        (masking,) = candidates
        with masking(), torch.no_grad():
            yield lambda batch: self.batches[batch].scored(self.model)


class ChannelProblem(Problem[ImageTask]):
    """An image model's channels: the paper's own problem. The shared original model is left as it was."""

    def __init__(
        self, task: ImageTask, repair: str = "none", *, seed: int = 0, least_width: float = 0.0, round_to: int = 1
    ) -> None:
        super().__init__(task)
        task.model.require_channels()
        inputs = StepInputs(task.calibration, task.workspace.device, seed=seed, progress=self.progress)
        self.pruner = ChannelPruner(task.model, inputs, least_width, round_to)
        self.repair = repair
        self.searches_exactly = repair != "least-squares"
        self.widths = [group.width for group in task.model.groups]

    def measure(self, name: str) -> Scores:
        return self.pruner.scores(name)

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> ChannelCuts:
        return self.pruner.repaired(selection, self.repair, quickly=quickly)

    def evaluator(self, examples: LabelledImages, batch_size: int, *, repeated: bool = False) -> ChannelEvaluator:
        return ChannelEvaluator(self.model, examples, batch_size, repeated=repeated)

    def score_original(self, examples: Examples) -> PerExample:
        return self.score([], examples)


class HeadProblem(Problem[StudyTask]):
    """Attention heads. A removed head is zeroed, so heads that share keys can be removed one by one."""

    def __init__(self, task: StudyTask) -> None:
        super().__init__(task)
        self.groups = [group for group in self.model.heads if group.width]
        self.widths = [group.width for group in self.groups]
        if max(self.widths, default=0) < 2:
            raise InputError(f"{self.model_name} has no attention heads to choose among. {REMEDY}")
        for note in tied_heads_notes(self.model):
            self.progress.note(note)

    def measure(self, name: str) -> Scores:
        if name == "magnitude":
            return as_scores(name, self.groups, [group.unit_norms for group in self.groups])
        return as_scores(name, self.groups, self.task.batch.run(self._taylor))

    def _taylor(self, size: int) -> list[Tensor]:
        losses = partial(calibration_losses, self.model, self.task.calibration(), size, self.progress)
        return taylor(self.groups, losses)

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Masking:
        masks = kept_masks(selection, self.widths)
        gates = [upload(mask[None], group.weight.device) for group, mask in zip(self.groups, masks, strict=True)]
        return partial(gated, self.groups, lambda index, hidden: gates[index].to(hidden.device))


class ExpertProblem(Problem[NextTokenTask]):
    """The experts of an MoE model. The router chooses among those that stay."""

    def __init__(self, task: NextTokenTask) -> None:
        super().__init__(task)
        self.moe_layers = self.model.moe_layers
        if not self.moe_layers:
            raise InputError(f"{self.model_name} has no mixture of experts in a form that can be cut. {REMEDY}")
        if router_groups(self.model.module) > 1:
            raise InputError(
                f"The experts of {self.model_name} cannot be studied: its router needs groups of equal size, and one "
                f"ranking of all experts would leave them unequal. {REMEDY}"
            )
        self.widths = [layer.count for layer in self.moe_layers]
        experts_per_token: list[int] = []
        with torch.no_grad(), self._watching(lambda _, tokens: experts_per_token.append(tokens.choices.shape[1])):
            self.model.logits(self.model.example)
        self.min_units = max(experts_per_token)

    def _watching(self, record: Callable[[int, Routed], None]) -> AbstractContextManager[None]:
        """Call `record` with the index of each MoE layer that runs, and the tokens that it routes."""
        index_of = {layer.consumer: index for index, layer in enumerate(self.moe_layers)}
        return forward_hooks(index_of, lambda module, args: record(index_of[module], Routed.of([args])), before=True)

    def measure(self, name: str) -> Scores:
        if name == "magnitude":
            return as_scores(name, self.moe_layers, list(map(_expert_norms, self.moe_layers)))
        return as_scores(name, self.moe_layers, self.task.batch.run(partial(self._routing_scores, name)))

    @torch.no_grad()
    def _routing_scores(self, name: str, size: int) -> list[Tensor]:
        counts = [torch.zeros(width) for width in self.widths]
        totals = [torch.zeros(width) for width in self.widths]

        def add(index: int, tokens: Routed) -> None:
            routed = tokens.choices.flatten().cpu().bincount(minlength=self.widths[index])
            counts[index] += routed
            if name == "reap":
                totals[index] += routed * expert_scores(self.moe_layers[index], tokens, name)

        with self._watching(add):
            for batch in self.task.calibration().input_batches(size):
                self.progress.check_stop()
                self.model.logits(batch)
        if name == "frequency":
            return counts
        return [total / count.clamp(min=1) for total, count in zip(totals, counts, strict=True)]

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Masking:
        @contextmanager
        def masking() -> Iterator[None]:
            with ExitStack() as stack:
                for layer, kept in zip(self.moe_layers, selection, strict=True):
                    stack.enter_context(layer.routing_among(torch.as_tensor(kept)))
                yield

        return masking


def _expert_norms(layer: MoELayer) -> Tensor:
    matrices = [weight for weight in layer.consumer.parameters(recurse=False) if weight.dim() == 3]
    norms = [torch.linalg.vector_norm(weight, dim=(1, 2), dtype=torch.float32) for weight in matrices]
    return torch.stack(norms).norm(dim=0)
