"""Refusing weights that cannot be compressed, by their cause: they are quantised already, or they are not finite."""

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.models.source import Source
from prunelab.models.stored import stored_tensors

# Masks and position tables are stored as integers too, but not under these names.
WEIGHT_NAMES = ("weight", "_blocks")
PACKED_TYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)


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


def require_unquantised_tensors(source: Source) -> None:
    """Refuse quantised tensors that no config describes. Libraries cast them to floats and drop their scales."""
    for name, tensor in stored_tensors(source).items():
        is_small_float = tensor.is_floating_point() and tensor.element_size() == 1
        is_packed = tensor.dtype in PACKED_TYPES and tensor.dim() > 1 and any(part in name for part in WEIGHT_NAMES)
        if is_small_float or is_packed:
            raise _quantised_error(source, f"{name} is stored as {str(tensor.dtype).removeprefix('torch.')}")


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
    return bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())
