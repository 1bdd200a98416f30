"""Image classifiers from timm or transformers, each with its own preprocessing."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from prunelab.errors import InputError
from prunelab.models.channels import ChannelGroup, find_channel_groups
from prunelab.models.kernels import use_fast_linears
from prunelab.models.resized import inflated, shrink_to
from prunelab.models.source import Source, load_failure
from prunelab.models.structure import is_layer
from prunelab.specs.catalogue import DIGITS_VIT

DIGITS_PREPROCESSING = {"input_size": (3, 8, 8), "crop_pct": 1.0}


@dataclass(eq=False)
class ImageModel:
    module: Any
    labels: list[str] | None  # None where the head is absent or untrained
    processor: Any = None  # of a transformers model; timm keeps its preprocessing in the module

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    def logits(self, pixels: Tensor) -> Tensor:
        output = self.module(pixels.to(self.device, self.dtype))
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

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        return find_channel_groups(self.module, lambda: self.logits(self.example))

    def head_parameters(self) -> list[Tensor]:
        return list([module for module in self.module.modules() if is_layer(module)][-1].parameters())

    def copy(self) -> "ImageModel":
        return ImageModel(copy.deepcopy(self.module), self.labels, self.processor)

    def ready(self, device: torch.device, dtype: torch.dtype) -> "ImageModel":
        use_fast_linears(self.module.to(device, dtype).eval().requires_grad_(False))
        return self

    def save(self, folder: Path) -> None:
        if self.processor is None:
            from timm.models import save_for_hf

            config = {"label_names": self.labels} if self.labels else {}
            save_for_hf(self.module, folder, model_config=config, safe_serialization=True)
        else:
            self.module.save_pretrained(folder)
            self.processor.save_pretrained(folder)


def _with_processor(processor: Any, images: Sequence[Image.Image]) -> Tensor:
    return processor(list(images), return_tensors="pt")["pixel_values"]


def _with_transform(transform: Any, mode: str, images: Sequence[Image.Image]) -> Tensor:
    return torch.stack([transform(image.convert(mode)) for image in images])


def numbered_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def wrap_image_model(module: Any, processor: Any = None, labels: Sequence[str] | None = None) -> ImageModel:
    if hasattr(module, "pretrained_cfg"):
        names = labels or module.pretrained_cfg.get("label_names") or numbered_labels(module.num_classes)
        return ImageModel(module, list(names.values() if isinstance(names, dict) else names) or None)
    if processor is None:
        raise InputError("A transformers image model needs its image processor. Pass it as `processor`.")
    return ImageModel(module, list(labels or (name for _, name in sorted(module.config.id2label.items()))), processor)


def load_image_model(source: Source, *, weights: bool = True) -> ImageModel:
    """In float32 on the host; without `weights`, on the meta device."""
    if not source.is_image:
        raise InputError(f"{source.name} is not an image model. For a language model, use `prune` or `probe`.")
    try:
        with inflated(source, weights=weights) as stock:
            model = _from_timm(stock, weights) if source.is_timm else _from_transformers(stock, weights)
    except InputError:
        raise
    except Exception as error:
        raise load_failure(source, error) from error
    model.module.eval()
    return shrink_to(model, source)


def _from_timm(source: Source, weights: bool) -> ImageModel:
    import timm

    create = partial(timm.create_model, f"local-dir:{source.path}")
    if not weights:
        with torch.device("meta"):
            return wrap_image_model(create())
    return wrap_image_model(create(pretrained=True))


def _from_transformers(source: Source, weights: bool) -> ImageModel:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    trust = {"trust_remote_code": source.trust_remote_code}
    processor = AutoImageProcessor.from_pretrained(source.path, **trust)
    if not weights:
        config = AutoConfig.from_pretrained(source.path, **trust)
        with torch.device("meta"):
            module = AutoModelForImageClassification.from_config(config, dtype=torch.float32, **trust)
        return wrap_image_model(module, processor)
    module, report = AutoModelForImageClassification.from_pretrained(
        source.path, dtype=torch.float32, output_loading_info=True, **source.loading_options
    )
    model = wrap_image_model(module, processor)
    return ImageModel(module, None, processor) if report["missing_keys"] else model


def new_digits_vit(classes: list[str]) -> ImageModel:
    import timm

    module = timm.create_model(
        "vit_tiny_patch16_224", num_classes=len(classes), pretrained_cfg_overlay=DIGITS_PREPROCESSING, **DIGITS_VIT
    )
    return ImageModel(module, classes)


def refitted(model: ImageModel, classes: list[str], image_size: int | None) -> ImageModel:
    """The model with a head for these classes, and with its positions and preprocessing for this size."""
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
    config, own_size = copy.deepcopy(model.module.config), model.example.shape[-1]
    config.id2label, config.label2id = dict(enumerate(classes)), {name: index for index, name in enumerate(classes)}
    config.image_size = image_size or own_size
    _check_patches(config.image_size, getattr(config, "patch_size", 1))
    module = type(model.module)(config)
    old_head = {id(each) for each in model.head_parameters()} if model.labels != classes else set()
    fresh = module.state_dict()
    carried = {name: each for name, each in model.module.state_dict(keep_vars=True).items() if id(each) not in old_head}
    module.load_state_dict({name: _resampled(name, each, fresh[name]) for name, each in carried.items()}, strict=False)
    return ImageModel(module, classes, _scaled_processor(model.processor, config.image_size / own_size))


def _check_patches(image_size: int, patch: int) -> None:
    if image_size % patch:
        nearest = max(1, round(image_size / patch)) * patch
        raise InputError(f"--image-size must be a multiple of this model's patch size, {patch}. Try {nearest}.")


def _resampled(name: str, old: Tensor, like: Tensor) -> Tensor:
    from timm.layers import resample_abs_pos_embed

    if old.shape == like.shape:
        return old
    if old.dim() != 3 or len(old) != 1:
        raise InputError(f"The shape of {name} does not fit this size. Fine-tune the dense model at its own size.")
    side = int(like.shape[1] ** 0.5)
    return resample_abs_pos_embed(old, [side, side], num_prefix_tokens=like.shape[1] - side**2)


def _scaled_processor(processor: Any, factor: float) -> Any:
    settings = processor.to_dict()
    for key in ("size", "crop_size"):
        if settings.get(key):
            settings[key] = {side: round(length * factor) for side, length in dict(settings[key]).items() if length}
    return type(processor).from_dict(settings)


def match_classes(model: ImageModel, classes: Sequence[str], name: str) -> tuple[list[int], bool]:
    """The head's output for each of the data's classes, and whether they had to be taken in order."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]+", " ", text.casefold()).strip()

    labels = model.labels or []
    synonyms = {plain(word): index for index, label in enumerate(labels) for word in label.split(",")}
    by_name = synonyms | {plain(label): index for index, label in enumerate(labels)}
    outputs = [by_name[plain(each)] for each in classes if plain(each) in by_name]
    if len(set(outputs)) == len(classes):
        return outputs, False
    if all(each.isdecimal() for each in classes) and sorted(map(int, classes)) == list(range(len(labels))):
        return [int(each) for each in classes], True
    nameless = labels == numbered_labels(len(labels)) or all(re.fullmatch(r"n\d{8}", each) for each in classes)
    if len(labels) == len(classes) and nameless:
        return list(range(len(classes))), True
    unknown = next((each for each in classes if plain(each) not in by_name), classes[0])
    head = f"has {len(labels)} outputs, and none of its own for class {unknown!r}" if labels else "is untrained"
    raise InputError(
        f"The head of {name} {head}, so it does not fit the data's {len(classes)} classes. "
        "Fit it first: `prunelab finetune --model MODEL --data DATA --out DIR`."
    )
