"""What the files of a peft adapter say about the model that it was trained in, which may differ from its base."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from prunelab.errors import InputError
from prunelab.files import Json, json_object_in, read_json

ADAPTER_CONFIG = "adapter_config.json"
PREFIX = "base_model.model."  # of every tensor's name in an adapter
# For each of peft's task types that puts another head on the base, the table of transformers that has its classes.
HEAD_TABLES = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}
CLASSIFIER_WEIGHT = re.compile(r"(classifier|score|classification_head)(\.out_proj|\.\d+)?\.weight")
CLASSIFIER_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")


def adapter_settings(folder: Path) -> Json:
    if settings := json_object_in(folder / ADAPTER_CONFIG):
        return settings
    raise InputError(f"The {ADAPTER_CONFIG} in {folder} is damaged. Save the adapter again.")


def adapter_shapes(folder: Path, *, allow_pickle: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor by its name in the model. The result is empty if the weights are absent."""
    shapes = {}
    if (path := folder / "adapter_model.safetensors").exists():
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                shapes = {name: file.get_slice(name).get_shape() for name in names}
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Download or save it again.") from error
    elif allow_pickle and (path := folder / "adapter_model.bin").exists():
        import torch

        shapes = {name: meta.shape for name, meta in torch.load(path, map_location="meta", weights_only=True).items()}
    return {name.removeprefix(PREFIX): tuple(shape) for name, shape in shapes.items()}


def head_settings(folder: Path, base_config: Json, *, allow_pickle: bool) -> Json:
    """Return the keys of config.json in which the adapted model differs from its base: its class and its labels."""
    if "model_type" not in base_config:  # a timm model
        return {}
    changes: Json = {}
    if trained_class := _trained_class(adapter_settings(folder), base_config):
        changes["architectures"] = [trained_class]
    shapes = adapter_shapes(folder, allow_pickle=allow_pickle)
    count = next((shape[0] for name, shape in shapes.items() if CLASSIFIER_WEIGHT.fullmatch(name)), None)
    if count is None:
        return changes
    saved = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if len(saved.get("id2label") or ()) == count:
        return changes | {key: saved[key] for key in CLASSIFIER_SETTINGS if key in saved}
    if len(base_config.get("id2label") or ()) != count:
        changes["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        changes["label2id"] = {f"LABEL_{number}": number for number in range(count)}
    return changes


def _trained_class(settings: Json, base_config: Json) -> str | None:
    import transformers
    from transformers.models.auto import modeling_auto

    task = settings.get("task_type")
    declared = next(iter(base_config.get("architectures") or []), "")
    if task == "FEATURE_EXTRACTION" and declared.endswith("EncoderModel"):  # T5's bare class has a decoder too
        return None
    if task in HEAD_TABLES:
        name = getattr(modeling_auto, HEAD_TABLES[task]).get(base_config["model_type"])
    else:  # peft records the class itself for an adapter that has no task type
        name = (settings.get("auto_mapping") or {}).get("base_model_class")
    return name if isinstance(name, str) and hasattr(transformers, name) else None
