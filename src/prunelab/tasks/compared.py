"""Models that fit their device whole, and are judged beside the dense one on held-out examples."""

import copy
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from prunelab.calibration.batches import Calibration
from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.models import fidelity
from prunelab.models.base import Model
from prunelab.models.inputs import Input, example_count, same_shapes, stacked
from prunelab.models.latency import flops, milliseconds_in_turns
from prunelab.models.layers import parameter_count
from prunelab.results.bits import pack
from prunelab.results.prune import ERROR_RATES, MEASURES, Correct, Measurement
from prunelab.specs.recipes import Recipe
from prunelab.stats import Effect, crossed_effect, rate, resampled_effect
from prunelab.tasks.base import Batching, Outcome, Task, unit_counts
from prunelab.tasks.evaluator import NOT_FINITE

TIMED_EXAMPLES = 32


@dataclass(frozen=True)
class Judged:
    """One model on the held-out examples."""

    outputs: Any  # as `Model.output` says, in rows; or the texts that it wrote
    correct: np.ndarray | None = None  # where the measure is accuracy
    measure: str | None = None  # else its key in `Figures`, and its value when each example counts so many times
    value: Callable[[np.ndarray], float] = lambda counts: np.nan


@dataclass(frozen=True)
class Shown:
    """A held-out example, for a report."""

    name: str
    gold: str | None = None  # its class
    image: Image | None = None


class ComparedTask(Batching, Task):
    model: Any  # the dense one
    batch_size: int
    noun: str  # for its examples
    _latest: tuple[weakref.ref[Model], Judged] | None = None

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

    @abstractmethod
    def held_out_inputs(self, count: int) -> Calibration:
        """The first ones, as the dense model reads them."""

    @abstractmethod
    def shown(self, place: int) -> Shown: ...

    def classes_held_out(self) -> list[str]:
        """Of each example, if they have classes."""
        return []

    def developing(self) -> Self:
        """A twin that judges on the development examples, and knows nothing of the held-out ones."""
        twin = copy.copy(self)
        for name in ("_dense_judged", "_latest", "_held_out", "_timed"):
            vars(twin).pop(name, None)
        twin.hold_out_development()
        return twin

    @abstractmethod
    def hold_out_development(self) -> None: ...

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
            raise RunError(NOT_FINITE)
        return found

    @cached_property
    def _dense_judged(self) -> Judged:
        return self.judge(self.model)

    def both_judged(self, pruned: Model) -> tuple[Judged, Judged]:
        if self._latest is None or self._latest[0]() is not pruned:
            self._latest = weakref.ref(pruned), self.judge(pruned)
        return self._dense_judged, self._latest[1]

    def measure_dense(self, recipe: Recipe) -> Measurement:
        self.workspace.progress.stage("Testing the dense model")
        return self._measure(self.model, self._dense_judged, recipe)

    def flops(self, model: Model) -> int:
        batches = self.timed_batches(model)
        return flops(model.module, partial(_run_batches, model, batches)) // sum(map(example_count, batches))

    def agreements(self, dense: Any, pruned: Any) -> tuple[str, np.ndarray]:
        """The measure's name, and values for the examples whose mean it is."""
        if self.model.output == "classes":
            return "same class", fidelity.agreement("classes", dense, pruned).numpy()
        if dense.shape[1] == 1:
            before, after = (functional.normalize(each[:, 0] - each.mean(), dim=0) for each in (dense, pruned))
            gaps = (before - after).square() + (2 - before.square().sum() - after.square().sum()) / len(dense)
            return "correlation", (1 - len(dense) * gaps / 2).numpy()
        return "cosine", fidelity.agreement("vector", dense, pruned).numpy()

    def agreement(self, dense: Any, pruned: Any) -> Json:
        name, values = self.agreements(dense, pruned)
        figures = {"agreement": float(values.mean()), "agreement_of": name}
        if name == "same class":
            figures["kl"] = max(0.0, float(fidelity.distance("classes", dense, pruned).mean()))
        return figures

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
        before, after = self.both_judged(pruned)
        measured = self._measure(pruned, after, recipe)
        batches = [self.timed_batches(each) for each in (self.model, pruned)]
        passes = [
            (model.module, partial(_run_batches, model, own))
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
        drop = self.drop(before, after)
        return Outcome(
            dense, measured, summary, [], drop.summary(0.05) if drop else None, self.test_size, measured.per_example
        )

    def drop(self, before: Judged, after: Judged) -> Effect | None:
        if before.correct is not None and after.correct is not None:
            return crossed_effect((before.correct.astype(float) - after.correct)[None])
        if not after.measure or self.test_size < 2:
            return None
        sign = -1 if after.measure in ERROR_RATES else 1
        effect = resampled_effect(lambda counts: sign * (before.value(counts) - after.value(counts)), self.test_size)
        return effect if np.isfinite(effect.error) else None


def _run_batches(model: Model, batches: Sequence[Input]) -> None:
    for batch in batches:
        model.logits(batch)
