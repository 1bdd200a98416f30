"""Divergence on free replies, against plain passes over the whole vocabulary."""

import copy
from dataclasses import replace

import pytest
import torch

from prunelab.evaluate.kl import sample_distributions, sampled_kl, sampled_kl_of_listed
from prunelab.evaluate.questions.grading import is_looping
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.backends.cache import ExactShapes, FixedShapes
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.backends.readers import BranchingReader, PlainReader
from tests import tiny

BUDGET = 20
READERS = {
    "cpu": lambda module: BranchingReader(module, ExactShapes(pass_tokens=50)),
    "gpu": lambda module: BranchingReader(module, FixedShapes(256, 64, 16, 64)),
    "plain": PlainReader,
}
PROMPTS = [[1, 7, 8, *row[: 1 + 3 * number]] for number, row in enumerate(tiny.tokens(8).tolist())]
PROMPTS.append(PROMPTS[2])


def ending_early(family="llama"):
    model = tiny.language_model(family)
    model.module.generation_config.eos_token_id = list(range(2, 600, 16))
    return model


def shaken(model, noise):
    module, generator = copy.deepcopy(model.module), torch.Generator().manual_seed(1)
    for each in module.parameters():
        each += noise * torch.randn(each.shape, generator=generator)
    return LanguageModel(module, model.tokenizer)


def generated(model, prompt):
    tokens = torch.tensor([prompt])
    return model.module.generate(tokens, max_new_tokens=BUDGET, do_sample=False)[0, len(prompt) :].tolist()


def plain_kl(dense, other):
    p, q = dense.double().log_softmax(-1), other.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("family", "reader", "noise"),
    [("llama", "cpu", 0.002), ("llama", "gpu", 0.03), ("llama", "plain", 0.01), ("gemma3_text", "cpu", 0.01)],
)
def test_replies_kl_and_same_top_are_those_of_plain_passes(family, reader, noise):
    dense = ending_early(family)
    pruned = shaken(dense, noise)
    references = InProcess(dense, READERS[reader](dense.module)).generate_reference(PROMPTS, BUDGET)
    followed = InProcess(pruned, READERS[reader](pruned.module)).teacher_force(references, BUDGET)
    assert [each.reply for each in references] == [generated(dense, each) for each in PROMPTS]
    assert [each.reply for each in followed] == [generated(pruned, each) for each in PROMPTS]
    assert any(own.reply != each.reply for own, each in zip(followed, references, strict=True))
    assert {each.ended for each in followed} == {True, False}
    p, q = (
        torch.cat(
            [
                model.logits(torch.tensor([each.prompt + each.reply]))[0, len(each.prompt) - 1 : -1]
                for each in references
            ]
        )
        for model in (dense, pruned)
    )
    assert torch.cat([each.divergence.kl for each in followed]).mean() == pytest.approx(plain_kl(p, q), rel=0.01)
    assert torch.equal(torch.cat([each.divergence.same_top for each in followed]), p.argmax(1) == q.argmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reader", ["cpu", "gpu"])
def test_a_model_does_not_diverge_from_itself(dtype, reader):
    model = ending_early().copy(dtype)
    backend = InProcess(model, READERS[reader](model.module))
    references = backend.generate_reference(PROMPTS, BUDGET)
    for reference, own in zip(references, backend.teacher_force(references, BUDGET), strict=True):
        assert (own.divergence.kl.tolist(), own.divergence.same_top.all(), own.reply) == (
            [0] * len(own.reply),
            True,
            reference.reply,
        )


def test_a_vocabulary_that_is_padded_less_is_still_compared():
    wide = tiny.language_model(vocab_size=640, tie_word_embeddings=False)
    narrow = wide.copy()
    narrow.module.resize_token_embeddings(600)
    reference, *_ = InProcess(wide).generate_reference(PROMPTS[:1], 1)
    assert reference.distributions.tokens.max() >= 600
    assert InProcess(narrow).teacher_force([replace(reference, reply=[5])], 1)[0].divergence.kl.item() > 0


def zipf_pair(seed, steepness, noise, rows=400, vocabulary=8000):
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.rand(rows, vocabulary, generator=generator).argsort(1) + 1
    logits = -steepness * ranks.log()
    return (
        logits,
        logits + noise * torch.randn(logits.shape, generator=generator),
        torch.rand(rows, generator=generator),
    )


@pytest.mark.parametrize(("steepness", "noise"), [(0.3, 0.05), (1.0, 0.5), (1.2, 1.5), (2.0, 0.02)])
def test_the_stored_form_keeps_the_mean_within_its_stated_error(steepness, noise):
    dense, other, offsets = zipf_pair(0, steepness, noise)
    stored = sample_distributions(dense, offsets)
    gaps, exact = sampled_kl(stored, other), plain_kl(dense, other)
    bound = 3 * gaps.variance.sum().sqrt() / len(dense)
    assert abs(gaps.kl.mean() - exact) <= max(bound, 1e-7) < 0.02 * exact
    assert sum(each.nbytes for each in stored) / len(dense) < 2100


def test_a_servers_list_gives_a_lower_bound_that_closes_as_it_grows():
    dense, other, offsets = zipf_pair(1, 1.5, 0.7)
    stored, exact = sample_distributions(dense, offsets), plain_kl(dense, other)
    tops = [other.log_softmax(1).topk(count) for count in (5, 200, 8000)]
    short, longer, whole = (sampled_kl_of_listed(stored, each.indices, each.values) for each in tops)
    assert short.kl.mean() < longer.kl.mean() < exact
    assert (whole.kl.mean(), whole.unseen.max()) == (pytest.approx(exact, rel=0.01), 0)
    assert short.unseen.mean() == pytest.approx(
        1 - dense.softmax(1).gather(1, tops[0].indices).sum(1).mean().item(), rel=0.01
    )
    assert torch.equal(short.same_top, dense.argmax(1) == other.argmax(1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is a plan. " + "The plan is the plan. " * 4 + "The plan", True),
        ("".join(f"{n}. Drink water.\n" for n in range(8, 13)), True),
        ("好的，" + "我不知道。" * 10 + "\ufffd", True),
        ("Very, very, very good.", False),
        ("The plan is the plan. " * 4 + "And now for something else.", False),
        ("", False),
    ],
)
def test_loops(text, expected):
    assert is_looping(text) == expected
