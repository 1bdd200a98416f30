"""Tiny random models of real families, and small files."""

import copy
from functools import cache

import timm
import torch
import transformers

from prunelab.calibration.batches import Calibration
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.models.kinds.image import wrap_image_model
from prunelab.models.kinds.language import LanguageModel
from prunelab.selfcheck.models import TEMPLATE, trained_tokenizer
from prunelab.steps.base import StepInputs

VOCABULARY = 600
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 6},
    "phi3": GROUPED,
    "gemma3_text": GROUPED | MIXED,
    "gemma2": GROUPED | MIXED | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "opt": {
        "hidden_size": 32,
        "ffn_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "word_embed_proj_dim": 32,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": SHAPE,
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
}


@cache
def _trained_tokenizer():
    return trained_tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8"), VOCABULARY)


def tokenizer(template=TEMPLATE):
    fresh = copy.deepcopy(_trained_tokenizer())
    fresh.chat_template = template
    return fresh


def language_model(family="llama", seed=0, **changes):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = ids | {"max_position_embeddings": 1024} | FAMILIES.get(family, GROUPED | {"head_dim": 8}) | changes
    torch.manual_seed(seed)
    module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for parameter in module.parameters():
        if parameter.dim() > 1:  # wider than the usual start, so that outputs depend on the context
            torch.nn.init.normal_(parameter, std=0.2)
    return LanguageModel(module.eval().requires_grad_(False), tokenizer())


def with_random_vectors(module):
    """Norms and biases start out as ones and zeros, which would hide a mistake in them."""
    for parameter in module.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def inputs(rows, batch_size=5, device="cpu", **others):
    """What a step is given, to calibrate on these tokens."""
    return StepInputs(lambda: Calibration(rows, batch_size), torch.device(device), **others)


def tokens(rows=4, length=24, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 3, "num_heads": 2}
HF_VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
IMAGE_FAMILIES = {
    "timm-vit": ("vit_tiny_patch16_224", VIT),
    "timm-deit": ("deit_tiny_distilled_patch16_224", VIT),
    "timm-swiglu": ("vit_giant_patch14_dinov2", VIT | {"mlp_ratio": 4, "init_values": 0.5}),
    "timm-swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 16, "patch_size": 2, "window_size": 4, "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2)},
    ),
    "timm-convnext": ("convnext_atto", {"dims": (8, 8, 16, 16), "depths": (1, 1, 1, 1), "ls_init_value": 0.5}),
    "timm-resnet": ("resnet18", {"channels": (8, 8, 16, 16), "layers": (1, 2, 1, 1), "zero_init_last": False}),
    "timm-bottleneck": ("resnet50", {"channels": (8, 8, 8, 8), "layers": (1, 1, 1, 1), "zero_init_last": False}),
    "vit": HF_VIT | {"intermediate_size": 48},
    "deit": HF_VIT | {"intermediate_size": 48, "architectures": ["DeiTForImageClassificationWithTeacher"]},
    "dinov2": HF_VIT,
    "dinov2-swiglu": HF_VIT | {"use_swiglu_ffn": True},
    "swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [1, 2],
        "window_size": 4,
    },
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2, "layer_scale_init_value": 0.5},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], "layer_type": "basic"},
}
DIGITS = list("0123456789")


def image_model(family="timm-vit", seed=0):
    torch.manual_seed(seed)
    if family.startswith("timm"):
        name, settings = IMAGE_FAMILIES[family]
        side = settings.get("img_size", 32)
        module = timm.create_model(
            name, num_classes=10, pretrained_cfg_overlay={"input_size": (3, side, side)}, **settings
        )
        model = wrap_image_model(module, labels=DIGITS)
    else:
        config = transformers.AutoConfig.for_model(
            family.partition("-")[0], id2label=dict(enumerate(DIGITS)), **IMAGE_FAMILIES[family]
        )
        processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
        model = wrap_image_model(transformers.AutoModelForImageClassification.from_config(config), processor)
    for parameter in model.module.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.ready(torch.device("cpu"), torch.float32)


def pixels(model, count=32, seed=0):
    return torch.randn(count, *model.example.shape[1:], generator=torch.Generator().manual_seed(seed))
