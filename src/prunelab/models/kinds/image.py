"""Image classifiers from timm or transformers, each with its own preprocessing."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.hardware.devices import HOST
from prunelab.hardware.kernels import use_fast_linears
from prunelab.models.base import Model, Output
from prunelab.models.kinds.class_mapping import numbered_labels
from prunelab.models.kinds.detection import kind_of, model_class, task_of
from prunelab.models.loading import completed, fingerprint_of, from_pretrained, opened, pretrained, without_weights
from prunelab.models.source import Source
from prunelab.specs.catalogue import DIGITS_VIT
from prunelab.structure.layers import is_layer

DIGITS_PREPROCESSING = {"input_size": (3, 8, 8), "crop_pct": 1.0}


@dataclass(eq=False)
class ImageModel(Model):
    task = "image"

    labels: list[str] | None  # None where the head is absent or untrained
    processor: Any = None  # of a transformers model; timm keeps its preprocessing in the module
    unused: list[str] = field(default_factory=list, kw_only=True)  # stored tensors that the classifier has no place for

    @property
    def library(self) -> str:
        return "timm" if self.processor is None else "transformers"

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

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
    def output(self) -> Output:
        return "classes"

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

    def copy(self) -> Self:
        return replace(self, module=copy.deepcopy(self.module), changed=set(self.changed))

    def ready(self, device: torch.device, dtype: torch.dtype) -> "ImageModel":
        use_fast_linears(self.module.to(device, dtype).eval().requires_grad_(False))
        return self

    def save(self, folder: Path) -> None:
        if self.processor is None:
            folder.mkdir(parents=True, exist_ok=True)
            self.save_config(folder)
            # Copies, since safetensors refuses the tensors that some families share between blocks.
            tensors = {name: each.contiguous().clone() for name, each in self.module.state_dict().items()}
            save_file(tensors, folder / "model.safetensors")
        else:
            self.module.save_pretrained(folder)
            self.processor.save_pretrained(folder)

    def reopened(self, source: Source) -> Self:
        return load_image_model(source).ready(HOST, self.dtype)  # type: ignore[return-value]

    def save_config(self, folder: Path) -> None:
        if self.processor is not None:
            return super().save_config(folder)
        from timm.models._hub import save_config_for_hf

        save_config_for_hf(self.module, folder / "config.json", {"label_names": self.labels} if self.labels else {})

    def settings(self) -> Json:
        return {} if self.processor is None else super().settings()

    def built_from(self, folder: Path) -> nn.Module:
        return _timm_skeleton(folder) if self.processor is None else super().built_from(folder)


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
    """In float32 on the host; without `weights`, on the meta device. With `any_head`, a classifier replaces another."""
    if task_of(source, any_head=any_head or kind_of(source).task == "backbone") != "image":
        raise InputError(f"{source.name} is {kind_of(source).words}, not an image model. Use `prune` or `probe`.")
    with opened(source, weights=weights) as stock:
        model = _from_timm(stock, weights) if source.is_timm else _from_transformers(stock, weights)
    return completed(model, source)


def _timm_skeleton(folder: Path) -> nn.Module:
    import timm

    with torch.device("meta"):
        return timm.create_model(f"local-dir:{folder}")


def _from_timm(source: Source, weights: bool) -> ImageModel:
    import timm

    module = timm.create_model(f"local-dir:{source.path}", pretrained=True) if weights else _timm_skeleton(source.path)
    return wrap_image_model(module)


def _from_transformers(source: Source, weights: bool) -> ImageModel:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    trust = {"trust_remote_code": source.trust_remote_code}
    kind = kind_of(source)
    classifier = (
        model_class(kind, "AutoModelForImageClassification")
        if kind.task in ("image", None)
        else AutoModelForImageClassification
    )
    processor = AutoImageProcessor.from_pretrained(source.path, **trust)
    if not weights:
        config = AutoConfig.from_pretrained(source.path, **trust)
        return wrap_image_model(without_weights(classifier, config, torch.float32, source), processor)
    module, report = from_pretrained(classifier, source, torch.float32)
    labels = None if report["missing_keys"] else wrap_image_model(module, processor).labels
    return ImageModel(module, labels, processor, unused=sorted(report["unexpected_keys"]))


@dataclass(eq=False)
class Backbone(ImageModel):
    """An image model without a head."""

    task = "backbone"

    has_pooler: bool = field(default=True, kw_only=True)

    @property
    def output(self) -> Output:
        return "vector"

    def logits(self, inputs: Tensor) -> Tensor:
        output = self.module(inputs.to(self.device, self.dtype))
        if isinstance(output, Tensor):
            return output.flatten(1)
        pooled = output.get("image_embeds", output.get("pooler_output") if self.has_pooler else None)
        if pooled is not None:
            return pooled.flatten(1)
        return output[0].mean((2, 3)) if output[0].dim() == 4 else output[0][:, 0]

    def reopened(self, source: Source) -> Self:
        return load_backbone(source).ready(HOST, self.dtype)  # type: ignore[return-value]


def load_backbone(source: Source, *, weights: bool = True) -> Backbone:
    with opened(source, weights=weights) as stock:
        model = (
            Backbone(_from_timm(stock, weights).module, None)
            if source.is_timm
            else _backbone_from_transformers(stock, weights)
        )
    return completed(model, source)


def _backbone_from_transformers(source: Source, weights: bool) -> Backbone:
    from transformers import AutoConfig, AutoImageProcessor

    trust, declared = {"trust_remote_code": source.trust_remote_code}, model_class(kind_of(source), "AutoModel")
    processor = AutoImageProcessor.from_pretrained(source.path, **trust)
    if not weights:
        config = AutoConfig.from_pretrained(source.path, **trust)
        return Backbone(without_weights(declared, config, torch.float32, source), None, processor)
    module, has_pooler = pretrained(declared, source)
    return Backbone(module, None, processor, has_pooler=has_pooler)


def new_digits_vit(classes: list[str]) -> ImageModel:
    import timm

    module = timm.create_model(
        "vit_tiny_patch16_224", num_classes=len(classes), pretrained_cfg_overlay=DIGITS_PREPROCESSING, **DIGITS_VIT
    )
    return ImageModel(module, classes)
