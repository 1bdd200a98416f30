"""The settings files of a sentence-transformers folder. Whatever prunelab would not follow is refused by name."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from prunelab.errors import InputError
from prunelab.files import Json, read_json

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# Early releases of the library named this file after the family. It reads the first that it finds.
TRANSFORMER_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# Any other setting of the Transformer module must be empty or have this value.
PLAIN_TEXT_ENCODER: Json = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# The library's `encode` gives the same vectors with any value of these.
WITHOUT_EFFECT = ("unpad_inputs", "query_length", "document_length", "query_expansion")


@dataclass(frozen=True)
class EmbedderSettings:
    modules: tuple[tuple[str, str], ...] = ()  # the class and the folder of the pooling and of each module after it
    prompt: str = ""  # goes before every text
    lower_case: bool = False
    max_tokens: int | None = None
    dimensions: int | None = None  # to which an embedding is truncated
    similarity: str = "cosine"


def module_folders(folder: Path) -> list[str]:
    """Return the subfolders that modules.json names, if there is such a file."""
    return [path for _, path in _listed_modules(folder) if path]


def read_embedder_settings(folder: Path) -> EmbedderSettings | None:
    """Return the folder's settings, or None if it has no modules.json. No weights are needed."""
    if not (folder / MODULES).exists():
        return None
    modules = _supported_modules(folder)
    model = _read(folder / MODEL_SETTINGS)
    if (model_type := model.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise InputError(
            f"The model is a {model_type}, as its {MODEL_SETTINGS} says. Of that library's models, prunelab takes "
            "only a SentenceTransformer, which gives one dense vector for a text."
        )
    transformer = _transformer_settings(folder)
    prompts = model.get("prompts") or {}
    prompt_name = model.get("default_prompt_name")
    if prompt_name is not None and prompt_name not in prompts:
        raise InputError(f"The embedder's {MODEL_SETTINGS} names a default prompt {prompt_name!r} that it lacks.")
    if (similarity := model.get("similarity_fn_name") or "cosine") not in SIMILARITIES:
        raise _unsupported("similarity_fn_name", similarity, MODEL_SETTINGS)
    return EmbedderSettings(
        modules=modules,
        prompt=prompts.get(prompt_name) or "",
        lower_case=bool(transformer.get("do_lower_case")),
        max_tokens=transformer.get("max_seq_length"),
        dimensions=model.get("truncate_dim"),
        similarity=similarity,
    )


def _listed_modules(folder: Path) -> list[tuple[str, str]]:
    """Return the class and the subfolder of each module in modules.json."""
    modules = []
    for entry in _read(folder / MODULES, list):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("type", "path")):
            raise InputError(f"The embedder's {MODULES} is damaged: each module needs a type and a path.")
        path = PurePosixPath(entry["path"])
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"The embedder's {MODULES} names {path}, which is outside its folder. Move that inside.")
        modules.append((entry["type"], "" if entry["path"] == "." else entry["path"]))
    return modules


def _supported_modules(folder: Path) -> tuple[tuple[str, str], ...]:
    listed = _listed_modules(folder)
    # A class from another package keeps its full name, so that it matches none of the library's own.
    names = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name, _ in listed]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(AFTER_POOLING):
        raise InputError(
            f"The embedder's {MODULES} lists {', '.join(names) or 'nothing'}. prunelab takes a Transformer, then a "
            f"Pooling, then any of {', '.join(AFTER_POOLING)}. So it takes no model that gives a vector for each "
            "token, as ColBERT does, or a sparse vector, as SPLADE does."
        )
    if listed[0][1]:
        raise InputError(
            f"The embedder keeps its transformer in {listed[0][1]}/. Load and save it with a current "
            "sentence-transformers, which moves that to the top of the folder."
        )
    modules = tuple(zip(names[1:], (path for _, path in listed[1:]), strict=True))
    for name, path in modules:
        _check_module(name, folder / path / "config.json", f"{path}/config.json")
    return modules


def _check_module(name: str, file: Path, shown: str) -> None:
    if name != "Normalize" and not file.exists():
        raise InputError(f"The embedder's {MODULES} lists a {name} module, but {shown} is missing.")
    settings = _read(file)
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise _unsupported(key, settings[key], shown)
    # The library would import any other name, or silently use tanh in its place.
    if not (activation := str(settings.get("activation_function", "torch.nn.Tanh"))).startswith("torch.nn."):
        raise _unsupported("activation_function", activation, shown)


def _transformer_settings(folder: Path) -> Json:
    for name in TRANSFORMER_SETTINGS:
        if settings := _read(folder / name):
            for key, value in settings.items():
                if key in ("max_seq_length", "do_lower_case", *WITHOUT_EFFECT) or not value:
                    continue
                is_only_trust = isinstance(value, dict) and set(value) == {"trust_remote_code"}  # the library drops it
                if value != PLAIN_TEXT_ENCODER.get(key) and not is_only_trust:
                    raise _unsupported(key, value, name)
            return settings
    return {}


def _unsupported(key: str, value: Any, file: str) -> InputError:
    return InputError(
        f"The embedder's {file} sets {key} to {value}, which prunelab cannot follow, so its embeddings would not be "
        "those of sentence-transformers. Remove that setting only if the model works without it."
    )


def _read(path: Path, expected: type = dict) -> Any:
    """Return a settings file's JSON, or an empty value if the file is absent."""
    if not path.exists():
        return expected()
    try:
        value = read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"The embedder's {path.name} cannot be read: {error}.") from error
    if not isinstance(value, expected):
        raise InputError(f"The embedder's {path.name} is damaged: it must hold a JSON {expected.__name__}.")
    return value
