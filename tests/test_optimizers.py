import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab.optimizers import DungBeetles, RandomSearch

BOX = np.full(5, -2.0), np.full(5, 2.0)
OPTIMUM = np.array([0.9, -1.3, 0.4, 1.5, -0.6])  # away from the origin, to which the beetles are drawn


def minimise(search):
    told = []
    while not search.done:
        assert ((BOX[0] <= search.ask()) & (search.ask() <= BOX[1])).all()
        told.append(((search.ask() - OPTIMUM) ** 2).sum(1))
        search.tell(told[-1])
    return told


def test_the_beetles_beat_random_search_on_a_shifted_sphere():
    medians = [
        np.median([np.min(minimise(kind(*BOX, 30, 60, seed))) for seed in range(7)])
        for kind in (DungBeetles, RandomSearch)
    ]
    assert medians[0] < 1e-3 < 0.05 < medians[1]


def role_sizes(population):
    return np.diff([0, *DungBeetles(*BOX, population, 1, 0).role_starts, population]).tolist()


def test_the_papers_roles():
    assert role_sizes(30) == [6, 6, 7, 11]


@given(st.integers(4, 200))
def test_every_role_has_a_beetle_at_any_population(population):
    assert min(role_sizes(population)) > 0


@pytest.mark.parametrize("kind", [DungBeetles, RandomSearch])
def test_a_search_spends_its_budget_and_resumes_from_its_costs(kind):
    told, again = minimise(first := kind(*BOX, 7, 9, 1)), kind(*BOX, 7, 9, 1)
    for costs in told[:4]:
        again.tell(costs.tolist())
    assert np.array_equal(minimise(again), told[4:])
    assert (np.size(told), first.best_cost) == (70, np.min(told))


def test_a_move_is_kept_only_if_strictly_better():
    search = DungBeetles(*BOX, 6, 3, 0)
    start = search.ask().copy()
    search.tell(np.ones(6))
    moves = search.ask().copy()
    search.tell([1, 1, 2, 2, 0.5, 1])
    assert np.array_equal(search.positions, np.where(np.arange(6)[:, None] == 4, moves, start))
