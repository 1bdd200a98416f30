"""The protocol that each kind of model implements, and what a task needs of the run that it works in."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch

from prunelab.calibration.batches import Calibration
from prunelab.evaluate.sets import Assessment, EvaluationSet
from prunelab.files import Json
from prunelab.hardware.timing import Timing
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.loading import load_tokenizer
from prunelab.models.source import Source
from prunelab.models.stored import weights_dtype
from prunelab.progress import Progress
from prunelab.ranks import Ranks
from prunelab.results.base import Result
from prunelab.results.prune import GeneralText, Measurement
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.jobs import ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.settings import RecipeSettings
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.tasks import TaskRules
from prunelab.tasks.cache import WorkerCache

R = TypeVar("R", bound=Result)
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
        """Return the fingerprint that an earlier attempt recorded."""

    def call_ranks(self, request: Json) -> Ranks:
        """Have the run's other ranks call `recipe.join_recipe` with this request. Without any, return `ALONE`."""

    def remembered(self, label: str, identity: Any, kind: type[R], compute: Callable[[], R]) -> R:
        """Return a result that is computed once for this identity, also across runs."""


class FetchedData(NamedTuple):
    role: str
    name: str
    summary: str


class Task(ABC):
    """One model with its data. Each kind is constructed from a workspace, its inputs and a source."""

    rules: ClassVar[TaskRules]
    # `open(source)` loads the model as it is stored, on the host. With `weights=False` it is on the meta device.
    open: ClassVar[Callable[..., Model]]

    def __init__(self, workspace: Workspace, inputs: TaskInputs, source: Source | None, dtype: torch.dtype) -> None:
        """Use the caller's model in memory if there is no `source`."""
        self.workspace, self.inputs, self.source, self.dtype = workspace, inputs, source, dtype
        self.device = workspace.device
        self.progress = workspace.progress
        self.note = workspace.progress.note
        self.hardware = "cpu" if self.device.type == "cpu" else "gpu"
        self.fingerprint: str = source.fingerprint if source else workspace.cache.given.fingerprint()
        self.record = source.record if source else {}
        stored_dtype: torch.dtype = weights_dtype(source) if source else workspace.cache.given.dtype
        self.export_dtype = stored_dtype if inputs.dtype == "auto" else dtype
        self._calibrations: dict[tuple[str | None, int | None], Calibration] = {}  # by source and size
        self._all_text: dict[str | None, Calibration] = {}

    @classmethod
    @abstractmethod
    def describe(cls, model: Any, settings: RecipeSettings) -> Json:
        """Return the fields of an `Inspection` that depend on the kind, for a model that has no weights."""

    @classmethod
    @abstractmethod
    def fetch_data(cls, inputs: TaskInputs, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
        """Read, and so cache, all the data that a task with these inputs reads. `pinned` is that of --data."""

    @classmethod
    def fetch_code(cls, source: Source) -> None:
        """Cache the model's remote code, which may lie in another repository."""
        cls.open(source, weights=False)
        load_tokenizer(source)

    @classmethod
    def example_kind(cls, spec: ShrinkSpec) -> str:
        """Return what a shrink's data holds, which decides how many examples it takes by default."""
        return "examples"

    @abstractmethod
    def original(self) -> Model:
        """Return the model that stays in the worker's cache, and must not be changed."""

    @abstractmethod
    def editable_copy(self) -> Model:
        """Return the original model, for steps to change."""

    def check(self, model: Model) -> None:
        """Refuse, before any work, what cannot be pruned or measured."""
        return

    @abstractmethod
    def calibration(self, name: str | None, samples: int | None = None) -> Calibration:
        """Return the data that a step names, and by default as much of it as the inputs say."""

    def all_text(self, name: str | None) -> Calibration:
        """Return as much of that data as is quick to count tokens in."""
        return self.calibration(name)

    def calibration_for(self, step: StepSpec) -> Calibration:
        if not step.counts_all_text:
            return self.calibration(step.calibration, step.samples)
        if step.calibration not in self._all_text:
            self._all_text[step.calibration] = self.all_text(step.calibration)
        return self._all_text[step.calibration]

    def timed_batches(self, model: Any) -> list[Input]:
        """Return a few examples, as this model reads them."""
        return [model.examples]

    @abstractmethod
    def flops(self, model: Any) -> int:
        """Return the mean FLOPs of an example or a token."""

    def bytes_of(self, model: Model) -> int:
        """Return the size of the model's tensors, as an export holds them."""
        itemsize = self.export_dtype.itemsize
        sizes = {name: tensor.numel() * itemsize for name, tensor in model.module.named_parameters()}
        sizes |= {name: weight.nbytes for name, weight in model.quantised.items()}
        return sum(sizes.values())

    @abstractmethod
    def measure_original(self, recipe: Recipe) -> Measurement: ...

    @abstractmethod
    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment:
        """Measure a pruned model beside the original, on the held-out examples if the task has any."""

    @abstractmethod
    def evaluation_sets(self, max_drop: float | None) -> tuple[EvaluationSet, EvaluationSet]:
        """Return the development set, which guides a budget search, and the held-out set, which tests its result."""

    def general_text_drift(self) -> Callable[[Model], GeneralText | None]:
        """Return a function that measures how far a model has moved from the original on general text, if it can.

        Call this before the steps run, since they may edit the original in place.
        """
        return lambda model: None


def unit_counts(model: Model, recipe: Recipe) -> Json:
    """Return the fields of `ModelFigures` that list each layer's units."""
    counts = {"widths": [group.width for group in model.resizable]}
    if "heads" in recipe.structures:
        counts["heads"] = [group.width for group in model.heads]
    return counts


def latency_figures(timing: Timing | None) -> Json:
    """Return the fields of `ModelFigures` for a timing, or for a model that was not timed."""
    if timing is None:
        return {"latency_ms": None}
    return {"latency_ms": timing.milliseconds, "latency_is_noisy": timing.is_noisy}


def matrix_lines(shapes: Counter[tuple[Any, ...]]) -> list[str]:
    """Return a line of an `Inspection` for each name and shape of a matrix, with how many there are."""
    return [f"{count} × {name} ({rows} × {columns})" for (name, rows, columns), count in shapes.items()]
