"""A transformers folder whose linear layers are packed integers, as vLLM reads them."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from prunelab.errors import InputError, RunError
from prunelab.exports import in_torch, safetensors
from prunelab.exports.base import PlannedChanges, RuntimeSetup, require_extra, require_outputs
from prunelab.exports.names import stored_form
from prunelab.files import RECORD, Json, read_json
from prunelab.models.base import Model
from prunelab.models.source import Source
from prunelab.models.stored import INDEXES, file_metadata, read_tensors, stored_tensors, weight_files
from prunelab.quantisation.weights import QuantisedWeight, QuantScheme
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.structure.matrices import find_matrices

FILE = ""
BITS = {"W4A16": 4, "W8A16": 8}
UNPACKED = "transformers unpacks the weights as it loads them, so it gains no speed. vLLM does, and was not timed."


def check(model: Model, planned: PlannedChanges) -> list[str]:
    require_extra("vllm", "compressed_tensors")
    if odd := next(
        (each for each in find_matrices(model.module).matrices if not isinstance(each.owner, nn.Linear)), None
    ):
        raise InputError(
            f"prunelab packs only plain linear layers for vLLM, and {odd.tensor_name} is not in one. "
            "If GGUF supports this family, use one of its types, such as --quantise Q4_0."
        )
    if not planned.is_stock:
        raise InputError(
            "vLLM builds a model from its config, which cannot express what these steps leave. "
            "Use --widths uniform and whole blocks, or --pad."
        )
    return safetensors.check(model, planned)


def write(model: Model, draft: Path, dtype: torch.dtype, record: Json) -> None:
    safetensors.write(model, draft, dtype, record)
    if read_json(draft / RECORD)["needs_load_pruned"]:
        raise RunError("The config cannot express this model's shapes, so vLLM could not load it. Add --pad.")
    written, state = Source(draft.name, draft, ""), model.module.state_dict()
    by_address = {state[name].data_ptr(): each for name, each in model.quantised.items()}
    forms = stored_form(model, set(model.quantised), stored_tensors(written))
    rounded = {name: by_address[each.data_ptr()] for name, each in forms if each.data_ptr() in by_address}
    if len(rounded) < len(by_address):
        raise RunError("This checkpoint stores its layers fused or split, so they cannot be packed one by one.")
    places: dict[str, str] = {}
    for shard in (shards := weight_files(written)):
        tensors, metadata = dict[str, Tensor](), file_metadata(shard)
        for name, tensor in load_file(shard).items():
            tensors |= _packed(name, rounded[name]) if name in rounded else {name: tensor.clone()}
        shard.unlink()
        save_file(tensors, shard, metadata=metadata)
        places |= dict.fromkeys(tensors, shard.name)
    if (index := draft / INDEXES[0]).exists():
        safetensors.write_index(index, places, [each for shard in shards for each in read_tensors(shard).values()])
    _add_to_config(model, draft, next(iter(rounded.values())).grid)


def _packed(name: str, rounded: QuantisedWeight) -> dict[str, Tensor]:
    from compressed_tensors.compressors import pack_to_int32

    return {
        f"{name}_packed": pack_to_int32(rounded.levels, BITS[rounded.grid.name]).contiguous(),
        f"{name}_scale": rounded.scales[..., 0].contiguous(),
        f"{name}_shape": torch.tensor(rounded.levels.shape),
    }


def _add_to_config(model: Model, draft: Path, grid: QuantScheme) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    layers = [name for name, module in model.module.named_modules() if isinstance(module, nn.Linear)]
    strategy = "group" if grid.group else "channel"
    weights = QuantizationArgs(num_bits=BITS[grid.name], symmetric=True, strategy=strategy, group_size=grid.group)
    config = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=weights, format="pack-quantized")},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=[name for name in layers if f"{name}.weight" not in model.quantised],
    )
    ModelCompressor(quantization_config=config).update_config(str(draft))


def _reopened(model: Model, draft: Path) -> Model:
    with redirect_stderr(io.StringIO()):  # the library's progress bars
        (again := safetensors.reopened(model, draft)).logits(model.example)  # which unpacks it
    return again


def verify(model: Model, draft: Path, setting: RuntimeSetup) -> RuntimeCheck:
    require_outputs("compressed-tensors", model, _reopened(model, draft).logits, model.examples)
    return RuntimeCheck(runtime="transformers", notes=[UNPACKED])


def speeds(dense: Callable[[], Model], model: Model, draft: Path, setting: RuntimeSetup) -> list[Speed]:
    return in_torch.speeds(dense(), _reopened(model, draft), setting)
