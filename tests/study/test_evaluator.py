import numpy as np
import pytest
import torch
from torch.nn import functional

from prunelab import RunError
from prunelab.steps.structured.scorers import channel_scores, gated
from prunelab.structure.cuts import Cut
from prunelab.study.mechanism import GateLoss
from prunelab.study.search import Race
from prunelab.tasks.image_evaluator import ChannelEvaluator, LabelledImages, score_logits
from tests import tiny


def bench(family="timm-vit", count=48):
    model = tiny.image_model(family)
    pixels = tiny.pixels(model, count)
    return model, LabelledImages(pixels, model.logits(pixels).argmax(1))


def selection(model, seed, share=None):
    rng = np.random.default_rng(seed)
    return [
        np.sort(rng.permutation(each.width)[: int(each.width * (share or rng.uniform(0.3, 0.9)))])
        for each in model.groups
    ]


def cuts(kept):
    return [Cut(torch.as_tensor(each)) for each in kept]


def masked(model, images, kept):
    masks = [
        torch.as_tensor(np.isin(np.arange(group.width), each))[None]
        for group, each in zip(model.groups, kept, strict=True)
    ]
    with gated(model.groups, lambda index, _: masks[index]):
        return -functional.cross_entropy(model.logits(images.pixels), images.labels, reduction="none").numpy()


@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_every_short_cut_gives_the_masked_models_answer(family):
    model, images = bench(family)
    evaluator, selections = (
        ChannelEvaluator(model, images, 20, repeated=True),
        [selection(model, seed) for seed in range(3)],
    )
    expected = [masked(model, images, kept) for kept in selections]
    np.testing.assert_allclose([evaluator.score(cuts(kept)).log_likelihood for kept in selections], expected, atol=1e-4)
    if evaluator.takes_several:
        with evaluator.loaded([cuts(kept) for kept in selections]) as score_batch:
            np.testing.assert_allclose(score_batch(1).log_likelihood, np.array(expected)[:, 20:40], atol=1e-4)


@pytest.mark.parametrize(("family", "tokens"), [("timm-vit", 1), ("timm-deit", 2), ("dinov2", 17)])
def test_the_last_mlp_sees_only_the_tokens_that_the_head_reads_and_the_stem_runs_once(family, tokens):
    model, images = bench(family)
    evaluator, shapes, stem_runs = ChannelEvaluator(model, images, 48, repeated=True), [], []
    model.groups[-1].consumer.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[1:])))
    next(each for each in model.module.modules() if isinstance(each, torch.nn.Conv2d)).register_forward_hook(
        lambda *_: stem_runs.append(1)
    )
    for seed in range(3):
        evaluator.score(cuts(selection(model, seed, 0.5)))
    assert (shapes, len(stem_runs)) == ([(tokens, 32)] * 3, 1)


@pytest.mark.parametrize("launch", [1, 3])
def test_racing_finds_the_same_winner_on_fewer_images_and_scores_a_selection_once(launch):
    model, images = bench(count=128)
    selections = [selection(model, seed, share) for seed, share in enumerate([0.9, 0.3, 0.4, 0.2, 0.99, 0.3, 0.5])]
    races = [Race(ChannelEvaluator(model, images, 16), cuts, racing=racing, launch=launch) for racing in (False, True)]
    full, raced = (race.costs(selections * 2) for race in races)
    assert np.argmin(full) == np.argmin(raced) == 4
    assert races[1].images_scored < races[0].images_scored == 7 * 128
    assert full[:7] == pytest.approx(
        [1 - ChannelEvaluator(model, images, 64).score(cuts(each)).correct.mean() for each in selections], abs=2e-4
    )


def test_a_tie_is_not_a_win_and_nan_is_an_error():
    assert not score_logits(torch.zeros(2, 3), torch.tensor([0, 0])).correct.any()
    with pytest.raises(RunError, match="not finite"):
        score_logits(torch.full((1, 3), torch.nan), torch.tensor([0]))


def test_the_scorers_against_their_definitions():
    model, images = bench(count=5)
    first, hidden = model.groups[0], []

    def losses(size=2):
        return (
            functional.cross_entropy(model.logits(each.pixels), each.labels, reduction="sum")
            for each in images.batches(size)
        )

    got = {
        name: channel_scores(name, model.groups, losses)[0]
        for name in ("magnitude", "gradient", "taylor", "fisher", "variance")
    }
    weight = first.producers[0].weight.requires_grad_()
    first.consumer.register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
    by_weight, by_hidden = torch.autograd.grad(next(losses(5)), [weight, *hidden])
    effects = (by_hidden * hidden[0]).sum(1)
    expected = [
        weight.norm(dim=1),
        by_weight.norm(dim=1),
        effects.abs().sum(0),
        effects.square().sum(0),
        hidden[0].var((0, 1), correction=0),
    ]
    np.testing.assert_allclose(list(got.values()), torch.stack(expected).detach(), rtol=1e-3, atol=1e-7)


@pytest.mark.slow
def test_the_mechanism_against_finite_differences_and_the_whole_hessian():
    model, images = bench("vit", 4)
    model.module.double()
    loss = GateLoss(model, images, 3)
    hessian = np.array([loss.derivatives(row)[1] for row in np.eye(loss.size)])
    values, vectors = loss.leading_eigenpairs(3)
    np.testing.assert_allclose(values, sorted(np.linalg.eigvalsh(hessian), key=abs, reverse=True)[:3], rtol=1e-2)
    kept = selection(model, 0)
    mask = np.concatenate([np.isin(np.arange(48), each) for each in kept])
    terms, step = loss.expansion(mask, values, vectors), mask - 1.0
    below, at, above = (loss.value(1 + h * step) for h in (-1e-3, 0, 1e-3))
    assert terms.first_order == pytest.approx((above - below) / 2e-3, rel=1e-3)
    assert terms.second_order == pytest.approx((above - 2 * at + below) / 2e-6, rel=1e-2)
    assert terms.loss_change == pytest.approx(-masked(model, images, kept).mean() - at)


def test_of_equally_good_candidates_half_leave_each_time_that_the_images_double():
    model, images = bench(count=128)
    selections = [selection(model, seed, 0.98) for seed in range(8)]
    race = Race(ChannelEvaluator(model, images, 16), cuts, racing=True)
    costs = race.costs(selections)
    winner = ChannelEvaluator(model, images, 64).score(cuts(selections[np.argmin(costs)]))
    assert race.images_scored == 8 * 16 + 4 * 16 + 2 * 32 + 64
    assert (race.leader_accuracy, sorted(costs)[1] > race.leader_cost) == (winner.correct.mean(), True)
