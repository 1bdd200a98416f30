"""The table of tasks, by the names that `models.kinds` and `specs.tasks` use."""

from prunelab.tasks.image import ImageTask
from prunelab.tasks.language import LanguageTask

TASKS: dict[str, type[ImageTask | LanguageTask]] = {task.rules.name: task for task in (ImageTask, LanguageTask)}
