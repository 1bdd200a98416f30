"""Writing a GGUF file, one tensor at a time: its metadata, and in parts if it is too large for the hub."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.exports.gguf.architecture import Architecture
from prunelab.exports.gguf.layout import model_name, template_of, tensors_of
from prunelab.exports.gguf.presets import SHORT_NAMES
from prunelab.exports.gguf.tensors import FileTensor, bytes_of
from prunelab.exports.gguf.tokenizer import add_tokenizer
from prunelab.exports.side_files import card_metadata
from prunelab.models.kinds.language import LanguageModel

ALIGNMENT = 32  # bytes, of the header and of each tensor
MAX_PART_BYTES = 48_000_000_000  # The hub takes files of up to 50 GB.
# llama.cpp's name for a file of mostly this type, where that differs
FILE_TYPES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def writer_for(model: LanguageModel, path: Path | None, types: Mapping[str, str]) -> tuple[Any, dict[FileTensor, str]]:
    """Return a writer that has the whole header, and the tensors in order with their types. Nothing is written yet."""
    import gguf

    template = template_of(model)
    tensors = {tensor: tensor.type_name(types) for tensor in tensors_of(model)}
    sizes = {tensor: bytes_of(tensor.shape, name) for tensor, name in tensors.items()}
    architecture = template.file.architecture if template else Architecture(model).name
    limit = MAX_PART_BYTES if sum(sizes.values()) > MAX_PART_BYTES else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_size=limit)
    for tensor, name in tensors.items():
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype(np.float32), sizes[tensor], gguf.GGMLQuantizationType[name]
        )
    writer.add_file_type(gguf.LlamaFileType[_file_type(model.file_type, tensors)])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if template:
        for key, value in template.file.metadata.items():
            writer.add_key_value(key, *value)
    else:
        Architecture(model).add_settings(writer)
        add_tokenizer(writer, model, model_name(model))
        _add_description(writer, model)
    return writer, tensors


def _file_type(asked: str | None, tensors: Mapping[FileTensor, str]) -> str:
    """Return the preset's name or else that of the commonest type, which runtimes and the hub show for the file."""
    weights = Counter[str]()
    for tensor, name in tensors.items():
        if tensor.block is not None and name != "F32":
            weights[name] += math.prod(tensor.shape)
    name = SHORT_NAMES.get(asked, asked) if asked else max(weights, key=weights.__getitem__)
    return f"MOSTLY_{FILE_TYPES.get(name, name)}"


def _add_description(writer: Any, model: LanguageModel) -> None:
    """Add what the converter takes from the model's card and its generation_config.json."""
    import gguf

    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
    card = card_metadata(model.source) if model.source else {}
    for key in ("license", "license_name", "license_link"):
        if value := card.get(key):
            writer.add_string(f"general.{key.replace('_', '.')}", value if isinstance(value, str) else ",".join(value))
    recommended = model.module.generation_config.to_diff_dict()
    for key, name in SAMPLING_KEYS.items():
        if recommended.get(key) is not None:
            getattr(writer, f"add_sampling_{name}")(recommended[key])


def _write_header(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def tensor_bytes(tensors: Mapping[FileTensor, str]) -> int:
    return sum(bytes_of(tensor.shape, name) for tensor, name in tensors.items())


def header_bytes(writer: Any) -> int:
    """Write the header alone, and return its size with its padding."""
    with closing(writer):
        _write_header(writer)
        return sum(part.tell() + ALIGNMENT for part in writer.fout)


def write_file(model: LanguageModel, path: Path) -> None:
    writer, tensors = writer_for(model, path, {name: weight.scheme.name for name, weight in model.quantised.items()})
    with closing(writer):
        _write_header(writer)
        for tensor, name in tensors.items():
            writer.write_tensor_data(tensor.data(name, model.quantised))
