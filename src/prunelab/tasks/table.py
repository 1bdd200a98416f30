"""The table of tasks, by the names that `models.kinds` and `specs.tasks` use."""

from prunelab.models.kinds.detection import task_of
from prunelab.models.source import Source
from prunelab.specs.choices import is_served
from prunelab.specs.inputs import TaskInputs, finetunes, probe_inputs, prune_inputs, shrink_inputs
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ShrinkSpec, Spec
from prunelab.specs.shrinking import sizes_for
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.encoder_decoders import SpeechTask, TextToTextTask
from prunelab.tasks.image import BackboneTask, ImageTask
from prunelab.tasks.image_text import ImageTextTask
from prunelab.tasks.language import LanguageTask
from prunelab.tasks.text import ClassifierTask, EmbedderTask

TaskClass = type[ComparedTask | LanguageTask]
KINDS: tuple[TaskClass, ...] = (
    ImageTask,
    BackboneTask,
    LanguageTask,
    ClassifierTask,
    EmbedderTask,
    ImageTextTask,
    TextToTextTask,
    SpeechTask,
)
TASKS = {task.rules.name: task for task in KINDS}


def task_class(spec: Spec, source: Source | None, task_in_memory: str | None = None) -> TaskClass:
    """Return the task that a spec's model has. Without a source, it is in memory, served, or the digits model."""
    if source is None:
        return TASKS[task_in_memory or ("language" if is_served(spec.model) else "image")]
    has_data = isinstance(spec, PruneSpec | ShrinkSpec) and bool(spec.data)
    return TASKS[task_of(source, any_head=finetunes(spec), has_data=has_data)]


def task_inputs(spec: PruneSpec | ProbeSpec | ShrinkSpec, kind: TaskClass, *, on_gpu: bool) -> TaskInputs:
    if isinstance(spec, ShrinkSpec):
        return shrink_inputs(spec, kind.rules, sizes_for(spec, kind.example_kind(spec), on_gpu=on_gpu))
    return prune_inputs(spec, kind.rules) if isinstance(spec, PruneSpec) else probe_inputs(spec, kind.rules)
