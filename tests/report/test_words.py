import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunelab.report.outline import SYMBOLS, Curve, Table, marker_indices
from prunelab.report.terminal import plot
from prunelab.report.terms import explained
from prunelab.report.text import loss_in_words, signed_change
from prunelab.results.base import Difference
from prunelab.specs.choices import FEATURES


@pytest.mark.parametrize(
    ("loss", "in_words", "signed"),
    [
        ((0.008, 0.001, 0.015), "0.8 points lost [0.1, 1.5]", "-0.8 [-1.5, -0.1]"),
        ((0.009, -0.003, 0.02), "0.9 points lost [2.0 lost to 0.3 gained]", "-0.9 [-2.0, +0.3]"),
        ((-0.02, -0.03, -0.01), "2.0 points gained [1.0, 3.0]", "+2.0 [+1.0, +3.0]"),
        ((-0.0001, -0.004, 0.0), "0.0 points lost [0.0 lost to 0.4 gained]", "+0.0 [+0.0, +0.4]"),
    ],
)
def test_a_loss_is_in_words_or_has_a_minus(loss, in_words, signed):
    drop = Difference(**dict(zip(("mean", "low", "high"), loss, strict=True)), p=1)
    assert (loss_in_words(drop), signed_change(drop)) == (in_words, signed)


def test_a_term_is_explained_once_and_where_it_first_stands():
    tables = [Table(title, [""], [["x"]]) for title in ("Size", "The plateau", "Escape from the plateau")]
    first, second, third = (each.help for each in explained([Table("FLOPs", [""], []), *tables]))
    assert (first, "The plateau is" in second, third) == (
        "",
        True,
        "To escape is to beat the plateau on held-out data.",
    )


@given(st.sets(st.sampled_from(["plateau", *FEATURES]), min_size=1))
def test_a_class_keeps_its_marker_whichever_others_are_drawn(names):
    everything = marker_indices(["plateau", *FEATURES])
    assert len(set(everything.values())) == len(everything)
    assert marker_indices(names) == {name: everything[name] for name in names}


def test_a_plot_puts_each_marker_at_its_value():
    lines = [each.plain for each in plot(Curve("y", {"plateau": {0: 90, 50: 50, 100: 10}}), 44, 6)]
    assert [(line[:3], line.find("●") - 3) for line in lines[:5:2]] == [("90┤", 0), ("50┤", 20), ("10┤", 40)]
    assert re.fullmatch(r" {3}0 +50 +100", lines[-1])


values = st.floats(-1e6, 1e6)


@given(st.dictionaries(values, values, min_size=1, max_size=8), st.integers(0, 120), st.integers(0, 30))
def test_a_plot_keeps_to_its_room(points, width, height):
    lines = plot(Curve("y", {"mine": points}), width, height)
    assert len(lines) in (0, height) and all(each.cell_len <= width for each in lines)
    assert not lines or any(set(SYMBOLS) & set(each.plain) for each in lines)
