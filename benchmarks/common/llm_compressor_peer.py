"""One of llm-compressor's recipes, in a process of its own, since it pins other versions than prunelab's.

python llm_compressor_peer.py MODEL TYPE RECIPE WINDOWS.npy OUT CLOCK prints the seconds from loading to the folder.
"""

import sys
import time

import numpy as np
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier

name, kind, recipe, windows, out, clock = sys.argv[1:]
rows, parts, start = np.load(windows), recipe.split("+"), getattr(time, clock)()
with load_quantizable_moe():
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

scheme = preset_name_to_scheme("FP8_DYNAMIC" if kind == "FP8" else kind, ["Linear"])
if "imatrix" in parts:
    scheme.weights.observer = "nvfp4_expanded_imatrix" if kind.startswith("NVFP4") else "imatrix_mse"
settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", "re:.*router.*"]}
modifiers = [(GPTQModifier if "gptq" in parts else QuantizationModifier)(**settings)]
if "awq" in parts:
    # It has no mappings of its own for Granite 4's MLP.
    attention = AWQMapping("re:.*input_layernorm$", ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"])
    mlp = AWQMapping("re:.*post_attention_layernorm$", ["re:.*input_linear$"])
    modifiers.insert(0, AWQModifier(mappings=[attention, mlp]))

oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": np.ones_like(rows).tolist()}),
    recipe=modifiers,
    max_seq_length=rows.shape[1],
    num_calibration_samples=len(rows),
    moe_calibrate_all_experts="routed" not in parts,
    pipeline="datafree" if parts == ["nearest"] and kind != "NVFP4" else "sequential",  # NVFP4 needs input ranges.
)
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
print(getattr(time, clock)() - start)
