"""Image classifiers from timm or transformers, each with its own preprocessing."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model, Output
from prunelab.models.kinds.class_mapping import numbered_labels
from prunelab.models.kinds.detection import declared_class, kind_of, task_of
from prunelab.models.loading import fingerprint_of, finish_loading, from_pretrained, load_encoder, opened
from prunelab.models.shapes import restore_shape
from prunelab.models.source import Source
from prunelab.specs.choices import DIGITS_VIT
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.layers import is_layer
from prunelab.structure.tokens import merger_of

DIGITS_PREPROCESSING = {"input_size": (3, 8, 8), "crop_pct": 1.0}


@dataclass(eq=False)
class ImageModel(Model):
    task = "image"
    output: ClassVar[Output] = "classes"

    labels: list[str] | None  # None where the head is absent or untrained
    processor: Any = None  # of a transformers model; timm keeps its preprocessing in the module
    unused: list[str] = field(default_factory=list, kw_only=True)  # stored tensors that the classifier has no place for

    @property
    def library(self) -> str:
        return "timm" if self.processor is None else "transformers"

    def logits(self, inputs: Tensor) -> Tensor:
        output = self.module(inputs.to(self.device, self.dtype))
        return output if isinstance(output, Tensor) else output.logits

    @cached_property
    def preprocess(self) -> Callable[[Sequence[Image.Image]], Tensor]:
        if self.processor is not None:
            return partial(_with_processor, self.processor)
        import timm

        config = timm.data.resolve_model_data_config(self.module)
        mode = "L" if config["input_size"][0] == 1 else "RGB"
        return partial(_with_transform, timm.data.create_transform(**config), mode)

    @cached_property
    def example(self) -> Tensor:
        """A batch of one random image."""
        shape = self.preprocess([Image.new("RGB", (64, 64))]).shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    @property
    def image_blocks(self) -> list[nn.Module]:
        return list(self.blocks.values())

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        holding = {group.block for group in self.groups}
        return {name: module for name, module in self.module.named_modules() if module in holding}

    def activation_bytes(self, batches: Sequence[Tensor]) -> int:
        return 4 * sum(batch.nbytes for batch in batches)

    def fingerprint(self) -> str:
        return fingerprint_of(self.module, self.labels, self.processor or self.module.pretrained_cfg)

    def head_parameters(self) -> list[Tensor]:
        return list([module for module in self.module.modules() if is_layer(module)][-1].parameters())

    def save(self, folder: Path) -> None:
        if self.processor is not None:
            return super().save(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.save_config(folder)
        # The tensors are cloned, since safetensors refuses those that some families share between blocks.
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.module.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")

    def reopened(self, source: Source) -> "ImageModel":
        return load_image_model(source).ready(HOST, self.dtype)

    def save_config(self, folder: Path) -> None:
        if self.processor is not None:
            return super().save_config(folder)
        from timm.models._hub import save_config_for_hf

        save_config_for_hf(self.module, folder / "config.json", {"label_names": self.labels} if self.labels else {})

    def built_from(self, folder: Path) -> nn.Module:
        return _timm_module(folder, weights=False) if self.processor is None else super().built_from(folder)


def _with_processor(processor: Any, images: Sequence[Image.Image]) -> Tensor:
    return processor(list(images), return_tensors="pt")["pixel_values"]


def _with_transform(transform: Any, mode: str, images: Sequence[Image.Image]) -> Tensor:
    return torch.stack([transform(image.convert(mode)) for image in images])


def wrap_image_model(module: Any, processor: Any = None, labels: Sequence[str] | None = None) -> ImageModel:
    if hasattr(module, "pretrained_cfg"):
        names = labels or module.pretrained_cfg.get("label_names") or numbered_labels(module.num_classes)
        return ImageModel(module, list(names.values() if isinstance(names, dict) else names) or None)
    if processor is None:
        raise InputError("A transformers image model needs its image processor. Pass it as `processor`.")
    return ImageModel(module, list(labels or (name for _, name in sorted(module.config.id2label.items()))), processor)


def load_image_model(source: Source, *, weights: bool = True, any_head: bool = False) -> ImageModel:
    """Load a classifier in float32 on the host, or without `weights` on the meta device.

    With `any_head`, a model that has another head gets its family's classifier in its place.
    """
    task = task_of(source, any_head=any_head or kind_of(source).task == "backbone")
    if task != "image":
        raise InputError(f"{source.name} is {TASK_RULES[task].words}, not an image model. Use `prune` or `probe`.")
    with opened(source, weights=weights) as stock:
        model = wrap_image_model(_timm_module(stock.path, weights)) if source.is_timm else _classifier(stock, weights)
    return finish_loading(model, source)


def _timm_module(folder: Path, weights: bool) -> nn.Module:
    import timm

    with nullcontext() if weights else torch.device("meta"):
        return timm.create_model(f"local-dir:{folder}", pretrained=weights)


def _classifier(stock: Source, weights: bool) -> ImageModel:
    from transformers import AutoModelForImageClassification as auto_class

    model_class = declared_class(stock, auto_class.__name__) if kind_of(stock).task == "image" else auto_class
    processor = stock.load_part("AutoImageProcessor")
    module, missing, unused = from_pretrained(model_class, stock, weights=weights)
    labels = None if missing else wrap_image_model(module, processor).labels
    return ImageModel(module, labels, processor, unused=unused)


@dataclass(eq=False)
class Backbone(ImageModel):
    """An image model without a head."""

    task = "backbone"
    output = "vector"

    has_pooler: bool = field(default=True, kw_only=True)

    def logits(self, inputs: Tensor) -> Tensor:
        output = self.module(inputs.to(self.device, self.dtype))
        if isinstance(output, Tensor):
            return output.flatten(1)
        pooled = output.get("image_embeds", output.get("pooler_output") if self.has_pooler else None)
        if pooled is not None:
            return pooled.flatten(1)
        hidden = output[0]
        return hidden.mean((2, 3)) if hidden.dim() == 4 else hidden[:, 0]

    def reopened(self, source: Source) -> "Backbone":
        return load_backbone(source).ready(HOST, self.dtype)


def load_backbone(source: Source, *, weights: bool = True) -> Backbone:
    with opened(source, weights=weights) as stock:
        if source.is_timm:
            model = Backbone(_timm_module(stock.path, weights), None)
        else:
            processor = stock.load_part("AutoImageProcessor")
            module, has_pooler = load_encoder(declared_class(stock, "AutoModel"), stock, weights=weights)
            model = Backbone(module, None, processor, has_pooler=has_pooler)
    return finish_loading(model, source)


def new_digits_vit(classes: list[str]) -> ImageModel:
    import timm

    module = timm.create_model(
        "vit_tiny_patch16_224", num_classes=len(classes), pretrained_cfg_overlay=DIGITS_PREPROCESSING, **DIGITS_VIT
    )
    return ImageModel(module, classes)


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
    old_size = model.example.shape[-1]
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    config.image_size = image_size or old_size
    _check_patches(config.image_size, getattr(config, "patch_size", 1))
    processor = _scaled_processor(model.processor, config.image_size / old_size)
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
