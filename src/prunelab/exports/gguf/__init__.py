"""A language model as one file for llama.cpp and Ollama."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunelab.errors import InputError, RunError
from prunelab.exports.base import PlannedChanges, RuntimeSetup, in_turns, require_extra
from prunelab.exports.gguf import modelfile, runtime
from prunelab.exports.gguf.architecture import Architecture
from prunelab.exports.gguf.tensors import Entry, entries
from prunelab.exports.gguf.tokenizer import add_tokenizer, end_tokens, pre_tokenizer_of
from prunelab.files import MODELFILE, Json, scratch_dir
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.servers.process import find_program
from prunelab.quantisation.weights import QuantScheme
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.structure.layers import parameter_count

FILE = "model.gguf"
ALIGNMENT = 32  # bytes, of the header and of each tensor


def _architecture(model: Model) -> Architecture:
    assert isinstance(model, LanguageModel)
    return Architecture(model)


def _missing_runtime() -> list[str]:
    try:
        find_program("llama-server")
    except InputError as error:
        return [f"The file will not be checked or timed. {error}"]
    return []


def check(model: Model, planned: PlannedChanges) -> list[str]:
    require_extra("gguf", "gguf")
    architecture = _architecture(model)
    notes, tokenizer = architecture.check(planned), architecture.model.tokenizer
    model.require_token_head("GGUF")
    pre_tokenizer_of(tokenizer)
    end_tokens(architecture.model)
    held = {entry.source for entry in entries(architecture)}
    in_blocks = tuple(f"{name}." for name in model.blocks)
    if left := {
        name: each
        for name, each in model.module.named_parameters()
        if name not in held and not name.startswith(in_blocks)
    }:
        parts = dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in left)
        share = sum(each.numel() for each in left.values()) / parameter_count(model.module)
        notes.append(
            f"GGUF holds the text decoder alone, without {' and '.join(parts)} ({share:.0%} of the parameters)."
        )
    if (beyond := len(tokenizer) - len(model.module.get_input_embeddings().weight)) > 0:
        notes.append(
            f"The last {beyond} of the tokenizer's tokens have no embedding, so the GGUF file leaves them out."
        )
    return notes + _missing_runtime()


def _with_header(model: Model, path: Path, grids: Mapping[str, QuantScheme]) -> tuple[Any, list[Entry], list[int]]:
    """A writer that waits for the tensors' data, and the bytes of each."""
    import gguf

    architecture = _architecture(model)
    writer, listed, sizes, weights = gguf.GGUFWriter(path, architecture.name), entries(architecture), [], Counter[str]()
    for entry in listed:
        kind = gguf.GGMLQuantizationType[grids[entry.source].name if entry.source in grids else entry.float_type]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        sizes.append(math.prod(entry.shape) // block * block_bytes)
        weights[kind.name] += math.prod(entry.shape) * entry.name.startswith("blk.") * (kind.name != "F32")
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), sizes[-1], kind)
    commonest = weights.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{commonest}{'_S' * (commonest == 'Q4_K')}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.add_settings(writer)
    add_tokenizer(writer, architecture.model)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer, listed, sizes


def most_bytes(model: Model, grids: Mapping[str, QuantScheme]) -> int:
    """Of its file with these types. Other types add just their own bytes to this."""
    with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
        writer, _, sizes = _with_header(model, path := Path(folder, FILE), grids)
        writer.close()
        return path.stat().st_size + sum(sizes) + ALIGNMENT * (1 + len(sizes))


def write_file(model: Model, path: Path) -> None:
    """One tensor at a time."""
    writer, listed, _ = _with_header(model, path, {name: each.grid for name, each in model.quantised.items()})
    try:
        for entry in listed:
            writer.write_tensor_data(entry.data(model.quantised.get(entry.source)))
    finally:
        writer.close()


def write(model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
    write_file(model, path)
    text = modelfile.modelfile(_architecture(model).model.tokenizer, path.name)
    path.with_name(MODELFILE).write_text(text, encoding="utf-8")


def verify(model: Model, path: Path, setting: RuntimeSetup) -> RuntimeCheck:
    if _missing_runtime():
        return RuntimeCheck(runtime=None, notes=["llama.cpp was not found, so the file was not checked or timed."])
    setting.progress.stage("Checking the file in llama.cpp")
    return runtime.compare_with_model(_architecture(model).model, path, setting)


def speeds(dense: Callable[[], Model], model: Model, path: Path, setting: RuntimeSetup) -> list[Speed]:
    """Beside the dense model in F16."""
    if _missing_runtime():
        return []
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        try:
            find_program("llama-bench")
            write_file(dense(), original := Path(folder, "dense.gguf"))
            files = (lambda: runtime.rates(original, setting.device), lambda: runtime.rates(path, setting.device))
            return in_turns(*files, setting, warm=True)
        except (InputError, RunError, OSError) as error:  # the dense model may be too large for the disk or the card
            setting.progress.note(f"The GGUF file was not timed. {error}")
            return []
