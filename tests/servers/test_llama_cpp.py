"""The real llama-server against plain transformers: as a file, behind a URL, and through the OpenAI routes alone."""

import os
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch

from prunelab.errors import InputError, RunError
from prunelab.evaluate.backend import Decoding, Query
from prunelab.probe.servers import dialect, llama_cpp
from prunelab.probe.servers.opening import describe
from prunelab.specs.probing import ServerSettings
from tests.gguf_files import needs_llama_cpp
from tests.servers import plain
from tests.servers.stand_ins import KEY, forwarding, listening, users_llama_server

pytestmark = needs_llama_cpp
BUDGET = 12


@pytest.fixture(scope="module")
def url(damaged_file):
    with users_llama_server(damaged_file) as url:
        yield url


@pytest.fixture(scope="module", params=["file", "url", "openai routes"])
def served(request, damaged_file, url, opened):
    with ExitStack() as stack:
        name = {"file": damaged_file, "url": url}.get(request.param)
        name = name or stack.enter_context(listening(forwarding(url, "/v1/"))).url + "/v1"
        with mock.patch.dict(os.environ, PRUNELAB_API_KEY=KEY):
            backend, notes = stack.enter_context(opened(name))
        assert notes == backend.mismatches == []
        yield backend


@pytest.mark.slow
def test_answers_scores_and_ranks_are_those_of_transformers(served):
    assert served.capabilities == {"scores", "ranks", "samples", "distributions", "references"}
    queries, model = plain.queries(), plain.damaged()
    replies = served.answer(queries, plain.prompter(), Decoding(5))
    for query, reply in zip(queries, replies, strict=True):
        assert reply.greedy == plain.completion(model, query.prompt, 5)
        assert reply.listed == (query.listed and plain.completion(model, query.listed, 5))
        plain.check_scores(model, query, reply.scores)
    assert {reply.greedy.ended for reply in replies} == {True, False}
    assert any("\ufffd" in reply.greedy.text for reply in replies)


@pytest.mark.slow
def test_a_free_reply_ends_only_with_the_turn(served):
    queries = [Query(each.id, "", each.listed or each.prompt) for each in plain.queries()]
    replies = served.answer(queries, plain.prompter(), Decoding(24, free=True))
    assert [each.greedy for each in replies] == [plain.completion(plain.damaged(), q.prompt, 24, True) for q in queries]
    assert any('"' in each.greedy.text for each in replies)
    assert {(each.scores, each.listed) for each in replies} == {(None, None)}


@pytest.mark.slow
def test_following_gives_the_plain_divergence_and_the_models_own_reply(served):
    references = plain.references(BUDGET)
    followed = served.teacher_force(references, BUDGET)
    expected = [plain.divergences(plain.damaged(), each) for each in references]
    mean = torch.cat([kl for kl, _ in expected]).mean().item()
    assert torch.cat([each.divergence.kl for each in followed]).mean().item() == pytest.approx(mean, rel=0.01)
    for reference, own, (_, top) in zip(references, followed, expected, strict=True):
        assert own.divergence.top.tolist() == top.tolist()
        assert (own.reply, own.ended) == plain.greedy(plain.damaged(), reference.prompt, BUDGET)
    assert {own.reply == each.reply for own, each in zip(followed, references, strict=True)} == {True, False}
    assert {own.ended for own in followed} == {True, False}


@pytest.mark.slow
def test_samples_follow_their_seed_and_the_nucleus(served):
    query = replace(plain.queries()[0], options=(), listed=None)

    def samples(**settings):
        return served.answer([query], plain.prompter(), Decoding(1, free=True, **settings))[0].samples

    table = plain.log_probs(plain.damaged(), plain.prompter().encode([query.prompt])[0])[-1].exp().sort(descending=True)
    nucleus = table.indices[: int((table.values.cumsum(0) < 0.3).sum()) + 1]
    drawn = samples(samples=12, top_p=0.3)
    assert len(set(drawn)) > 1 and set(drawn) <= {plain.prompter().decode_whole([each]) for each in nucleus.tolist()}
    assert samples(samples=4, top_p=0.3) == drawn[:4] != samples(samples=4, top_p=0.3, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize(("words", "budget"), [(2000, 1), (252, 200)])
def test_what_does_not_fit_is_an_error(served, words, budget):
    with pytest.raises(RunError, match="larger context"):
        served.answer([Query("long", "", " the" * words)], plain.prompter(), Decoding(budget, free=True))


@pytest.mark.slow
def test_its_key_is_checked_although_it_lists_its_models_to_anyone(url, monkeypatch):
    with pytest.raises(InputError, match=r"needs a key.*PRUNELAB_API_KEY"):
        describe(url, ServerSettings())
    monkeypatch.setenv("PRUNELAB_API_KEY", KEY)
    assert describe(url, ServerSettings()).label == f"damaged.gguf at {url.removeprefix('http://')}"


@pytest.mark.slow
def test_a_listing_that_misses_too_much_is_widened(url, opened, monkeypatch):
    monkeypatch.setenv("PRUNELAB_API_KEY", KEY)
    monkeypatch.setattr(dialect, "MIN_TOP_K", 5)
    monkeypatch.setattr(dialect, "TOP_K_PER_TAIL", 0)
    monkeypatch.setattr(llama_cpp, "SEARCH_TOP_KS", (2, 8, 1000))
    query = replace(plain.queries()[2], listed=None)
    with opened(url) as (backend, _):
        (followed,) = backend.teacher_force(plain.references(BUDGET)[:1], BUDGET)
        (reply,) = backend.answer([query], plain.prompter(), Decoding(1))
    assert not followed.divergence.unseen.any()
    plain.check_scores(plain.damaged(), query, reply.scores)


@pytest.mark.slow
def test_questions_on_a_passage_reuse_its_cache(url, opened, monkeypatch):
    monkeypatch.setenv("PRUNELAB_API_KEY", KEY)
    with listening(forwarding(url, "/")) as proxy, opened(proxy.url) as (backend, _):
        proxy.requests.clear()
        queries = [replace(each, passage=str(number // 2)) for number, each in enumerate(plain.queries(5)[:4])]
        backend.answer([replace(each, options=(), listed=None) for each in queries], plain.prompter(), Decoding(1))
    slots = {tuple(body["prompt"]): body["id_slot"] for _, body, _ in proxy.requests}
    assert [slots[tuple(each)] for each in plain.prompter().encode([q.prompt for q in queries])] == [0, 0, 1, 1]


@pytest.mark.slow
def test_through_its_chat_route_alone_it_continues_a_prefilled_reply(url, opened, monkeypatch):
    monkeypatch.setenv("PRUNELAB_API_KEY", KEY)
    # Its chat parser fails on broken characters, which a random model writes.
    letter = {"logit_bias": [["x", 1000]]}
    with (
        listening(forwarding(url, "/v1/models", "/v1/chat/", **letter)) as proxy,
        opened(proxy.url) as (backend, notes),
    ):
        (reply,) = backend.answer(plain.queries()[:1], plain.prompter(), Decoding(3))
    assert (backend.capabilities, reply.greedy.text, reply.listed.text) == (frozenset(), "xxx", "xxx")
    assert "It continues a prefilled reply" in notes[0]
