import math

import numpy as np
import pytest
import torch

from prunelab import InputError, RunError
from prunelab.models.replay import Stream
from prunelab.weights import allocation, driver
from prunelab.weights.driver import Recipe, prune_blocks
from prunelab.weights.matrices import find_matrices
from prunelab.weights.perplexity import perplexity
from tests import tiny
from tests.weights import plain

CPU, TOKENS = torch.device("cpu"), tiny.tokens(16, 32)
DENSE_FAMILIES = [name for name in tiny.FAMILIES if "moe" not in name]


def prune(model, method, pattern=None, tokens=TOKENS):
    coverage = find_matrices(model.module)
    return coverage, list(prune_blocks(model, coverage, tokens.split(5), Recipe(method, [0.5, 0.5], pattern), CPU))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_replay_equals_the_full_forward_pass(family):
    model = tiny.language_model(family)
    stream = Stream(model.logits, list(model.blocks.values()), TOKENS.split(9), CPU)
    for _ in model.blocks:
        stream.advance()
    torch.testing.assert_close(
        torch.cat([stream.finish(0), stream.finish(1)]), model.logits(TOKENS), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@pytest.mark.parametrize(("method", "pattern"), [("wanda", None), ("sparsegpt", (2, 4))])
def test_the_driver_equals_a_plain_loop(family, method, pattern):
    model, reference = tiny.language_model(family), tiny.language_model(family)
    coverage, reports = prune(model, method, pattern)
    plain.prune(reference, getattr(plain, method), TOKENS, 0.5, pattern)
    torch.testing.assert_close(model.module.state_dict(), reference.module.state_dict(), atol=2e-3, rtol=0)
    assert all(((each.weight == 0).sum(1) == each.weight.shape[1] // 2).all() for each in coverage.matrices)
    assert all(0 < report.error < 2 for report in reports)


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_each_expert_is_pruned_and_the_router_is_named(method):
    model = tiny.language_model("qwen3_moe")
    router = model.module.model.layers[0].mlp.gate.weight.clone()
    coverage, reports = prune(model, method)
    experts = [each for each in coverage.matrices if each.expert is not None]
    assert (len(experts), {float((each.weight == 0).float().mean()) for each in experts}) == (16, {0.5})
    assert coverage.left_dense() == ["model.layers.*.mlp.gate: an expert router"]
    assert torch.equal(router, model.module.model.layers[0].mlp.gate.weight)
    assert not any(report.notes for report in reports)


def test_an_expert_that_saw_no_token_is_not_passed_over_in_silence():
    coverage, reports = prune(tiny.language_model("qwen3_moe"), "wanda", tokens=TOKENS[:1, :1])
    assert "pruned by magnitude" in reports[0].notes[0]
    assert coverage.zero_counts()[0] * 2 == coverage.zero_counts()[1]


def test_what_is_left_dense_is_named_and_counts_against_the_sparsity():
    module = tiny.language_model().module
    coverage = find_matrices(module, include=["mlp", "*q_proj"], skip=["layers.0"])
    assert [each.name.rpartition(".")[2] for each in coverage.matrices] == [
        "q_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    ]
    assert coverage.zero_counts()[1] == find_matrices(module).zero_counts()[1]
    assert "do not divide into groups of 64" in find_matrices(module, group=64).left_dense()[0]
    with pytest.raises(InputError, match="'atn' matches no layer"):
        find_matrices(module, skip=["atn"])


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_a_non_finite_input_names_the_layer(method):
    model = tiny.language_model()
    model.module.model.layers[1].post_attention_layernorm.weight[0] = torch.inf
    with pytest.raises(RunError, match=r"layers\.1\.mlp\.\w+ is not finite"):
        prune(model, method)


def test_one_block_is_on_the_device_at_a_time_and_statistics_stop_at_the_last_input(monkeypatch):
    model, moves, ends = tiny.language_model(), [], []
    for index, block in enumerate(model.blocks.values()):
        monkeypatch.setattr(block, "to", lambda device, index=index: moves.append((index, device is CPU)))
    model.module.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: ends.append(1))
    monkeypatch.setattr(driver, "check_replay", lambda *_: None)
    prune(model, "sparsegpt")
    assert moves == [(0, True), (0, False), (1, True), (1, False)]
    assert len(ends) == 1 + 4  # the first batch, for the error; then the four on their way to the next block


def test_bfloat16_weights_keep_their_dtype_and_exact_counts():
    model = tiny.language_model()
    model.module.bfloat16()
    zeros, size = prune(model, "sparsegpt")[0].zero_counts()
    assert (zeros * 2, {each.dtype for each in model.module.parameters()}) == (size, {torch.bfloat16})


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_the_refit_lands_nearer_to_the_dense_model_than_sparsegpt(family):
    fresh, many, errors = tiny.tokens(seed=1), tiny.tokens(80, 32), []
    for method in ("sparsegpt", "refit"):
        model = tiny.language_model(family)
        zeros, size = prune(model, method, tokens=many)[0].zero_counts()
        errors.append((model.logits(fresh) - tiny.language_model(family).logits(fresh)).norm())
        assert zeros * 2 == size
    assert errors[1] < errors[0]


def test_owl_spares_the_block_with_outliers_and_keeps_the_total():
    model = tiny.language_model(num_hidden_layers=3)
    model.module.model.layers[1].input_layernorm.weight[:3] = 30
    coverage = find_matrices(model.module)
    sparsities = allocation.owl(
        coverage, allocation.dense_input_norms(model, coverage, [TOKENS], CPU, lambda: None), 0.6
    )
    assert (np.argmin(sparsities), np.mean(sparsities), np.ptp(sparsities)) == pytest.approx((1, 0.6, 0.16), abs=1e-5)


def test_perplexity_equals_the_models_own_loss():
    model = tiny.language_model("mistral")
    assert perplexity(model, TOKENS, CPU) == pytest.approx(math.exp(model.module(TOKENS, labels=TOKENS).loss), rel=1e-4)


def test_polish_lowers_each_blocks_error_and_keeps_the_count():
    errors = []
    for steps in (0, 6):
        model = tiny.language_model()
        coverage, recipe = find_matrices(model.module), Recipe("sparsegpt", [0.5, 0.5], polish_steps=steps)
        errors.append([report.error for report in prune_blocks(model, coverage, [TOKENS], recipe, CPU)])
        zeros, size = coverage.zero_counts()
        assert zeros * 2 == size
    assert np.less(errors[1], errors[0]).all()
