"""What would be pruned of each kind of model, and the memory that it takes, from shapes alone."""

from collections import Counter
from typing import Any

from prunelab.calibration.batches import windows_a_batch
from prunelab.calibration.memory import Footprint
from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.base import Model
from prunelab.models.kinds.image import ImageModel
from prunelab.models.kinds.language import LanguageModel, window_for
from prunelab.specs.jobs import RecipeSettings
from prunelab.specs.tasks import TaskRules
from prunelab.specs.values import kept_of_each
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.layers import any_index, is_layer, parameter_bytes, parameter_count, weight_of
from prunelab.structure.matrices import find_matrices


def _channel_parameters(groups: list[ChannelGroup]) -> int:
    owned = {module for group in groups for module in group.modules}
    return sum(parameter_count(module) for module in owned)


def _matrix_lines(kinds: Counter[tuple[Any, ...]]) -> list[str]:
    return [f"{count} × {name} ({rows} × {columns})" for (name, rows, columns), count in kinds.items()]


def image_facts(model: ImageModel) -> Json:
    model.require_channels()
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


def block_facts(model: Model, rules: TaskRules) -> Json:
    layers = [
        (any_index(name), each)
        for prefix, block in model.blocks.items()
        for name, each in block.named_modules(prefix=prefix)
    ]
    kinds = Counter((name, *weight_of(each).shape[:2]) for name, each in layers if is_layer(each))
    return {
        "structure": ", ".join(rules.structures),
        "blocks": len(model.blocks),
        "prunable_parameters": sum(map(parameter_count, model.blocks.values())),
        "pruned": _matrix_lines(kinds),
        "left_dense": [
            "all outside the blocks" + ", but for --structure vocabulary" * ("vocabulary" in rules.structures)
        ],
        "memory": {"weights": parameter_bytes(model.module), "fine-tuning": 4 * parameter_bytes(model.module)},
    }


def language_facts(model: LanguageModel, settings: RecipeSettings) -> Json:
    pattern = kept_of_each(settings.pattern)
    coverage = find_matrices(model.module, settings.include, settings.skip, pattern[1] if pattern else None)
    kinds = Counter((any_index(each.name), *each.weight.shape) for each in coverage.matrices)
    window = window_for(model.module.config, settings.window)
    windows = (settings.calibration_samples, window, windows_a_batch("gpu", window))
    try:
        widths = [group.width for group in model.groups]
    except (InputError, RuntimeError, NotImplementedError, TypeError, ValueError, AttributeError):
        widths = []  # expert routing, and some masks, cannot run without values
    return {
        "structure": "weights",
        "blocks": len(coverage.blocks),
        "prunable_parameters": sum(each.weight.numel() for each in coverage.matrices),
        "pruned": _matrix_lines(kinds),
        "left_dense": ["embeddings, head, norms and biases", *coverage.left_dense()],
        "mlp_widths": widths,
        "window": window,
        "memory": Footprint(model.module, coverage, model.dtype.itemsize, *windows).estimate(),
    }
