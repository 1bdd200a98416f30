from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import pytest
import torch

import prunelab
from prunelab.calibration.block_loop import each_block
from prunelab.calibration.gradients import VocabularyGradients
from prunelab.calibration.moments import MomentKind, Moments, gather_moments
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, SpecError
from prunelab.evaluate.kl import output_distance
from prunelab.formats import scheme_of
from prunelab.models.kinds.language import LanguageModel
from prunelab.progress import Progress
from prunelab.quantisation import gptq
from prunelab.quantisation.weights import as_stored
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.resolve import recipes_of
from prunelab.specs.tasks import TASK_RULES
from prunelab.specs.values import parse_size
from prunelab.steps.quantise import QuantiseStep, blocks, budget, survey
from prunelab.structure.matrices import Matrix, find_matrices
from tests import tiny
from tests.families import language

ROWS = tiny.tokens(24, 32)


def model_of(family="llama", **changes):
    model = tiny.language_model(family, **changes)
    tiny.with_random_vectors(model.module)
    return model


def quantised(model, settings, **inputs):
    step = QuantiseStep(QuantiseSpec(**settings), tiny.inputs(ROWS, **inputs))
    step.prepare(model)
    step.apply(model, step.check(model, set()).tensors)
    return model


def divergence(model, dense):
    held_out = tiny.tokens(8, 32, seed=1)
    return float(output_distance("tokens", dense.logits(held_out), model.logits(held_out)).mean())


def plain_gptq(weight, hessian, order, scheme):
    """Optimal brain quantisation, one weight at a time, with the inverse taken anew for each."""
    values, levels = weight.double().clone(), torch.tensor(scheme.levels or range(scheme.low, scheme.high + 1)).double()
    inverses = [torch.linalg.inv(hessian.double()[order[at:]][:, order[at:]])[0] for at in range(len(order))]

    def swept(row, start, step):
        row, loss = row.clone(), 0
        for at in range(start, start + scheme.group):
            error = row[order[at]] - levels[(row[order[at]] - levels * step).abs().argmin()] * step
            row[order[at:]] -= error / inverses[at][0] * inverses[at]
            loss += error**2 / inverses[at][0]
        return loss, row

    for row, start in product(values, range(0, len(order), scheme.group)):
        steps = as_stored(
            gptq.candidate_steps(row[order[start : start + scheme.group], None].float(), scheme), scheme
        ).float()
        row.copy_(min((swept(row, start, step) for step in steps.flatten()), key=lambda each: each[0])[1])
    return values.float()


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [scheme_of("IQ4_NL"), replace(scheme_of("W4A16"), group=32)], ids=lambda scheme: scheme.name
)
def test_the_sweep_equals_a_plain_one_that_tries_every_step(scheme):
    torch.manual_seed(0)
    x, weight = torch.randn(400, 160) @ (torch.eye(160) + 0.1 * torch.randn(160, 160)), torch.randn(2, 160)
    got = (sweep := gptq.GPTQSolver(x.T @ x, "layer")).rounded(weight, scheme).values()
    torch.testing.assert_close(got, plain_gptq(weight, sweep.hessian, gptq.sweep_order(sweep.hessian, 32), scheme))


