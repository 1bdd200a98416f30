"""Causal language models from transformers, and their place in memory."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.models.channels import ChannelGroup, find_channel_groups
from prunelab.models.devices import HOST, free_bytes, is_out_of_memory
from prunelab.models.kernels import use_fast_linears
from prunelab.models.resized import inflated, shrink_to
from prunelab.models.source import Source, load_failure
from prunelab.models.structure import find_blocks, parameter_bytes

DEFAULT_WINDOW = 2048
ROOM_TO_WORK = 0.8  # share of a GPU's free memory that weights may take


@dataclass(eq=False)
class LanguageModel:
    module: Any
    tokenizer: Any

    @property
    def device(self) -> torch.device:
        """Where the input goes."""
        return self.module.get_input_embeddings().weight.device

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        return find_blocks(self.module)

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        # A ready mask, because building one reads tensors' values, which the meta device does not have.
        mask = torch.zeros(1, 1, 4, 4, dtype=self.module.dtype, device=self.device)
        given = (
            {"attention_mask": mask, "position_ids": self.example.to(self.device)} if self.device.type == "meta" else {}
        )
        return find_channel_groups(
            self.module, lambda: self.module(self.example.to(self.device), use_cache=False, **given)
        )

    @property
    def example(self) -> Tensor:
        return torch.arange(1, 5)[None]

    def logits(self, tokens: Tensor) -> Tensor:
        return self.module(input_ids=tokens.to(self.device), use_cache=False).logits

    def copy(self, dtype: torch.dtype | None = None) -> "LanguageModel":
        module = copy.deepcopy(self.module).to(HOST).eval().requires_grad_(False)
        use_fast_linears(module)
        return LanguageModel(cast_weights(module, dtype) if dtype else module, self.tokenizer)

    def save(self, folder: Path) -> None:
        self.module.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def cast_weights(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Parameters only: `Module.to` would also round the rotary frequencies."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return module


def load_config(source: Source) -> Any:
    from transformers import AutoConfig

    if source.is_image:
        raise InputError(f"{source.name} is an image model. Use `study`, or `prune` with --data.")
    try:
        return AutoConfig.from_pretrained(source.path, trust_remote_code=source.trust_remote_code)
    except Exception as error:
        raise load_failure(source, error) from error


def load_tokenizer(source: Source) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source.path, trust_remote_code=source.trust_remote_code)
    except Exception as error:
        raise load_failure(source, error) from error
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{source.name} has no tokenizer files. Save the tokenizer into the same folder.")
    return tokenizer


def stored_dtype(config: Any) -> torch.dtype:
    return config.dtype or config.get_text_config().dtype or torch.float32


def position_limit(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    # Past this length LongRoPE changes every angle, so a result would depend on the longest prompt in its batch.
    short = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return short or getattr(text, "max_position_embeddings", None) or DEFAULT_WINDOW


def window_for(config: Any, wanted: int | None) -> int:
    limit = position_limit(config)
    if wanted and wanted > limit:
        raise InputError(f"A window of {wanted} tokens is past this model's limit. Give --window {limit} or less.")
    return wanted or min(DEFAULT_WINDOW, limit)


def load_skeleton(source: Source) -> LanguageModel:
    """The model on the meta device, without weights or tokenizer."""
    from transformers import AutoModelForCausalLM

    config = load_config(source)
    try:
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(
                config, dtype=stored_dtype(config), trust_remote_code=source.trust_remote_code
            )
    except Exception as error:
        raise load_failure(source, error) from error
    return shrink_to(LanguageModel(module.eval(), None), source)


def load_language_model(source: Source, dtype: torch.dtype, device: torch.device = HOST) -> LanguageModel:
    """On the host, but for a quantised model, which cannot be moved and so loads straight onto `device`."""
    from transformers import AutoModelForCausalLM

    config, tokenizer = load_config(source), load_tokenizer(source)
    placement = {"device_map": device} if getattr(config, "quantization_config", None) else {}
    with inflated(source) as stock:
        try:
            module, report = AutoModelForCausalLM.from_pretrained(
                stock.path, dtype=dtype, output_loading_info=True, **placement, **source.loading_options
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise load_failure(source, error) from error
    if report["missing_keys"]:
        raise InputError(f"{source.name} is not a whole language model: it lacks {min(report['missing_keys'])}.")
    use_fast_linears(module.eval().requires_grad_(False))
    return shrink_to(LanguageModel(module, tokenizer), source)


def fits_on(module: nn.Module, device: torch.device) -> bool:
    elsewhere = sum(each.nbytes for each in module.parameters() if each.device != device)
    return device.type != "cuda" or elsewhere < ROOM_TO_WORK * free_bytes(device)


def place(model: LanguageModel, device: torch.device, *, spread: bool = True) -> LanguageModel:
    """Put the whole model on the device; if it is too large, and may be `spread`, on all GPUs and then the host."""
    module = model.module
    if getattr(module, "is_quantized", False) or getattr(module, "hf_device_map", None):
        return model
    if fits_on(module, device):
        module.to(device)
    elif spread:
        from accelerate import dispatch_model, infer_auto_device_map

        gpus = sorted(range(torch.cuda.device_count()), key=lambda index: index != device.index)
        room = {index: int(ROOM_TO_WORK * free_bytes(torch.device("cuda", index))) for index in gpus}
        whole = list({type(block).__name__ for block in model.blocks.values()})
        limits = room | {"cpu": 2 * parameter_bytes(module)}
        dispatch_model(module, infer_auto_device_map(module, max_memory=limits, no_split_module_classes=whole))
    else:
        raise InputError(
            f"The model's {parameter_bytes(module) / 2**30:.0f} GiB do not fit {device}. Try --device cpu."
        )
    return model


@contextmanager
def visiting(module: nn.Module, device: torch.device) -> Iterator[None]:
    """One block on the device, and back on the host afterwards."""
    try:
        module.to(device)
        yield
    finally:
        module.to(HOST)


@contextmanager
def shell_on(model: LanguageModel, device: torch.device) -> Iterator[None]:
    """Everything but the blocks on the device: embeddings, final norm and head."""
    inside = {module for block in model.blocks.values() for module in block.modules()}
    shell = [module for module in model.module.modules() if module not in inside]

    def move(target: torch.device) -> None:
        for module in shell:
            module._apply(lambda tensor: tensor.to(target), recurse=False)

    try:
        move(device)
        yield
    finally:
        move(HOST)
