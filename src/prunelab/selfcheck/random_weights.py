"""Models of a given shape with random weights, for trying a machine that has no network."""

from typing import Any

import torch

from prunelab.models.kinds.language import LanguageModel

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WIDTHS = ("hidden_size", "intermediate_size", "head_dim", "vocab_size")


def narrowed(shape: dict[str, int], factor: int) -> dict[str, int]:
    """Divide the widths by `factor`, which makes every matrix `factor` squared times smaller."""
    return shape | {key: shape[key] // factor for key in WIDTHS}


def trained_tokenizer(text: str, size: int) -> Any:
    """Train a byte-level BPE tokenizer with a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names, alphabet = list(special.values()), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=names, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)


def random_decoder(
    shape: dict[str, Any], tokenizer: Any, dtype: torch.dtype = torch.float32, family: str = "qwen3"
) -> LanguageModel:
    """Make a decoder on the default device, with weights large enough that its outputs depend on the context."""
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = AutoConfig.for_model(family, initializer_range=shape["hidden_size"] ** -0.5, **ids, **shape)
    torch.manual_seed(0)
    return LanguageModel(AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False), tokenizer)
