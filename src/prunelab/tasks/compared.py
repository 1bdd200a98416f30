"""Models that fit their device whole, and are judged beside the dense one on held-out examples."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.models import fidelity
from prunelab.models.base import Model
from prunelab.models.devices import halving
from prunelab.models.inputs import Input, example_count, same_shapes, stacked
from prunelab.models.latency import flops, milliseconds_in_turns
from prunelab.models.layers import parameter_count
from prunelab.results.base import Difference
from prunelab.results.bits import pack
from prunelab.results.prune import MEASURES, Correct, Measurement
from prunelab.specs.recipes import Recipe
from prunelab.stats import crossed_effect, rate, resampled_effect
from prunelab.tasks.base import Outcome, Task, unit_counts

T = TypeVar("T")
TIMED_EXAMPLES = 32
MEMORY_REMEDY = "Use less data or a smaller model, or --dtype bfloat16."


@dataclass(frozen=True)
class Judged:
    """One model on the held-out examples."""

    outputs: Any  # as `Model.output` says, in rows; or the texts that it wrote
    correct: np.ndarray | None = None  # where the measure is accuracy
    measure: str | None = None  # else its key in `Figures`, and its value when each example counts so many times
    value: Callable[[np.ndarray], float] = lambda counts: np.nan


class ComparedTask(Task):
    model: Any  # the dense one
    batch_size: int
    noun: str  # for its examples

    def dense(self) -> Any:
        return self.model

    def own(self) -> Any:
        return self.model.copy()

    @abstractmethod
    def judge(self, model: Any) -> Judged: ...

    @abstractmethod
    def timed_batches(self, model: Any) -> list[Input]:
        """A few held-out examples, as this model reads them."""

    @property
    @abstractmethod
    def test_size(self) -> int: ...

    def within_memory(self, work: Callable[[int], T]) -> T:
        """`work(batch size)`; a batch that proved too large stays halved."""

        def remembering(size: int) -> T:
            self.batch_size = size
            return work(size)

        return halving(remembering, self.batch_size, self.workspace.progress.note, MEMORY_REMEDY)

    @torch.no_grad()
    def outputs(self, forward: Callable[[Input], Tensor], examples: Tensor | Sequence[dict[str, Tensor]]) -> Tensor:
        """For each example, on the host."""

        def attempt(size: int) -> Tensor:
            if isinstance(examples, Tensor):
                return torch.cat([run(batch) for batch in examples.split(size)])
            places = same_shapes(examples, size)
            rows = torch.cat([run(stacked([examples[place] for place in each])) for each in places])
            return rows[torch.tensor([place for each in places for place in each]).argsort()]

        def run(batch: Input) -> Tensor:
            self.workspace.progress.check_stop()
            return forward(batch).float().cpu()

        if not (found := self.within_memory(attempt)).isfinite().all():
            raise RunError("The model's outputs are not finite. Try --dtype float32 or bfloat16.")
        return found

    @cached_property
    def _dense_judged(self) -> Judged:
        return self.judge(self.model)

    def measure_dense(self, recipe: Recipe) -> Measurement:
        self.workspace.progress.stage("Testing the dense model")
        return self._measure(self.model, self._dense_judged, recipe)

    def flops(self, model: Model) -> int:
        """For an example, as a mean."""
        batches = self.timed_batches(model)
        return flops(model.module, partial(_through, model, batches)) // sum(map(example_count, batches))

    def agreement(self, dense: Any, pruned: Any) -> Json:
        if self.model.output == "classes":
            same, kl = (measure("classes", dense, pruned).mean() for measure in (fidelity.agreement, fidelity.distance))
            return {"agreement": float(same), "agreement_of": "same class", "kl": max(0.0, float(kl))}
        if dense.shape[1] == 1:
            centred = (each.T - each.mean() for each in (dense, pruned))
            return {"agreement": float(fidelity.agreement("vector", *centred)), "agreement_of": "correlation"}
        return {"agreement": float(fidelity.agreement("vector", dense, pruned).mean()), "agreement_of": "cosine"}

    def _measure(self, model: Model, judged: Judged, recipe: Recipe) -> Measurement:
        count, figures = parameter_count(model.module), unit_counts(model, recipe)
        figures |= self.agreement(self._dense_judged.outputs, judged.outputs)
        if (correct := judged.correct) is not None:
            figures |= {"accuracy": float(correct.mean()), "rate": rate(int(correct.sum()), len(correct))}
            figures["per_example"] = Correct(correct=pack(correct))
        elif judged.measure:
            figures[judged.measure] = judged.value(np.ones(self.test_size, int))
        return Measurement(
            parameters=count,
            bytes=self.bytes_of(model),
            flops=self.flops(model),
            latency_ms=None,
            latency_of="",
            **figures,
        )

    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome:
        self.workspace.progress.stage("Testing")
        before, after = self._dense_judged, self.judge(pruned)
        measured, batches = (
            self._measure(pruned, after, recipe),
            [self.timed_batches(each) for each in (self.model, pruned)],
        )
        passes = [
            (model.module, partial(_through, model, own))
            for model, own in zip((self.model, pruned), batches, strict=True)
        ]
        timed = {"latency_of": f"{sum(map(example_count, batches[0]))} {self.noun}"}
        # torch only imitates int8, so its runtime alone can time that.
        times = [None, None] if recipe.quantising else milliseconds_in_turns(passes, self.workspace.device)
        dense, measured = (
            side.model_copy(update=timed | {"latency_ms": time})
            for side, time in zip((dense, measured), times, strict=True)
        )
        if key := "accuracy" if after.correct is not None else after.measure:
            name = MEASURES[key].replace("accuracy", "Accuracy").replace("word", "Word")
            summary = f"{name} {getattr(dense, key):.3f} → {getattr(measured, key):.3f}."
        else:
            summary = f"Agreement with the dense model ({measured.agreement_of}): {measured.agreement:.3f}."
        return Outcome(dense, measured, summary, [], self._drop(before, after), self.test_size, measured.per_example)

    def _drop(self, before: Judged, after: Judged) -> Difference | None:
        if before.correct is not None and after.correct is not None:
            return crossed_effect((before.correct.astype(float) - after.correct)[None]).summary(0.05)
        if not after.measure or self.test_size < 2:
            return None
        sign = -1 if after.measure == "word_error_rate" else 1
        effect = resampled_effect(lambda counts: sign * (before.value(counts) - after.value(counts)), self.test_size)
        return effect.summary(0.05) if np.isfinite(effect.error) else None


def _through(model: Model, batches: Sequence[Input]) -> None:
    for batch in batches:
        model.logits(batch)
