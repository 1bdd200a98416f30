"""What a checkpoint is, by the class that it declares."""

from dataclasses import dataclass, replace
from typing import Any

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.source import Source
from prunelab.specs.tasks import TASK_RULES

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
    words: str  # such as "an image classifier"
    class_name: str | None = None  # in transformers; None leaves the choice to its Auto class
    has_classifier: bool = False  # whether its family has an image classifier, which `finetune` could fit
    has_other_head: bool = False  # a decoder that does not predict tokens


def _table(name: str) -> dict[str, Any]:
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES")


def _listed(table: str, declared: str) -> bool:
    return any(declared in ((names,) if isinstance(names, str) else names) for names in _table(table).values())


def kind_of(source: Source) -> Kind:
    if source.is_timm:  # before transformers is imported, which takes seconds
        classes = source.config.get("model_args", {}).get("num_classes", source.config.get("num_classes"))
        return _known("backbone" if classes == 0 else "image", has_classifier=True)
    import transformers

    config = source.config
    family = config.get("model_type", "")
    declared = next(iter(config.get("architectures") or []), "")
    has_classifier = family in _table("IMAGE_CLASSIFICATION")
    model_class: Any = getattr(transformers, declared, None)
    configs = transformers.CONFIG_MAPPING
    is_of_family = family in configs and getattr(model_class, "config_class", None) is configs[family]
    if not is_of_family or (source.trust_remote_code and config.get("auto_map")):
        return _undeclared(config, family, has_classifier)
    is_bare = declared == transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES.get(family)
    if _listed("IMAGE_CLASSIFICATION", declared):
        return _known("image", declared, has_classifier=True)
    if has_classifier and is_bare and "text_config" not in config:
        return _known("backbone", declared, has_classifier=True)
    if _listed("CAUSAL_LM", declared):
        return _known("language", declared)
    has_encoder = config.get("is_encoder_decoder", getattr(model_class.config_class, "is_encoder_decoder", False))
    has_decoder = family in _table("MULTIMODAL_LM") or "text_config" in config
    if not has_encoder and has_decoder and model_class.can_generate():
        return _known("language", declared)
    if not has_encoder and _is_decoder(family, config):
        # Without a head of its own, a decoder that ties its embeddings is a whole language model all the same.
        is_tied = config.get("tie_word_embeddings", getattr(model_class.config_class, "tie_word_embeddings", False))
        if is_bare and is_tied:
            return _known("language")
        return replace(_known("language", declared), has_other_head=True)
    if task := _other_task(model_class, family, has_encoder):
        return _known(task, declared, has_classifier)
    return Kind(None, f"{describe(declared, family, has_encoder)} ({declared})", has_classifier=has_classifier)


def _known(task: str, class_name: str | None = None, has_classifier: bool = False) -> Kind:
    return Kind(task, TASK_RULES[task].words, class_name, has_classifier)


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


def _undeclared(config: Json, family: str, has_classifier: bool) -> Kind:
    """Return the kind of a model that brings its own code, or that declares no class of its family in transformers."""
    offered = config.get("auto_map") or {}
    has_encoder = bool(config.get("is_encoder_decoder"))
    if "AutoModelForImageClassification" in offered or (has_classifier and "text_config" not in config):
        return _known("image", has_classifier=True)
    if "AutoModelForCausalLM" in offered or (_is_decoder(family, config) and not has_encoder):
        return _known("language")
    if family in _table("MULTIMODAL_LM") and not has_encoder:
        return _known("language", _table("MULTIMODAL_LM")[family])
    return Kind(None, describe("", family, has_encoder), has_classifier=has_classifier)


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
    if any_head and kind.has_classifier and kind.task != "language":
        return "image"
    if has_data and kind.task == "language":
        if _listed("SEQUENCE_CLASSIFICATION", kind.class_name or ""):
            return "classifier"
        if source.embedder_folder:
            return "embedder"
    if kind.task is None:
        hint = " `prunelab finetune` can make a classifier of it." if kind.has_classifier else ""
        raise InputError(
            f"{source.name} is {kind.words}. prunelab takes language models, encoder-decoders of text or speech, "
            f"classifiers and embedders of images or texts, and models like CLIP.{hint}"
        )
    return kind.task


def declared_class(source: Source, auto_class: str) -> Any:
    """Return the class of transformers that the checkpoint declares, or else the Auto class of this name."""
    import transformers

    return getattr(transformers, kind_of(source).class_name or auto_class)
