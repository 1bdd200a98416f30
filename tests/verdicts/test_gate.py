import numpy as np
import pytest

from prunelab.results.divergence import AlongReply, FreeReply, ReplyRecord
from prunelab.results.probe import DivergedModel
from prunelab.specs.probing import GateSettings
from prunelab.verdicts.divergence import divergence_of
from prunelab.verdicts.gate import gate
from tests.verdicts.test_illusion import record, result


def judged(each, **limits):
    return gate([each], GateSettings(**limits))


def test_a_limit_must_hold_over_the_whole_interval():
    fair = result(kept=80, choice_only=20)
    assert judged(fair) is None
    for key in ("max_dissociation", "max_open_drop"):
        passed, unsure, missed = (judged(fair, **{key: limit}) for limit in (0.3, 0.25, 0.19))
        assert (passed.passed, unsure.passed, missed.passed) == (True, False, False)
        assert f"About {unsure.more_needed} more questions" in unsure.failures[0]
        assert (missed.more_needed, "above 0.19" in missed.failures[0]) == (None, True)


@pytest.mark.parametrize("limits", [{"max_dissociation": 0.25}, {"max_open_drop": 0.25}])
def test_as_many_more_questions_as_it_says_do_settle_it(limits):
    fifths = -(-(100 + judged(result(kept=80, choice_only=20), **limits).more_needed) // 5)
    outcomes = [
        judged(result(kept=4 * n, choice_only=n), **limits).passed for n in (fifths * 3 // 4, fifths * 11 // 10)
    ]
    assert outcomes == [False, True]


def test_an_inconclusive_run_never_passes():
    few = judged(result(kept=10), max_open_drop=1, max_dissociation=1)
    assert (few.passed, few.more_needed) == (False, 10)
    silent = judged(result(choice_only=16, others=[(record(False, True),) * 2] * 18), max_dissociation=1)
    assert (silent.passed, "inconclusive" in silent.failures[0]) == (False, True)
    assert "at least 20 more questions" in judged(result(missed=9), max_dissociation=1).failures[0]
    assert "About 10 more questions" in judged(result(kept=4, choice_only=6), max_open_drop=0.1).failures[0]
    assert "No number of questions" in judged(result(kept=50), max_open_drop=0).failures[0]
    assert "it picks no better than a guess" in judged(result(choice_only=2, lost=98), max_dissociation=0.5).failures[0]


def test_no_change_on_few_questions_shows_little():
    assert [judged(result(kept=count), max_open_drop=0.02).passed for count in (25, 200)] == [False, True]


def test_what_was_not_measured_fails_its_gate():
    text_only = result(others=[(record(True, True), record(True, None))] * 200)
    assert judged(text_only, max_open_drop=0.05).passed
    assert "cannot be measured" in judged(text_only, max_dissociation=1).failures[0]


def reply(kl, same, departs=None, unseen=0.0, loops=False):
    said = FreeReply(text="", ended=True, loops=False)
    along = kl and AlongReply(kl=kl, same_top=same, variance=0, unseen=unseen * len(kl))
    return ReplyRecord(
        dense=said, pruned=FreeReply(text="", ended=not loops, loops=loops), departs=departs, along=along
    )


def diverged(records):
    names = {"language": "und", "label": "test", "method": "given", "suite": "prompts", "verdict": ""}
    empty = {"sparsity": None, "measured_sparsity": None, "blocks": [], "by_source": {}, "not_measured": []}
    return DivergedModel(**names, **empty, items=len(records), token_budget=8, divergence=divergence_of(records))


def test_the_figures_of_divergence_by_hand():
    got = divergence_of(
        [reply([0.0] * 97, 97), reply([1.0, 3.0], 1, 1, loops=True), reply([6.0], 0, 0), reply([0.0] * 100, 99, 50)]
    )
    assert (got.kl, got.kl_p99, got.same_top, got.tokens) == (0.05, 1.0, 0.985, 200)
    assert (got.same_reply, got.first_divergence, got.looping, got.unended, got.dense_looping) == (
        0.25,
        1,
        0.25,
        0.25,
        0,
    )


def test_intervals_resample_prompts_and_not_tokens():
    levels = np.random.default_rng(0).gamma(4, 0.1, 30)
    low, high = divergence_of([reply([level] * 100, 90) for level in levels]).intervals["kl"]
    assert (high - low) / 2 == pytest.approx(2.045 * levels.std(ddof=1) / 30**0.5, rel=0.1)


def test_gates_on_prompts():
    some = diverged([reply([0.1] * 10, 9), reply([0.3] * 10, 7)] * 10)
    kls = [judged(some, max_kl=limit) for limit in (0.26, 0.22, 0.19)]
    tops = [judged(some, min_same_top=limit) for limit in (0.7, 0.78, 0.81)]
    for passed, unsure, missed in (kls, tops):
        assert (passed.passed, unsure.passed, missed.passed, missed.more_needed) == (True, False, False, None)
        assert f"About {unsure.more_needed} more prompts" in unsure.failures[0]
    assert judged(diverged([reply([0.0] * 10, 10)]), max_kl=1).more_needed == 1
    assert not judged(diverged([reply([0.0] * 10, 10)] * 3), min_same_top=0.99).passed


def test_a_lower_bound_can_fail_a_gate_but_never_pass_one():
    short_lists = diverged([reply([0.2] * 10, 9, unseen=0.1)] * 20)
    assert (short_lists.divergence.kl, short_lists.divergence.kl_at_least) == (None, pytest.approx(0.2))
    assert "at least 0.2, above 0.1" in judged(short_lists, max_kl=0.1).failures[0]
    assert "cannot be measured" in judged(short_lists, max_kl=9).failures[0]
    assert "cannot be measured" in judged(diverged([reply(None, 0)] * 20), min_same_top=0).failures[0]
