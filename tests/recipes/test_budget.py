"""The allocation beside an exhaustive search, and planned steps beside plain least squares."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, RunError, SpecError
from prunelab.models.fidelity import distance
from prunelab.recipes.budget.allocation import Allocation, Option, Reading
from prunelab.recipes.budget.ladders import Layer, ladder_of, uneven_ladder
from prunelab.recipes.budget.plans import Planner
from prunelab.specs.recipes import listed_recipes
from prunelab.steps.planned import Planned, channel_groups
from prunelab.steps.planned.survey import Survey
from tests import tiny


def option(name, savings, losses):
    ladder = ladder_of(name, [({"level": n}, *pair) for n, pair in enumerate(zip(savings, losses, strict=True), 1)])
    return Option(ladder, [Reading(savings[-1], losses[-1], losses[-1], savings[-1])])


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
        [getattr(each.ladder, key)[every[:, n]] for n, each in enumerate(options)] for key in ("amounts", "losses")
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


def test_a_point_that_is_distilled_takes_what_distillation_can_win_back():
    allocation = Allocation([option("vocabulary", [0.3], [0.10]), option("channels", [0.2, 0.5], [0.01, 0.16])])

    def steps(share, distils_from):
        return [(each["step"], each.get("level")) for each in Planner(allocation, distils_from).at(share).tables]

    assert steps(0.5, distils_from=0.1) == [("channels", 2), ("distil", None)]
    assert steps(0.5, distils_from=0.3) == [("vocabulary", 1), ("channels", 1)]


def test_a_type_with_fewer_bits_that_is_slower_is_not_taken():
    ladder = option("quantise", [7.5, 11.5], [0.001, 0.1]).ladder
    allocation = Allocation([Option(ladder, [Reading(7.5, 0.001, 0.001, 0.75), Reading(11.5, 0.1, 0.1, 0.3)], least=1)])
    assert [allocation.levels_for(goal) for goal in (0.5, 0.1)] == [(1,), (1,)]


def test_a_trial_that_rounds_below_zero_counts_as_no_loss():
    ladder = option("channels", [0.2, 0.4], [1.0, 2.0]).ladder
    assert Option(ladder, [Reading(0.4, 2.0, -1e-8, 0.4)]).losses() == pytest.approx([0, 0, 0], abs=1e-9)


def test_units_go_where_they_lose_least_for_their_price():
    rng = np.random.default_rng(0)
    layers = [Layer([4, 3, 2, 1], price, np.sort(rng.random(5)).cumsum()[::-1]) for price in (1, 2, 1)]
    layers = [Layer(each.counts, each.price, each.losses - each.losses[4]) for each in layers]
    ladder = uneven_ladder("channels", layers, {})
    for amount, loss in zip(ladder.amounts[1:], ladder.losses[1:], strict=True):
        others = [
            sum(layer.losses[count] for layer, count in zip(layers, keep, strict=True))
            for keep in product(range(1, 5), repeat=3)
            if sum(layer.price * (4 - count) for layer, count in zip(layers, keep, strict=True)) >= amount
        ]
        assert loss == pytest.approx(min(others))


def planned(model, pixels, folder, *tables, checkpoints=None):
    specs = listed_recipes(tables, [], sweeps=False)[0].steps
    inputs = tiny.inputs(pixels, 128, shared=Checkpoints(folder), together=specs, checkpoints=Checkpoints(checkpoints))
    steps = [Planned(spec, inputs) for spec in specs]
    for step in steps:
        step.check(model, set())
        step.prepare(model)
    return [step.apply(model, set()) for step in steps]


@torch.no_grad()
def test_a_quick_cut_is_the_weighted_least_squares_fit_of_its_layer(tmp_path):
    dense, model = tiny.image_model(), tiny.image_model()
    pixels, group, seen = tiny.pixels(dense, 96), channel_groups(dense)[0], []
    with group.consumer.register_forward_hook(lambda _, args, output: seen.extend([args[0], output])):
        dense.logits(pixels)
    keep = [group.width // 2, *(each.width for each in channel_groups(dense)[1:])]
    planned(model, pixels, tmp_path, {"step": "channels", "keep": keep, "quick": True})
    survey = Survey(Checkpoints(tmp_path))
    kept = survey.of(group)["order"][: keep[0]].sort().values
    roots = Checkpoints(tmp_path).load_tensors("profiles")[0][group.name].repeat(96).sqrt()[:, None].double()
    x, y = seen[0].flatten(0, 1)[:, kept].double(), seen[1].flatten(0, 1).double()
    x_and_one = torch.cat([x, torch.ones(len(x), 1)], 1)
    best = x_and_one @ torch.linalg.lstsq(x_and_one * roots, y * roots).solution
    ours = channel_groups(model)[0].consumer(x.float())
    assert float(((ours - y) * roots).norm() / ((best - y) * roots).norm()) == pytest.approx(1, abs=0.01)


@torch.no_grad()
@pytest.mark.parametrize("family", ["timm-vit", "resnet"])
def test_one_pass_beats_quick_cuts_and_comes_back_from_its_checkpoints(family, tmp_path):
    dense = tiny.image_model(family)
    pixels, new = tiny.pixels(dense, 96), tiny.pixels(dense, 64, seed=1)
    tables = [{"step": "channels", "keep": [each.width // 2 for each in channel_groups(dense)]}]
    tables += [{"step": "heads", "unit": "channels", "keep": [4] * len(dense.heads)}] * bool(dense.heads)

    def outputs(**settings):
        model, folder = tiny.image_model(family), None if settings else tmp_path / "work"
        planned(model, pixels, tmp_path / "survey", *(each | settings for each in tables), checkpoints=folder)
        assert [each.width for each in channel_groups(model)] == tables[0]["keep"]
        return model.logits(new)

    quick, full, again = outputs(quick=True), outputs(), outputs()
    assert distance("classes", dense.logits(new), full).mean() < distance("classes", dense.logits(new), quick).mean()
    assert torch.allclose(again, full, atol=1e-5)


def test_a_damaged_survey_is_made_again(tmp_path):
    pixels, table = tiny.pixels(model := tiny.image_model()), {"step": "channels", "quick": True}
    table["keep"], name = [8] * len(model.groups), model.groups[0].name
    planned(model, pixels, tmp_path, table)
    (tmp_path / f"{name}.safetensors").write_bytes(b"torn")
    with pytest.raises(RunError, match="survey of the dense model is damaged"):
        planned(tiny.image_model(), pixels, tmp_path, table)
    planned(again := tiny.image_model(), pixels, tmp_path, table)
    assert torch.equal(again.logits(pixels), model.logits(pixels))


@pytest.mark.parametrize(
    ("tables", "error", "words"),
    [
        ([{"step": "channels", "keep": [8]}], InputError, r"each of the model's \d+ layers, but it lists 1"),
        ([{"step": "channels", "keep": [8, 999, 8]}], InputError, r"asks for 999 of the \d+ channels of layer 1"),
        ([{"step": "channels", "keep": [8] * 2, "sparsity": 0.5}], SpecError, "takes the place of a sparsity"),
        ([{"step": "channels", "keep": [8], "widths": "uneven"}], SpecError, "would do nothing"),
        ([{"step": "blocks", "keep": [0, 77]}], InputError, "cannot be built from the blocks"),
        ([{"step": "heads", "sparsity": 0.5}, {"step": "channels", "keep": [8]}], SpecError, "Put such steps first"),
        ([{"step": "heads", "keep": [1], "samples": 4}, {"step": "channels", "keep": [8]}], SpecError, "one repair"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(tables, error, words, tmp_path):
    with pytest.raises(error, match=words):
        planned(model := tiny.image_model(), tiny.pixels(model), tmp_path, *tables)
