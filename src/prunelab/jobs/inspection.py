"""`inspect`: what would be pruned, what not, and the memory that it takes. No weight is loaded."""

from collections import Counter

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.channels import ChannelGroup
from prunelab.models.devices import dtype_name
from prunelab.models.image import ImageModel, load_image_model, new_digits_vit
from prunelab.models.language import LanguageModel, load_skeleton, window_for
from prunelab.models.source import locate
from prunelab.models.structure import is_layer, parameter_bytes, parameter_count
from prunelab.specs.catalogue import DIGITS_MODEL
from prunelab.specs.jobs import WeightSettings
from prunelab.specs.values import kept_of_each
from prunelab.weights.matrices import any_index, find_matrices
from prunelab.weights.memory import memory_estimate


def inspect_model(name: str, settings: WeightSettings, *, trust_remote_code: bool = False) -> Json:
    source = None if name == DIGITS_MODEL else locate(name, trust_remote_code=trust_remote_code, weights=False)
    model: ImageModel | LanguageModel
    if source is None or source.is_image:
        model = load_image_model(source, weights=False) if source else new_digits_vit(list("0123456789"))
        facts = _image_facts(model)
    else:
        model = load_skeleton(source)
        facts = _language_facts(model, settings)
    head = {"model": name, "architecture": type(model.module).__name__, "parameters": parameter_count(model.module)}
    return head | {"dtype": dtype_name(next(model.module.parameters()).dtype)} | facts


def _channel_parameters(groups: list[ChannelGroup]) -> int:
    owned = {module for group in groups for module in (*group.producers, *group.norms, group.consumer)}
    return sum(parameter_count(module) for module in owned)


def _image_facts(model: ImageModel) -> Json:
    groups, size = model.groups, parameter_bytes(model.module)
    touched = {module for group in groups for module in (*group.producers, group.consumer)}
    others = (any_index(name) for name, each in model.module.named_modules() if is_layer(each) and each not in touched)
    kinds = Counter((any_index(group.name), group.width) for group in groups)
    return {
        "structure": "channels",
        "blocks": len({group.block for group in groups}),
        "prunable_parameters": _channel_parameters(groups),
        "pruned": [f"{count} × {width} input channels of {name}" for (name, width), count in kinds.items()],
        "left_dense": [f"{name}: attention, residual stream or head" for name in dict.fromkeys(others)],
        "memory": {"weights": size, "fine-tuning": 4 * size, "1,000 images": 1000 * model.example.nbytes},
    }


def _language_facts(model: LanguageModel, settings: WeightSettings) -> Json:
    pattern = kept_of_each(settings.pattern)
    coverage = find_matrices(model.module, settings.include, settings.skip, pattern[1] if pattern else None)
    kinds = Counter((any_index(each.name), *each.weight.shape) for each in coverage.matrices)
    window = window_for(model.module.config, settings.window)
    try:
        widths = [group.width for group in model.groups]
    except (InputError, RuntimeError, NotImplementedError, TypeError, ValueError, AttributeError):
        widths = []  # expert routing, and some masks, cannot run without values
    return {
        "structure": "weights",
        "blocks": len(coverage.blocks),
        "prunable_parameters": sum(each.weight.numel() for each in coverage.matrices),
        "pruned": [f"{count} × {name} ({rows} × {columns})" for (name, rows, columns), count in kinds.items()],
        "left_dense": ["embeddings, head, norms and biases", *coverage.left_dense()],
        "mlp_widths": widths,
        "window": window,
        "memory": memory_estimate(model.module, coverage, settings.calibration_samples, window),
    }
