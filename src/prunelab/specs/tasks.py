"""What each kind of model takes in a spec. prunelab.tasks has what each one does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskRules:
    name: str
    words: str
    structures: tuple[str, ...]  # that can be removed; the first is the default
    own_keys: tuple[str, ...]  # refused for any other kind
    reconstructed_widths: str  # the default
    calibrates_on_text: bool


TASK_RULES = {
    "image": TaskRules("image", "an image model", ("channels",), ("max_drop", "onnx", "finetune"), "uneven", False),
    "language": TaskRules(
        "language",
        "a language model",
        ("weights", "channels"),
        ("perplexity", "calibration_questions"),
        "uniform",
        True,
    ),
}
