from collections import Counter

import numpy as np
import pytest

from prunelab.results.probe import DivergedModel, ForcedReply, FreeReply, ReplyRecord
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
        found = [judged(fair, **{key: limit}) for limit in ("30%", "25%", "19%", "10%")]
        assert [each.verdict for each in found] == ["met", "undecided", "undecided", "missed"]
        assert [each.passed for each in found] == [True, False, False, False]
        _, unsure, hopeless, missed = found
        assert f"About {unsure.more_needed} more questions" in unsure.failures[0]
        assert (hopeless.more_needed, missed.more_needed, "above 0.1" in missed.failures[0]) == (None, None, True)


def test_the_verdict_turns_at_the_ends_of_the_printed_interval():
    fair = result(kept=70, choice_only=30, sharing=2)
    for key, shown in (("max_open_drop", fair.drops["open"]), ("max_dissociation", fair.rates["choice_only"])):
        limits = [f"{100 * end + step}%" for end in (shown.low, shown.high) for step in (-0.01, 0.01)]
        assert [judged(fair, **{key: each}).verdict for each in limits] == ["missed", "undecided", "undecided", "met"]


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{"max_dissociation": "25%"}, {"max_open_drop": "25%"}])
def test_as_many_more_questions_as_it_says_do_settle_it(limits):
    fifths = -(-(100 + judged(result(kept=80, choice_only=20), **limits).more_needed) // 5)
    outcomes = [
        judged(result(kept=4 * n, choice_only=n), **limits).passed for n in (fifths * 3 // 4, fifths * 11 // 10)
    ]
    assert outcomes == [False, True]


def test_an_original_that_knows_too_little_never_passes():
    few = judged(result(kept=10), max_open_drop="100%", max_dissociation="100%")
    assert (few.verdict, few.more_needed) == ("undecided", 10)
    silent = judged(result(choice_only=16, others=[(record(False, True),) * 2] * 18), max_dissociation="100%")
    assert (silent.verdict, "only 16 answers" in silent.failures[0]) == ("undecided", True)
    nothing = judged(result(missed=300), max_open_drop="5%")
    assert (nothing.verdict, "no answer right in both formats" in nothing.failures[0]) == ("undecided", True)


def test_a_model_that_cannot_pick_does_not_pass_for_having_no_dissociation():
    collapsed = judged(result(choice_only=2, lost=98), max_dissociation="50%")
    assert (collapsed.verdict, "it is not clearly better in multiple choice" in collapsed.failures[0]) == (
        "missed",
        True,
    )
    given_away = result(others=[(record(True, True, blind=True),) * 2] * 100)
    assert judged(given_away, max_dissociation="10%").verdict == "undecided"
    assert judged(given_away, max_open_drop="10%").verdict == "met"


def test_no_change_on_few_questions_shows_little():
    assert [judged(result(kept=count), max_open_drop=0.02).passed for count in (25, 200)] == [False, True]


def test_what_was_not_measured_leaves_its_gate_undecided():
    text_only = result(others=[(record(True, True), record(True, None))] * 200)
    assert judged(text_only, max_open_drop=0.05).passed
    unknown = judged(text_only, max_dissociation="100%")
    assert (unknown.verdict, "cannot be measured" in unknown.failures[0]) == ("undecided", True)


@pytest.mark.parametrize("limits", [{"max_open_drop": 0.1}, {"max_dissociation": 0.1}])
def test_a_gate_is_undecided_when_most_questions_were_left_out(limits):
    fine = result(kept=60, missed=20)
    some, most = (judged(fine.model_copy(update={"too_long": count}), **limits) for count in (70, 90))
    assert (some.verdict, most.verdict, "90 of 170 questions were left out" in most.failures[0]) == (
        "met",
        "undecided",
        True,
    )


@pytest.mark.parametrize("key", ["max_open_drop", "max_dissociation"])
def test_a_bare_limit_that_could_mean_points_is_refused(key):
    with pytest.raises(ValueError, match="ambiguous"):
        GateSettings(**{key: 2})


def reply(kl, same, departs=None, unseen=0.0, loops=False):
    said = FreeReply(text="", ended=True, loops=False)
    along = kl and ForcedReply(kl=kl, same_top=same, variance=0, unseen=unseen * len(kl))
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
    reach = 2.045 * levels.std(ddof=1) / 30**0.5  # Student's, over the prompts
    assert levels.mean() - low == pytest.approx(reach, rel=0.2)
    assert high - levels.mean() > reach


def test_gates_on_prompts():
    some = diverged([reply([0.1] * 10, 9), reply([0.3] * 10, 7)] * 50)
    kls = [judged(some, max_kl=limit) for limit in (0.26, 0.21, 0.17)]
    tops = [judged(some, min_same_top=limit) for limit in (0.7, 0.79, 0.84)]
    for met, unsure, missed in (kls, tops):
        assert [each.verdict for each in (met, unsure, missed)] == ["met", "undecided", "missed"]
        assert f"About {unsure.more_needed:,} more prompts" in unsure.failures[0]
    assert judged(diverged([reply([0.0] * 10, 10)]), max_kl=1).more_needed == 9
    assert not judged(diverged([reply([0.0] * 1000, 1000)] * 30), min_same_top=0.99).passed
    assert judged(some.model_copy(update={"left_out": 101}), max_kl=1).verdict == "undecided"


def test_a_mismatch_fails_the_gate_whatever_the_figures():
    other = {"mismatches": ["its chat template is broken"]}
    for perfect, limits in (
        (diverged([reply([0.0] * 10, 10)] * 50), {"max_kl": 0.1}),
        (result(kept=100), {"max_open_drop": 0.1}),
    ):
        found = judged(perfect.model_copy(update=other), **limits)
        assert (judged(perfect, **limits).verdict, found.verdict) == ("met", "missed")
        assert found.failures == [f"{perfect.title}: its chat template is broken"]


def test_a_lower_bound_can_fail_a_gate_but_never_pass_one():
    short_lists = diverged([reply([0.2] * 10, 9, unseen=0.1)] * 20)
    assert (short_lists.divergence.kl, short_lists.divergence.kl_at_least) == (None, pytest.approx(0.2))
    assert "at least 0.2, above 0.1" in judged(short_lists, max_kl=0.1).failures[0]
    assert "cannot be measured" in judged(short_lists, max_kl=9).failures[0]
    assert "cannot be measured" in judged(diverged([reply(None, 0)] * 20), min_same_top=0).failures[0]


RUNS = 100


@pytest.mark.slow
@pytest.mark.parametrize("key", ["max_open_drop", "max_dissociation"])
def test_a_loss_of_answers_just_over_the_limit_rarely_passes(key):
    """A tenth of the passages lose all four of their answers, which a small sample often misses."""
    rng, intact, outcomes = np.random.default_rng(0), result(kept=100, sharing=4), Counter()
    outcomes.update(rng.binomial(25, 0.101, RUNS).tolist())  # Runs with as many broken passages are alike.
    passed = sum(
        runs * judged(result(kept=100 - 4 * broken, choice_only=4 * broken, sharing=4), **{key: "10%"}).passed
        for broken, runs in outcomes.items()
    )
    assert passed <= 0.05 * RUNS
    assert (outcomes[0] > 0.05 * RUNS, judged(intact, **{key: "15%"}).passed) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["max_kl", "min_same_top"])
def test_a_divergence_just_over_the_limit_rarely_passes(key):
    """The prompts' KL has a long tail, and one prompt in ten has all the changed tokens."""
    rng, passed, passed_with_room = np.random.default_rng(0), 0, 0
    limit, roomy = {"max_kl": (0.099, 0.5), "min_same_top": (0.951, 0.7)}[key]
    for _ in range(RUNS):
        levels, is_hurt = 0.1 * rng.lognormal(-0.5, 1, 30), rng.random(30) < 0.1
        records = [reply([level] * 4, 2 if hurt else 4) for level, hurt in zip(levels, is_hurt, strict=True)]
        found = diverged(records)
        passed += judged(found, **{key: limit}).passed
        passed_with_room += judged(found, **{key: roomy}).passed
    assert passed <= 0.05 * RUNS
    assert passed_with_room >= 0.8 * RUNS