@pytest.mark.parametrize("size", [8, 6])
def test_a_heads_later_rows_make_up_for_its_earlier_ones(size):
    torch.manual_seed(size)
    weight, gradients = torch.randn(3 * size, 64), torch.randn(3, 40, 2) @ torch.randn(3, 2, size)
    heads, turns = gradients.mT @ gradients, []

    def rounded(values, rows):
        turns.append((rows, values.clone()))
        return gptq.plainly_rounded(values, scheme_of("Q4_0"))

    errors = gptq.rows_in_turns(weight, heads, rounded).values() - weight
    whole, done = torch.block_diag(*heads), torch.zeros(len(weight), dtype=torch.bool)
    inverse = torch.linalg.inv(whole + gptq.ROW_DAMPING * whole.diag().diag())
    for rows, values in turns:  # optimal brain surgery, with all the rows before them fixed at once
        best = weight + inverse[:, done] @ torch.linalg.solve(inverse[done][:, done], errors[done])
        torch.testing.assert_close(values, best[rows], atol=1e-3, rtol=0)
        done[rows] = True
    alone = gptq.plainly_rounded(weight, scheme_of("Q4_0")).values() - weight
    assert done.all()
    assert (errors.T @ whole @ errors).trace() < 0.7 * (alone.T @ whole @ alone).trace()


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_the_heads_hessians_show_what_attention_cannot_see(family, monkeypatch):
    """With the output layer blind to the sum of a head's values, an error along that sum is free."""
    model, found, find = model_of(family), [], blocks.head_hessians
    attention = model.module.model.layers[0].self_attn
    by_head = attention.o_proj.weight.data.unflatten(1, (-1, attention.head_dim))
    by_head -= by_head.mean(2, keepdim=True)
    monkeypatch.setattr(blocks, "head_hessians", lambda *given: found.append(find(*given)) or found[-1])
    quantised(model, {"type": "Q4_0"})
    config = model.module.config
    is_free = found[0].sum((1, 2)).abs() < 1e-4 * found[0].diagonal(dim1=1, dim2=2).sum(1)
    assert (
        is_free.tolist()
        == [False] * (config.num_attention_heads + config.num_key_value_heads) + [True] * config.num_key_value_heads
    )


@pytest.mark.slow
def test_the_first_tokens_keys_are_kept_better_for_being_stressed(monkeypatch):
    rows = ROWS.index_fill(1, torch.tensor(0), 1)

    def first_keys(model):
        block = model.module.model.layers[0]
        return block.self_attn.k_proj(block.input_layernorm(model.module.get_input_embeddings()(rows[0, 0])))

    def error():
        QuantiseStep(QuantiseSpec(type="Q4_0"), tiny.inputs(rows)).apply(model := model_of(), set())
        return (first_keys(model) - first_keys(model_of())).square().sum()

    stressed = error()
    monkeypatch.setattr(blocks, "upweight_attention_sink", lambda weights: weights)
    assert stressed < 0.7 * error()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "folds"),
    [("llama", {"attention_bias": True}, 4), ("phi3", {}, 4), ("gemma3_text", {}, 4), ("gpt2", {}, 2),
     ("opt", {"do_layer_norm_before": False}, 2), ("qwen3_moe", {}, 2)],
)  # fmt: skip
def test_scales_are_folded_wherever_that_keeps_the_function(family, changes, folds, monkeypatch):
    found, find = [], blocks.find_smoothing_pairs
    monkeypatch.setattr(blocks, "find_smoothing_pairs", lambda *given: found.append(find(*given)) or found[-1])
    model = quantised(model_of(family, **changes), {"type": "W8A16"})
    assert list(map(len, found)) == [folds] * 2
    assert 0 < divergence(model, model_of(family, **changes)) < 2e-3
    for name, rounded in model.quantised.items():
        weight = model.module.get_parameter(name)
        assert torch.equal(rounded.values(), weight.T if family == "gpt2" else weight.flatten(0, -2))


def test_calibration_beats_plain_rounding_and_the_refit_beats_both():
    dense, plain = model_of(), model_of()
    for matrix in find_matrices(plain.module).matrices:
        matrix.weight.copy_(gptq.plainly_rounded(matrix.weight, scheme_of("Q4_0")).values())
    swept, refitted = (quantised(model_of(), {"type": "Q4_0", "refit": each}) for each in (False, True))
    assert divergence(refitted, dense) < divergence(swept, dense) < divergence(plain, dense)


def test_the_shortcuts_save_passes_and_change_nothing(monkeypatch):
    def logits_and_passes():
        model, passes = model_of(), []
        model.module.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *_: passes.append(None))
        return quantised(model, {"type": "Q4_0"}).logits(ROWS), len(passes)

    short, fewer = logits_and_passes()
    monkeypatch.setattr(blocks.SublayerCache, "taken", lambda _: nullcontext())
    plain, more = logits_and_passes()
    assert (torch.equal(short, plain), more - fewer) == (True, 3 * 5)  # stages after attention, and batches


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"size": 0.35}, {"type": "W4A16"}], ids=str)
def test_a_stopped_step_redoes_no_block_and_gives_the_same_bits(settings, tmp_path):
    done = []

    class Stopping(Progress):
        def block(self, index, error):
            done.append(index)
            if done == [0]:
                raise KeyboardInterrupt

    kept = {"checkpoints": Checkpoints(tmp_path), "progress": Stopping()}
    with pytest.raises(KeyboardInterrupt):
        quantised(model_of(), settings, **kept)
    resumed = quantised(model_of(), settings, **kept)
    assert done == [0, 1]
    assert torch.equal(resumed.logits(ROWS), quantised(model_of(), settings).logits(ROWS))


