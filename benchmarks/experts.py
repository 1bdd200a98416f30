"""A quarter of a mixture's experts removed, beside REAP's rule in a plain script, on the same tokens.

python benchmarks/experts.py --data DATA --work DIR
"""

import argparse
import math
from pathlib import Path

import torch
import transformers
from common import same_text
from common.resumable import remembered, run, stage_seconds

from prunelab.hardware.devices import pick_device
from prunelab.hardware.kernels import use_fast_linears

SPARSITY, WINDOW, CALIBRATION, TEST = 0.25, 512, 16, 12

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="holds text/c4-sample.txt and text/wikitext2-test.txt")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--sides", default="prunelab,peer", help="and shrink")
args = parser.parse_args()
texts = {"calibration": args.data / "text/c4-sample.txt", "perplexity": args.data / "text/wikitext2-test.txt"}


@torch.no_grad()
def reap():
    """Lasby et al., 2025: drop the experts with the least mean of gate × output norm over the tokens routed there."""
    tokenizer, device = transformers.AutoTokenizer.from_pretrained(args.model), pick_device("auto")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    use_fast_linears(model)

    def windows(name, count):
        tokens = tokenizer(texts[name].read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        return torch.tensor(tokens[: count * WINDOW], device=device).view(count, 1, WINDOW)

    mixtures, total = [layer.block_sparse_moe for layer in model.model.layers], model.config.num_local_experts
    sums = {each.experts: torch.zeros(2, total, device=device) for each in mixtures}

    def watch(experts, given):
        x, choices, gates = given
        for expert in range(total):
            rows, slots = (choices == expert).nonzero().T
            gate, up = (x[rows] @ experts.gate_up_proj[expert].T).chunk(2, -1)
            norms = ((experts.act_fn(gate) * up) @ experts.down_proj[expert].T).norm(dim=1)
            sums[experts][0, expert] += (gates[rows, slots] * norms).sum()
            sums[experts][1, expert] += len(rows)

    hooks = [each.experts.register_forward_pre_hook(watch) for each in mixtures]
    for window in windows("calibration", CALIBRATION):
        model.model(window)
    for mixture, hook in zip(mixtures, hooks, strict=True):
        hook.remove()
        saliency, count = sums[mixture.experts]
        kept = (saliency / count.clamp(min=1)).topk(round((1 - SPARSITY) * total)).indices.sort().values
        for parameter in mixture.parameters():
            parameter.data = parameter[kept]
        mixture.router.num_experts = mixture.experts.num_experts = len(kept)
    rows = windows("perplexity", TEST)
    return math.exp(
        sum(float(torch.nn.functional.cross_entropy(model(row).logits[0, :-1], row[0, 1:])) for row in rows) / TEST
    )


if "prunelab" in args.sides:
    sizes = {
        "window": WINDOW,
        "calibration_samples": CALIBRATION,
        "calibration_order": "first",
        "perplexity_windows": TEST,
    }
    spec = {"kind": "prune", "model": args.model, "structure": "experts", "sparsity": SPARSITY} | sizes
    result = run(args.work, **spec, **{key: str(path) for key, path in texts.items()}, out=str(args.work / "experts"))
    dense, pruned = result["dense"], result["pruned"]
    left = f"{pruned['parameters'] / dense['parameters']:.1%} of the parameters"
    print(f"prunelab: perplexity {dense['perplexity']:.2f} → {pruned['perplexity']:.2f}, with {left}", flush=True)
if "prunelab" in args.sides and "shrink" in args.sides:  # given only the text and the budget
    budget = {"size": pruned["parameters"] / dense["parameters"], "use": "vocabulary,channels,heads,blocks,experts"}
    reading = {"calibration": str(texts["calibration"]), "window": WINDOW, "calibration_samples": CALIBRATION}
    shrunk = run(args.work, kind="shrink", model=args.model, **budget, **reading, out=str(args.work / "shrunk"))
    print(stage_seconds(shrunk), flush=True)
    found = [same_text.losses(each["out"], args.model, texts["perplexity"], WINDOW, TEST) for each in (shrunk, result)]
    print(f"shrink: {same_text.beside(*found)}", flush=True)
if "peer" in args.sides:
    print(f"REAP: perplexity {remembered(args.work, 'reap', reap):.2f}")
