"""A server shaped like vLLM, and one that takes only chats."""

from dataclasses import replace

import pytest
import torch

from prunelab.errors import InputError, RunError
from prunelab.evaluate.backend import Completion, Decoding, Query
from tests import tiny
from tests.servers import plain
from tests.servers.stand_ins import MISSING, chat_only, listening, vllm

pytestmark = pytest.mark.slow

ALL = {"scores", "ranks", "samples", "distributions"}
OWN_ROUTES = ("/tokenize", "/detokenize")


@pytest.mark.parametrize(
    ("without", "capabilities"),
    [
        ((), ALL),
        (OWN_ROUTES, ALL),
        (("prompt_logprobs", "return_tokens_as_token_ids"), {"scores", "samples"}),
        (("prompt_logprobs", "echo", *OWN_ROUTES), {"samples"}),
    ],
)
def test_a_completions_server_gives_what_it_can(without, capabilities, opened):
    model, queries = plain.damaged(), plain.queries()[-2:]
    with listening(vllm(model, without)) as server, opened(server.url) as (backend, notes):
        replies = backend.answer(queries, plain.prompter(), Decoding(4, samples=2))
    assert backend.capabilities == capabilities
    assert any("only its 20 likeliest" in each for each in notes) == ("distributions" in capabilities)
    assert any("options cannot be scored" in each for each in notes) == ("scores" not in capabilities)
    for query, reply in zip(queries, replies, strict=True):
        assert reply.greedy == plain.completion(model, query.prompt, 4)
        assert len(set(reply.samples)) == 2
        if "scores" in capabilities:
            plain.check_scores(model, query, reply.scores, "ranks" in capabilities)
        else:
            assert reply.scores is None


@pytest.mark.parametrize("most", [20, 2048])
def test_following_a_completions_server(most, opened):
    references = plain.references(12)
    with listening(vllm(plain.damaged(), most=most)) as server, opened(server.url) as (backend, _):
        followed = backend.teacher_force(references, 12)
    kl, unseen = (
        torch.cat([getattr(each.divergence, name) for each in followed]).mean().item() for name in ("kl", "unseen")
    )
    whole = torch.cat([plain.divergences(plain.damaged(), each)[0] for each in references]).mean().item()
    assert (kl < whole and unseen > 0.1) if most == 20 else (kl == pytest.approx(whole, rel=0.01) and unseen == 0)
    for reference, own in zip(references, followed, strict=True):
        assert (own.reply, own.ended) == plain.greedy(plain.damaged(), reference.prompt, 12)


def test_another_template_and_tokenizer_are_mismatches(opened):
    model = tiny.language_model()
    model.tokenizer = tiny.tokenizer("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}")
    model.tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    with listening(vllm(model, most=2048)) as server, opened(server.url) as (backend, _):
        tokenizer, template = backend.mismatches
    assert tokenizer.startswith("its tokenizer makes the tokens")
    assert template.startswith("its chat template writes") and "[INST] Hello?" in template
    with listening(vllm(plain.damaged(), most=2048)) as server, opened(server.url) as (backend, _):
        assert backend.mismatches == []


def test_a_completions_server_with_too_little_context(opened):
    with listening(vllm(plain.dense())) as server:
        with pytest.raises(InputError, match=r"need 301 tokens.*only 300"), opened(server.url, 301):
            pass
        with opened(server.url) as (backend, _), pytest.raises(RunError, match=r"too long.*larger context"):
            backend.answer([Query("long", "", " the" * 400)], plain.prompter(), Decoding(1))


@pytest.mark.parametrize(
    ("continues", "says", "expected"),
    [
        (True, 'Paris" of course', "Paris"),
        (True, 'The answer is "Paris".', "Paris"),
        (False, '\nThe answer is "Paris".', "Paris"),
        (False, 'It is "Paris".\nMore', 'It is "Paris".'),
    ],
)
def test_a_server_with_its_own_template_is_sent_chats(continues, says, expected, opened):
    query = plain.queries()[0]
    with listening(chat_only(says, continues)) as server, opened(server.url) as (backend, (note,)):
        (reply,) = backend.answer([query], plain.prompter(), Decoding(8))
    assert (reply.greedy, reply.listed, reply.scores) == (Completion(expected, True), Completion(expected, True), None)
    assert not backend.capabilities
    assert backend.mismatches[0].startswith("its chat template makes a one-word chat 9 tokens long")
    assert "own chat template" in note and ("It continues a prefilled reply" in note) == continues
    path, body, _ = server.requests[-1]
    assert (path, body["temperature"]) == ("/v1/chat/completions", 0)
    assert body["messages"] == query.listed_messages[: 1 + continues]


def test_a_strict_server_that_takes_only_chats(opened):
    standard = {"model", "messages", "max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty"}
    inner = chat_only('Say "a"\nor b', reasoning="Hmm")

    def strict(path, body, headers):
        if path == "/v1/completions":
            return MISSING
        return (400, {"error": "unknown field"}) if set(body or {}) - standard else inner(path, body, headers)

    with listening(strict) as server, opened(server.url) as (backend, notes):
        (reply,) = backend.answer(plain.queries()[-1:], plain.prompter(), Decoding(8, free=True))
        with pytest.raises(RunError, match="takes only chats"):
            backend.answer([replace(plain.queries()[0], messages=())], plain.prompter(), Decoding(8))
    assert reply.greedy.text == 'Say "a"\nor b'
    assert "thinks before it answers" in notes[-1]


def test_a_server_that_cuts_long_prompts_in_silence_is_refused(opened):
    with listening(chat_only(context=100)) as server:
        with opened(server.url, 100):
            pass
        with pytest.raises(InputError, match=r"only 100.*OLLAMA_CONTEXT_LENGTH"), opened(server.url, 110):
            pass
