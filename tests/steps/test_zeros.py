import math

import numpy as np
import pytest
import torch

from prunelab import InputError, RunError
from prunelab.calibration.replay import Stream, can_replay
from prunelab.calibration.storage import Storage
from prunelab.evaluate.perplexity import perplexity
from prunelab.models import placement
from prunelab.specs.steps import UnstructuredSpec
from prunelab.steps.unstructured import UnstructuredStep, block_sparsities
from prunelab.structure.matrices import find_matrices
from tests import plain, tiny

CPU, TOKENS = torch.device("cpu"), tiny.tokens(16, 32)
DENSE_FAMILIES = [name for name in tiny.FAMILIES if "moe" not in name]


def prune(model, method, pattern=None, tokens=TOKENS, polish_steps=0, **inputs):
    coverage, written = find_matrices(model.module), "{}:{}".format(*pattern) if pattern else "unstructured"
    spec = UnstructuredSpec(method=method, sparsity=0.5, pattern=written, polish_steps=polish_steps)
    return coverage, UnstructuredStep(spec, tiny.inputs(tokens, **inputs)).apply(model, set())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_replay_equals_the_full_forward_pass(family):
    model = tiny.language_model(family)
    stream = Stream(model, list(model.blocks.values()), TOKENS.split(9), CPU, Storage(CPU))
    for _ in model.blocks:
        stream.advance()
    torch.testing.assert_close(
        torch.cat([stream.model_output(0), stream.model_output(1)]), model.logits(TOKENS), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@pytest.mark.parametrize(("method", "pattern"), [("wanda", None), ("sparsegpt", (2, 4))])
def test_block_by_block_equals_a_plain_loop(family, method, pattern):
    model, reference = tiny.language_model(family), tiny.language_model(family)
    coverage, result = prune(model, method, pattern)
    plain.prune(reference, getattr(plain, method), TOKENS, 0.5, pattern)
    torch.testing.assert_close(model.module.state_dict(), reference.module.state_dict(), atol=2e-3, rtol=0)
    assert all(((each.weight == 0).sum(1) == each.weight.shape[1] // 2).all() for each in coverage.matrices)
    assert all(0 < block.error < 2 for block in result.blocks)


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_each_expert_is_pruned_and_the_router_is_named(method):
    model = tiny.language_model("qwen3_moe")
    router = model.module.model.layers[0].mlp.gate.weight.clone()
    coverage, result = prune(model, method)
    experts = [each for each in coverage.matrices if each.expert is not None]
    assert (len(experts), {float((each.weight == 0).float().mean()) for each in experts}) == (16, {0.5})
    assert coverage.left_dense() == ["model.layers.*.mlp.gate: an expert router"]
    assert torch.equal(router, model.module.model.layers[0].mlp.gate.weight)
    assert not result.notes


def test_an_expert_that_saw_no_token_is_not_passed_over_in_silence():
    coverage, result = prune(tiny.language_model("qwen3_moe"), "wanda", tokens=TOKENS[:1, :1])
    assert "pruned by magnitude" in result.notes[0]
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


@pytest.mark.parametrize("method", ["sparsegpt", "auto"])
def test_each_layer_runs_on_the_device_and_only_its_own_block_is_there(monkeypatch, method):
    # Tensors cannot leave the host here, so each module is given the place that it was last moved to.
    model, elsewhere, places, seen = tiny.language_model(), torch.device("cpu", 1), {}, set()
    monkeypatch.setattr(placement, "move", lambda modules, device: places.update(dict.fromkeys(modules, device)))
    assert can_replay(model, list(model.blocks.values()))  # tried once, on the host
    layers = [block.mlp.up_proj for block in model.blocks.values()]
    for layer in layers:
        layer.register_forward_hook(
            lambda own, *_: seen.add((own, *(places.get(each) == elsewhere for each in layers)))
        )
    model.module.model.embed_tokens.register_forward_hook(lambda own, *_: seen.add(places[own]))
    prune(model, method, device=elsewhere)
    assert seen == {elsewhere, (layers[0], True, False), (layers[1], False, True)}
    assert set(places.values()) == {CPU}


def test_statistics_stop_at_the_last_input():
    model, ends = tiny.language_model(), []
    assert can_replay(model, list(model.blocks.values()))  # tried once, so its passes are not counted below
    model.module.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: ends.append(1))
    prune(model, "sparsegpt")
    assert len(ends) == 1 + 4  # the first batch, for the error; then the four on their way to the next block


def test_bfloat16_weights_keep_their_dtype_and_exact_counts():
    model = tiny.language_model()
    model.module.bfloat16()
    zeros, size = prune(model, "sparsegpt")[0].zero_counts()
    assert (zeros * 2, {each.dtype for each in model.module.parameters()}) == (size, {torch.bfloat16})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_the_refit_lands_nearer_to_the_dense_model_than_sparsegpt(family):
    fresh, many, errors = tiny.tokens(seed=1), tiny.tokens(80, 32), []
    for method in ("sparsegpt", "auto"):
        model = tiny.language_model(family)
        zeros, size = prune(model, method, tokens=many)[0].zero_counts()
        errors.append((model.logits(fresh) - tiny.language_model(family).logits(fresh)).norm())
        assert zeros * 2 == size
    assert errors[1] < errors[0]


def test_owl_spares_the_block_with_outliers_and_keeps_the_total():
    model = tiny.language_model(num_hidden_layers=3)
    model.module.model.layers[1].input_layernorm.weight[:3] = 30
    coverage = find_matrices(model.module)
    spec = UnstructuredSpec(method="wanda", sparsity=0.6, allocation="owl")
    sparsities = block_sparsities(model, coverage, spec, tiny.inputs(TOKENS))
    assert (np.argmin(sparsities), np.mean(sparsities), np.ptp(sparsities)) == pytest.approx((1, 0.6, 0.16), abs=1e-5)


def test_perplexity_equals_the_models_own_loss():
    model = tiny.language_model("mistral")
    assert perplexity(model, TOKENS, CPU) == pytest.approx(math.exp(model.module(TOKENS, labels=TOKENS).loss), rel=1e-4)


def test_polish_lowers_each_blocks_error_and_keeps_the_count():
    errors = []
    for steps in (0, 6):
        coverage, result = prune(tiny.language_model(), "sparsegpt", polish_steps=steps, batch_size=16)
        errors.append([block.error for block in result.blocks])
        zeros, size = coverage.zero_counts()
        assert zeros * 2 == size
    assert np.less(errors[1], errors[0]).all()
