"""The small models that the checks run on."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from prunelab import api
from prunelab.data.text.windows import BUILT_IN_TEXT, general_texts
from prunelab.models.kinds.language import LanguageModel
from prunelab.specs.choices import DIGITS_DATA, DIGITS_MODEL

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
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "head_dim": 32,
    "vocab_size": 640,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MOE = DECODER | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ENCODER_DECODER = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0}
VIT_TRAINING = {"train_size": 900, "epochs": 12, "learning_rate": 3e-3, "head_learning_rate": 3e-3}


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


class Models:
    """The folders of the models, each of which is made when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def held_out_text(self) -> Path:
        """A text to measure perplexity on, which no check calibrates on."""
        path = self.folder / "held-out.txt"
        path.write_text("\n\n".join(general_texts()["prose"]), encoding="utf-8")
        return path

    @cached_property
    def decoder(self) -> Path:
        return self._save_decoder("decoder", DECODER, "qwen3")

    @cached_property
    def llama(self) -> Path:
        """A decoder whose keys differ in length. `decoder` normalises its keys, so only rounding would rank them."""
        return self._save_decoder("llama", DECODER, "llama")

    @cached_property
    def moe(self) -> Path:
        return self._save_decoder("moe", MOE, "qwen3_moe")

    def _save_decoder(self, name: str, shape: dict[str, int], family: str) -> Path:
        random_decoder(shape, self._tokenizer, torch.bfloat16, family).save(self.folder / name)
        return self.folder / name

    @cached_property
    def encoder_decoder(self) -> Path:
        from transformers import T5Config, T5ForConditionalGeneration

        torch.manual_seed(0)
        module = T5ForConditionalGeneration(T5Config(vocab_size=DECODER["vocab_size"], **ENCODER_DECODER))
        folder = self.folder / "encoder-decoder"
        module.save_pretrained(folder)
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.model_max_length = 12  # This keeps its replies short too.
        tokenizer.save_pretrained(folder)
        return folder

    @cached_property
    def _tokenizer(self) -> Any:
        return trained_tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8"), DECODER["vocab_size"])

    @cached_property
    def vit(self) -> Path:
        """A ViT that is trained a little, since a search needs an accuracy to lose."""
        spec = {"kind": "finetune", "model": DIGITS_MODEL, "data": DIGITS_DATA, "device": "cpu"} | VIT_TRAINING
        api.run(spec, out=self.folder / "vit", runs_dir=self.folder / "runs")
        return self.folder / "vit"
