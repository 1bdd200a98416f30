from dataclasses import replace

import pytest
import timm
import torch

from prunelab.calibration.replay import CalibrationPass
from prunelab.calibration.sensitivity import measure_sensitivity
from prunelab.models.kinds.image import wrap_image_model
from prunelab.solvers.subset import SubsetRegression
from prunelab.steps.structured import refit, selection
from prunelab.steps.structured.scorers import activation_moments
from prunelab.structure.cuts import Cut, with_cuts
from tests import tiny


def regression(taps, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(200, 8, generator=generator).double() @ torch.randn(8, 12 * taps, generator=generator).double()
    x += 0.3 * torch.randn(x.shape, generator=generator)
    return x, x @ torch.randn(12 * taps, 3, generator=generator).double()


def explained(x, y, channels, taps):
    part = x.unflatten(1, (-1, taps))[:, channels].flatten(1)
    return float((part @ torch.linalg.lstsq(part, y).solution).square().sum())


@pytest.mark.parametrize("taps", [1, 3])
def test_forward_selection_equals_refitting_for_each_candidate_and_swaps_only_help(taps):
    gains = []
    for seed in range(30):
        (x, y), chosen = regression(taps, seed), []
        for _ in range(4):
            chosen.append(max(set(range(12)) - set(chosen), key=lambda each: explained(x, y, [*chosen, each], taps)))
        subset = SubsetRegression(torch.cat([x.T @ x, x.T @ y], 1), taps)
        order, steps = subset.grow(4)
        assert (order.tolist(), float(steps.sum())) == (chosen, pytest.approx(explained(x, y, chosen, taps)))
        kept = subset.swapped()
        gains.append(explained(x, y, kept, taps) / sum(steps))
        assert len(kept) == 4
    assert min(gains) > 1 - 1e-9
    assert max(gains) > 1 + 1e-6


def calibration_of(model, count=128):
    return CalibrationPass(model, list(model.blocks.values()), tiny.pixels(model, count).split(32), model.device)


@pytest.mark.parametrize("family", ["timm-vit", "resnet"])
def test_blocks_are_computed_again_only_to_save_memory_and_give_the_same_sensitivity(family, monkeypatch):
    model, calls = tiny.image_model(family), []
    layers = {group.consumer: group.consumer for group in model.groups}
    model.groups[-1].modules[0].register_forward_hook(lambda _, args, output: calls.append(len(output)))
    kept = measure_sensitivity(calibration_of(model, 32), layers)
    assert calls.count(32) == 1
    monkeypatch.setattr("prunelab.calibration.sensitivity.MAX_KEPT_BYTES", 1000)
    recomputed = measure_sensitivity(calibration_of(model, 32), layers)
    assert calls.count(32) == 3
    for layer in layers:
        assert torch.equal(kept.metric(layer), recomputed.metric(layer))
        assert torch.equal(*kept.token_weights[layer], *recomputed.token_weights[layer])


def test_least_squares_equals_lstsq():
    model, seen = tiny.image_model(), []
    calibration, kept = calibration_of(model), torch.arange(0, 64, 3)
    with model.groups[0].consumer.register_forward_hook(lambda _, args, output: seen.append((args[0], output))):
        model.logits(torch.cat(calibration.batches))
    cut = refit.least_squares(
        replace(next(refit.original_regressions(calibration, model.groups)), validation_rows=None), kept
    )
    x, y = (torch.cat(each).flatten(0, 1).double() for each in zip(*seen, strict=True))
    solution = torch.linalg.lstsq(torch.nn.functional.pad(x[:, kept], (0, 1), value=1), y).solution.float()
    torch.testing.assert_close(cut.weight, solution[:-1].T, atol=5e-3, rtol=0)
    torch.testing.assert_close(model.groups[0].consumer.bias + cut.shift, solution[-1], atol=5e-3, rtol=0)


def trial_cuts(*arguments):
    return refit.BlockRefit(*arguments).run(is_trial=True)


def error(model, cuts, pixels):
    dense = model.logits(pixels)
    with with_cuts(model.groups, cuts):
        return float((model.logits(pixels) - dense).norm() / dense.norm())


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_repair_and_reconstruction_come_nearer_to_the_dense_model_on_fresh_images(family):
    model = tiny.image_model(family)
    calibration, fresh, groups = (
        calibration_of(model, 512 if "timm-res" in family or "bottle" in family else 128),
        tiny.pixels(model, 64, 1),
        model.groups,
    )
    kept, before = [torch.arange(group.width // 2) for group in groups], model.logits(fresh)
    sensitive = measure_sensitivity(calibration, {group.consumer: group.consumer for group in groups})

    def choose(group, moments):
        return selection.best_channels(moments, sensitive.metric(group.consumer), group.width // 2)

    plain = error(model, [Cut(each) for each in kept], fresh)
    refitted = error(
        model,
        trial_cuts(calibration, groups, lambda group, _: kept[groups.index(group)]),
        fresh,
    )
    rebuilt = error(model, trial_cuts(calibration, groups, choose, sensitive.token_weights), fresh)
    assert max(refitted, rebuilt) < plain
    assert rebuilt < refitted or "vit" not in family
    assert torch.equal(model.logits(fresh), before)


@pytest.mark.parametrize("family", ["timm-vit", "timm-resnet"])
def test_a_constant_channel_is_repaired_by_its_mean(family):
    model = tiny.image_model(family)
    group, pixels = model.groups[0], tiny.pixels(model)
    maker = (group.between or group.producers)[0]
    maker.weight[0], maker.bias[0] = 0, 2
    if group.between:  # zero padding would make the channel's edge differ from its mean
        group.consumer.padding_mode = "replicate"
    means = activation_moments(model.groups, lambda: [model.logits(pixels)])[0][0]
    rest, kept = [Cut(torch.arange(each.width)) for each in model.groups[1:]], torch.arange(1, group.width)
    assert (
        error(model, [refit.mean_repair(group, means, kept), *rest], pixels)
        < 1e-5
        < error(model, [Cut(kept), *rest], pixels)
    )


def test_a_model_that_reads_earlier_blocks_again_is_replayed_rightly():
    """CaiT's last blocks all read the output of its first stage."""
    torch.manual_seed(0)
    sizes = {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2, "init_values": 1.0}
    model = wrap_image_model(timm.create_model("cait_xxs24_224", num_classes=10, **sizes).eval().requires_grad_(False))
    for parameter in model.module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.example, seen = torch.randn(1, 3, 32, 32), []
    with model.groups[-1].consumer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model.logits(tiny.pixels(model, 128))
    *_, last = refit.original_regressions(calibration_of(model), model.groups)
    torch.testing.assert_close(last.x_mean.float(), seen[0].mean((0, 1)), atol=1e-4, rtol=1e-4)


def test_a_later_block_mends_an_earlier_ones_error():
    model = tiny.image_model("dinov2")
    calibration, kept = calibration_of(model), [torch.arange(8), torch.arange(64), torch.arange(64)]
    alone = [
        refit.least_squares(*each)
        for each in zip(refit.original_regressions(calibration, model.groups), kept, strict=True)
    ]
    in_order = refit.BlockRefit(calibration, model.groups, lambda group, _: kept[model.groups.index(group)]).run(
        is_trial=True
    )
    assert error(model, in_order, tiny.pixels(model, 64, 1)) < 0.9 * error(model, alone, tiny.pixels(model, 64, 1))


def test_channels_behind_a_squeeze_excitation_are_repaired_with_their_gates():
    torch.manual_seed(0)
    module = timm.create_model("test_efficientnet", num_classes=10, pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    model = wrap_image_model(module.requires_grad_(False))
    for each in module.modules():
        if isinstance(each, torch.nn.BatchNorm2d):
            each.momentum = 1  # so that one pass gives statistics under which the signal survives
    module.train()(tiny.pixels(model, 64))
    module.eval()
    calibration, fresh = calibration_of(model, 256), tiny.pixels(model, 64, 1)
    kept = {group: torch.arange(group.width // (2 if group.squeeze else 1)) for group in model.groups}
    cuts = trial_cuts(calibration, model.groups, lambda group, _: kept[group])
    without_gates, plain = [replace(cut, gate=None) for cut in cuts], list(map(Cut, kept.values()))
    assert error(model, cuts, fresh) < error(model, without_gates, fresh) < error(model, plain, fresh)
