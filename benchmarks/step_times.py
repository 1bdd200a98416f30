"""Seconds that each step takes alone, on the ViT of vit_structures.py and on SmolLM2-135M. Run it on a quiet machine.

python benchmarks/step_times.py --vit vit --data DATA --work DIR [--only heads blocks]
"""

import argparse
from pathlib import Path

from common.resumable import run, stage_seconds, step

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--vit", required=True)
parser.add_argument("--data", type=Path, required=True, help="holds cifar10/, text/ and xquad/")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--only", nargs="*", default=["channels", "heads", "blocks", "tokens", "vocabulary"])
args = parser.parse_args()

VIT = {"model": args.vit, "data": str(args.data / "cifar10"), "test_size": 64}
LANGUAGE = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "calibration": "answers", "calibration_samples": 48}
LANGUAGE |= {"calibration_questions": str(args.data / "xquad/xquad.en.json"), "window": 512}
BOTH = [step("channels", 0.33), step("heads", 0.33), step("blocks", 0.25)]
VOCABULARY = step("vocabulary", 0.25, calibration=str(args.data / "text/c4-sample.txt"))
MODELS = {"vit": (VIT, [*BOTH, step("tokens", 0.3)]), "language": (LANGUAGE, [*BOTH, VOCABULARY])}

for name, (settings, steps) in MODELS.items():
    for each in (each for each in steps if each["step"] in args.only):
        label = f"{name}-{each['step']}"
        result = run(args.work, kind="prune", steps=[each], **settings, out=str(args.work / label))
        print(f"{label}: {stage_seconds(result)}", flush=True)
