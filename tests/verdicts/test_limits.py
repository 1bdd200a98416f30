"""The rule for verdicts, beside exact intervals and simulated runs whose true loss is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from prunelab.evaluate.metrics import collapsed_classes
from prunelab.results.prune import ClassDrop
from prunelab.stats import Interval, mean_interval, resampled_effect, statistic_interval
from prunelab.verdicts.limits import decide, on_speed

RUNS = 400


def share_met(loss_of, limit, examples):
    rng = np.random.default_rng(0)
    return np.mean([decide(loss_of(rng), limit, examples).verdict == "met" for _ in range(RUNS)])


def flips(rng, count, lost, gained):
    return rng.choice([1, -1, 0], count, p=[lost, gained, 1 - lost - gained])


@pytest.mark.parametrize(("count", "total"), [(0, 2), (0, 360), (3, 100), (50, 400), (12, 12)])
def test_a_share_has_the_clopper_pearson_interval(count, total):
    found, exact = mean_interval(np.arange(total) < count, lowest=0), stats.binomtest(count, total).proportion_ci()
    assert (found.low, found.high) == pytest.approx(tuple(exact), abs=0.02 * (exact.high - exact.low))


@given(st.lists(st.sampled_from([-1, 0, 0, 0.25, 1]), min_size=1, max_size=60), st.integers(1, 12))
def test_an_interval_has_a_width_stays_in_range_and_is_no_narrower_for_clusters(values, count):
    alone, clustered = mean_interval(values), mean_interval(values, np.arange(len(values)) % count)
    assert -1 <= clustered.low <= alone.low <= np.mean(values) + 1e-12
    assert np.mean(values) - 1e-12 <= alone.high <= clustered.high <= 1
    assert alone.high - alone.low > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("examples", "limit", "gained"),
    [(12, 0.01, 0), (40, 0.1, 0), (280, 0.01, 0), (370, 0.01, 0), (360, 0.03, 0.01), (2000, 0.01, 0.03)],
)
def test_a_loss_of_accuracy_just_over_the_budget_is_rarely_met(examples, limit, gained):
    assert (
        share_met(lambda rng: mean_interval(flips(rng, examples, 1.01 * limit + gained, gained)), limit, examples)
        <= 0.05
    )


def test_nor_is_it_where_whole_passages_go_wrong_together():
    passages = np.repeat(np.arange(40), 8)
    assert share_met(lambda rng: mean_interval(flips(rng, 40, 0.101, 0)[passages], passages), 0.1, 320) <= 0.05


def test_nor_where_a_few_replies_are_ruined_and_the_rest_barely_change():
    def loss(rng):
        ruined = rng.random(64) < 0.05
        return mean_interval(
            np.where(ruined, 0.9, rng.uniform(0, 0.04, 64)), weights=rng.integers(5, 120, 64), lowest=0
        )

    assert share_met(loss, 0.99 * (0.05 * 0.9 + 0.95 * 0.02), 64) <= 0.05


def test_nor_for_an_error_rate_which_is_no_mean(monkeypatch):
    monkeypatch.setattr("prunelab.stats.RESAMPLES", 50)

    def loss(rng):
        words = rng.integers(4, 30, 100)
        errors = words * (rng.random(100) < 0.0505)
        return statistic_interval(resampled_effect(lambda counts: counts @ errors / (counts @ words), 100), 100)

    assert share_met(loss, 0.05, 100) <= 0.05


def test_a_loss_well_within_the_budget_is_usually_met_and_one_far_over_it_is_missed():
    assert share_met(lambda rng: mean_interval(flips(rng, 2000, 0.012, 0.008)), 0.02, 2000) > 0.95
    assert decide(mean_interval([1] * 15 + [0] * 15), 0.02, 30).verdict == "missed"


def test_the_number_of_examples_that_it_asks_for_settles_the_verdict():
    decision = decide(mean_interval(np.zeros(12)), 0.01, 12)
    verdicts = [decide(mean_interval(np.zeros(n)), 0.01, n).verdict for n in (330, decision.needed + 5)]
    assert (decision.verdict, verdicts) == ("undecided", ["undecided", "met"])


def test_a_test_of_the_few_examples_that_fitted_decides_nothing():
    unchanged = mean_interval(np.zeros(500))
    assert [decide(unchanged, 0.05, 500, left_out=n).verdict for n in (100, 600)] == ["met", "undecided"]


def test_a_speed_is_met_only_if_its_whole_interval_is():
    timings = [Interval(2.2, 2.1, 2.3), Interval(2.2, 1.8, 2.7), Interval(1.5, 1.4, 1.6)]
    assert [on_speed(each, 2).verdict for each in timings] == ["met", "undecided", "missed"]


def test_among_many_small_classes_chance_is_no_collapse():
    def drops(kept, count):
        return [ClassDrop(name=str(n), count=count, dense=1, pruned=each / count) for n, each in enumerate(kept)]

    many = drops(np.random.default_rng(0).binomial(2, 0.95, 1000), 2)
    assert (any(each.pruned == 0 for each in many), collapsed_classes(many)) == (True, [])
    rare = ClassDrop(name="rare", count=6, dense=1, pruned=0)
    assert collapsed_classes([*many, rare]) == [rare]
