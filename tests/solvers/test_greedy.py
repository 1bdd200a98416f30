import numpy as np
import pytest

from prunelab.solvers.greedy import LayerChoices, allocate, greedy_moves


def random_layers(seed):
    rng = np.random.default_rng(seed)
    return [
        LayerChoices(rng.integers(1, 9, size).cumsum().tolist(), rng.normal(size=size).tolist())
        for size in (1, 4, 6, 6)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_single_steps_come_in_the_order_of_their_highest_rate_so_far(seed):
    layers, moves = random_layers(seed), []
    for layer, (amounts, losses) in enumerate(layers):
        rates = np.maximum.accumulate(np.diff(losses) / np.diff(amounts))
        moves += [(rate, layer, option) for option, rate in enumerate(rates, 1)]
    assert list(greedy_moves(layers)) == [move[1:] for move in sorted(moves)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("budget", [0, 7, 30, 1000])
def test_jumps_equal_a_search_of_every_move_each_time(seed, budget):
    layers, chosen, left = random_layers(seed), [0] * 4, budget
    while moves := [
        ((losses[option] - losses[chosen[layer]]) / price, layer, option, price)
        for layer, (amounts, losses) in enumerate(layers)
        for option in range(len(amounts))
        if 0 < (price := amounts[option] - amounts[chosen[layer]]) <= left
    ]:
        _, layer, option, price = min(moves)
        chosen[layer], left = option, left - price
    assert allocate(layers, budget, jumps=True) == chosen


def test_an_overshoot_of_half_ends_nearest_to_the_budget():
    layers = [LayerChoices([0, 4, 8, 12], [0, 1, 2, 3])]
    assert [allocate(layers, budget, overshoot=0.5) for budget in (1, 5, 7)] == [[0], [1], [2]]
    assert allocate(layers, 7) == [1]


def test_layers_take_turns_where_nothing_is_lost():
    assert list(greedy_moves([LayerChoices([0, 1, 2], [0, 0, 0])] * 2)) == [(0, 1), (1, 1), (0, 2), (1, 2)]
