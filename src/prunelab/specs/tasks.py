"""What each kind of model takes in a spec. prunelab.tasks has what each one does."""

from dataclasses import dataclass
from typing import Literal

Gold = Literal["label", "score", "target"]
IN_BLOCKS = ("channels", "heads", "blocks")


@dataclass(frozen=True)
class TaskRules:
    name: str
    words: str
    structures: tuple[str, ...]  # that can be removed; the first is the default
    data: str | None  # what --data holds; None where --calibration text takes its place
    reconstructed_widths: str = "uniform"  # the default --widths of method reconstruct
    reads_tables: bool = False  # of texts, from --data or --calibration
    calibration_size: int | None = None  # its own default, where an example is large
    gold: Gold = "label"  # what its texts are scored against

    @property
    def calibrates_on_text(self) -> bool:
        return self.data is None


FOR_IMAGES, FOR_TEXTS = (*IN_BLOCKS, "tokens"), (*IN_BLOCKS, "vocabulary")
RULES = (
    TaskRules("image", "an image model", FOR_IMAGES, "images", reconstructed_widths="uneven"),
    TaskRules("backbone", "an image backbone", FOR_IMAGES, "images", reconstructed_widths="uneven"),
    TaskRules("language", "a language model", ("weights", *FOR_TEXTS, "experts"), None),
    TaskRules("classifier", "a text classifier", FOR_TEXTS, "texts", reads_tables=True),
    TaskRules("embedder", "a sentence embedder", FOR_TEXTS, "texts", reads_tables=True, gold="score"),
    TaskRules("image_text", "an image-and-text model", FOR_IMAGES, "images", reads_tables=True),
    TaskRules("text_to_text", "an encoder-decoder", FOR_TEXTS, "texts", reads_tables=True, gold="target"),
    TaskRules("speech", "a speech recognition model", IN_BLOCKS, "recordings", calibration_size=128),
)
TASK_RULES = {rules.name: rules for rules in RULES}
