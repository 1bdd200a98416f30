"""What each kind of model takes in a spec. prunelab.tasks has what each one does."""

from dataclasses import dataclass
from typing import Literal

Gold = Literal["label", "score", "target"]
IN_BLOCKS = ("channels", "heads", "blocks")
ONNX = ("onnx",)


@dataclass(frozen=True)
class TaskRules:
    name: str
    words: str
    structures: tuple[str, ...]  # that can be removed; the first is the default
    data: str | None  # what --data holds; None where --calibration text takes its place
    own_keys: tuple[str, ...] = ()  # refused for any kind that does not list them
    reconstructed_widths: str = "uniform"  # the default
    reads_tables: bool = False  # of texts, from --data or --calibration
    calibration_size: int | None = None  # its own default, where an example is large
    gold: Gold = "label"  # what its texts are scored against
    formats: tuple[str, ...] = ()  # besides safetensors

    @property
    def calibrates_on_text(self) -> bool:
        return self.data is None


RULES = (
    TaskRules(
        "image",
        "an image model",
        (*IN_BLOCKS, "tokens"),
        "images",
        ("max_drop", "onnx", "finetune"),
        "uneven",
        formats=ONNX,
    ),
    TaskRules("backbone", "an image backbone", (*IN_BLOCKS, "tokens"), "images", ("onnx",), "uneven", formats=ONNX),
    TaskRules(
        "language",
        "a language model",
        ("weights", *IN_BLOCKS, "vocabulary", "experts"),
        None,
        ("perplexity", "calibration_questions"),
        formats=("gguf", "compressed-tensors"),
    ),
    TaskRules(
        "classifier",
        "a text classifier",
        (*IN_BLOCKS, "vocabulary"),
        "texts",
        ("onnx",),
        reads_tables=True,
        formats=ONNX,
    ),
    TaskRules(
        "embedder",
        "a sentence embedder",
        (*IN_BLOCKS, "vocabulary"),
        "texts",
        ("onnx",),
        reads_tables=True,
        gold="score",
        formats=ONNX,
    ),
    TaskRules("image_text", "an image-and-text model", (*IN_BLOCKS, "tokens"), "images", reads_tables=True),
    TaskRules(
        "text_to_text", "an encoder-decoder", (*IN_BLOCKS, "vocabulary"), "texts", reads_tables=True, gold="target"
    ),
    TaskRules("speech", "a speech recognition model", IN_BLOCKS, "recordings", calibration_size=128),
)
TASK_RULES = {rules.name: rules for rules in RULES}
