"""The steps that remove heads, blocks, experts and tokens: what they choose, and that their repair helps."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, strategies

from prunelab import InputError
from prunelab.calibration import sensitivity
from prunelab.calibration.batches import Calibration
from prunelab.calibration.replay import CalibrationPass
from prunelab.checkpoints import Checkpoints
from prunelab.models.depth import BlockRemover
from prunelab.models.kinds.encoders import Embedder
from prunelab.models.source import locate
from prunelab.models.tokenizer.mapping import TokenMapping
from prunelab.progress import Progress
from prunelab.solvers.least_squares import Regression, ValidationRows, fit_channels
from prunelab.solvers.subset import SubsetRegression
from prunelab.specs.steps import BlocksSpec, ChannelsSpec, ExpertsSpec, HeadsSpec, VocabularySpec
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.blocks import LAST_INSTEAD, BlocksStep
from prunelab.steps.structured.channels import ChannelsStep
from prunelab.steps.structured.experts import ExpertsStep, Routed, expert_scores
from prunelab.steps.structured.heads import HeadsStep
from prunelab.steps.structured.selection import HeadShape, backward_elimination
from prunelab.steps.tokens import merged_share, schedule
from prunelab.steps.vocabulary import VocabularyStep
from tests import kinds, tiny

TOKENS, FRESH = tiny.tokens(20, 48), tiny.tokens(8, 48, seed=1)
STEPS = {
    HeadsSpec: HeadsStep,
    BlocksSpec: BlocksStep,
    ExpertsSpec: ExpertsStep,
    ChannelsSpec: ChannelsStep,
    VocabularySpec: VocabularyStep,
}


def applied(spec, model, tokens=TOKENS, **others):
    step = STEPS[type(spec)](spec, tiny.inputs(tokens, **others))
    return step.apply(model, step.check(model, set()).tensors)


def error_after(spec, make):
    model = make()
    dense = model.logits(FRESH)
    applied(spec, model)
    return float((model.logits(FRESH) - dense).norm() / dense.norm())


def four_blocks():
    return tiny.language_model(num_hidden_layers=4)


def mixture():
    return tiny.language_model("qwen3_moe")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "make"),
    [
        (HeadsSpec(sparsity=0.5), tiny.language_model),
        (BlocksSpec(sparsity=0.25), four_blocks),
        (BlocksSpec(sparsity=0.25, unit="mlp"), four_blocks),
        (ExpertsSpec(sparsity=0.25), mixture),
        (ChannelsSpec(sparsity=0.5), mixture),
    ],
    ids=["heads", "blocks", "mlp", "experts", "experts' channels"],
)
def test_repair_helps_on_fresh_text_and_a_second_attempt_reads_its_checkpoints(spec, make, tmp_path):
    first, second = make(), make()
    dense = first.logits(FRESH)
    applied(spec, first, checkpoints=Checkpoints(tmp_path))
    applied(spec, second, FRESH, checkpoints=Checkpoints(tmp_path))
    torch.testing.assert_close(second.module.state_dict(), first.module.state_dict(), atol=0, rtol=0)
    repaired = float((first.logits(FRESH) - dense).norm() / dense.norm())
    assert repaired < error_after(spec.model_copy(update={"repair": "none"}), make)


def test_the_heads_and_the_block_that_add_least_go():
    model = four_blocks()
    layers = model.module.model.layers
    layers[1].self_attn.o_proj.weight[:, :16] *= 1e-3
    applied(HeadsSpec(sparsity=1 / 8, widths="uneven", unit="groups"), model)
    assert [group.heads.kept.tolist() for group in model.heads] == [[0, 1, 2, 3], [2, 3], [0, 1, 2, 3], [0, 1, 2, 3]]
    for layer in (layers[2].self_attn.o_proj, layers[2].mlp.down_proj):
        layer.weight *= 1e-2
    assert applied(BlocksSpec(sparsity=0.25), model).removed == ["model.layers.2"]


@pytest.mark.parametrize("seed", range(5))
def test_dropping_heads_equals_trying_each_by_least_squares(seed):
    torch.manual_seed(seed)
    x = torch.randn(100, 12).double() @ torch.randn(12, 12).double()
    y = x @ torch.randn(12, 3).double()

    def explained(heads):
        part = x.unflatten(1, (6, 2))[:, list(heads)].flatten(1)
        return float((part @ torch.linalg.lstsq(part, y).solution).square().sum())

    groups = max(combinations(range(3), 2), key=lambda pair: explained([2 * g + h for g in pair for h in (0, 1)]))
    left = [2 * group + head for group in groups for head in (0, 1)]
    for _ in range(2):
        spare = [head for head in left if head ^ 1 in left]
        left.remove(max(spare, key=lambda head: explained(set(left) - {head})))
    kept, costs = backward_elimination(
        SubsetRegression(torch.cat([x.T @ x, x.T @ y], 1), 2), HeadShape(3, 2), HeadShape(2, 1)
    )
    assert (kept.tolist(), float(sum(costs))) == (left, pytest.approx(explained(range(6)) - explained(left)))


def test_a_last_block_is_folded_into_a_model_whose_norms_end_its_blocks(tmp_path):
    errors, source = {}, locate(str(kinds.store("BertModel", tmp_path)))
    for repair in ("none", "least-squares"):
        model = Embedder.load(source)
        model.module.encoder.layer[2].output.LayerNorm.weight.copy_(torch.linspace(0.5, 2, 32))
        dense, data = model.logits({"input_ids": FRESH}), Calibration([{"input_ids": row} for row in TOKENS], 8, 8)
        step = BlocksStep(
            BlocksSpec(sparsity=0.3, method="last", repair=repair), StepInputs(lambda d=data: d, model.device)
        )
        step.apply(model, set())
        errors[repair] = float((model.logits({"input_ids": FRESH}) - dense).norm())
    assert errors["least-squares"] < 0.7 * errors["none"]


def test_reap_is_the_mean_of_gate_times_the_experts_own_output():
    model, seen = mixture(), []
    own = model.moe_layers[0]
    with own.experts.register_forward_pre_hook(lambda _, args: seen.append(args)):
        model.logits(TOKENS)
    (x, choices, gates), expected = seen[0], []
    for expert in range(4):
        rows, slots = (choices == expert).nonzero().T
        alone = own.experts(x[rows], torch.full((len(rows), 1), expert), torch.ones(len(rows), 1))
        expected.append((gates[rows, slots] * alone.norm(dim=1)).mean())
    torch.testing.assert_close(expert_scores(own, Routed.of(seen), "reap"), torch.stack(expected))


def test_too_few_experts_for_the_router_are_refused():
    with pytest.raises(InputError, match="does not run with 1 of its 4 experts"):
        applied(ExpertsSpec(sparsity=0.75), mixture())


def test_a_ridge_from_held_back_rows_keeps_a_refit_from_learning_noise():
    torch.manual_seed(0)
    dense, x, fresh = torch.randn(8, 40).double(), torch.randn(60, 40).double(), torch.randn(500, 40).double()
    y, zero = x @ dense.T + 3 * torch.randn(60, 8), torch.zeros(40).double()

    def error(held):
        weight, _ = fit_channels(Regression(x.T @ x, x.T @ y, zero, zero[:8], dense, held), torch.arange(40))
        return float((fresh @ (weight.double() - dense).T).norm())

    assert error(ValidationRows(x[:12], y[:12])) < 0.3 * error(None)


@given(strategies.integers(4, 600), strategies.integers(2, 24), strategies.floats(0, 0.2), strategies.floats(-2, 6))
def test_a_schedule_merges_at_most_half_and_reaches_its_share(patches, blocks, sparsity, tilt):
    counts, left = schedule(patches, blocks, sparsity, tilt), patches
    for count in counts:
        assert 0 <= count <= left // 2
        left -= count
    assert (len(counts), counts[-1], merged_share(counts, patches) >= sparsity) == (blocks, 0, True)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_cut_vocabulary_gives_the_dense_logits_of_the_tokens_that_stay(family):
    dense, model = tiny.language_model(family), tiny.language_model(family)
    text = "The river runs past the old mill."
    tokens = torch.tensor([dense.tokenizer(text * 12)["input_ids"]])
    applied(VocabularySpec(sparsity=0.4), model, tokens)
    kept, own = model.spelling.kept, torch.tensor([model.tokenizer(text * 12)["input_ids"]])
    assert (len(model.tokenizer), kept[own].tolist()) == (360, tokens.tolist())
    torch.testing.assert_close(model.logits(own), dense.logits(tokens)[..., kept])
    other = "Zwölf Boxkämpfer 🙂 and their questions"
    pieces, _ = model.spelling.row(torch.tensor(dense.tokenizer.encode(other, add_special_tokens=False)))
    assert model.tokenizer.decode(pieces) == other


def test_two_spellings_in_a_row_are_one():
    first, second = (
        TokenMapping.of([[0], [1], [0, 1], [2]], torch.tensor([0, 1, 3]), 9),
        TokenMapping.of([[0], [1], [1, 1]], torch.tensor([0, 1]), 9),
    )
    tokens = torch.tensor([3, 2, 0, 3])
    assert (
        first.then(second).row(tokens)[0].tolist()
        == second.row(first.row(tokens)[0])[0].tolist()
        == [1, 1, 0, 1, 0, 1, 1]
    )


def test_blocks_say_when_the_last_go_in_place_of_the_cheapest(monkeypatch):
    model, notes, progress = four_blocks(), [], Progress()
    layers, progress.note = list(model.module.model.layers), notes.append
    for layer in (layers[1].self_attn.o_proj, layers[1].mlp.down_proj):
        layer.weight *= 1e-3
    # As where a block's place decides its window: the cheapest can go, but then no other.
    allowed, without = [{layers[1]}, {layers[3]}, set(layers[2:])], BlockRemover.without
    monkeypatch.setattr(BlockRemover, "without", lambda self, gone: without(self, gone) if gone in allowed else None)
    result = applied(BlocksSpec(sparsity=0.5), model, progress=progress)
    assert (result.removed, notes) == (["model.layers.2", "model.layers.3"], [LAST_INSTEAD])


def test_images_beyond_the_sample_weigh_as_its_tokens_do_by_place(monkeypatch):
    model = tiny.image_model()
    data = CalibrationPass(model, model.image_blocks, tiny.pixels(model, 18).split(4), model.device)
    layer = model.groups[0].consumer
    whole = torch.cat(sensitivity.measure_sensitivity(data, {layer: layer}).token_weights[layer]).view(18, -1)
    monkeypatch.setattr(sensitivity, "SAMPLE_IMAGES", 8)
    sampled = torch.cat(sensitivity.measure_sensitivity(data, {layer: layer}).token_weights[layer]).view(18, -1)
    torch.testing.assert_close(sampled[8:16], sampled[:8].mean(0).expand(8, -1))
    assert torch.corrcoef(torch.stack([sampled[:8].flatten(), whole[:8].flatten()]))[0, 1] > 0.999
