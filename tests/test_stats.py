import numpy as np
import pytest
from scipy import stats

from prunelab.stats import Effect, clustered_difference, crossed_effect, holm, is_clear_lead, rate


def test_wilsons_interval_on_newcombes_example():
    assert [round(getattr(rate(81, 263), end), 4) for end in ("low", "high")] == [0.2553, 0.3662]


def test_holm_on_a_worked_example():
    effects = [Effect(stats.t.isf(p / 2, 50), 1, 50) for p in (0.01, 0.04, 0.03, 0.005)]
    rows = holm(effects, 0.05)
    assert [row.p for row in rows] == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert [row.low > 0 for row in rows] == [True, False, False, True]


def test_with_one_seed_it_is_the_paired_t_test():
    differences = np.random.default_rng(0).choice([-1.0, 0, 0, 0, 1, 1], 500)
    expected, got = (
        stats.ttest_1samp(differences, 0).confidence_interval(),
        crossed_effect(differences[None]).summary(0.05),
    )
    assert (got.low, got.high) == pytest.approx(tuple(expected), abs=0.005)


def test_questions_on_one_passage_count_as_one_witness():
    differences = np.repeat([1, 1, 1, 1, -1, 0], 20)
    assert clustered_difference(differences, range(120)).p < 0.001
    assert clustered_difference(differences, np.repeat(range(6), 20)).p == pytest.approx(12 / 32)  # by counting signs


def test_a_clear_lead_is_more_than_one_standard_error():
    leads = ([1.0, 2.0], [-1.0, 3.0], [0.0, 0.0], [-2.0, -1.0], [5.0])
    assert [is_clear_lead(np.array(each)) for each in leads] == [True, False, False, False, False]
