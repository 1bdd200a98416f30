"""What every kind of model goes through as it is loaded: it is checked, unpadded, and merged with its adapter."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.hardware.devices import is_out_of_memory
from prunelab.models.adapters import merge_adapter
from prunelab.models.base import Model
from prunelab.models.shapes import restore_shape
from prunelab.models.source import Source, load_failure
from prunelab.models.stored import as_stock
from prunelab.models.weight_checks import require_finite, require_unquantised_config, require_unquantised_tensors

AnyModel = TypeVar("AnyModel", bound=Model)


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """A library's error becomes one that names the model."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise load_failure(source, error) from error


@contextmanager
def opened(source: Source, *, weights: bool = True) -> Iterator[Source]:
    """Yield a full-precision source as its library can load it. That library's errors then name the model."""
    with loading(source):
        require_unquantised_config(source)
        if weights:
            require_unquantised_tensors(source)
        with as_stock(source, weights=weights) as stock:
            yield stock


def without_weights(model_class: Any, config: Any, dtype: torch.dtype, source: Source) -> nn.Module:
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):  # an Auto class
            return model_class.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
        return model_class._from_config(config, dtype=dtype)


def from_pretrained(model_class: Any, stock: Source, dtype: torch.dtype, **options: Any) -> tuple[Any, Json]:
    """Return the module and transformers' report, whose missing keys leave out the tensors that an adapter brings."""
    module, report = model_class.from_pretrained(
        stock.path,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=bool(stock.supplied),  # an adapter's head may have more classes than its base's
        **options,
        **stock.loading_options,
    )
    unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return module, report | {"missing_keys": sorted(unloaded - stock.supplied)}


def pretrained(model_class: Any, source: Source) -> tuple[Any, bool]:
    """Return the module in float32, and whether it has its pooler. A pooler that is left out holds zeros."""
    module, report = from_pretrained(model_class, source, torch.float32)
    reads_pooler = type(module).__name__.endswith("Classification")
    for name in report["missing_keys"]:
        if "pooler" not in name or reads_pooler:
            raise InputError(f"{source.name} is not a whole {type(module).__name__}: it lacks {name}.")
        module.get_parameter(name).detach().zero_()
    return module, not report["missing_keys"]


def completed(model: AnyModel, source: Source) -> AnyModel:
    """The model that `source` stands for, from the one that its library loaded."""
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
    """Of a model that a caller holds in memory, with what else decides its results."""
    hashed = hashlib.sha256(repr((getattr(module, "config", ""), others)).encode())
    for name, tensor in module.state_dict().items():
        hashed.update(name.encode())
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
