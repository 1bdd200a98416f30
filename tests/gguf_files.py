"""A plain GGUF writer for Llama models with a byte-level BPE tokenizer, and what tests need to run llama.cpp.

It writes float32, as prunelab does not, so that a server can be held to transformers' very answers.
"""

import ctypes
import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from prunelab.probe.servers.process import find_program

# A required llama.cpp that is missing fails the tests that need it, with the product's own message.
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server", path=os.environ.get("PRUNELAB_LLAMA_CPP") or None)
    and os.environ.get("PRUNELAB_REQUIRE_LLAMA_CPP") != "1",
    reason="needs llama.cpp's llama-server, on PATH or in the folder that PRUNELAB_LLAMA_CPP names",
)


def rounded_by_ggml(weight, type_name, importance):
    """As `llama-quantize` rounds it, given the mean square of each input."""
    programs = Path(find_program("llama-quantize")).resolve().parent
    if not (libraries := [*programs.glob("libggml-base.*"), *programs.parent.glob("lib/libggml-base.*")]):
        pytest.skip("this llama.cpp has no shared libraries")
    kind, values, importance = gguf.GGMLQuantizationType[type_name], weight.numpy(), importance.numpy()
    data = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (values, data, importance)]
    sizes = map(ctypes.c_int64, (0, *values.shape))
    ctypes.CDLL(str(libraries[0])).ggml_quantize_chunk(int(kind), *pointers[:2], *sizes, pointers[2])
    return torch.from_numpy(gguf.dequantize(data, kind))


def tiny_gguf(model, path):
    """Of a `tiny.language_model()`, in float32 so that it answers as its original does."""
    write_gguf(model.module, model.tokenizer, path, "gpt-2", "f32")
    return str(path)


def write_gguf(module, tokenizer, path, pre_tokenizer, kind):
    config = module.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("Only Llama models with unscaled rotary embeddings can be written.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type({"f16": gguf.LlamaFileType.MOSTLY_F16, "f32": gguf.LlamaFileType.ALL_F32}[kind])
    _add_shape(writer, config)
    _add_tokenizer(writer, tokenizer, config.vocab_size, pre_tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():  # a tied head is listed once, and llama.cpp ties it again
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves; llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(weight.shape)
        dtype = torch.float16 if kind == "f16" and weight.dim() > 1 else torch.float32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().to(dtype).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer, tokenizer, size, pre_tokenizer):
    pieces, kinds = [f"[PAD{token}]" for token in range(size)], [gguf.TokenType.UNUSED] * size
    for piece, token in tokenizer.get_vocab().items():
        pieces[token], kinds[token] = piece, gguf.TokenType.NORMAL
    for token, added in tokenizer.added_tokens_decoder.items():
        kinds[token] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
