"""What a server should say, worked out with plain transformers."""

from functools import cache

import pytest
import torch

from prunelab.evaluate.backend import Completion, Query, ReferenceReply
from prunelab.evaluate.kl import sample_distributions
from prunelab.evaluate.prompts import Prompter, common_length
from prunelab.specs.probing import Prompts
from tests import tiny

END = 2
PASSAGE = "The river runs through the old town, under seven bridges, and into the sea."
OPTIONS = ["the sea", "the old", "世", "seven"]


@cache
def dense():
    """It often ends its turn, writes a quote, or writes half a character."""
    model = tiny.language_model(tie_word_embeddings=False)
    model.module.lm_head.weight[END] *= 2.4
    for token in model.tokenizer('"', add_special_tokens=False)["input_ids"]:
        model.module.lm_head.weight[token] *= 1.8
    return model


@cache
def damaged():
    model = tiny.language_model(tie_word_embeddings=False)
    model.module.load_state_dict(dense().module.state_dict())
    weight = model.module.model.layers[1].mlp.down_proj.weight
    weight[weight.abs() < 0.12] = 0
    return model


def prompter():
    return Prompter(dense().tokenizer, Prompts())


def queries(count=5):
    """The last has a token that spans the join, no second prompt, and a passage of its own."""
    asked = []
    for number in range(count - 1):
        turn = f"{PASSAGE} What is number {number}?"
        listed = f"{turn} {OPTIONS}"
        texts = [prompter().conversation([each]) + 'The answer is "' for each in (turn, listed)]
        chats = [
            [{"role": "user", "content": each}, {"role": "assistant", "content": 'The answer is "'}]
            for each in (turn, listed)
        ]
        asked.append(Query(str(number), PASSAGE, texts[0], OPTIONS, number % 4, texts[1], *chats))
    return [*asked, Query("join", "", "It runs into ", OPTIONS, 3, messages=[{"role": "user", "content": "It runs"}])]


def log_probs(model, tokens):
    return model.module(torch.tensor([tokens])).logits[0].log_softmax(-1)


def greedy(model, prompt, budget, ends=""):
    reply = []
    while len(reply) < budget:
        reply.append(int(log_probs(model, prompt + reply)[-1].argmax()))
        if reply[-1] == END or any(end in model.tokenizer.decode(reply[-1:]) for end in ends):
            return reply, True
    return reply, False


def completion(model, text, budget, free=False):
    own = Prompter(model.tokenizer, Prompts())
    reply, ended = greedy(model, own.encode([text])[0], budget, "" if free else '"\n')
    return Completion(own.decode_whole(reply) if free else own.decode(reply), ended)


def check_scores(model, query, scores, ranked=True):
    own = Prompter(model.tokenizer, Prompts())
    prompt, *wholes = own.encode([query.prompt, *(own.joined(query.prompt, each) for each in query.options)])
    fork = common_length([prompt, *wholes])
    tables = [log_probs(model, whole) for whole in wholes]
    sums = [sum(float(t[at - 1, w[at]]) for at in range(fork, len(w))) for t, w in zip(tables, wholes, strict=True)]
    assert scores.sums == pytest.approx(sums, abs=0.05)
    assert scores.lengths == [len(whole) - fork for whole in wholes]
    if not ranked:
        assert scores.gold is None
        return
    gold, table = wholes[query.gold], tables[query.gold]
    places = range(common_length([prompt, gold]), len(gold))
    # llama.cpp's cache is in float16, which may swap near neighbours.
    low, high = (
        [int((table[at - 1] >= table[at - 1, gold[at]] + gap).sum()) for at in places] for gap in (0.02, -0.02)
    )
    assert max(low[0], 1) <= scores.gold.first_rank <= high[0]
    assert max(low) <= scores.gold.worst_rank <= max(high)
    assert scores.gold.first_token == model.tokenizer.decode([gold[places[0]]])
    assert scores.gold.log_probability == pytest.approx(sum(float(table[at - 1, gold[at]]) for at in places), abs=0.05)


@cache
def references(budget):
    found = []
    for prompt in prompter().encode([query.prompt for query in queries()]):
        reply, _ = greedy(dense(), prompt, budget)
        rows = log_probs(dense(), prompt + reply)[len(prompt) - 1 : -1]
        found.append(ReferenceReply(prompt, reply, sample_distributions(rows, torch.full([len(reply)], 0.5))))
    return found


def divergences(model, reference):
    whole, start = reference.prompt + reference.reply, len(reference.prompt) - 1
    ours, theirs = (log_probs(each, whole)[start:-1] for each in (dense(), model))
    return (ours.exp() * (ours - theirs)).sum(1), theirs.argmax(1)
