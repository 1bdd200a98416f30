"""A tiny random checkpoint of each family that transformers can load as a causal language model."""

import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from tests import tiny

LAYERS = 4
MOST_PARAMETERS = 30_000_000
SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim input_embedding_size "
    "output_embedding_size attention_hidden_size lru_width out_hidden_size projection_dim output_proj_dims "
    "embedding_dim cross_attention_hidden_size vision_output_dim projector_input_dim projector_output_dim",
    64: "intermediate_size ffn_dim n_inner d_inner dff d_ff dim_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size mamba_d_ssm",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim "
    "sliding_window attention_window_size window_size mamba_chunk_size chunk_size index_head_dim index_topk",
    8: "head_dim d_head kv_channels dim_head v_head_dim qk_rope_head_dim qk_nope_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input state_size mamba_d_state "
    "ssm_state_size swa_head_dim laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads num_global_key_value_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads mamba_n_heads mamba_num_heads index_n_heads swa_num_attention_heads swa_num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num rotary_dim "
    "num_encoder_attention_heads num_decoder_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers o_groups",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks"
SIZE_OF |= dict.fromkeys([*DEPTHS.split(), "num_encoder_layers", "num_decoder_layers"], LAYERS)
NEVER_NONE = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
# What the sizes above cannot settle. A dotted key reaches into a nested config.
SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 16}
INDEXER |= {"indexer_compress_ratio": 4, "hc_lowrank": 8}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
EMU3_TOKENS = ["<|extra_200|>", "<image>", "<|image start|>", "<|image end|>", "<|visual token 000000|>"]
ASSISTANT = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
ASSISTANT |= tiny.GROUPED | {"vocab_size": tiny.VOCABULARY, "head_dim": 8, "global_head_dim": 8}
OWN_SETTINGS = {
    "blt": {"encoder_hash_byte_group_vocab": 64, "encoder_config.hidden_size_global": 32}
    | {"decoder_config.hidden_size_global": 32, "encoder_config.intermediate_size": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config.per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}},
        "vision_config.adapter_in_dim": 32,
        "vision_config.adapter_out_dim": 32,
        "audio_config.adapter_input_size": 32,
        "audio_config.adapter_out_dim": 32,
    },
    "dots3_note_text": {"per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}}},
    "emu3": {"vocabulary_map": {token: 590 + place for place, token in enumerate(EMU3_TOKENS)}},
    "gemma3n": {f"text_config.{key}": each for key, each in SHARING.items()}
    | {"vision_config.architecture": "test_resnet"},
    "gemma3n_text": SHARING,
    "gemma4_assistant": {"backbone_hidden_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": {f"text_config.{key}": each for key, each in INDEXER.items()},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 16], "attention_head_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
# These need more than text, so only prunelab tries to run them.
NOT_TEXT_ALONE = ("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody")


def families():
    return sorted(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def class_of(family):
    """A family that also reads images or sound is stored with its towers, as its publishers store it."""
    config = transformers.CONFIG_MAPPING[family]
    whole = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(family) if "text_config" in config.sub_configs else None
    return getattr(transformers, whole or auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])


def _shrunk(config, own, sizes):
    """Lists with an entry for each layer keep one of each kind."""
    depth, settings = getattr(config, "num_hidden_layers", None), {}
    for field in dataclasses.fields(config):
        key, value = field.name, vars(config).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            inner = {name.partition(".")[2]: each for name, each in own.items() if name.startswith(f"{key}.")}
            settings[key] = _shrunk(value, inner, sizes)
        elif key in sizes and (type(value) is int or (value is None and key in NEVER_NONE)):
            settings[key] = sizes[key] if value != 0 else 0
        elif (
            type(value) is int
            and value > 64
            and key.endswith(("intermediate_size", "hidden_size", "_rank", "channels"))
        ):
            settings[key] = 32
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            settings[key] = [sizes[key]] * LAYERS if key in sizes else (kinds * LAYERS)[:LAYERS]
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id"):
            settings[key] = ("pad_token_id", "bos_token_id", "eos_token_id").index(key)
        elif key.endswith(("token_id", "token_index")) and type(value) is int:
            settings[key] = min(value, tiny.VOCABULARY - 1)
        elif key == "is_decoder" and not config.is_encoder_decoder:
            settings[key] = True
        elif key == "model_type":
            settings[key] = value
    return type(config)(**settings | {key: each for key, each in own.items() if "." not in key})


def built(family, sizes=None, settings=None):
    own, model_class = OWN_SETTINGS.get(family, {}) | (settings or {}), class_of(family)
    usual = (
        model_class.config_class(text_config=ASSISTANT) if family == "gemma4_assistant" else model_class.config_class()
    )
    config = _shrunk(usual, own, SIZE_OF | (sizes or {}))
    with torch.device("meta"):
        assert model_class(config).num_parameters() < MOST_PARAMETERS, "not tiny"
    torch.manual_seed(0)
    module = model_class(config).eval()
    if family not in NOT_TEXT_ALONE:
        with torch.no_grad():
            assert module(input_ids=tiny.tokens(2, 32), use_cache=False).logits.isfinite().all()
    return module


def store(family, folder):
    built(family).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
