"""Each of GGUF's tensor types, beside the gguf package's decoder and ggml's own rounding."""

from dataclasses import replace

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunelab.calibration.expert_priors import expert_priors
from prunelab.calibration.moments import MomentKind, Moments
from prunelab.exports.gguf.packing import codes_of, packed
from prunelab.formats import FORMATS, scheme_of
from prunelab.quantisation import codebooks
from prunelab.quantisation.gptq import GPTQSolver, plainly_rounded
from prunelab.structure.matrices import Matrix
from tests.gguf_files import needs_llama_cpp, rounded_by_ggml

TYPES = [scheme.name for scheme in FORMATS["gguf"].schemes]


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=3)
@given(seed=st.integers(0, 999), is_quick=st.booleans())
def test_each_type_reads_back_exactly(name, seed, is_quick):
    torch.manual_seed(seed)
    weight = torch.randn(24, 512) * torch.logspace(-4, 1, 24)[:, None]
    weight[0], weight[1], weight[2, :40], weight[3], weight[4, 7] = 0, 1e-9, 0, weight[3].abs(), 50
    rounded = plainly_rounded(weight, replace(scheme_of(name), is_quick=is_quick))
    decoded = gguf.dequantize(data := packed(rounded), gguf.GGMLQuantizationType[name])
    assert torch.equal(torch.from_numpy(decoded), rounded.values())
    assert data.nbytes == rounded.nbytes
    assert rounded.values()[0].abs().max() < 1e-20


def correlated_inputs(count, mixing):
    return torch.randn(count, len(mixing)) @ mixing


def output_error(rounded, weight, x):
    return float(((rounded - weight) @ x.T).square().mean())


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", TYPES)
def test_each_type_loses_less_than_ggmls_on_unseen_inputs(name):
    torch.manual_seed(0)
    mixing = torch.randn(256, 256) * torch.logspace(0, -1, 256)[:, None]
    weight, seen, unseen = torch.randn(48, 256), correlated_inputs(2000, mixing), correlated_inputs(500, mixing)
    theirs = rounded_by_ggml(weight, name, seen.square().mean(0))
    ours = GPTQSolver(seen.T @ seen, "layer").rounded(weight, scheme_of(name)).values()
    assert output_error(ours, weight, unseen) < 0.8 * output_error(theirs, weight, unseen)


@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_S"])
def test_the_search_finds_the_code_that_a_plain_one_does(name):
    torch.manual_seed(0)
    codes = torch.from_numpy(codes_of(name))
    magnitudes, costs = torch.rand(codes.shape[1], 700) * codes.max(), torch.rand(codes.shape[1]) + 0.1
    losses = (magnitudes.T[:, None] - codes).square() @ costs
    found = losses.gather(1, codebooks._nearest_codes(magnitudes, costs, codes)[:, None])[:, 0]
    torch.testing.assert_close(found, losses.amin(1), atol=1e-2, rtol=1e-4)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("tokens", [1, 12, 100])
@pytest.mark.parametrize("name", ["IQ3_XXS", "Q4_K"])
def test_an_expert_that_sees_few_tokens_is_no_worse_than_ggmls(name, tokens):
    """Its inputs have nothing in common with the other expert's, which is the worst case for their shared prior."""
    torch.manual_seed(tokens)
    own, other = (torch.randn(256, 256) * torch.logspace(0, -0.5, 256)[:, None] for _ in range(2))
    layer = torch.nn.Linear(256, 96, bias=False).requires_grad_(False)
    experts = [Moments(MomentKind.HESSIAN, [Matrix(f"experts.{number}", layer)]) for number in range(2)]
    experts[0].add(seen := correlated_inputs(tokens, own))
    experts[1].add(correlated_inputs(3000, other))
    (prior,) = expert_priors(experts).values()
    ours = GPTQSolver(experts[0].gram() + prior.diag(), "expert").rounded(layer.weight, scheme_of(name)).values()
    theirs, unseen = rounded_by_ggml(layer.weight, name, seen.square().mean(0)), correlated_inputs(2000, own)
    assert output_error(ours, layer.weight, unseen) <= output_error(theirs, layer.weight, unseen)
