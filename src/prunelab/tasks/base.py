"""The seam for kinds of model, and what a task needs of the run that it works in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from prunelab.calibration.batches import Calibration
from prunelab.files import Json
from prunelab.hardware.devices import retry_on_oom
from prunelab.hardware.timing import Timing
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.source import Source
from prunelab.models.stored import weights_dtype
from prunelab.progress import Progress
from prunelab.results.base import Difference, Result
from prunelab.results.harm import ClassDrop
from prunelab.results.prune import Correct, Figures, Measurement
from prunelab.specs.jobs import RecipeSettings
from prunelab.specs.recipes import Recipe
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.tasks import TaskRules
from prunelab.tasks.cache import WorkerCache

R = TypeVar("R", bound=Result)
T = TypeVar("T")
MEMORY_REMEDY = "Use less data or a smaller model, or --dtype bfloat16."


class Workspace(Protocol):
    device: torch.device
    cache: WorkerCache

    @property
    def progress(self) -> Progress: ...

    def record(self, **facts: Any) -> None:
        """Add to the run's provenance."""

    def pin(self, role: str, name: str, fingerprint: str) -> None:
        """Record an input, and refuse to go on if it has changed since the run began."""

    def pinned(self, role: str) -> str | None:
        """The fingerprint that an earlier attempt recorded."""

    def remembered(self, label: str, identity: Any, kind: type[R], compute: Callable[[], R]) -> R:
        """A result that is computed once for this identity, also across runs."""


@dataclass(frozen=True)
class Outcome:
    """A pruned model beside the dense one."""

    dense: Figures
    pruned: Figures
    summary: str = ""  # the change in quality, for the model card
    drop: Difference | None = None
    test_size: int | None = None
    per_example: Correct | None = None
    warnings: list[str] = field(default_factory=list)
    measure: str | None = None
    collapsed: list[ClassDrop] = field(default_factory=list)


def unit_counts(model: Model, recipe: Recipe) -> Json:
    """The fields of `Figures` that list each layer's units."""
    counts = {"widths": [group.width for group in model.resizable]}
    return counts | ({"heads": [group.width for group in model.heads]} if "heads" in recipe.structures else {})


def latency_figures(timing: Timing | None) -> Json:
    """Return the fields of `Figures` for a timing, or for a model that was not timed."""
    if timing is None:
        return {"latency_ms": None}
    return {"latency_ms": timing.milliseconds, "latency_is_noisy": timing.is_noisy}


class Batching:
    workspace: Workspace
    batch_size: int

    def within_memory(self, work: Callable[[int], T]) -> T:
        """`work(batch size)`; a batch that proved too large stays halved."""

        def remembering(size: int) -> T:
            self.batch_size = size
            return work(size)

        return retry_on_oom(remembering, self.batch_size, self.workspace.progress.note, MEMORY_REMEDY)


class Task(ABC):
    rules: TaskRules

    def __init__(self, workspace: Workspace, source: Source | None, dtype: torch.dtype, *, casts: bool) -> None:
        """Without a `source`, the model is the caller's own. With `casts`, the export takes `dtype` too."""
        self.workspace, self.source, self.dtype = workspace, source, dtype
        self.fingerprint: str = source.fingerprint if source else workspace.cache.given.fingerprint()
        self.record = source.record if source else {}
        self.stored_dtype: torch.dtype = weights_dtype(source) if source else workspace.cache.given.dtype
        self.export_dtype = dtype if casts else self.stored_dtype

    @staticmethod
    @abstractmethod
    def open(source: Source) -> Model:
        """As it is stored, on the host."""

    @staticmethod
    @abstractmethod
    def inspect(source: Source | None, settings: RecipeSettings) -> tuple[Model, Json]:
        """The model without its weights, and the fields of its `Inspection` that depend on its kind."""

    @abstractmethod
    def original(self) -> Model:
        """The model that stays in the worker's cache, and must not be changed."""

    @abstractmethod
    def editable_copy(self) -> Model:
        """The dense model, to change."""

    @abstractmethod
    def calibration(self, name: str | None, samples: int | None = None) -> Calibration:
        """The data that a step names, and by default as much of it as the job says."""

    def all_text(self, name: str | None) -> Calibration:
        """As much of that data as is quick to count tokens in."""
        return self.calibration(name)

    def calibration_for(self, step: StepSpec) -> Calibration:
        if step.counts_all_text:
            return self.all_text(step.calibration)
        return self.calibration(step.calibration, step.samples)

    def check(self, model: Model) -> None:
        """Refuse, before any work, what cannot be pruned or measured."""
        return

    def timed_batches(self, model: Any) -> list[Input]:
        """A few examples, as this model reads them."""
        return [model.examples]

    @abstractmethod
    def flops(self, model: Any) -> int:
        """For an example or a token, as a mean."""

    def bytes_of(self, model: Model) -> int:
        """Of its tensors, as an export holds them."""
        sizes = {name: each.numel() * self.export_dtype.itemsize for name, each in model.module.named_parameters()}
        return sum((sizes | {name: each.nbytes for name, each in model.quantised.items()}).values())

    @abstractmethod
    def measure_dense(self, recipe: Recipe) -> Measurement: ...

    @abstractmethod
    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome: ...
