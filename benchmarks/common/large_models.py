"""Random bf16 checkpoints of real shapes, written a block at a time so that they may be larger than memory."""

import json

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.selfcheck.models import trained_tokenizer

KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
TIED = {"tie_word_embeddings": True}
SHAPES = {
    "llama3-70b": ("llama", (8192, 28672, 64, 8, 128256), {"num_hidden_layers": 80}),
    "qwen3-32b": ("qwen3", (5120, 25600, 64, 8, 151936), {"head_dim": 128, "num_hidden_layers": 64}),
    "qwen3-8b": ("qwen3", (4096, 12288, 32, 8, 151936), {"head_dim": 128, "num_hidden_layers": 36}),
    "qwen3-4b": ("qwen3", (2560, 9728, 32, 8, 151936), TIED | {"head_dim": 128, "num_hidden_layers": 36}),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 16, 8, 151936), TIED | {"head_dim": 128, "num_hidden_layers": 28}),
    "granite-1b-a400m": (
        "granitemoe",
        (1024, 512, 16, 8, 49155),
        TIED | {"num_local_experts": 32, "num_experts_per_tok": 8, "num_hidden_layers": 24},
    ),
    "medium": ("qwen3", (1024, 3072, 16, 8, 4096), TIED | {"head_dim": 64, "num_hidden_layers": 24}),
    "small": ("qwen3", (512, 1536, 8, 4, 4096), TIED | {"head_dim": 64, "num_hidden_layers": 24}),
}


def write_config(folder, shape, blocks=None):
    """Writes all but the weights, and returns the model on the meta device."""
    family, sizes, others = SHAPES[shape]
    tokenizer = trained_tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8"), 1000)
    settings = dict(zip(KEYS, sizes, strict=True)) | others | ({"num_hidden_layers": blocks} if blocks else {})
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = transformers.AutoConfig.for_model(
        family, dtype=torch.bfloat16, max_position_embeddings=8192, **settings, **ids
    )
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(module).__name__]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return module


def write_random_checkpoint(folder, shape, blocks=None):
    """Returns the bytes of its weights."""
    module, shards, files = write_config(folder, shape, blocks), {}, {}
    for name, like in module.named_parameters():
        shards.setdefault(name.split(".")[2] if ".layers." in name else "outside", {})[name] = like
    torch.manual_seed(0)
    for number, members in enumerate(shards.values(), 1):
        tensors = {name: _random(like) for name, like in members.items()}
        stored = {name: part.contiguous() for name, part in revert_weight_conversion(module, tensors).items()}
        save_file(stored, folder / (file := f"model-{number:05d}-of-{len(shards):05d}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(stored, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _random(like):
    if like.dim() == 1:
        return torch.ones(like.shape, dtype=torch.bfloat16)
    return torch.randn(like.shape).mul_(like.shape[-1] ** -0.5).bfloat16()
