"""Perplexity that can be compared between models whose vocabularies differ."""

from pathlib import Path

import numpy as np
import torch
import transformers

from prunelab.data.text.windows import TextRequest
from prunelab.hardware.devices import pick_device
from prunelab.hardware.kernels import use_fast_linears
from prunelab.stats import paired_ratio


@torch.no_grad()
def losses(export, dense, text, window, count):
    """For each window of the `dense` model's tokens: the export's loss on that text, for each of those tokens."""
    path, device = Path(export), pick_device("auto")
    where, file = (path.parent, {"gguf_file": path.name}) if path.suffix == ".gguf" else (export, {})
    model = transformers.AutoModelForCausalLM.from_pretrained(where, dtype=torch.float32, **file).to(device)
    use_fast_linears(model)
    own = transformers.AutoTokenizer.from_pretrained(where, **file)
    whole, found = transformers.AutoTokenizer.from_pretrained(dense), []
    for row in TextRequest("text", str(text), count).windows(whole, window):
        tokens = torch.tensor([own(whole.decode(row), add_special_tokens=False)["input_ids"]], device=device)
        found.append(float(model(tokens, labels=tokens).loss) * (tokens.shape[1] - 1) / (window - 1))
    return found


def beside(shrunk, by_hand):
    ratio, low, high = paired_ratio(np.exp(shrunk), np.exp(by_hand))
    return f"perplexity {np.exp(np.mean(shrunk)):.2f}, {ratio:.3f}× [{low:.3f}, {high:.3f}] the recipe's"
