"""The tables of settings that several kinds of job share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from prunelab.errors import SpecError
from prunelab.specs import needs, values
from prunelab.specs.choices import USUAL_TEXT
from prunelab.specs.needs import Harmless
from prunelab.specs.steps import ChannelsSettings, UnstructuredSettings
from prunelab.specs.values import Count, Name, Sources, SpecTable, Window, one_of

MAX_STEPS = 32

QUESTION_ROLES = ("id", "passage", "question", "answer", "options", "language", "prompt")
IMAGE_ROLES = ("image", "label")
OTHER_ROLES = ("text", "second", "gold", "audio", "transcript", *IMAGE_ROLES)
Role = Annotated[str, one_of("column role", *QUESTION_ROLES, *OTHER_ROLES)]
Columns = Annotated[dict[Role, Name], BeforeValidator(values.parse_pairs)]
AnswerKey = Annotated[str, one_of("answer key", "auto", "text", "from-0", "from-1")]
Order = Annotated[str, one_of("order", "random", "first")]


class Job(SpecTable):
    model: Name
    """A timm or transformers hub id, or a folder."""
    revision: Annotated[Name | None, needs.HUB_MODEL] = None
    """Branch, tag or commit of a hub model; main by default."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seed of every random choice."""
    device: Annotated[str, BeforeValidator(values.parse_devices)] = "auto"
    """auto, cpu, mps, cuda:0, a list such as cuda:0,cuda:1, or all."""
    dtype: Annotated[str, one_of("dtype", "auto", "float32", "bfloat16", "float16")] = "auto"
    """auto, float32, bfloat16 or float16."""
    allow_pickle: bool = False
    """Load weights that are not safetensors."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    slurm: bool = False
    """Submit the work to Slurm."""
    slurm_partition: Annotated[Name | None, needs.SLURM] = None
    """Partition to submit to."""
    slurm_gpus: Annotated[int, needs.SLURM] = Field(1, ge=0)
    """GPUs for each array task, or for each node of a job with ranks."""
    slurm_cpus: Annotated[Count, needs.SLURM] = 4
    """CPU cores for each task."""
    slurm_memory: Annotated[Count | None, needs.SLURM] = None
    """GiB of memory for each task; an estimate by default."""
    slurm_time: Annotated[int, needs.SLURM] = Field(240, ge=1)
    """Minutes before a task saves and requeues."""
    slurm_width: Annotated[int, needs.SLURM] = Field(1, ge=1, le=1000)
    """Array tasks that share the work, or the nodes of a job with ranks."""


class TableSettings(SpecTable):
    encoding: Annotated[values.Encodings, needs.OWN_FILE, needs.IMAGE_TABLE, needs.TEXT_TO_READ, Harmless()] = "utf-8"
    """Encoding of your text files: one for all, or each file's own, as in notes.txt=cp1252,quiz.csv=utf-16."""
    columns: Annotated[Columns, needs.OWN_FILE, needs.IMAGE_TABLE, needs.QUESTIONS_TO_READ] = Field({})
    """Your names for a table's columns, such as question=Frage,answer=Antwort or image=Datei,label=Art."""


class Training(SpecTable):
    image_size: int | None = Field(default=None, ge=8, le=4096)
    """Side of the input in pixels; the model's own by default."""
    train_size: Count | None = None
    """Training images; by default all but a reserve for later pruning."""
    epochs: Count = 3
    """Passes over the training images."""
    batch_size: Count = 64
    """Images a step."""
    learning_rate: float = Field(4e-5, gt=0)
    """Peak rate for the body."""
    head_learning_rate: float = Field(1e-3, gt=0)
    """Peak rate for the head."""


class ImageSettings(SpecTable):
    finetune: Annotated[Training | None, needs.ONLY_IMAGES] = None
    test_size: Annotated[Count, needs.OTHER_MODEL] = 2000
    """Held-out images."""
    proxy_size: Annotated[Count, needs.AUTO_SEARCH, needs.OTHER_MODEL] = 512
    """Images that method auto compares its trials on."""


class ReadingSettings(TableSettings):
    answer_key: Annotated[AnswerKey, needs.QUESTIONS_TO_READ, needs.LANGUAGE_MODEL] = "auto"
    """What an answer such as 2 means beside options: the text itself, or an option counted from-0 or from-1."""


class TextSettings(ReadingSettings):
    calibration: Annotated[
        Name, needs.TEXT_MODEL, needs.CALIBRATED_ON_IT, needs.HARMLESS_UNCALIBRATED, needs.HARMLESS_REPLACED
    ] = USUAL_TEXT
    """broad, c4, wikitext2, builtin, a file, a hub id, or answers (the model's own). auto: broad to quantise, or c4."""
    calibration_samples: Annotated[Count, needs.CALIBRATED, needs.LANGUAGE_MODEL, needs.HARMLESS_UNCALIBRATED] = 128
    """Calibration windows, or passages of questions."""
    calibration_order: Annotated[Order, needs.CALIBRATED_ON_TEXT, needs.LANGUAGE_MODEL, needs.HARMLESS_UNCALIBRATED] = (
        "random"
    )
    """random draws the windows by --seed; first takes them from the start."""
    window: Annotated[
        Window, needs.TEXT_TO_READ, needs.CALIBRATED_PROBE, needs.LANGUAGE_MODEL, needs.HARMLESS_UNCALIBRATED
    ] = None
    """Tokens a window; by default 2048, or the model's limit if less."""
    calibration_questions: Annotated[Sources, needs.CALIBRATED_ON_ANSWERS, needs.ONLY_LANGUAGE] = Field([])
    """Questions that the original model answers, to calibrate method auto or --calibration answers."""


class RecipeSettings(UnstructuredSettings, TextSettings):
    """The steps of `prune` or `probe`: listed, or as flat keys, which `recipes_of` turns into steps."""

    distil_epochs: Annotated[int, needs.PRUNING_TO_DISTIL] = Field(0, ge=0, le=1000)
    """Passes of gradient descent towards the original model after pruning, at most. It needs no labels."""
    distil_samples: Annotated[Count | None, needs.DISTIL_STEP] = None
    """Examples to distil on; by default 8 times the calibration's, or for a language model an eighth more."""
    steps: list[dict[str, Any]] = Field([], max_length=MAX_STEPS)
    """Steps to run in order, in place of a method."""

    def _refuse_flat_keys(self) -> None:
        flat = {"method", "structure", "unit", "distil_epochs", "distil_samples"}
        flat |= {*UnstructuredSettings.model_fields, *ChannelsSettings.model_fields}
        if given := list(self.model_dump(include=flat, exclude_defaults=True)):
            raise SpecError(dict.fromkeys(given, "with [[steps]], each step has its own settings. Move it into one."))


class CheckpointSettings(SpecTable):
    stream: Annotated[str, one_of("choice", "auto", "always", "never"), needs.LANGUAGE_MODEL] = "auto"
    """Leave a language model's weights on disk, and read a block at a time: always, never, or auto if it is large."""
    template: Annotated[Name | None, needs.TAKES_TEMPLATE] = None
    """An unquantised GGUF file of the model, whose metadata and layout the export keeps."""
