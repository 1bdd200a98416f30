"""Method auto for a language model, beside Wanda and SparseGPT, and what each of its steps adds.

python benchmarks/answers.py --data DATA --work DIR [--only NAME ...] [--development]
"""

import argparse
import json
from pathlib import Path

from common.resumable import answer_figures, run

import prunelab
from prunelab.data.questions.probe import load_sources
from prunelab.evaluate.questions.items import make_items
from prunelab.report.compare import compare_runs
from prunelab.report.text import points

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="holds text/, xquad/ and tydiqa/")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--dtype", default="auto")
parser.add_argument("--only", nargs="*")
parser.add_argument("--development", action="store_true", help="probe the XQuAD questions that are left over")
args = parser.parse_args()

MODEL = {"model": args.model, "dtype": args.dtype}
XQUAD, TYDIQA = str(args.data / "xquad/xquad.en.json"), str(args.data / "tydiqa/tydiqa-goldp-dev-english.json")
C4 = {"calibration": str(args.data / "text/c4-sample.txt"), "calibration_samples": 90}  # as many tokens as OWN
OWN = {"calibration": "answers", "calibration_questions": XQUAD, "calibration_samples": 128}
VARIANTS = {
    "wanda-c4": {"method": "wanda"} | C4,
    "sparsegpt-c4": {"method": "sparsegpt"} | C4,
    "wanda-answers": {"method": "wanda"} | OWN,
    "sparsegpt-answers": {"method": "sparsegpt"} | OWN,
    "search": {"method": "auto", "allocation": "search", "refit": False} | OWN,
    "auto-16": {"method": "auto"} | OWN | {"calibration_samples": 16},
    "auto": {"method": "auto"} | OWN,
    "distilled": {"method": "auto", "distil_epochs": 2} | OWN,
}
STEPS = [("wanda-c4", "wanda-answers"), ("sparsegpt-c4", "sparsegpt-answers"), ("sparsegpt-answers", "search")]
STEPS += [("sparsegpt-answers", "auto"), ("auto", "distilled"), ("wanda-c4", "auto"), ("sparsegpt-c4", "auto")]
SETS = {"xquad": (XQUAD, 300), "tydiqa": (TYDIQA, None)}


def left_over():
    """A file of the XQuAD questions whose passages the final set lacks. The probe then drops the calibration's too."""
    data, limit = SETS["xquad"]
    (questions,) = load_sources([data]).questions
    final = {item.question.cluster for item in make_items(questions, limit, seed=0)}
    lines = [
        json.dumps({"id": each.id, "passage": each.passage, "question": each.question, "answers": each.answers})
        for each in questions.questions
        if each.cluster not in final
    ]
    args.work.mkdir(parents=True, exist_ok=True)
    (path := args.work / "development.en.jsonl").write_text("\n".join(lines))
    return str(path)


sets = {"development": (left_over(), None)} if args.development else SETS
probes = {}
for name in args.only or VARIANTS:
    text = {"perplexity": str(args.data / "text/wikitext2-test.txt"), "perplexity_windows": 8, "window": 512}
    pruned = run(args.work, **MODEL, kind="prune", sparsity=0.5, out=str(args.work / name), **text, **VARIANTS[name])
    print(f"{name}: perplexity {pruned['dense']['perplexity']:.1f} → {pruned['pruned']['perplexity']:.1f}")
    for label, (data, limit) in sets.items():
        # One budget for all, since a model's calibration passages are left out of the set that it follows.
        asked = {"data": data, "limit": limit, "recovery": False, "max_new_tokens": 16}
        probes[name, label] = run(args.work, **MODEL, kind="probe", pruned=pruned["out"], **asked)
        (result,) = probes[name, label]["results"]
        for line in answer_figures(result):
            print(f"  {label} {line}", flush=True)

for before, after in STEPS:
    for label in sets:
        if (before, label) in probes and (after, label) in probes:
            pair = (prunelab.open_run(probes[name, label]["path"]) for name in (before, after))
            rows = compare_runs(*pair).differences
            gains = ", ".join(f"{row.what.rpartition(' ')[2]} {points(row.paired)}" for row in rows)
            print(f"{after} over {before}, {label}: {gains}")
