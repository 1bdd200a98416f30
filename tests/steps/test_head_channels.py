"""Fewer channels inside each head: the cut, the directions that it keeps, and its exports."""

import json

import pytest
import torch
import transformers

import prunelab
from prunelab.calibration.batches import Calibration
from prunelab.checkpoints import Checkpoints
from prunelab.jobs.inspection import inspect_model
from prunelab.solvers.low_rank import score_bases, value_bases, value_gains
from prunelab.specs.steps import HeadsSpec
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.heads import HeadChannelsStep
from prunelab.structure.cuts import Cut, apply_cuts, install
from prunelab.structure.head_sizes import projections_of
from tests import tiny

NARROW = {"step": "heads", "unit": "channels", "sparsity": 0.5}
IMAGES = {"data": "digits", "test_size": 8, "device": "cpu"}


def applied(model, examples, widths=None, sparsity=0.5, **others):
    inputs = StepInputs(lambda: Calibration(examples, 8, 8), model.device, **others)
    step = HeadChannelsStep(HeadsSpec(sparsity=sparsity, unit="channels", widths=widths), inputs)
    return step.apply(model, step.check(model, set()).tensors)


@pytest.mark.parametrize("family", ["timm-vit", "vit", "gpt2"])
def test_the_cut_equals_the_masked_model(family):
    model = tiny.language_model(family) if family == "gpt2" else tiny.image_model(family)
    masked, inputs = model.copy(), tiny.tokens(2, 12) if family == "gpt2" else tiny.pixels(model, 2)
    for name, layer in masked.module.named_modules():
        if name.endswith(("qkv", "q_proj", "k_proj", "v_proj", "query", "key", "value", "c_attn")):
            layer.register_forward_hook(lambda _, args, output: output * (torch.arange(output.shape[-1]) % 8 < 6))
    for group in model.heads:
        projections = projections_of(group, model.traced_pass)
        install(projections.scaled_for(6))
        install(projections.resized(6))
    torch.testing.assert_close(model.logits(inputs), masked.logits(inputs), atol=2e-4, rtol=1e-3)
    model.forget_structure()
    assert {group.layout.size for group in model.heads} == {6}
    if family == "gpt2":
        said = [each.module.generate(inputs, max_new_tokens=4, do_sample=False) for each in (model, masked)]
        assert torch.equal(*said)


@pytest.mark.parametrize("seed", range(3))
def test_the_directions_are_those_of_a_truncated_svd(seed):
    torch.manual_seed(seed)
    queries, keys, x = torch.randn(3, 60, 6).double() @ (torch.randn(3, 6, 6).double() + 3 * torch.eye(6))
    first, second = score_bases(queries.T @ queries, keys.T @ keys, 2)
    scores = queries @ keys.T
    assert first.shape == second.shape == (6, 2)
    error = (scores - queries @ first @ second.T @ keys.T).square().sum()
    assert error / torch.linalg.svdvals(scores)[2:].square().sum() < 1.001
    y = x @ torch.randn(6, 5).double()
    kept, best = x @ value_bases(x.T @ x, x.T @ y, 1, 2)[0], torch.linalg.svdvals(y).square()
    assert (kept @ torch.linalg.lstsq(kept, y).solution).square().sum() / best[:2].sum() > 0.999
    assert value_gains(x.T @ x, x.T @ y, 1)[:2].tolist() == pytest.approx(best[:2].tolist(), rel=1e-2)


def test_two_heads_that_say_the_same_keep_different_directions():
    torch.manual_seed(0)
    x = torch.randn(200, 4).double().repeat(1, 2) + 1e-3 * torch.randn(200, 8)
    y = x @ torch.randn(8, 5).double()
    kept = x @ torch.block_diag(*value_bases(x.T @ x, x.T @ y, 2, 2))
    assert (kept @ torch.linalg.lstsq(kept, y).solution - y).norm() < 0.01 * y.norm()


def test_heads_of_low_rank_are_found_and_lose_nothing():
    model = tiny.image_model()
    rows = model.module.blocks[1].attn.qkv.weight.view(6, 8, -1)
    rows.copy_(torch.randn(6, 8, 2) @ rows[:, :2] / 2)
    fresh = tiny.pixels(model, seed=1)
    dense = model.logits(fresh)
    result = applied(model, tiny.pixels(model, 64), sparsity=0.25)
    assert ([group.layout.size for group in model.heads], result.sparsity) == ([8, 2, 8], 0.25)
    assert (model.logits(fresh) - dense).norm() < 0.01 * dense.norm()


