"""Merging a peft adapter into a model's weights, so that the plain model gives the adapted one's outputs."""

import importlib.util
import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.models.adapter_files import adapter_shapes
from prunelab.models.base import Model, TextModel
from prunelab.models.configs import settings_named
from prunelab.models.source import Source

EMBEDDING_SETTINGS = re.compile("^(vocab_size|tie_word_embeddings)$")
INNER_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
# Relative to the outputs' size. Merging in 16 bits rounds every weight that it changes.
MAX_ERROR_FLOAT32, MAX_ERROR_16_BITS = 1e-3, 0.1


@torch.no_grad()
def merge_adapter(model: Model, source: Source) -> None:
    """Change the model in place, and record in `adapter_edits` what its config must say afterwards."""
    if importlib.util.find_spec("peft") is None:
        raise InputError(f"Merging the adapter in {source.name} needs peft. Install it with `pip install peft`.")
    before = dict(settings_named(model.edited_settings(), EMBEDDING_SETTINGS))
    if isinstance(model, TextModel):
        _fit_embeddings(model, source)
    adapted = _with_adapter(model.module, source)
    expected = model.logits(model.example).float()  # peft has put its layers into the module itself
    # Merged into a shared matrix, the update of one layer would change the other layer too.
    sharing = _untie(model.module)
    model.module = adapted.merge_and_unload(safe_merge=True).eval().requires_grad_(False)
    _tie_again(model.module, sharing, bool(before.get(("tie_word_embeddings",))), source)
    tolerance = MAX_ERROR_FLOAT32 if model.dtype == torch.float32 else MAX_ERROR_16_BITS
    if (model.logits(model.example).float() - expected).norm() > tolerance * expected.norm():
        raise InputError(
            f"The adapter in {source.name} gives other outputs once peft has merged it, so no plain model can stand "
            "for it. Train it as a plain LoRA, or give its base model."
        )
    after = settings_named(model.edited_settings(), EMBEDDING_SETTINGS)
    model.adapter_edits = {key: value for key, value in after if value != before.get(key)}
    model.changed |= set(model.module.state_dict())
    model.forget_structure()


def _with_adapter(module: nn.Module, source: Source) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(str(source.adapter))
    if config.is_prompt_learning:
        raise InputError(
            f"The adapter in {source.name} is a learnt prompt, which cannot be merged. Give its base model."
        )
    # Only this class expects a classifier's head among the adapter's tensors.
    wrapper = peft.PeftModelForSequenceClassification if config.task_type == "SEQ_CLS" else peft.PeftModel
    adapted = wrapper(module, config)
    report = adapted.load_adapter(str(source.adapter), "default", torch_device="cpu")
    # A layer that the file leaves out is as it was, provided that a fresh LoRA adds nothing.
    starts_at_zero = getattr(config, "init_lora_weights", None) in (True, "gaussian")
    absent = {key.partition(".lora_B.")[0] for key in report.missing_keys if starts_at_zero and ".lora_B." in key}
    missing = [key for key in report.missing_keys if key.partition(".lora_")[0] not in absent]
    # Beside resized embeddings, peft saves each layer of `modules_to_save` again under its inner names.
    unexpected = [key for key in report.unexpected_keys if not INNER_COPY.search(key)]
    if unmatched := [*unexpected, *missing]:
        raise InputError(
            f"The adapter in {source.name} does not fit {type(module).__name__}: {unmatched[0]} has no match."
        )
    return adapted.eval()


def _fit_embeddings(model: TextModel, source: Source) -> None:
    """Give the embeddings and the head as many rows as the adapter was trained with."""
    assert source.adapter is not None
    module = model.module
    shapes = adapter_shapes(source.adapter, allow_pickle=source.allow_pickle)
    try:
        ends = module.get_input_embeddings(), module.get_output_embeddings()
    except NotImplementedError:  # a model of two towers, such as CLIP, names no embeddings of its own
        return
    layers = [layer for layer in ends if layer is not None]
    if not isinstance(layers[0], nn.Embedding):
        return
    # Tied layers have one matrix, which the adapter may store under the name of either.
    stored_rows = {
        id(layer.weight): shapes[key][0]
        for name, layer in module.named_modules(remove_duplicate=False)
        for key in (f"{name}.weight", f"{name}.base_layer.weight", f"{name}.token_adapter.base_layer.weight")
        if key in shapes and layer in layers
    }
    rows = layers[0].num_embeddings
    wanted = max(stored_rows.values(), default=rows)
    lacks_rows = wanted > rows and any(id(layer.weight) not in stored_rows for layer in layers)
    # Some base models have tokens without a row themselves, as Gemma 3 has for images.
    tokens = len(model.tokenizer)
    if lacks_rows or (tokens > wanted and tokens > len(source.load_part("AutoTokenizer"))):
        raise InputError(
            f"The adapter in {source.name} was trained with tokens that its base model lacks, but it does not hold "
            "their rows of both the embeddings and the head. Save it again with save_embedding_layers=True."
        )
    if wanted != rows:
        module.resize_token_embeddings(wanted, mean_resizing=False)


def _untie(module: nn.Module) -> list[list[nn.Module]]:
    """Give each layer its own copy of a weight that it shares, and return the groups of layers that shared one."""
    owners = defaultdict(list)
    for layer in module.modules():
        if (weight := dict(layer.named_parameters(recurse=False)).get("weight")) is not None:
            owners[id(weight)].append(layer)
    groups = [layers for layers in owners.values() if len(layers) > 1]
    for layers in groups:
        for layer in layers[1:]:
            layer.weight = nn.Parameter(layer.get_parameter("weight").clone(), requires_grad=False)
    return groups


def _tie_again(module: Any, groups: list[list[Any]], was_tied: bool, source: Source) -> None:
    """Share the weights that are still equal. If the head and the embeddings differ, the config unties them."""
    present, is_tied = set(module.modules()), was_tied
    for layers in groups:
        # peft replaces a layer of `modules_to_save` by its trained copy, which may be tied too.
        if not set(layers) <= present or not _have_equal_weights(layers):
            layers = _embeddings_and_head(module, source)
        if _have_equal_weights(layers):
            for layer in layers[1:]:
                layer.weight = layers[0].weight
        else:
            is_tied = False
    if was_tied:  # peft unties the config whenever it finds two matrices, even equal ones
        module.config.tie_word_embeddings = is_tied
        if hasattr(text := module.config.get_text_config(), "tie_word_embeddings"):
            text.tie_word_embeddings = is_tied


def _have_equal_weights(layers: list[Any]) -> bool:
    return all(torch.equal(layer.weight, layers[0].weight) for layer in layers[1:])


def _embeddings_and_head(module: Any, source: Source) -> list[Any]:
    """Return the only pair of layers that a config can untie."""
    if not hasattr(module, "config") or module.config.is_encoder_decoder or module.get_output_embeddings() is None:
        raise InputError(
            f"The adapter in {source.name} changes a weight that several layers of {type(module).__name__} share, "
            "and the model's config cannot untie them. Train it without the embeddings and the head."
        )
    return [module.get_input_embeddings(), module.get_output_embeddings()]
