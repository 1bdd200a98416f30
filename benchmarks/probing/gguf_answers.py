"""How often a GGUF file, through llama.cpp, gives the greedy answer of the transformers model that it was made from.

prunelab prune --model HuggingFaceTB/SmolLM2-135M-Instruct --out f16.gguf
python benchmarks/probing/gguf_answers.py --gguf f16.gguf --questions xquad.en.json
"""

import argparse

import torch

from prunelab.data.questions.probe import load_sources
from prunelab.evaluate.backend import Decoding, Query
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.questions.items import make_items
from prunelab.hardware.devices import pick_device
from prunelab.models.kinds.language import load_language_model
from prunelab.models.source import locate
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.servers.opening import serving
from prunelab.specs.probing import Prompts, ServerSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gguf", required=True)
parser.add_argument("--questions", required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--limit", type=int, default=100)
args = parser.parse_args()

device, model = pick_device("auto"), load_language_model(locate(args.model), torch.float32)
model.module.to(device)
prompter, (questions,) = Prompter(model.tokenizer, Prompts()), load_sources([args.questions]).questions
chosen = [item.question for item in make_items(questions, args.limit, 0)]
queries = [Query(each.id, each.passage, prompter.text(each)) for each in chosen]
decoding = Decoding(prompter.budget(questions.questions))
expected = InProcess(model).answer(queries, prompter, decoding)
context = max(prompter.lengths([each.prompt for each in queries])) + decoding.budget + 1
with serving(args.gguf, ServerSettings(), prompter, device, context, None, print) as backend:
    got = backend.answer(queries, prompter, decoding)
others = [(a.greedy, b.greedy) for a, b in zip(expected, got, strict=True) if a.greedy != b.greedy]
print(f"{len(queries) - len(others)} of {len(queries)} greedy answers are equal.", *others, sep="\n")
