"""A transformers folder whose linear layers are packed integers, as vLLM reads them."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.errors import InputError, RunError
from prunelab.exports import in_torch
from prunelab.exports.base import ExportRules, PlannedChanges, RuntimeSetup, mismatch, require_outputs
from prunelab.exports.safetensors import SafetensorsExport, reopened
from prunelab.exports.safetensors.patching import loads_as, quantised_by_address, stored_form, write_index
from prunelab.files import RECORD, Json, read_json
from prunelab.formats import QuantScheme
from prunelab.hardware.disk_tensors import loaded
from prunelab.hardware.tensor_files import ScratchFile, write_safetensors
from prunelab.models.base import Model
from prunelab.models.source import Source
from prunelab.models.stored import INDEXES, file_metadata, read_tensors, stored_tensors, weight_files
from prunelab.progress import SILENT, Progress
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.structure.matrices import find_matrices

UNPACKED = "transformers unpacks the weights as it loads them, so it gains no speed. vLLM does, and was not timed."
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
        return replace(super().rules(config), stock_only=STOCK_ONLY, narrow_heads=False)

    def check(self, model: Model, planned: PlannedChanges, progress: Progress = SILENT) -> list[str]:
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
        if model.is_streamed:
            _require_same_tensors(model, path)
            return RuntimeCheck(runtime="compressed-tensors", notes=[TENSOR_BY_TENSOR])
        require_outputs(self.format.name, model, _unpacked(model, path).logits, model.examples)
        return RuntimeCheck(runtime="transformers", notes=[UNPACKED])

    def speeds(self, original: Callable[[], Model], model: Model, path: Path, setup: RuntimeSetup) -> list[Speed]:
        return [] if model.is_streamed else in_torch.speeds(original(), _unpacked(model, path), setup)


def _stored_names(model: Model, written: Source) -> dict[str, QuantisedWeight]:
    """Return the quantised weights under the names that the checkpoint has for them."""
    by_address = quantised_by_address(model)
    forms = stored_form(model, set(model.quantised), stored_tensors(written))
    quantised = {name: by_address[tensor.data_ptr()] for name, tensor in forms if tensor.data_ptr() in by_address}
    if len(quantised) < len(by_address):
        raise RunError("This checkpoint stores its layers fused or split, so they cannot be packed one by one.")
    return quantised


def _pack_shards(model: Model, written: Source) -> None:
    quantised, scratch = _stored_names(model, written), ScratchFile()
    for shard in (shards := weight_files(written)):
        tensors, metadata = dict[str, Tensor](), file_metadata(shard)
        for name, tensor in read_tensors(shard).items():
            if name in quantised:
                tensors |= {key: scratch.keep(part) for key, part in _packed(name, quantised[name]).items()}
            else:
                tensors[name] = tensor
        shard.unlink()
        write_safetensors(tensors, shard, metadata)
    if (index := written.path / INDEXES[0]).exists():
        write_index(index, shards)


def _packed(name: str, weight: QuantisedWeight) -> dict[str, Tensor]:
    from compressed_tensors.compressors import pack_to_int32

    return {
        f"{name}_packed": pack_to_int32(loaded(weight.levels), int(weight.scheme.bits)).contiguous(),
        f"{name}_scale": weight.scales[..., 0].contiguous(),
        f"{name}_shape": torch.tensor(weight.levels.shape),
    }


def _require_same_tensors(model: Model, draft: Path) -> None:
    """Unpack each tensor with the format's own library, and require the model's values."""
    from compressed_tensors.compressors import unpack_from_int32

    stored = stored_tensors(Source(draft.name, draft, ""))
    bits = read_json(draft / "config.json")["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"]
    names = {name.removesuffix("_packed") for name in stored}
    for name, ours in stored_form(model, set(model.module.state_dict()), names):
        if name in stored:
            theirs = stored[name]
        else:
            packed, scales, shape = (loaded(stored[f"{name}_{part}"]) for part in ("packed", "scale", "shape"))
            levels = unpack_from_int32(packed, bits, torch.Size(shape.tolist()))
            theirs = (levels.unflatten(1, (scales.shape[1], -1)) * scales.float()[..., None]).flatten(1)
        if not loads_as(ours, theirs):
            raise mismatch("compressed-tensors")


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
