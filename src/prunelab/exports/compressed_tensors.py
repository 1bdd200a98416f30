"""A transformers folder whose linear layers are packed integers, as vLLM reads them."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from prunelab.errors import InputError, RunError
from prunelab.exports import in_torch
from prunelab.exports.base import ExportRules, PlannedChanges, RuntimeSetup, require_outputs
from prunelab.exports.safetensors import SafetensorsExport, reopened
from prunelab.exports.safetensors.patching import stored_form, write_index
from prunelab.files import RECORD, Json, read_json
from prunelab.formats import QuantScheme
from prunelab.models.base import Model
from prunelab.models.source import Source
from prunelab.models.stored import INDEXES, file_metadata, stored_tensors, weight_files
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.structure.matrices import find_matrices

UNPACKED = "transformers unpacks the weights as it loads them, so it gains no speed. vLLM does, and was not timed."
STOCK_ONLY = (
    "vLLM builds a model from its config, which cannot express what these steps leave. "
    "Use --widths uniform and whole blocks, or --pad."
)


class CompressedTensorsExport(SafetensorsExport):
    def rules(self, config: Any) -> ExportRules:
        return replace(super().rules(config), stock_only=STOCK_ONLY, narrow_heads=False)

    def check(self, model: Model, planned: PlannedChanges) -> list[str]:
        for matrix in find_matrices(model.module).matrices:
            if not isinstance(matrix.owner, nn.Linear):
                raise InputError(
                    f"prunelab packs only plain linear layers for vLLM, and {matrix.tensor_name} is not in one. "
                    "If GGUF supports this family, use one of its types, such as --quantise Q4_0."
                )
        return super().check(model, planned)

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        super().write(model, path, dtype, record)
        if read_json(path / RECORD)["needs_load_pruned"]:
            raise RunError("The config cannot express this model's shapes, so vLLM could not load it. Add --pad.")
        _pack_shards(model, Source(path.name, path, ""))
        _add_to_config(model, path, next(iter(model.quantised.values())).scheme)

    def verify(self, model: Model, path: Path, setup: RuntimeSetup) -> RuntimeCheck:
        require_outputs(self.format.name, model, _unpacked(model, path).logits, model.examples)
        return RuntimeCheck(runtime="transformers", notes=[UNPACKED])

    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        return in_torch.speeds(original(), _unpacked(model, path), setup)


def _pack_shards(model: Model, written: Source) -> None:
    state = model.module.state_dict()
    by_address = {state[name].data_ptr(): weight for name, weight in model.quantised.items()}
    forms = stored_form(model, set(model.quantised), stored_tensors(written))
    quantised = {name: by_address[tensor.data_ptr()] for name, tensor in forms if tensor.data_ptr() in by_address}
    if len(quantised) < len(by_address):
        raise RunError("This checkpoint stores its layers fused or split, so they cannot be packed one by one.")
    for shard in (shards := weight_files(written)):
        tensors, metadata = dict[str, Tensor](), file_metadata(shard)
        for name, tensor in load_file(shard).items():
            tensors |= _packed(name, quantised[name]) if name in quantised else {name: tensor.clone()}
        shard.unlink()
        save_file(tensors, shard, metadata=metadata)
    if (index := written.path / INDEXES[0]).exists():
        write_index(index, shards)


def _packed(name: str, weight: QuantisedWeight) -> dict[str, Tensor]:
    from compressed_tensors.compressors import pack_to_int32

    return {
        f"{name}_packed": pack_to_int32(weight.levels, int(weight.scheme.bits)).contiguous(),
        f"{name}_scale": weight.scales[..., 0].contiguous(),
        f"{name}_shape": torch.tensor(weight.levels.shape),
    }


def _add_to_config(model: Model, draft: Path, scheme: QuantScheme) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    layers = [name for name, module in model.module.named_modules() if isinstance(module, nn.Linear)]
    strategy = "group" if scheme.group else "channel"
    weights = QuantizationArgs(num_bits=int(scheme.bits), symmetric=True, strategy=strategy, group_size=scheme.group)
    config = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=weights, format="pack-quantized")},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=[name for name in layers if f"{name}.weight" not in model.quantised],
    )
    ModelCompressor(quantization_config=config).update_config(str(draft))


def _unpacked(model: Model, draft: Path) -> Model:
    with redirect_stderr(io.StringIO()):  # The library draws progress bars.
        loaded = reopened(model, draft)
        loaded.logits(model.example)  # The first pass unpacks the weights.
    return loaded
