import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab.features import (
    Fusion,
    global_widths,
    kappa_of,
    measure_kappa,
    orbit_statistics,
    ranks,
    reference_indicators,
    selection_hash,
    shape_of,
    top_of_each,
)
from prunelab.specs.choices import FEATURES

CLASSED = [name for name, feature in FEATURES.items() if feature.kappa is not None]


def test_the_orbit_statistics_equal_a_scalar_loop():
    r, x, orbit = 3.57 + 0.43 * ranks(40)[3], 0.3, []
    for _ in range(456):
        orbit.append(x := r * x * (1 - x))
    orbit = np.array(orbit[200:])
    shares = np.histogram(orbit, 32, (0, 1))[0] / 256
    entropy = -sum(p * np.log(p) for p in shares if p)
    expected = [max(orbit), orbit.var(), np.ptp(orbit), orbit.mean(), np.log(abs(r - 2 * r * orbit)).mean(), entropy]
    assert orbit_statistics(40)[:, 3] == pytest.approx(expected)


def test_turning_points_at_1536_channels():
    rows = [*reference_indicators("V1")[:3], reference_indicators("A5")[1]]
    assert [shape_of(row).turning_points for row in rows] == [0, 6, 0, 963]


@pytest.mark.parametrize("name", CLASSED)
def test_the_meter_agrees_with_the_table(name):
    assert measure_kappa(reference_indicators(name)) == FEATURES[name].kappa


def test_the_meter_on_shapes_that_it_has_not_seen():
    u = ranks(1536)
    assert [measure_kappa(each) for each in (u**3, np.floor(4 * u), np.sin(7 * u), -u, np.sin(300 * u))] == [
        0,
        0,
        1,
        1,
        2,
    ]


@given(
    st.sampled_from(["V1a", "V1d", "RandomSpline"]),
    st.integers(2, 400),
    st.floats(0, 0.99),
    st.floats(0, 2),
    st.integers(0, 99),
)
def test_lemma_1_a_monotone_class_keeps_the_largest_channels(name, channels, sparsity, weight, seed):
    signal = list(np.random.default_rng(seed).random((2, channels)).round(2))  # with ties
    selection = Fusion(name, signal, sparsity, seed).select(np.array([weight]))
    assert selection_hash(selection) == selection_hash(top_of_each(signal, sparsity))
    assert all(
        np.delete(layer, kept).max(initial=0) <= layer[kept].min()
        for layer, kept in zip(signal, selection, strict=True)
    )


@pytest.mark.parametrize("name", [name for name in FEATURES if kappa_of(name) != 0])
def test_the_other_classes_can_leave_the_plateau(name):
    signal = [np.random.default_rng(0).random(256)]
    fusion = Fusion(name, signal, 0.6, 0)
    assert selection_hash(fusion.select(fusion.lower)) != selection_hash(top_of_each(signal, 0.6))


@given(st.floats(0, 0.95), st.integers(0, 99))
def test_a_global_top_k_keeps_the_total_and_the_least_width(sparsity, seed):
    rng = np.random.default_rng(seed)
    scores = [rng.random(100) + 5 * rng.random() for _ in range(4)]
    widths = global_widths(scores, sparsity, 0.05)
    assert sum(widths) == 4 * round((1 - sparsity) * 100)
    assert min(widths) >= 5


def test_per_block_offsets_move_channels_between_blocks():
    fusion = Fusion("V1b", [np.arange(100.0)] * 2, 0.5, 0, per_block=True, least_width=0.1)
    assert [len(each) for each in fusion.select(np.array([0, 1, 0, -1]))] == [90, 10]