def test_spare_bytes_go_to_the_tensor_that_needs_them():
    schemes = [scheme_of(name) for name in ("IQ4_NL", "Q4_0", "Q5_0", "Q8_0")]
    choices = {
        name: budget.TensorOptions(size, schemes) for name, size in {"dull": 256, "keen": 256, "large": 4096}.items()
    }
    costs = {"dull": 1, "keen": 100, "large": 110}
    losses = {name: [cost * budget.noise_of(scheme) for scheme in schemes] for name, cost in costs.items()}
    together = budget.choose_schemes(choices, losses, spare=160, fused=[("dull", "keen")])
    assert together["dull"] == together["keen"] == scheme_of("Q5_0")
    chosen = budget.choose_schemes(choices, losses, spare=160)
    assert {name: each.name for name, each in chosen.items()} == {"dull": "Q5_0", "keen": "Q8_0", "large": "IQ4_NL"}
    model = model_of()
    model.module.model.layers[0].mlp.down_proj.weight.mul_(0.01)
    names = [f"model.layers.{block}.mlp.down_proj.weight" for block in range(2)]
    found = survey.sensitivities(model, names, tiny.inputs(ROWS))
    assert 0 < 100 * found[names[0]] < found[names[1]]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("scale", [1, 3])
def test_the_vocabularys_gradients_in_parts_equal_autograds(tied, scale):
    module = tiny.language_model(tie_word_embeddings=tied).module
    embeddings, head = module.get_input_embeddings(), module.get_output_embeddings()
    embeddings.padding_idx = None
    embeddings.register_forward_hook(lambda _, __, output: scale * output)
    weights = [embeddings.weight.requires_grad_(), head.weight.requires_grad_()]
    wanted = torch.autograd.grad(module(ROWS, labels=ROWS).loss, weights)
    module.requires_grad_(False)

    gradients = VocabularyGradients(module, weights)
    with gradients.recording():
        module(ROWS, labels=ROWS).loss.backward()
        for weight, whole in zip(weights, wanted, strict=True):
            parts = [gradients.rows_of(weight, slice(start, start + 23)) for start in range(0, len(weight), 23)]
            torch.testing.assert_close(torch.cat(parts), whole)


@pytest.mark.slow
def test_a_pattern_of_zeros_outlasts_it_in_a_16_bit_model(prune_spec, tmp_path):
    model_of().copy(torch.bfloat16).save(tmp_path / "source")
    prunelab.run(prune_spec, model=tmp_path / "source", pattern="2:4", quantise="w4a16", out="packed")
    module = prunelab.load_pruned("packed")
    module(ROWS[:1])  # which unpacks it
    assert all(((each.weight.reshape(-1, 4) != 0).sum(1) <= 2).all() for each in find_matrices(module).matrices)


