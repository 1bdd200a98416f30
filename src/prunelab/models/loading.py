"""The steps that loading every kind of model shares, and the checks on what was loaded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.hardware.devices import dtype_name, is_out_of_memory
from prunelab.hardware.disk_tensors import PART_BYTES, is_on_disk
from prunelab.models.adapters import merge_adapter
from prunelab.models.base import Model
from prunelab.models.shapes import restore_shape
from prunelab.models.source import Source
from prunelab.models.stored import plain_checkpoint, stored_tensors

# Masks and position tables are stored as integers too, but not under these names.
WEIGHT_NAMES = ("weight", "_blocks")
PACKED_TYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
AnyModel = TypeVar("AnyModel", bound=Model)
SAMPLE = "this is a test of it"
BYTE_LEVEL_SPACE = "Ġ"


def _quantised_error(source: Source, evidence: str) -> InputError:
    if source.adapter:
        return InputError(
            f"The base model of the adapter {source.name} is quantised ({evidence}), so the adapter cannot be merged "
            "into it. Set base_model_name_or_path in adapter_config.json to the base's full-precision original."
        )
    return InputError(f"{source.name} is quantised ({evidence}). Give its full-precision original.")


def require_unquantised_config(source: Source) -> None:
    """Refuse a model whose settings say that it is quantised. No weights are needed."""
    config = source.config
    if config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        raise _quantised_error(source, "its config.json has a quantization_config")
    if (source.path / "hf_quant_config.json").exists():
        raise _quantised_error(source, "it has an hf_quant_config.json")


def _require_unquantised_tensors(source: Source) -> None:
    """Refuse quantised tensors that no config describes. Libraries cast them to floats and drop their scales."""
    for name, tensor in stored_tensors(source).items():
        is_small_float = tensor.is_floating_point() and tensor.element_size() == 1
        is_packed = tensor.dtype in PACKED_TYPES and tensor.dim() > 1 and any(part in name for part in WEIGHT_NAMES)
        if is_small_float or is_packed:
            raise _quantised_error(source, f"{name} is stored as {dtype_name(tensor.dtype)}")


def require_finite(module: nn.Module, model_name: str, source: Source | None = None) -> None:
    """Refuse NaN and infinite weights. Given the `source`, tell damaged files from an overflow in loading."""
    statistics = [(name, buffer) for name, buffer in module.named_buffers() if "running_" in name]  # masks hold -inf
    for name, tensor in (*module.named_parameters(), *statistics):
        if _is_finite(tensor):
            continue
        if source and tensor.dtype == torch.float16 and all(map(_is_finite, stored_tensors(source).values())):
            raise InputError(f"{name} of {model_name} is too large for float16. Use --dtype bfloat16 or float32.")
        damaged = ~torch.atleast_1d(tensor).isfinite()
        raise InputError(
            f"The weights of {model_name} are damaged: {name} has {int(damaged.sum()):,} values that are NaN or "
            f"infinite, the first in row {int(damaged.nonzero()[0, 0])}. Download the model again or take an earlier "
            "checkpoint. If the model never uses that row, set it to zero."
        )


def _is_finite(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return True
    # The extremes show any NaN or infinity, and need no mask of the tensor's size.
    parts = tensor.detach().split(max(1, PART_BYTES // tensor[0].nbytes)) if is_on_disk(tensor) else [tensor.detach()]
    return all(torch.stack(torch.aminmax(part)).isfinite().all() for part in parts)


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Turn a library's error into one that names the model."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            message = f"{source.name} needs its own code to load. If you trust it, add --trust-remote-code."
            raise InputError(message) from error
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load {source.name}: {first_line}") from error


def _runs_quantised(source: Source) -> bool:
    """Return whether transformers knows the model's quantisation, so a probe can run it. It ignores any other."""
    quantisation = source.config.get("quantization_config")
    if source.adapter or not quantisation:
        return False
    from transformers.quantizers import AutoHfQuantizer

    return AutoHfQuantizer.supports_quant_method(quantisation)


@contextmanager
def opened(source: Source, *, weights: bool = True, may_be_quantised: bool = False) -> Iterator[Source]:
    """Yield the source in the form that its library can load. That library's errors then name the model."""
    with loading(source):
        if not (may_be_quantised and _runs_quantised(source)):
            require_unquantised_config(source)
            if weights:
                _require_unquantised_tensors(source)
        with plain_checkpoint(source, weights=weights) as stock:
            yield stock


