"""A language model with a quarter of its parameters gone, in stock transformers, beside optipfair.

pip install optipfair
python benchmarks/language_structures.py --data DATA --work DIR [--only NAME ...]

The recipes were chosen on XQuAD. The figures are from all of TyDiQA's English questions, which no step reads.
"""

import argparse
from pathlib import Path

import torch
import transformers
from common.resumable import answer_figures, run, stage_seconds, step

MODEL, LEFT = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.75

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", type=Path, required=True, help="holds text/, xquad/ and tydiqa/")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--only", nargs="*", default=["optipfair", "repaired", "distilled", "shrunk", "shrunk-distilled"])
args = parser.parse_args()

CUTS = [step("vocabulary", 0.25, calibration=str(args.data / "text/c4-sample.txt")), step("channels", 0.335)]
RECIPES = {"repaired": CUTS, "distilled": [*CUTS, step("distil", epochs=2, samples=128)]}
OWN = {"calibration": "answers", "calibration_questions": str(args.data / "xquad/xquad.en.json")}
OWN |= {"calibration_samples": 48, "window": 512}
TYDIQA = {"data": str(args.data / "tydiqa/tydiqa-goldp-dev-english.json"), "recovery": False, "max_new_tokens": 16}


def stock(name):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def optipfair_to(out):
    """Its default rule, on as many of the MLPs' channels as it takes."""
    import optipfair

    model = stock(MODEL)
    mlps = sum(each.numel() for name, each in model.named_parameters() if ".mlp." in name)
    percentage = 100 * (1 - LEFT) * model.num_parameters() / mlps
    optipfair.prune_model(model, pruning_percentage=percentage, show_progress=False).save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(out)


for name in args.only:
    out = args.work / name
    if name in RECIPES:
        pruned = run(args.work, kind="prune", model=MODEL, steps=RECIPES[name], **OWN, out=str(out))
        print(stage_seconds(pruned), flush=True)
    elif name.startswith("shrunk"):  # given only the budget
        use = "channels,heads,blocks,vocabulary" + ",distil" * name.endswith("distilled")
        budget = {"size": LEFT, "use": use, "data": OWN["calibration_questions"]}
        print(stage_seconds(run(args.work, kind="shrink", model=MODEL, **budget, out=str(out))), flush=True)
    elif not out.exists():
        optipfair_to(out)
    left = stock(out).num_parameters() / stock(MODEL).num_parameters()
    (result,) = run(args.work, kind="probe", model=MODEL, pruned=str(out), **TYDIQA)["results"]
    print(f"{name}: {left:.1%} of the parameters keep {result['pruned']['open'] / result['dense']['open']:.1%} of open")
    for line in answer_figures(result):
        print(f"  {line}", flush=True)
