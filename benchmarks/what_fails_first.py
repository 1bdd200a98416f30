"""One model at several bits a weight and under Wanda, by each suite of the probe.

python benchmarks/what_fails_first.py --data DATA --work DIR

The quantised models are GGUF files in llama.cpp, so PRUNELAB_LLAMA_CPP should name a build for this CPU. No text that
is asked is in the calibration.
"""

import argparse
import json
from pathlib import Path

from common import broad_text
from common.resumable import run, step

from prunelab.models.kinds.language import load_tokenizer
from prunelab.models.source import locate
from prunelab.results.base import ClusteredDifference, in_points

WINDOW = 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", type=Path, required=True, help="the folder of the public data sets")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
parser.add_argument("--models", default="4,3,2.5,wanda", help="bits a weight, or wanda for 50%% sparsity")
parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, to calibrate on")
parser.add_argument("--suites", default="answers,reasoning,tools,context", help="none only makes the models")
args = parser.parse_args()

work = args.work.resolve()
work.mkdir(parents=True, exist_ok=True)
text, questions, problems = work / "calibration.txt", work / "questions.json", work / "problems.jsonl"
mixture = broad_text.calibration(args.data, load_tokenizer(locate(args.model)), args.windows + 2, WINDOW)
text.write_text(mixture, encoding="utf-8")
questions.write_text(json.dumps({"data": broad_text.articles(args.data, "en")[24:]}), encoding="utf-8")
rows = (args.data / "gsm8k/test-300.jsonl").read_text(encoding="utf-8").splitlines()
problems.write_text("\n".join(row for row in rows if json.loads(row)["question"][:60] not in mixture), encoding="utf-8")
SUITES = {
    "answers": {"data": str(questions), "language": "en", "limit": 120, "recovery": False},
    "reasoning": {"data": str(problems), "limit": 50, "max_new_tokens": 256, "recovery": False},
    "tools": {"suite": "tools", "max_new_tokens": 96},
    "context": {"suite": "context", "context": 4096},
}


def made(name):
    out = work / ("wanda" if name == "wanda" else f"{name}-bits.gguf")
    own = step("zeros", 0.5, method="wanda") if name == "wanda" else step("quantise", bits=float(name))
    reading = {"calibration": str(text), "calibration_order": "first", "calibration_samples": args.windows}
    if not out.exists():
        run(work, kind="prune", model=args.model, steps=[own], out=str(out), window=WINDOW, **reading)
    return str(out)


def figures(result):
    if calls := result.get("tool_calls"):
        return ", ".join(f"{key} {rate['count']} of {rate['total']}" for key, rate in calls.items())
    return "; ".join(
        f"{form} {result['dense'][form]:.1%} → {result['pruned'][form]:.1%}, "
        f"drop {in_points(ClusteredDifference(**result['drops'][form]), '')}"
        for form in ("choice", "open")
    )


models = list(map(made, args.models.split(",")))
for suite in filter(SUITES.get, args.suites.split(",")):
    for model in models:
        serving = {"concurrency": 8} if model.endswith(".gguf") and suite != "context" else {}
        spec = {"kind": "probe", "model": args.model, "pruned": model, "dtype": "bfloat16"} | SUITES[suite] | serving
        (result,) = run(work, **spec)["results"]
        print(f"{suite}, {result['label']}, {result['items']} items: {figures(result)}", flush=True)
