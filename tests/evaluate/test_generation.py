"""The generation loop and the top-k KL divergence, against plain references."""

import pytest
import torch

from prunelab.checkpoints import Checkpoints
from prunelab.errors import RunError
from prunelab.evaluate.generation import generate_in_batches
from prunelab.evaluate.kl import top_k_kl
from prunelab.progress import SILENT

EXAMPLES = list(range(10))
SQUARES = [each**2 for each in EXAMPLES]


def squares(calls, fails=lambda batch: False, error=MemoryError):
    def generate(batch):
        if fails(EXAMPLES[batch]):
            raise error
        calls.append(EXAMPLES[batch])
        return SQUARES[batch]

    return generate


def test_it_goes_on_with_half_the_batch_when_memory_runs_out():
    generate = squares(calls := [], lambda batch: batch[0] >= 4 and len(batch) > 2)
    assert generate_in_batches(generate, 10, 4, SILENT, "") == SQUARES
    assert calls == [[0, 1, 2, 3], [4, 5], [6, 7], [8, 9]]
    with pytest.raises(RunError, match=r"batch of 1\. Buy more\."):
        generate_in_batches(squares([], lambda batch: True), 10, 2, SILENT, "", remedy="Buy more.")


def test_it_resumes_after_its_last_saved_batch_at_any_batch_size(tmp_path):
    saving = {"checkpoints": Checkpoints(tmp_path), "saved_as": list[int]}
    with pytest.raises(KeyError):
        generate_in_batches(squares([], lambda batch: 6 in batch, KeyError), 10, 3, SILENT, "", **saving)
    assert generate_in_batches(squares(calls := []), 10, 2, SILENT, "", **saving) == SQUARES
    assert calls == [[6, 7], [8, 9]]


def test_the_top_k_kl_counts_all_other_tokens_as_one():
    p, q = torch.randn(2, 5, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64).softmax(-1)
    lumped = [torch.distributions.Categorical(torch.cat([x[:, :6], x[:, 6:].sum(1, True)], 1)) for x in (p, q)]
    torch.testing.assert_close(top_k_kl(p[:, :6], q[:, :6].log()), torch.distributions.kl_divergence(*lumped))
