"""A language model as one file for llama.cpp and Ollama."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunelab.errors import InputError, RunError
from prunelab.exports.base import Export, ExportRules, PlannedChanges, RuntimeSetup
from prunelab.exports.gguf import modelfile, runtime
from prunelab.exports.gguf.architecture import Architecture, family_rules
from prunelab.exports.gguf.tensors import GGUFTensor, file_tensors
from prunelab.exports.gguf.tokenizer import add_tokenizer, embedding_rows, end_tokens, pre_tokenizer_of
from prunelab.files import MODELFILE, Json, free_disk, scratch_dir
from prunelab.formats import QuantScheme
from prunelab.hardware.devices import free_bytes
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel, load_language_model
from prunelab.models.placement import MAX_WEIGHT_SHARE
from prunelab.probe.servers.process import find_program
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.structure.layers import parameter_count

ALIGNMENT = 32  # bytes, of the header and of each tensor
FILE_TYPES = {"Q4_K": "Q4_K_S"}  # llama.cpp's name for a file of mostly this type, where that differs


class GGUFExport(Export):
    def rules(self, config: Any) -> ExportRules:
        return family_rules(replace(super().rules(config), narrow_heads=False), config.get_text_config())

    def require_timing(self) -> None:
        find_program("llama-bench")

    def check(self, model: Model, planned: PlannedChanges) -> list[str]:
        assert isinstance(model, LanguageModel)
        notes = super().check(model, planned) + Architecture(model).check()
        model.require_token_head("GGUF")
        pre_tokenizer_of(model.tokenizer)
        end_tokens(model)
        notes += _notes_on_left_out(model)
        if problem := _missing_runtime():
            notes.append(f"The file will not be checked or timed. {problem}")
        return notes

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        assert isinstance(model, LanguageModel)
        write_file(model, path)
        path.with_name(MODELFILE).write_text(modelfile.modelfile(model.tokenizer, path.name), encoding="utf-8")

    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        assert isinstance(model, LanguageModel)
        if _missing_runtime():
            return RuntimeCheck(runtime=None, notes=["llama.cpp was not found, so the file was not checked or timed."])
        setup.progress.stage("Checking the file in llama.cpp")
        return runtime.compare_with_model(model, path, setup)

    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        """Time the file beside the original model in F16."""
        if _missing_runtime():
            return []
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            try:
                self.require_timing()
                # The original is read from its checkpoint, and not loaded beside the model.
                dense = load_language_model(model.source, model.dtype, streams=True) if model.source else original()
                _require_room(2 * parameter_count(dense.module), setup.device, path)
                write_file(dense, original_file := Path(folder, "original.gguf"))
                before, after = (partial(runtime.rates, file, setup.device) for file in (original_file, path))
                return setup.compare(before, after, is_warm=True)
            except (InputError, RunError, OSError) as error:  # The original may be too large for the disk or the card.
                setup.progress.note(f"The GGUF file was not timed. {error}")
                return []

    def max_bytes(self, model: Model, schemes: Mapping[str, QuantScheme]) -> int:
        with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
            writer, sizes = _write_header(model, path := Path(folder, self.format.file_name), schemes)
            writer.close()
            return path.stat().st_size + sum(sizes.values()) + ALIGNMENT * (1 + len(sizes))


def _require_room(size: int, device: torch.device, path: Path) -> None:
    """Refuse to time an original of so many bytes if it would be read from the disk for every token, or fill that."""
    rooms = {f"the memory of {device}": MAX_WEIGHT_SHARE * free_bytes(device), "the disk": free_disk(path)}
    for name, room in rooms.items():
        if size > room:
            raise RunError(f"The original takes {size / 1e9:.1f} GB in F16, and {name} has room for {room / 1e9:.1f}.")


def _missing_runtime() -> InputError | None:
    try:
        find_program("llama-server")
    except InputError as error:
        return error
    return None


def _notes_on_left_out(model: LanguageModel) -> list[str]:
    notes = []
    held = {tensor.source for tensor in file_tensors(Architecture(model))}
    in_blocks = tuple(f"{name}." for name in model.blocks)
    sizes = {name: parameter.numel() for name, parameter in model.module.named_parameters()}
    if left := [name for name in sizes if name not in held and not name.startswith(in_blocks)]:
        parts = " and ".join(dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in left))
        share = sum(sizes[name] for name in left) / parameter_count(model.module)
        notes.append(f"GGUF holds the text decoder alone, without {parts} ({share:.0%} of the parameters).")
    if (extra := len(model.tokenizer) - embedding_rows(model)) > 0:
        notes.append(f"The last {extra} of the tokenizer's tokens have no embedding, so the GGUF file leaves them out.")
    return notes


def _write_header(model: Model, path: Path, schemes: Mapping[str, QuantScheme]) -> tuple[Any, dict[GGUFTensor, int]]:
    """Return a writer that waits for the tensors' data, and those tensors in order, with their bytes."""
    import gguf

    assert isinstance(model, LanguageModel)
    architecture = Architecture(model)
    writer = gguf.GGUFWriter(path, architecture.name)
    sizes, block_weights = {}, Counter[str]()
    for tensor in file_tensors(architecture):
        kind = gguf.GGMLQuantizationType[schemes[tensor.source].name if tensor.source in schemes else tensor.float_type]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        sizes[tensor] = math.prod(tensor.shape) // block * block_bytes
        if tensor.name.startswith("blk.") and kind.name != "F32":
            block_weights[kind.name] += math.prod(tensor.shape)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), sizes[tensor], kind)
    ((commonest, _),) = block_weights.most_common(1)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{FILE_TYPES.get(commonest, commonest)}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.add_settings(writer)
    add_tokenizer(writer, model)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer, sizes


def write_file(model: Model, path: Path) -> None:
    """Write the file one tensor at a time."""
    writer, tensors = _write_header(model, path, {name: weight.scheme for name, weight in model.quantised.items()})
    with closing(writer):
        for tensor in tensors:
            writer.write_tensor_data(tensor.data(model.quantised.get(tensor.source)))
