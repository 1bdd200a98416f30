"""Steps that list what to `keep`, beside plain least squares."""

import pytest
import torch

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, RunError, SpecError
from prunelab.evaluate.kl import output_distance
from prunelab.specs.recipes import listed_recipes
from prunelab.specs.steps import ChannelsSpec
from prunelab.steps.base import step_for
from prunelab.steps.structured.base import channel_groups
from prunelab.steps.structured.statistics import LayerStatistics
from tests import tiny

pytestmark = pytest.mark.slow


def planned(model, pixels, folder, *tables, checkpoints=None):
    specs = listed_recipes(tables, [], sweeps=False)[0].steps
    inputs = tiny.inputs(pixels, 128, shared=Checkpoints(folder), together=specs, checkpoints=Checkpoints(checkpoints))
    steps = [step_for(spec, inputs) for spec in specs]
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
    survey = LayerStatistics(Checkpoints(tmp_path))
    kept = survey.load(group.name)["order"][: keep[0]].sort().values
    roots = Checkpoints(tmp_path).load_tensors("profiles")[0][group.name].repeat(96).sqrt()[:, None].double()
    x, y = seen[0].flatten(0, 1)[:, kept].double(), seen[1].flatten(0, 1).double()
    x_and_one = torch.cat([x, torch.ones(len(x), 1)], 1)
    best = x_and_one @ torch.linalg.lstsq(x_and_one * roots, y * roots).solution
    ours = channel_groups(model)[0].consumer(x.float())
    assert float(((ours - y) * roots).norm() / ((best - y) * roots).norm()) == pytest.approx(1, abs=0.01)


@torch.no_grad()
def test_quick_cuts_reuse_the_directions_of_a_head_size(tmp_path, monkeypatch):
    pixels = tiny.pixels(tiny.image_model(), 32)

    def outputs(keep, folder):
        model = tiny.image_model()
        planned(model, pixels, tmp_path / folder, {"step": "heads", "unit": "channels", "keep": keep, "quick": True})
        return model.logits(pixels)

    expected = outputs([4, 6, 4], "fresh")
    assert not torch.equal(outputs([4, 4, 4], "shared"), outputs([6, 6, 6], "shared"))
    monkeypatch.setattr("prunelab.steps.structured.statistics.directions_of", None)
    assert torch.equal(outputs([4, 6, 4], "shared"), expected)


@torch.no_grad()
@pytest.mark.parametrize("family", ["timm-vit", "resnet"])
def test_one_pass_beats_quick_cuts_and_comes_back_from_its_checkpoints(family, tmp_path, monkeypatch):
    dense = tiny.image_model(family)
    pixels, new = tiny.pixels(dense, 96), tiny.pixels(dense, 64, seed=1)
    tables = [{"step": "channels", "keep": [each.width // 2 for each in channel_groups(dense)]}]
    if dense.heads:
        tables.append({"step": "heads", "unit": "channels", "keep": [4] * len(dense.heads)})

    def outputs(**settings):
        model, folder = tiny.image_model(family), None if settings else tmp_path / "work"
        planned(model, pixels, tmp_path / "survey", *(each | settings for each in tables), checkpoints=folder)
        assert [each.width for each in channel_groups(model)] == tables[0]["keep"]
        return model.logits(new)

    quick, ranked, full = outputs(quick=True), outputs(reselect=False), outputs()
    monkeypatch.setattr("prunelab.steps.structured.pruner.measure_sensitivity", None)  # It must not be needed again.
    again = outputs()
    kl_quick, kl_ranked, kl_full = (
        output_distance("classes", dense.logits(new), each).mean() for each in (quick, ranked, full)
    )
    assert max(kl_ranked, kl_full) < kl_quick
    assert torch.allclose(again, full, atol=1e-5)


@pytest.mark.parametrize(
    ("table", "counts"),
    [
        ({"step": "channels", "sparsity": 0.5, "widths": "uneven"}, lambda model, _: [g.width for g in model.groups]),
        ({"step": "channels", "sparsity": 0.8, "widths": "uneven"}, lambda model, _: [g.width for g in model.groups]),
        ({"step": "heads", "sparsity": 0.4}, lambda model, _: [g.width for g in model.heads]),
        ({"step": "heads", "sparsity": 0.5, "unit": "channels"}, lambda model, _: [g.layout.size for g in model.heads]),
        (
            {"step": "blocks", "sparsity": 0.3},
            lambda _, result: [n for n in range(3) if f"blocks.{n}" not in result.removed],
        ),
    ],
    ids=["channels", "deep-channels", "heads", "head-sizes", "blocks"],
)
def test_a_list_gives_the_very_model_of_a_sparsity_with_the_same_counts(table, counts, tmp_path):
    pixels = tiny.pixels(by_sparsity := tiny.image_model(), 96)
    (result,) = planned(by_sparsity, pixels, tmp_path, table)
    table = {key: value for key, value in table.items() if key in ("step", "unit")}
    (listed,) = planned(by_list := tiny.image_model(), pixels, tmp_path, table | {"keep": counts(by_sparsity, result)})
    torch.testing.assert_close(by_list.module.state_dict(), by_sparsity.module.state_dict(), atol=0, rtol=0)
    assert listed.sparsity == result.sparsity


@pytest.mark.parametrize(("sparsity", "is_refitted"), [(0.5, False), (0.8, True)])
def test_only_a_deep_cut_of_channels_refits_the_attentions_too_and_its_scope_says_so(sparsity, is_refitted):
    model, name = tiny.image_model(), "blocks.1.attn.proj.weight"
    before = model.module.get_parameter(name).clone()
    step = step_for(ChannelsSpec(sparsity=sparsity), tiny.inputs(tiny.pixels(model, 96), 128))
    step.apply(model, tensors := step.check(model, set()).tensors)
    assert (name in tensors) == (not torch.equal(model.module.get_parameter(name), before)) == is_refitted


def test_damaged_statistics_are_gathered_again(tmp_path):
    pixels, table = tiny.pixels(model := tiny.image_model()), {"step": "channels", "quick": True}
    table["keep"], name = [8] * len(model.groups), model.groups[0].name
    planned(model, pixels, tmp_path, table)
    (tmp_path / f"{name}.safetensors").write_bytes(b"torn")
    with pytest.raises(RunError, match="statistics of the original model are damaged"):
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
        ([{"step": "channels", "keep": [8], "quick": True, "reselect": False}], SpecError, "would do nothing"),
        ([{"step": "blocks", "keep": [0, 77]}], InputError, "cannot be built from the blocks"),
        ([{"step": "heads", "sparsity": 0.5}, {"step": "channels", "keep": [8]}], SpecError, "Put such steps first"),
        ([{"step": "heads", "keep": [1], "samples": 4}, {"step": "channels", "keep": [8]}], SpecError, "one repair"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(tables, error, words, tmp_path):
    with pytest.raises(error, match=words):
        planned(model := tiny.image_model(), tiny.pixels(model), tmp_path, *tables)
