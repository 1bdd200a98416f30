"""Steps that list what to `keep`, beside plain least squares."""

import pytest
import torch

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, RunError, SpecError
from prunelab.evaluate.divergence import distance
from prunelab.specs.recipes import listed_recipes
from prunelab.steps.structured.planned import PlannedStep, channel_groups
from prunelab.steps.structured.statistics import LayerStatistics
from tests import tiny


def planned(model, pixels, folder, *tables, checkpoints=None):
    specs = listed_recipes(tables, [], sweeps=False)[0].steps
    inputs = tiny.inputs(pixels, 128, shared=Checkpoints(folder), together=specs, checkpoints=Checkpoints(checkpoints))
    steps = [PlannedStep(spec, inputs) for spec in specs]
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
