"""Divergence on prompts without answers, beside a plain loop of `generate` and forward passes over all the vocabulary.

python benchmarks/probing/divergence.py --pruned FOLDER --prompts user-oriented.jsonl [--parts speed,growth]

Both sides use torch's own matrix library, and have both models loaded. Ours writes and reads its files.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.data.questions.probe import load_probe_data
from prunelab.evaluate.prompt_sets import prompt_set
from prunelab.evaluate.prompts import Prompter
from prunelab.hardware.devices import pick_device
from prunelab.hardware.kernels import use_fast_linears
from prunelab.models.kinds.language import load_language_model, position_limit
from prunelab.models.source import locate
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.suites.replies import BATCH_PROMPTS, OriginalReplies, compare_replies
from prunelab.specs.jobs import ProbeSpec
from prunelab.specs.probing import Prompts
from prunelab.verdicts.divergence import divergence_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prompts", required=True)
parser.add_argument("--pruned", required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--limit", type=int, default=100)
parser.add_argument("--max-new-tokens", type=int, default=128)
parser.add_argument("--batch-sizes", default="16,32,64", help="that the plain loop may choose from")
parser.add_argument("--sorted-batch-sizes", default="32", help="the same, with the prompts sorted by length")
parser.add_argument("--parts", default="speed")
args = parser.parse_args()

device, budget = pick_device("auto"), args.max_new_tokens
dense, pruned = (load_language_model(locate(name), torch.float32) for name in (args.model, args.pruned))
for model in (dense, pruned):
    use_fast_linears(model.module.to(device), False)
tokenizer, prompter = dense.tokenizer, Prompter(dense.tokenizer, Prompts())
everything = load_probe_data(ProbeSpec(model=args.model, pruned=args.pruned, data=[args.prompts])).prompts


def chosen(limit):
    return prompt_set(everything, [(prompter, position_limit(dense.module.config))], budget, limit, 0, print)


def ours(prompts, batch_size=BATCH_PROMPTS):
    with tempfile.TemporaryDirectory() as folder:
        replies = OriginalReplies(prompts, prompter, Checkpoints(Path(folder)))
        replies.write(InProcess(dense), batch_size)
        records = compare_replies(replies, InProcess(pruned), tokenizer, "pruned", batch_size, NOT_KEPT)
        return records, sum(path.stat().st_size for path in Path(folder).iterdir())


@torch.no_grad()
def plain(prompts, size):
    """Each token's KL and whether its top is the same, and both models' replies."""
    kl, same, said = [], [], {}
    for start in range(0, len(prompts), size):
        batch = prompts[start : start + size]
        texts = [prompter.rendered(each.messages) for each in batch]
        given = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
        given, width = given.to(device), given["input_ids"].shape[1]
        whole, own = (each.module.generate(**given, max_new_tokens=budget, do_sample=False) for each in (dense, pruned))
        is_end = whole[:, width:] == tokenizer.eos_token_id
        counted = is_end.cumsum(1) - is_end.long() == 0
        mask = torch.cat([given["attention_mask"], counted.long()], 1)[:, :-1]
        inputs = {"input_ids": whole[:, :-1], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        logits = [
            each.module(**inputs, logits_to_keep=counted.shape[1], use_cache=False).logits for each in (dense, pruned)
        ]
        for row, prompt in enumerate(batch):
            p, q = (each[row, counted[row]].log_softmax(1) for each in logits)
            kl += (p.exp() * (p - q)).sum(1).tolist()
            same += (p.argmax(1) == q.argmax(1)).tolist()
            said[prompt.id] = [prompter.decode_whole(each[row, width:]) for each in (whole, own)]
    return kl, same, said


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def speed():
    prompts = chosen(args.limit)
    (records, stored), seconds = timed(lambda: ours(prompts))
    found = divergence_of(records)
    print(f"prunelab: {seconds:.1f} s, {found.tokens} tokens compared, {stored / found.tokens:.0f} bytes a token")
    print(
        f"  KL {found.kl:.5f} ± {found.kl_error:.5f}, p99 {found.kl_p99:.4f}, same top {found.same_top:.5f}", flush=True
    )
    in_order, times = [each for each in everything if each in prompts.prompts], {}
    loops = [
        ("in the file's order", in_order, args.batch_sizes),
        ("sorted by length", prompts.prompts, args.sorted_batch_sizes),
    ]
    for name, order, sizes in loops:
        for size in map(int, filter(None, sizes.split(","))):
            (kl, same, said), taken = timed(lambda order=order, size=size: plain(order, size))
            times.setdefault(name, []).append(taken)
            equal = sum(
                said[prompt.id] == [each.dense.text, each.pruned.text]
                for prompt, each in zip(prompts.prompts, records, strict=True)
            )
            print(f"plain, {name}, batch {size}: {taken:.1f} s, {equal} of {len(records)} pairs of replies equal")
            p99 = np.quantile(kl, 0.99, method="inverted_cdf")
            print(f"  KL {np.mean(kl):.5f}, p99 {p99:.4f}, same top {np.mean(same):.5f}", flush=True)
    for name, each in times.items():
        print(f"{min(each) / seconds:.1f}× as fast as the plain loop {name}, at its best batch size")


def growth():
    """Copies of the same prompts, each with a number of its own, so that every batch is alike."""
    first = chosen(args.limit)
    for copies in (1, 4):
        many = [
            replace(each, id=f"{each.id}/{copy}", messages=({"role": "system", "content": str(copy)}, *each.messages))
            for copy in range(copies)
            for each in first.prompts
        ]
        _, seconds = timed(
            lambda many=many, copies=copies: ours(
                replace(first, prompts=many, lengths=first.lengths * copies), args.limit
            )
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{len(many)} prompts: {seconds:.1f} s, peak {peak:.0f} MiB", flush=True)


for part in args.parts.split(","):
    {"speed": speed, "growth": growth}[part]()
