"""What a checkpoint is, by the class that it declares."""

from dataclasses import dataclass
from typing import Any

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.source import Source

# A model's description, by a part of its class's name. The first that fits counts.
CLASS_WORDS = {
    "ObjectDetection": "an object detector",
    "Segmentation": "an image segmentation model",
    "DepthEstimation": "a depth estimator",
    "VideoClassification": "a video classifier",
    "ForCTC": "a speech recognition model",
    "AudioClassification": "an audio classifier",
    "SequenceClassification": "a text classifier",
    "TokenClassification": "a token classifier",
    "QuestionAnswering": "a question-answering model",
    "MaskedImageModeling": "an image encoder",
}
# A model's description, by a table of transformers that lists its family.
FAMILY_WORDS = {
    "SPEECH_SEQ_2_SEQ": "a speech recognition model",
    "ZERO_SHOT_IMAGE_CLASSIFICATION": "an image-and-text embedding model",
    "AUDIO_CLASSIFICATION": "an audio model",
    "MASKED_LM": "a text encoder",
    "IMAGE": "an image encoder",
}


@dataclass(frozen=True)
class Kind:
    task: str | None  # a key of the tables of tasks; None if no step handles it
    class_name: str | None = None  # in transformers; None leaves the choice to its Auto class
    has_other_head: bool = False  # a decoder that does not predict tokens
    description: str = ""  # of a model without a task, such as "an object detector"


def _table(name: str) -> dict[str, Any]:
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES")


def _listed(table: str, declared: str) -> bool:
    return any(declared in ((names,) if isinstance(names, str) else names) for names in _table(table).values())


def kind_of(source: Source) -> Kind:
    if source.is_timm:  # before transformers is imported, which takes seconds
        classes = source.config.get("model_args", {}).get("num_classes", source.config.get("num_classes"))
        return Kind("backbone" if classes == 0 else "image")
    import transformers

    config = source.config
    family = config.get("model_type", "")
    declared = next(iter(config.get("architectures") or []), "")
    model_class: Any = getattr(transformers, declared, None)
    configs = transformers.CONFIG_MAPPING
    is_of_family = family in configs and getattr(model_class, "config_class", None) is configs[family]
    if not is_of_family or (source.trust_remote_code and config.get("auto_map")):
        return _undeclared(config, family)
    is_bare = declared == transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES.get(family)
    if _listed("IMAGE_CLASSIFICATION", declared):
        return Kind("image", declared)
    if is_bare and _is_image_family(family, config):
        return Kind("backbone", declared)
    if _listed("CAUSAL_LM", declared):
        return Kind("language", declared)
    has_encoder = config.get("is_encoder_decoder", getattr(model_class.config_class, "is_encoder_decoder", False))
    has_decoder = family in _table("MULTIMODAL_LM") or "text_config" in config
    if not has_encoder and has_decoder and model_class.can_generate():
        return Kind("language", declared)
    if not has_encoder and _is_decoder(family, config):
        # Without a head of its own, a decoder that ties its embeddings is a whole language model all the same.
        is_tied = config.get("tie_word_embeddings", getattr(model_class.config_class, "tie_word_embeddings", False))
        return Kind("language") if is_bare and is_tied else Kind("language", declared, has_other_head=True)
    if task := _other_task(model_class, family, has_encoder):
        return Kind(task, declared)
    return Kind(None, description=f"{describe(declared, family, has_encoder)} ({declared})")


def _is_image_family(family: str, config: Json) -> bool:
    return family in _table("IMAGE_CLASSIFICATION") and "text_config" not in config


def is_encoder_family(family: str) -> bool:
    return family in _table("MASKED_LM")


def _is_decoder(family: str, config: Json) -> bool:
    # Some families, such as BERT, can be either, and are encoders unless the config says otherwise.
    return family in _table("CAUSAL_LM") and (not is_encoder_family(family) or bool(config.get("is_decoder")))


def _other_task(model_class: Any, family: str, has_encoder: bool) -> str | None:
    name, reads = model_class.__name__, model_class.main_input_name
    if _listed("SPEECH_SEQ_2_SEQ", name):
        return "speech"
    if _listed("ZERO_SHOT_IMAGE_CLASSIFICATION", name) and hasattr(model_class, "get_text_features"):
        return "image_text"
    if reads == "pixel_values":
        is_encoder = family in _table("IMAGE") or "vision" in family
        is_bare = name.endswith(("Model", "ModelWithProjection"))
        return "backbone" if is_encoder and is_bare and not has_encoder else None
    if reads != "input_ids":
        return None
    if _listed("SEQUENCE_CLASSIFICATION", name):
        return "classifier"
    if _listed("SEQ_TO_SEQ_CAUSAL_LM", name):
        return "text_to_text"
    is_encoder = not has_encoder and (is_encoder_family(family) or family in _table("TEXT_ENCODING"))
    if name.endswith("EncoderModel") or (is_encoder and name.endswith(("Model", "ForMaskedLM", "ForPreTraining"))):
        return "embedder"
    return None


def _undeclared(config: Json, family: str) -> Kind:
    """Return the kind of a model that brings its own code, or that declares no class of its family in transformers."""
    offered = config.get("auto_map") or {}
    has_encoder = bool(config.get("is_encoder_decoder"))
    if "AutoModelForImageClassification" in offered or _is_image_family(family, config):
        return Kind("image")
    if "AutoModelForCausalLM" in offered or (_is_decoder(family, config) and not has_encoder):
        return Kind("language")
    if family in _table("MULTIMODAL_LM") and not has_encoder:
        return Kind("language", _table("MULTIMODAL_LM")[family])
    return Kind(None, description=describe("", family, has_encoder))


def describe(declared: str, family: str, has_encoder: bool = False) -> str:
    by_class = [words for part, words in CLASS_WORDS.items() if part in declared]
    by_family = [words for table, words in FAMILY_WORDS.items() if family in _table(table)]
    if by_family[:1] == ["an audio model"]:  # its classifiers are named like those of text
        by_class = [words for words in by_class if "text" not in words]
    if has_encoder and by_family[:1] != ["a speech recognition model"]:
        by_family = ["an encoder-decoder model"]
    return next(iter(by_class + by_family), f"a model of family {family!r}")


def task_of(source: Source, *, any_head: bool = False, has_data: bool = False) -> str:
    """Return the name of the task that handles this model, or refuse the model.

    With `any_head`, a model counts as an image model if its family has a classifier to fit. With `has_data`, a decoder
    that classifies or embeds is judged as such.
    """
    kind = kind_of(source)
    has_classifier = source.is_timm or source.config.get("model_type") in _table("IMAGE_CLASSIFICATION")
    if any_head and has_classifier and kind.task != "language":
        return "image"
    if has_data and kind.task == "language":
        if _listed("SEQUENCE_CLASSIFICATION", kind.class_name or ""):
            return "classifier"
        if source.embedder_folder:
            return "embedder"
    if kind.task is None:
        hint = " `prunelab finetune` can make a classifier of it." if has_classifier else ""
        raise InputError(
            f"{source.name} is {kind.description}. prunelab takes language models, encoder-decoders of text or speech, "
            f"classifiers and embedders of images or texts, and models like CLIP.{hint}"
        )
    return kind.task


def declared_class(source: Source, auto_class: str) -> Any:
    """Return the class of transformers that the checkpoint declares, or else the Auto class of this name."""
    import transformers

    return getattr(transformers, kind_of(source).class_name or auto_class)
