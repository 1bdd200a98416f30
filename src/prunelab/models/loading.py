"""The steps that loading every kind of model shares, and the checks on what was loaded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.hardware.devices import is_out_of_memory
from prunelab.models.adapters import merge_adapter
from prunelab.models.base import Model
from prunelab.models.shapes import restore_shape
from prunelab.models.source import Source
from prunelab.models.stored import as_stock
from prunelab.models.weight_checks import require_finite, require_unquantised_config, require_unquantised_tensors

AnyModel = TypeVar("AnyModel", bound=Model)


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


@contextmanager
def opened(source: Source, *, weights: bool = True, may_be_quantised: bool = False) -> Iterator[Source]:
    """Yield the source in the form that its library can load. That library's errors then name the model."""
    with loading(source):
        if not may_be_quantised:
            require_unquantised_config(source)
        if weights and not may_be_quantised:
            require_unquantised_tensors(source)
        with as_stock(source, weights=weights) as stock:
            yield stock


def without_weights(model_class: Any, config: Any, dtype: torch.dtype, source: Source) -> nn.Module:
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):  # an Auto class
            return model_class.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
        return model_class._from_config(config, dtype=dtype)


def from_pretrained(
    model_class: Any, stock: Source, dtype: torch.dtype = torch.float32, *, weights: bool = True, **options: Any
) -> tuple[Any, list[str], list[str]]:
    """Return a transformers module, the tensors that its checkpoint lacks, and the stored ones that it does not use.

    Tensors that an adapter brings are not counted as lacking. Without `weights`, the module is on the meta device.
    """
    if not weights:
        return without_weights(model_class, stock.load_part("AutoConfig"), dtype, stock), [], []
    module, report = model_class.from_pretrained(
        stock.path,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=bool(stock.supplied),  # an adapter's head may have more classes than its base's
        use_safetensors=None if stock.allow_pickle else True,
        trust_remote_code=stock.trust_remote_code,
        **options,
    )
    unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return module, sorted(unloaded - stock.supplied), sorted(report["unexpected_keys"])


def load_encoder(model_class: Any, stock: Source, *, weights: bool) -> tuple[Any, bool]:
    """Return the module in float32, and whether its pooler was stored. A pooler that was not holds zeros."""
    module, missing, _ = from_pretrained(model_class, stock, weights=weights)
    reads_pooler = type(module).__name__.endswith("Classification")
    for name in missing:
        if "pooler" not in name or reads_pooler:
            raise InputError(f"{stock.name} is not a whole {type(module).__name__}: it lacks {name}.")
        module.get_parameter(name).detach().zero_()
    return module, not missing


def completed(model: AnyModel, source: Source) -> AnyModel:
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
