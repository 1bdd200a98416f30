"""The probe beside lm-eval's Hugging Face backend and transformers' `generate`, on the same prompts.

pip install lm-eval
python benchmarks/probing/probe.py --questions xquad.en.json [--parts formats,recovery,growth]

Both sides use torch's own matrix library.
"""

import argparse
import resource
import time
from dataclasses import replace

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from prunelab.data.questions.probe import load_sources
from prunelab.evaluate.backend import Decoding
from prunelab.evaluate.prompts import Prompter, stop_tokens
from prunelab.evaluate.questions.items import make_items
from prunelab.hardware.devices import pick_device
from prunelab.hardware.kernels import use_fast_linears
from prunelab.models.kinds.language import load_language_model
from prunelab.models.source import locate
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.suites.questions import BATCH_QUESTIONS, QuestionRunner
from prunelab.specs.probing import Prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--questions", required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--limit", type=int, default=40)
parser.add_argument("--recovery-limit", type=int, default=5)
parser.add_argument("--batch-sizes", default="1,4,16", help="that lm-eval may choose from")
parser.add_argument("--parts", default="formats,recovery")
args = parser.parse_args()

device = pick_device("auto")
model = load_language_model(locate(args.model), torch.float32)
module, prompter = model.module.to(device), Prompter(model.tokenizer, Prompts())
use_fast_linears(module, False)
(questions,) = load_sources([args.questions]).questions
items, budget = make_items(questions, args.limit, 0), prompter.budget(questions.questions)
stops, backend = stop_tokens(model.tokenizer, module), InProcess(model)
reader, asker = backend.reader, QuestionRunner(backend, prompter, Decoding(budget))
batch_size = BATCH_QUESTIONS["cpu" if device.type == "cpu" else "gpu"]


def open_and_choice(part):
    """The two formats that the peer has too."""
    queries = [replace(asker.query(item), listed=None) for item in part]
    batches = [queries[start : start + batch_size] for start in range(0, len(queries), batch_size)]
    return [reply for batch in batches for reply in backend.answer(batch, prompter, asker.decoding)]


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def formats():
    before = reader.tokens_read
    replies, ours = timed(lambda: open_and_choice(items))
    print(f"prunelab: {ours:.1f} s, {reader.tokens_read - before} tokens, {len(items)} questions")
    prompts = [prompter.text(item.question) for item in items]
    choices = [
        Instance("loglikelihood", {}, (p, each), 0)
        for p, item in zip(prompts, items, strict=True)
        for each in item.options
    ]
    options = {"until": ['"', "\n"], "max_gen_toks": budget, "do_sample": False}
    opens = [Instance("generate_until", {}, (prompt, options), 0) for prompt in prompts]
    times = []
    for size in map(int, args.batch_sizes.split(",")):
        peer = HFLM(module, tokenizer=model.tokenizer, batch_size=size)
        scores, choosing = timed(lambda peer=peer: peer.loglikelihood(choices, disable_tqdm=True))
        texts, saying = timed(lambda peer=peer: peer.generate_until(opens, disable_tqdm=True))
        times.append((choosing, saying))
        print(f"lm-eval, batch {size}: choice {choosing:.1f} s, open {saying:.1f} s", flush=True)
    gaps = np.abs(np.ravel([reply.scores.sums for reply in replies]) - [score for score, _ in scores])
    same = sum(text.strip() == reply.greedy.text for text, reply in zip(texts, replies, strict=True))
    print(f"{(gaps < 1e-3).sum()} of {gaps.size} scores within 1e-3; {same} of {len(items)} outputs equal")
    print(f"open + choice: {np.min(times, axis=0).sum() / ours:.1f}× as fast as lm-eval's best batch size for each")


def recovery():
    part = items[: args.recovery_limit]
    queries = [replace(asker.query(item), listed=None, options=()) for item in part]
    prompts = prompter.encode([query.prompt for query in queries])

    def branch():
        return [reply.beams[0] for reply in backend.answer(queries, prompter, Decoding(budget, beams=5, samples=10))]

    def generate(prompt):
        tokens, options = torch.tensor([prompt], device=device), {"max_new_tokens": budget, "eos_token_id": stops}
        module.generate(tokens, do_sample=True, top_p=0.95, top_k=0, num_return_sequences=10, **options)
        return module.generate(tokens, do_sample=False, num_beams=5, num_return_sequences=5, **options)[
            0, len(prompt) :
        ]

    beams, ours = timed(branch)
    expected, theirs = timed(lambda: [generate(prompt).tolist() for prompt in prompts])
    same = sum(mine == prompter.decode(other) for mine, other in zip(beams, expected, strict=True))
    print(f"beams and samples: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.1f}×")
    print(f"{same} of {len(beams)} top beams equal")


def growth():
    for count in (args.limit, 10 * args.limit):
        many, start, before = make_items(questions, count, 0), time.perf_counter(), reader.tokens_read
        for first in range(0, count, args.limit):
            open_and_choice(many[first : first + args.limit])
        peak, tokens = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, reader.tokens_read - before
        print(f"{count} questions: {time.perf_counter() - start:.1f} s, {tokens} tokens, peak {peak:.0f} MiB")


for part in args.parts.split(","):
    {"formats": formats, "recovery": recovery, "growth": growth}[part]()
