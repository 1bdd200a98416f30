import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prunelab.calibration.moments import MomentKind, Moments
from prunelab.solvers import least_squares, masks
from prunelab.solvers.least_squares import Regression, ValidationRows, fit_channels, nearest_on_mask
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.sweep import factorise
from tests import plain


def problem(rows=24, columns=320, samples=1000):
    torch.manual_seed(0)
    x = torch.randn(samples, columns) @ (torch.eye(columns) + 0.1 * torch.randn(columns, columns))
    return torch.randn(rows, columns), x


@given(st.integers(1, 6), st.integers(1, 40), st.data())
def test_masks_take_exact_counts_among_ties(rows, columns, data):
    count = data.draw(st.integers(0, columns))
    scores = torch.randint(3, (rows, columns), generator=torch.Generator().manual_seed(count)).float()
    assert torch.equal(masks.lowest_in_each_row(scores, count), plain.smallest(scores, count))
    assert torch.equal(masks.lowest_of_group(scores.T, count).T, plain.smallest(scores, count))


def test_the_count_is_the_floor_of_the_exact_product():
    assert (masks.share_of(100, 0.29), masks.share_of(7, 0.5)) == (29, 3)


def test_magnitude_compares_across_the_whole_matrix():
    assert masks.magnitude_mask(torch.tensor([[1.0, -2], [3, -4]]), 0.5, None).tolist() == [
        [True, True],
        [False, False],
    ]


def test_the_hessian_from_strips():
    (_, x), sums = problem(columns=600), Moments(MomentKind.HESSIAN)
    for part in x.split(400):
        sums.add(part)
    torch.testing.assert_close(sums.gram(), x.T @ x, atol=2e-2, rtol=1e-4)


def test_a_refit_in_parts_is_the_least_squares_fit(monkeypatch):
    monkeypatch.setattr(least_squares, "PART_ROWS", 50)
    monkeypatch.setattr(least_squares, "RIDGE", 0)
    weight, x = (part.double() for part in problem())
    y, kept, zero = x @ weight.T, torch.arange(0, 320, 2), x.new_zeros(320)
    regression = Regression(x.T @ x, x.T @ y, zero, zero[:24], weight)
    torch.testing.assert_close(fit_channels(regression, kept)[0], torch.linalg.lstsq(x[:, kept], y).solution.T.float())
    assert torch.equal(regression.gram, x.T @ x)


@pytest.mark.parametrize("samples", [200, 400, 2000])
def test_a_ridge_that_is_chosen_in_float32_gives_the_same_fit(samples, monkeypatch):
    weight, x = problem(samples=samples)
    y, kept, zero = x @ weight.T, torch.arange(0, 320, 2), torch.zeros(320).double()
    moments = (x.double().T @ part.double() for part in (x, y))
    regression = Regression(*moments, zero, zero[:24], weight, ValidationRows(x[::4], y[::4]))
    precise, _ = fit_channels(regression, kept)
    monkeypatch.setattr(least_squares, "MAX_INPUTS_FOR_FLOAT64", 0)
    torch.testing.assert_close(fit_channels(regression, kept)[0], precise)


@pytest.mark.parametrize("pattern", [None, (2, 4), (4, 8), (1, 4), (3, 5)])
def test_sparsegpt_for_layers_that_share_an_input_equals_the_plain_version_for_each(pattern):
    weight, x = problem()
    parts = [weight[:16], 100 * weight[16:]]
    for got, part in zip(sparsegpt(parts, factorise(x.T @ x, 0.01, "w"), 0.5, pattern), parts, strict=True):
        torch.testing.assert_close(
            got, plain.sparsegpt(part, x, 0.5, pattern), atol=1e-3 * float(part.std()), rtol=1e-3
        )


@given(st.integers(1, 99))
def test_sparsegpts_count_is_exact_with_dead_inputs(percent):
    weight, x = problem(rows=7, columns=150, samples=200)
    x[:, ::3] = 0
    (got,) = sparsegpt([weight], factorise(x.T @ x, 0.01, "w"), percent / 100, None)
    assert int((got == 0).sum()) == 1050 * percent // 100
    assert percent < 40 or not got[:, ::3].any()


def test_a_singular_hessian_gets_more_damping_which_is_recorded():
    factor = factorise(torch.ones(8, 8), 0.0, "w")
    assert factor.damping > 0
    torch.testing.assert_close(
        (factor.upper.T @ factor.upper).double().inverse().float(), torch.ones(8, 8), atol=1e-2, rtol=0
    )


def test_the_refit_reaches_each_rows_least_squares_solution():
    ideal, x = problem(rows=3, columns=20)
    start, hessian = ideal * (torch.rand(3, 20) < 0.5), x.T @ x
    for got, row, kept in zip(nearest_on_mask(start, ideal, hessian, 30), ideal, start != 0, strict=True):
        torch.testing.assert_close(got[kept], torch.linalg.lstsq(x[:, kept], x @ row).solution, atol=1e-3, rtol=1e-3)
        assert not got[~kept].any()