def test_an_attention_that_has_lost_a_head_can_no_longer_be_narrowed():
    model = tiny.image_model()
    assert [attention.group for attention in model.narrowable] == model.heads
    apply_cuts(model.heads[:1], [Cut(torch.arange(1))])
    assert [attention.group for attention in model.narrowable] == model.heads[1:]


def test_a_small_even_share_still_removes_something():
    model = tiny.image_model()
    assert applied(model, tiny.pixels(model), "uniform", 0.05).sparsity == 0.25


def test_a_second_attempt_reads_its_checkpoints(tmp_path):
    first, second = tiny.image_model(), tiny.image_model()
    for seed, model in enumerate((first, second)):
        applied(model, tiny.pixels(model, seed=seed), checkpoints=Checkpoints(tmp_path))
    torch.testing.assert_close(second.module.state_dict(), first.module.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_a_config_with_a_size_for_heads_gives_a_stock_export(tmp_path):
    tiny.image_model("vit").save(tmp_path / "vit")
    spec = {"kind": "prune", "model": tmp_path / "vit", "calibration_size": 16, "sparsity": 0.5} | IMAGES
    result = prunelab.run(spec, structure="heads", unit="channels", out="small")
    stock = transformers.AutoModelForImageClassification.from_pretrained("small")
    assert "The export will open with stock transformers." in result["notes"]
    assert (stock.config.head_dim, stock.num_parameters()) == (4, result["pruned"]["parameters"])


@pytest.mark.slow
@torch.no_grad()
def test_an_export_that_also_lost_heads_is_reopened_padded_and_fine_tuned(tmp_path):
    (model := tiny.image_model()).save(tmp_path / "vit")
    recipe = [NARROW, {"step": "heads", "sparsity": 0.2}]
    spec = {"kind": "prune", "model": tmp_path / "vit", "calibration_size": 16, "steps": recipe} | IMAGES
    small, padded = prunelab.run(spec, out="small", onnx=True), prunelab.run(spec, out="padded", pad=True)
    assert (small["export"]["stock"], padded["export"]["stock"]) == (False, True)
    pixels = tiny.pixels(model, 2)
    torch.testing.assert_close(*(prunelab.load_pruned(name)(pixels) for name in ("small", "padded")), atol=1e-4, rtol=0)
    facts = inspect_model(prunelab.load_spec({"kind": "prune", "model": tmp_path / "small", "sparsity": 0.5}))
    assert facts.parameters == small["pruned"]["parameters"] < padded["pruned"]["parameters"]
    prunelab.run({"kind": "finetune", "train_size": 32, "epochs": 1} | IMAGES, model=tmp_path / "small", out="fitted")
    before, after = (json.loads((tmp_path / name / "prunelab.json").read_text()) for name in ("small", "fitted"))
    assert (after["head_sizes"], after["heads"]) == (before["head_sizes"], before["heads"])


@pytest.mark.slow
def test_heads_are_still_found_once_tokens_merge(tmp_path):
    tiny.image_model().save(tmp_path / "vit")
    steps = [{"step": "tokens", "sparsity": 0.3}, NARROW]
    spec = {"kind": "prune", "model": tmp_path / "vit", "calibration_size": 16, "steps": steps} | IMAGES
    assert prunelab.run(spec, out="small")["pruned"]["heads"] == [2, 2, 2]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_rotary_positions_are_refused(family):
    with pytest.raises(prunelab.InputError, match="cannot lose channels"):
        applied(tiny.language_model(family), tiny.tokens())


@pytest.mark.parametrize(
    ("steps", "words"),
    [([NARROW | {"method": "random"}], "only method"), ([{"step": "heads", "sparsity": 0.5}, NARROW], "step first")],
)
def test_what_cannot_work_is_refused(steps, words):
    with pytest.raises(prunelab.InputError, match=words):
        prunelab.run({"kind": "prune", "model": "digits-vit", "steps": steps} | IMAGES)
