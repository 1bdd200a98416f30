"""A transformers folder whose linear layers and experts are packed, as vLLM reads them."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunelab.errors import InputError, RunError
from prunelab.exports import in_torch
from prunelab.exports.base import ExportRules, PlannedChanges, RuntimeSetup, TensorLimits, require_outputs
from prunelab.exports.compressed_tensors.config import (
    fused_tensors,
    parallel_width_multiple,
    serving_advice,
    tensor_parallel_sizes,
    write_config,
)
from prunelab.exports.compressed_tensors.tensors import pack_shards, require_same_tensors
from prunelab.exports.safetensors import SafetensorsExport, reopened
from prunelab.files import RECORD, Json, read_json, write_json
from prunelab.models.base import Model
from prunelab.models.packed import needs_unpacking
from prunelab.models.source import Source
from prunelab.progress import SILENT, Progress
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.structure.matrices import Matrix, find_matrices

UNPACKED = "transformers unpacks the weights as it loads them, so it gains no speed. vLLM does, and was not timed."
NOT_IN_VLLM = "The export was unpacked with compressed-tensors and run in torch. It was not run or timed in vLLM."
TENSOR_BY_TENSOR = (
    "The model is streamed from disk, and transformers would load the export whole. So each tensor was unpacked "
    "and compared instead, and it was neither run nor timed."
)
STOCK_ONLY = (
    "vLLM builds a model from its config, which cannot express what these steps leave. "
    "Use --widths uniform and whole blocks, or --pad."
)


class CompressedTensorsExport(SafetensorsExport):
    def rules(self, config: Any) -> ExportRules:
        rules = super().rules(config)
        multiple = parallel_width_multiple(config.get_text_config(), rules.width_multiple) if config else 1
        return replace(rules, stock_only=STOCK_ONLY, narrow_heads=False, width_multiple=multiple)

    def check(self, model: Model, planned: PlannedChanges, progress: Progress = SILENT) -> list[str]:
        for matrix in find_matrices(model.module).matrices:
            if not _can_be_packed(matrix):
                raise InputError(
                    "prunelab packs only plain linear layers and plain experts for vLLM, and "
                    f"{matrix.tensor_name} is neither. If GGUF supports this family, use one of its types, such as "
                    "--quantise Q4_0."
                )
        return super().check(model, planned)

    def limits(self, model: Model, progress: Progress = SILENT) -> TensorLimits:
        return TensorLimits(fused=fused_tensors(model))

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        super().write(model, path, dtype, record)
        if (record := read_json(path / RECORD))["needs_load_pruned"]:
            raise RunError("The config cannot express this model's shapes, so vLLM could not load it. Add --pad.")
        written, scheme = _folder(model, path), next(iter(model.quantised.values())).scheme
        config = written.load_part("AutoConfig").get_text_config()
        pack_shards(model, written)
        write_config(model, path, scheme)
        sizes = tensor_parallel_sizes(model, config, scheme)
        has_experts = any(not name.endswith(".weight") for name in model.quantised)
        advice = serving_advice(config, sizes, also_transformers=not has_experts)
        write_json(path / RECORD, record | {"tensor_parallel_sizes": sizes, "loading": advice})

    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        written = _folder(model, path)
        if model.is_streamed:
            require_same_tensors(model, written)
            return RuntimeCheck(runtime="compressed-tensors", notes=[TENSOR_BY_TENSOR])
        if not needs_unpacking(written):
            require_outputs(self.format.name, model, _unpacked(model, path).logits, model.examples)
            return RuntimeCheck(runtime="transformers", notes=[UNPACKED])
        super().verify(model, path, setup)  # That compares every tensor, since a few tokens do not reach every expert.
        return RuntimeCheck(runtime="compressed-tensors", notes=[NOT_IN_VLLM])

    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        if model.is_streamed or needs_unpacking(_folder(model, path)):
            return []
        return in_torch.speeds(original(), _unpacked(model, path), setup)


def _can_be_packed(matrix: Matrix) -> bool:
    if matrix.expert is None:
        return isinstance(matrix.owner, nn.Linear)
    has_bias = any("bias" in name for name, _ in matrix.owner.named_parameters(recurse=False))
    return not has_bias and not matrix.is_transposed and getattr(matrix.owner, "is_concatenated", True)


def _folder(model: Model, draft: Path) -> Source:
    return Source(draft.name, draft, "", trust_remote_code=bool(model.source and model.source.trust_remote_code))


def _unpacked(model: Model, draft: Path) -> Model:
    with redirect_stderr(io.StringIO()):  # The library draws progress bars.
        loaded = reopened(model, draft)
        loaded.logits(model.example)  # The first pass unpacks the weights.
    return loaded
