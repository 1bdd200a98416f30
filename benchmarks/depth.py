"""The memory that each step needs beyond the model's, at two depths of a random model as wide as SmolLM2-135M.

MALLOC_MMAP_THRESHOLD_=65536 python benchmarks/depth.py

That setting makes glibc hand back what is freed. Linux only.
"""

import argparse
import gc
from pkgutil import resolve_name

import torch
import transformers
from common.resident import resident_mib, take_peak_mib

from prunelab.calibration.batches import Calibration
from prunelab.hardware.devices import HOST
from prunelab.models.kinds.language import LanguageModel
from prunelab.specs.steps import STEPS
from prunelab.steps.base import StepInputs
from prunelab.structure.layers import parameter_bytes

MODEL, WINDOWS, WINDOW, MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 256, 2**20
SPARSITIES = {"channels": 0.25, "heads": 0.33, "head-channels": 0.25, "blocks": 0.25, "vocabulary": 0.25}
SPARSITIES |= {"experts": 0.25}
SHARED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 192}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("steps", nargs="*", default=list(SPARSITIES))
parser.add_argument("--depths", type=int, nargs=2, default=[4, 16])
args = parser.parse_args()


@torch.no_grad()
def measured(name, depth):
    """MiB of the weights, and of the step's peak above them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=depth)
    if name == "experts":
        config = transformers.MixtralConfig(**{key: getattr(config, key) for key in SHARED}, **MIXTURE)
    settings = {"sparsity": SPARSITIES[name]}
    if name == "head-channels":  # which takes no rotary positions
        config = transformers.GPT2Config(**{key: getattr(config, key) for key in SHARED[:-1]})
        name, settings = "heads", settings | {"unit": "channels"}
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    model = LanguageModel(module, transformers.AutoTokenizer.from_pretrained(MODEL))
    data = Calibration(torch.randint(config.vocab_size, (WINDOWS, WINDOW)))
    step = resolve_name(STEPS[name].implementation)(STEPS[name](**settings), StepInputs(lambda: data, HOST))
    gc.collect()  # or the model of the last call would be freed meanwhile
    weights, before = parameter_bytes(module) / MIB, resident_mib()
    take_peak_mib()
    step.apply(model, step.check(model, set()).tensors)
    return weights, take_peak_mib() - before


for name in args.steps:
    measured(name, 4)  # for what is loaded once
    (light, low), (heavy, high) = (measured(name, depth) for depth in args.depths)
    print(f"{name}: {low:.0f} MiB beyond {light:.0f} of weights, and {high:.0f} beyond {heavy:.0f}", flush=True)
