"""Giving an image model a head for other classes, and positions for another input size."""

import copy
from typing import Any

from torch import Tensor

from prunelab.errors import InputError
from prunelab.models.kinds.image import ImageModel
from prunelab.models.shapes import restore_shape
from prunelab.structure.tokens import merger_of


def with_head(model: ImageModel, classes: list[str], image_size: int | None) -> ImageModel:
    """Return the model with a head for these classes, and with its positions and preprocessing for this size."""
    if image_size and image_size != (size := model.example.shape[-1]) and merger_of(model.image_blocks):
        raise InputError(f"This model merges its tokens as they come at {size} pixels. Drop --image-size.")
    if model.processor is None:
        module = model.module
        if model.labels != classes:
            module.reset_classifier(len(classes))
        if image_size:
            if hasattr(module, "set_input_size"):
                _check_patches(image_size, module.patch_embed.patch_size[0])
                module.set_input_size(img_size=(image_size, image_size))
            module.pretrained_cfg["input_size"] = (module.pretrained_cfg["input_size"][0], image_size, image_size)
            module.pretrained_cfg.pop("test_input_size", None)
        return ImageModel(module, classes)
    config = copy.deepcopy(model.module.config)
    own_size = model.example.shape[-1]
    config.id2label, config.label2id = dict(enumerate(classes)), {name: index for index, name in enumerate(classes)}
    config.image_size = image_size or own_size
    _check_patches(config.image_size, getattr(config, "patch_size", 1))
    processor = _scaled_processor(model.processor, config.image_size / own_size)
    module = type(model.module)(config).eval()
    fitted = ImageModel(module, classes, processor)
    if model.source and model.source.record.get("needs_load_pruned"):
        restore_shape(fitted, model.source.record)
    old_head = set(map(id, model.head_parameters())) if model.labels != classes else set()
    fresh = module.state_dict()
    old = model.module.state_dict(keep_vars=True)
    carried = {name: _resampled(name, old[name], fresh[name]) for name in old if id(old[name]) not in old_head}
    module.load_state_dict(carried, strict=False)
    return fitted


def _check_patches(image_size: int, patch: int) -> None:
    if image_size % patch:
        nearest = max(1, round(image_size / patch)) * patch
        raise InputError(f"--image-size must be a multiple of this model's patch size, {patch}. Try {nearest}.")


def _resampled(name: str, old: Tensor, like: Tensor) -> Tensor:
    from timm.layers import resample_abs_pos_embed

    if old.shape == like.shape:
        return old
    if old.dim() != 3 or len(old) != 1:
        raise InputError(f"The shape of {name} does not fit this size. Fine-tune the original model at its own size.")
    side = int(like.shape[1] ** 0.5)
    return resample_abs_pos_embed(old, [side, side], num_prefix_tokens=like.shape[1] - side**2)


def _scaled_processor(processor: Any, factor: float) -> Any:
    settings = processor.to_dict()
    for key in ("size", "crop_size"):
        if settings.get(key):
            settings[key] = {side: round(length * factor) for side, length in dict(settings[key]).items() if length}
    return type(processor).from_dict(settings)
