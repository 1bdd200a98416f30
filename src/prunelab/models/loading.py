"""What every kind of model goes through as it is loaded: its padding is cut off, and its adapter is merged."""

import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.models.devices import is_out_of_memory
from prunelab.models.shapes import restore_shape
from prunelab.models.source import Source, load_failure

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


def without_weights(model_class: Any, config: Any, dtype: torch.dtype, source: Source) -> nn.Module:
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):  # an Auto class
            return model_class.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
        return model_class._from_config(config, dtype=dtype)


def pretrained(model_class: Any, source: Source) -> tuple[Any, bool]:
    """In float32, and whether it has its pooler. Many checkpoints leave that out; it then holds zeros."""
    module, report = model_class.from_pretrained(
        source.path, dtype=torch.float32, output_loading_info=True, **source.loading_options
    )
    for name in sorted(report["missing_keys"]):
        if "pooler" not in name:
            raise InputError(f"{source.name} is not a whole {type(module).__name__}: it lacks {name}.")
        module.get_parameter(name).detach().zero_()
    return module, not report["missing_keys"]


def completed(model: AnyModel, source: Source) -> AnyModel:
    """The model that `source` stands for, from the one that its library loaded."""
    model.source = source
    model.module.eval().requires_grad_(False)
    if source.record.get("needs_load_pruned"):
        restore_shape(model, source.record)
    if source.adapter and model.device.type != "meta":
        with loading(source):
            model.module = _merged(model.module, source.adapter, source.name)
        model.changed |= set(model.module.state_dict())
    return model


def _merged(module: nn.Module, folder: Path, name: str) -> nn.Module:
    if importlib.util.find_spec("peft") is None:
        raise InputError(f"{name} has an adapter, and merging it needs peft. Install it with `pip install peft`.")
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise InputError(f"The adapter in {name} is a learnt prompt, which cannot be merged. Give its base model.")
    adapted = peft.PeftModel(module, config)
    report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    # A layer that the file leaves out is as it was, provided that a fresh LoRA adds nothing.
    starts_idle = getattr(config, "init_lora_weights", None) in (True, "gaussian")
    absent = {key.partition(".lora_B.")[0] for key in report.missing_keys if starts_idle and ".lora_B." in key}
    if unmatched := [
        *report.unexpected_keys,
        *(key for key in report.missing_keys if key.partition(".lora_")[0] not in absent),
    ]:
        raise InputError(f"The adapter in {name} does not fit {type(module).__name__}: {unmatched[0]} has no match.")
    return adapted.merge_and_unload(safe_merge=True).eval().requires_grad_(False)


def fingerprint_of(module: nn.Module, *others: object) -> str:
    """Of a model that a caller holds in memory, with what else decides its results."""
    hashed = hashlib.sha256(repr((getattr(module, "config", ""), others)).encode())
    for name, tensor in module.state_dict().items():
        hashed.update(name.encode())
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
