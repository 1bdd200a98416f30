"""The allocation of a budget, beside an exhaustive search."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab.shrink.allocate import Allocation, Planner, RatedStep, TrialResult
from prunelab.specs.steps import ChannelsSpec
from prunelab.steps.candidates import Candidates, Phase, StepCandidate
from prunelab.steps.structured.candidates import LayerOptions, uneven_candidates

TRAITS = {
    "tokens": {"scales_the_rest": True},
    "quantise": {"scales_the_rest": True, "is_recoverable": False},
    "vocabulary": {"is_recoverable": False},
}


def offer(name, savings, losses, **traits):
    items = [StepCandidate((name, level), *pair) for level, pair in enumerate(zip(savings, losses, strict=True), 1)]
    return Candidates(items, **TRAITS.get(name, {}) | traits)


def option(name, savings, losses):
    return RatedStep(offer(name, savings, losses), [TrialResult(savings[-1], losses[-1], losses[-1], savings[-1])])


@given(st.integers(0, 10**6), st.floats(0.25, 0.9))
def test_the_budget_is_met_with_about_the_least_loss(seed, goal):
    rng, steps = np.random.default_rng(seed), np.arange(1, 13) / 12
    options = [
        option(name, most * steps, rng.uniform(0.2, 5) * steps ** rng.uniform(1.5, 3))
        for name, most in (("channels", 0.55), ("heads", 0.3), ("tokens", 0.6))
    ]
    allocation = Allocation(options)
    levels, every = allocation.levels_for(goal), np.array(list(product(range(13), repeat=3)))
    saved, lost = (
        [getattr(each.candidates, key)[every[:, n]] for n, each in enumerate(options)] for key in ("amounts", "losses")
    )
    costs = (1 - saved[0] - saved[1]) * (1 - saved[2])
    assert allocation.cost(levels) <= goal
    # Whole steps cannot land exactly, so the best has a little less room.
    assert allocation.loss(levels) <= sum(lost)[costs <= goal - 0.03].min() * (1 + 1e-6)


def test_a_coarse_step_is_taken_alone_or_not_at_all():
    steps = np.arange(1, 21) / 20
    allocation = Allocation([option("channels", 0.5 * steps, steps**2), option("quantise", [0.75], [0.02])])
    assert [allocation.levels_for(goal) for goal in (0.96, 0.5, 0.2, 0.01)] == [(2, 0), (0, 1), (8, 1), (20, 1)]


def test_a_step_that_saves_next_to_nothing_is_left_out_unless_it_is_needed():
    steps = np.arange(1, 101) / 100
    allocation = Allocation([option("channels", 0.5 * steps, steps**2), option("vocabulary", [0.01], [1e-6])])
    assert [allocation.levels_for(goal) for goal in (0.601, 0.991, 0.495)] == [(80, 0), (0, 1), (99, 1)]


def test_a_plan_that_is_distilled_takes_what_distillation_can_win_back():
    allocation = Allocation([option("vocabulary", [0.3], [0.10]), option("channels", [0.2, 0.5], [0.01, 0.16])])
    distil = offer("distil", [0], [0], phase=Phase.RECOVERY)
    assert Planner(allocation, distil).at_cost(0.5).specs == [("channels", 2), ("distil", 1)]
    assert Planner(allocation).at_cost(0.5).specs == [("vocabulary", 1), ("channels", 1)]


@pytest.mark.parametrize(("is_required", "more"), [(False, []), (True, [("distil", 1)])])
def test_a_light_plan_is_distilled_only_on_request(is_required, more):
    distil = offer("distil", [0], [0], phase=Phase.RECOVERY, is_required=is_required)
    plan = Planner(Allocation([option("channels", [0.05, 0.5], [0.01, 0.16])]), distil).at_cost(0.96)
    assert plan.specs == [("channels", 1), *more]


def test_a_type_with_fewer_bits_that_is_slower_is_not_taken():
    types = offer("quantise", [7.5, 11.5], [0.001, 0.1], is_required=True)
    trials = [TrialResult(7.5, 0.001, 0.001, 0.75), TrialResult(11.5, 0.1, 0.1, 0.3)]
    assert [Allocation([RatedStep(types, trials)]).levels_for(goal) for goal in (0.5, 0.1)] == [(1,), (1,)]


def test_a_trial_that_rounds_below_zero_counts_as_no_loss():
    step = RatedStep(offer("channels", [0.2, 0.4], [1.0, 2.0]), [TrialResult(0.4, 2.0, -1e-8, 0.4)])
    assert step.losses == pytest.approx([0, 0, 0], abs=1e-9)


def test_units_go_where_they_lose_least_for_their_price():
    rng = np.random.default_rng(0)
    layers = [LayerOptions([4, 3, 2, 1], price, np.sort(rng.random(5)).cumsum()[::-1]) for price in (1, 2, 1)]
    layers = [LayerOptions(each.counts, each.unit_cost, each.losses - each.losses[4]) for each in layers]
    offered = uneven_candidates(ChannelsSpec, layers)
    for amount, loss in zip(offered.amounts[1:], offered.losses[1:], strict=True):
        others = [
            sum(layer.losses[count] for layer, count in zip(layers, keep, strict=True))
            for keep in product(range(1, 5), repeat=3)
            if sum(layer.unit_cost * (4 - count) for layer, count in zip(layers, keep, strict=True)) >= amount
        ]
        assert loss == pytest.approx(min(others))
