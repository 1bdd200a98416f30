"""The table of tasks, by the names that `models.kinds` and `specs.tasks` use."""

from prunelab.tasks.image import BackboneTask, ImageTask
from prunelab.tasks.image_text import ImageTextTask
from prunelab.tasks.language import LanguageTask
from prunelab.tasks.text import ClassifierTask, EmbedderTask
from prunelab.tasks.towers import TowersTask
from prunelab.tasks.writing import SpeechTask, TextToTextTask

KINDS: tuple[type[ImageTask | LanguageTask | TowersTask], ...] = (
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
