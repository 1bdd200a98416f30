"""The tokenizer beside an ONNX file. It alone prepares a text, so it holds the model's limit, prompt and casing."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from prunelab.errors import InputError
from prunelab.files import scratch_dir
from prunelab.models.kinds.encoders import Embedder
from prunelab.models.kinds.multi_input import EXAMPLE_TEXT, MultiInputModel

OWN_FOLDER = "onnx_tokenizer"  # where a safetensors export in the same folder keeps the source's tokenizer
CANNOT_HOLD = (
    "The tokenizer beside an ONNX file cannot hold this embedder's default prompt or lower-casing, so the file "
    "would give other embeddings. Export it as safetensors. Or remove default_prompt_name and do_lower_case from "
    "its settings, and prepare your texts that way yourself."
)


def check(model: MultiInputModel) -> None:
    if _added_normalisers(model):
        with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
            model.save_config(Path(folder))  # It has a say in the class that loads the tokenizer.
            write(model, Path(folder))


def differs_from_source(model: MultiInputModel) -> bool:
    return bool(_added_normalisers(model)) or model.tokenizer.model_max_length != model.position_limit


def write(model: MultiInputModel, folder: Path) -> None:
    added = _added_normalisers(model)
    if added and not model.tokenizer.is_fast:
        raise InputError(CANNOT_HOLD)
    tokenizer = _with_normalisers(model.tokenizer, added) if added else copy.deepcopy(model.tokenizer)
    tokenizer.model_max_length = model.position_limit
    if tokenizer.is_fast:  # Some runtimes read tokenizer.json alone.
        tokenizer.backend_tokenizer.enable_truncation(model.position_limit, direction=tokenizer.truncation_side)
    tokenizer.save_pretrained(folder)
    if added and not _gives_same_tokens(model, folder):
        raise InputError(CANNOT_HOLD)


def _added_normalisers(model: MultiInputModel) -> list[Any]:
    """Return what sentence-transformers does to a text before its tokenizer sees it."""
    added: list[Any] = []
    if isinstance(model, Embedder):
        if prompt := model.embedder_settings.prompt:
            added.append(normalizers.Prepend(prompt))
        if model.embedder_settings.lower_case:
            added.append(normalizers.Lowercase())
    return added


def _with_normalisers(tokenizer: Any, added: list[Any]) -> Any:
    """Return the tokenizer as the generic class, since a family's class builds its own normaliser when it is loaded."""
    from transformers import PreTrainedTokenizerFast

    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.normalizer = normalizers.Sequence([*added, *filter(None, [backend.normalizer])])
    settings = {name: getattr(tokenizer, name) for name in ("padding_side", "truncation_side", "model_input_names")}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings, **tokenizer.special_tokens_map)


def _gives_same_tokens(model: MultiInputModel, folder: Path) -> bool:
    from transformers import AutoTokenizer

    words = [token.content for token in model.tokenizer.added_tokens_decoder.values() if not token.special]
    texts = [EXAMPLE_TEXT, EXAMPLE_TEXT.upper(), *(f"one {word} two" for word in words)]
    saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(texts, truncation=True)["input_ids"]
    return saved == [row["input_ids"].tolist() for row in model.encoded(texts)]
