from itertools import islice

import pytest
import torch
from torch.nn import functional

from prunelab import InputError
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.models.matrices import find_matrices
from prunelab.specs.steps import ZerosSpec
from prunelab.steps import distil
from prunelab.steps.zeros import Zeros
from tests import tiny

CPU, TOKENS = torch.device("cpu"), tiny.tokens(8, 32)


def student(family="llama"):
    model = tiny.language_model(family)
    batches = [distil.teacher_batch(model.logits(rows), rows, torch.ones(rows.shape)) for rows in TOKENS.split(2)]
    step = Zeros(ZerosSpec(method="magnitude", sparsity=0.5), tiny.inputs(TOKENS))
    step.apply(model, names := step.check(model, set()).tensors)
    return model, [each for name, each in model.module.named_parameters() if name in names], batches


def test_the_loss_is_torchs_divergence_when_every_token_is_kept():
    dense, pruned = torch.randn(2, 3, 5, distil.LIKELIEST + 1, generator=torch.Generator().manual_seed(0))
    weights = torch.arange(15.0).view(3, 5)
    each = functional.kl_div(pruned.log_softmax(-1), dense.softmax(-1), reduction="none").sum(-1)
    loss = distil.divergence(pruned, distil.teacher_batch(dense, TOKENS, weights))
    torch.testing.assert_close(loss, (each * weights).sum() / weights.sum())


@pytest.mark.parametrize("family", ["llama", "gpt2", *(name for name in tiny.FAMILIES if "moe" in name)])
def test_it_nears_the_dense_model_and_keeps_each_zero(family):
    model, weights, batches = student(family)
    coverage = find_matrices(model.module)
    zeros = [matrix.weight == 0 for matrix in coverage.matrices]
    before = distil.divergence(model.logits(batches[0].tokens), batches[0])
    list(distil.distil(model, weights, batches, 3, 0, NOT_KEPT))
    assert distil.divergence(model.logits(batches[0].tokens), batches[0]) < before
    assert all(torch.equal(matrix.weight == 0, old) for matrix, old in zip(coverage.matrices, zeros, strict=True))


def test_it_resumes_at_its_epoch_to_the_same_weights(tmp_path):
    whole, cut, resumed = student(), student(), student()
    list(distil.distil(*whole, 3, 0, NOT_KEPT))
    list(islice(distil.distil(*cut, 3, 0, Checkpoints(tmp_path)), 6))
    assert [step for step, _, _ in distil.distil(*resumed, 3, 0, Checkpoints(tmp_path))] == list(range(5, 13))
    torch.testing.assert_close(resumed[0].module.state_dict(), whole[0].module.state_dict(), rtol=0, atol=0)


def test_a_model_too_large_to_train_gets_the_remedy():
    with pytest.raises(InputError, match="--distil-epochs 0"):
        distil.check_room(0, 2**50, CPU)
