"""The paths that only a CUDA device takes, each against the same work on the CPU."""

import pytest
import torch

import prunelab
from prunelab.selfcheck import CHECKS, Models, run_check
from prunelab.solvers.sparsegpt import sparsegpt
from prunelab.solvers.sweep import factorise
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("pattern", [None, (2, 4)])
@pytest.mark.parametrize("card", range(max(1, min(2, torch.cuda.device_count()))))
def test_the_captured_sweep_equals_the_plain_one_on_each_card(card, pattern):
    torch.manual_seed(0)
    weight, x = torch.randn(96, 320), torch.randn(2000, 320)
    plain, captured = (
        sparsegpt([weight.to(device)], factorise((x.T @ x).to(device), 0.01, "layer"), 0.5, pattern)[0].cpu()
        for device in ("cpu", f"cuda:{card}")
    )
    assert int((captured == 0).sum()) == weight.numel() // 2
    assert (captured - plain).norm() < 0.02 * plain.norm()


def test_doctors_check(tmp_path):
    models = Models(tmp_path)
    assert [result for check in CHECKS if not (result := run_check(check, models, "cuda:0")).passed] == []


def test_2_4_is_timed_on_the_sparse_kernels(prune_spec, tmp_path):
    if torch.cuda.get_device_capability(0)[0] < 8:
        pytest.skip("needs sparse tensor cores")
    tiny.language_model(hidden_size=256, intermediate_size=512).save(tmp_path / "wide")
    result = prunelab.run(prune_spec, model=tmp_path / "wide", pattern="2:4", device="cuda:0", dtype="float16")
    assert result["pruned"]["sparse_kernel_latency_ms"] > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
async def test_two_gpus_give_the_cells_of_one(study_spec, tmp_path):
    run = await prunelab.start(prunelab.load_spec(study_spec, device="cuda:0,cuda:1"))
    alone = prunelab.run(study_spec, device="cuda:0", runs_dir=tmp_path / "alone")
    assert (await prunelab.wait(run))["cells"] == alone["cells"]