@pytest.mark.parametrize(
    ("settings", "changes", "words"),
    [
        ({"type": "Q4_0"}, {"hidden_size": 40}, "have 40. Use --quantise F16"),
        ({"size": 12000}, {}, "smallest GGUF file"),
    ],
)
def test_a_width_or_a_size_out_of_reach_is_refused_before_the_work(settings, changes, words):
    with pytest.raises(InputError, match=words):
        QuantiseStep(QuantiseSpec(**settings), tiny.inputs(ROWS)).check(tiny.language_model(**changes), set())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"quantise": "Q4_0", "out": "a.onnx"}, "types of onnx are int8"),
        ({"quantise": "int8"}, "A language model cannot go into onnx. Use gguf"),
        ({"format": "compressed-tensors", "out": "a"}, "Add --quantise .*W4A16"),
        ({"format": "safetensors", "quantise": "Q4_0", "out": "a"}, "is for safetensors, but"),
        ({"quantise": "Q4_K_M,W4A16"}, "Give one type at a time"),
        ({"quantise": "Q4_K_M,Q4_K_X"}, "unknown type 'Q4_K_X'"),
        ({"quantise": "Q4_0", "size": "1MB"}, "either size or quantise"),
        ({"quantise": "IQ4_NL", "sparsity": 0.5}, "no level for zero"),
        ({"steps": [{"step": "quantise", "type": "Q4_0"}, {"step": "distil"}]}, "Quantise once, and last"),
        ({"size": "80"}, "80MB or 80%"),
    ],
)
def test_flags_that_contradict_each_other_are_named(flags, words):
    with pytest.raises((InputError, SpecError), match=words):
        recipes_of(prunelab.load_spec({"kind": "prune", "model": "a/b"} | flags), TASK_RULES["language"])


def test_sizes_as_people_type_them():
    typed = ["80MB", " 80 mb", "0.08G", "80000000", 80_000_000, "1.5 KiB", "70%", 0.7, "100 %"]
    assert list(map(parse_size, typed)) == [80_000_000] * 5 + [1536, 0.7, 0.7, 1.0]


@pytest.mark.slow
def test_blocks_that_share_keys_and_values_are_calibrated_on_the_models_own_activations():
    model = LanguageModel(language.built("gemma3n_text").requires_grad_(False), tiny.tokenizer())
    last, seen = list(model.blocks.values())[-1].self_attn.o_proj, []
    with last.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, 1))):
        model.logits(ROWS)
    for block in each_block(tiny.inputs(ROWS).pass_over(model, ROWS.split(5))):
        if last in block.module.modules():
            (moments,), _ = gather_moments(block.stream, [Matrix("last", last)], MomentKind.HESSIAN)
    torch.testing.assert_close(moments.gram(), seen[0].T @ seen[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_experts_tokens_count_by_their_routing_weights(family):
    model, given = LanguageModel(language.built(family).requires_grad_(False), tiny.tokenizer()), []
    block = next(each_block(tiny.inputs(ROWS).pass_over(model, [ROWS])))
    matrix = next(each for each in find_matrices(model.module).blocks[0] if each.expert == 1)
    with matrix.owner.register_forward_pre_hook(lambda _, args: given.extend(args)):
        (moments,), _ = gather_moments(block.stream, [matrix], MomentKind.HESSIAN, for_rounding=True)
    x, chosen, weights = given
    weighted = x * (weights * (chosen == 1)).sum(1, keepdim=True)
    torch.testing.assert_close(moments.gram(), weighted.T @ weighted, atol=1e-3, rtol=1e-3)


def test_a_refit_does_not_chase_the_residual_of_an_attention_sink():
    """An expert that makes massive activations is not refitted, so the next block's attention sees all of its error."""
    torch.manual_seed(0)
    x, change = torch.randn(16, 64, 32), 0.1 * torch.randn(8, 32)
    y = x @ change.T
    y[:, 0] += 1e4

    def error(caps_tokens):
        moments = Moments(MomentKind.HESSIAN, caps_tokens=caps_tokens)
        moments.add(x.flatten(0, 1), y.flatten(0, 1), examples=len(x))
        return (torch.linalg.solve(moments.gram(), moments.cross()).T - change).norm() / change.norm()

    assert error(True) < 0.01 < 100 < error(False)


def test_rows_that_only_feed_the_norm_of_the_queries_stay_near_the_original():
    """In OLMo 2 some rows have a gain near zero. They seem free to change, but they set the size of all the others."""
    model = model_of("olmo2")
    attention = model.module.model.layers[0].self_attn
    attention.q_proj.weight[::2] *= 30
    attention.q_norm.weight[::2] = 0
    before = attention.q_proj.weight.clone()
    quantised(model, {"type": "Q4_0", "refit": False})
    assert ((attention.q_proj.weight - before).norm(dim=1) < 0.2 * before.norm(dim=1)).all()