def from_pretrained(
    model_class: Any, stock: Source, dtype: torch.dtype = torch.float32, *, weights: bool = True, **options: Any
) -> tuple[Any, list[str], list[str]]:
    """Return a transformers module, the tensors that its checkpoint lacks, and the stored ones that it does not use.

    Tensors that an adapter brings are not counted as lacking. Without `weights`, the module is on the meta device.
    """
    if not weights:
        config = stock.load_part("AutoConfig")
        with torch.device("meta"):
            if hasattr(model_class, "from_config"):  # an Auto class
                return model_class.from_config(config, dtype=dtype, trust_remote_code=stock.trust_remote_code), [], []
            return model_class._from_config(config, dtype=dtype), [], []
    module, report = model_class.from_pretrained(
        None if "state_dict" in options else stock.path,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=bool(stock.supplied),  # an adapter's head may have more classes than its base's
        use_safetensors=None if stock.allow_pickle else True,
        trust_remote_code=stock.trust_remote_code,
        **options,
    )
    unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return module, sorted(unloaded - stock.supplied), sorted(report["unexpected_keys"])


def module_from_tensors(
    model_class: Any, stock: Source, dtype: torch.dtype, tensors: dict[str, Tensor], config: Any = None
) -> tuple[Any, list[str]]:
    """Load a transformers module as if its checkpoint held these tensors. Also return the names that they lack."""
    skeleton, _, _ = from_pretrained(model_class, stock, dtype, weights=False)
    config = config or skeleton.config
    module, missing, _ = from_pretrained(type(skeleton), stock, dtype, config=config, state_dict=tensors)
    module.name_or_path = module.config.name_or_path = str(stock.path)
    if module.can_generate() and (stock.path / "generation_config.json").exists():
        module.generation_config = type(module.generation_config).from_pretrained(stock.path)
    return module, missing


def load_encoder(model_class: Any, stock: Source, *, weights: bool) -> tuple[Any, bool]:
    """Return the module in float32, and whether its pooler was stored. A pooler that was not holds zeros."""
    module, missing, _ = from_pretrained(model_class, stock, weights=weights)
    reads_pooler = type(module).__name__.endswith("Classification")
    for name in missing:
        if "pooler" not in name or reads_pooler:
            raise InputError(f"{stock.name} is not a whole {type(module).__name__}: it lacks {name}.")
        module.get_parameter(name).detach().zero_()
    return module, not missing


def finish_loading(model: AnyModel, source: Source) -> AnyModel:
    """Finish a model that its library has loaded: cut its padding, check its weights and merge its adapter."""
    model.source = source
    model.module.eval().requires_grad_(False)
    if source.record.get("needs_load_pruned"):
        restore_shape(model, source.record)
    require_finite(model.module, source.name, source)
    if source.adapter and model.device.type != "meta":
        with loading(source):
            merge_adapter(model, source)
        require_finite(model.module, f"the adapter {source.name}")
    return model


def fingerprint_of(module: nn.Module, *others: object) -> str:
    """Hash a model that a caller holds in memory, together with the `others` that decide its results."""
    hashed = hashlib.sha256(repr((getattr(module, "config", ""), others)).encode())
    for name, tensor in module.state_dict().items():
        hashed.update(name.encode())
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def load_tokenizer(source: Source) -> Any:
    from transformers import PreTrainedTokenizerFast

    with loading(source), plain_checkpoint(source, weights=False) as stock:
        tokenizer = stock.load_part("AutoTokenizer")
        if not _round_trips(tokenizer) and (stock.path / "tokenizer.json").exists():
            # A family's class takes only the vocabulary from tokenizer.json, and applies its own rules to it. Some
            # checkpoints name a class whose rules do not fit, as DeepSeek's distilled Llamas do.
            as_stored = PreTrainedTokenizerFast.from_pretrained(stock.path)
            if _round_trips(as_stored):
                tokenizer = as_stored
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{source.name} has no tokenizer files. Save the tokenizer into the same folder.")
    if _loses_byte_level_spaces(tokenizer):
        raise InputError(
            f"The tokenizer of {source.name} does not round-trip: it reads {SAMPLE!r} as {_read_back(tokenizer)!r}. "
            f"Its vocabulary is byte-level, which {type(tokenizer).__name__} does not expect. Correct tokenizer_class "
            "in tokenizer_config.json, or add the model's own tokenizer.json."
        )
    return tokenizer


def _read_back(tokenizer: Any) -> str:
    return tokenizer.decode(tokenizer(SAMPLE, add_special_tokens=False)["input_ids"])


def _round_trips(tokenizer: Any) -> bool:
    return _read_back(tokenizer).strip() == SAMPLE


def _loses_byte_level_spaces(tokenizer: Any) -> bool:
    # Other tokenizers may fail to round-trip by design, as one does that knows no English or drops all spaces.
    if _round_trips(tokenizer) or any(BYTE_LEVEL_SPACE in token for token in tokenizer.tokenize(SAMPLE)):
        return False
    return any(token.startswith(BYTE_LEVEL_SPACE) and len(token) > 1 for token in tokenizer.get_vocab())
