"""The paths that only a CUDA device takes, each against the same work on the CPU."""

import pytest
import torch

import prunelab
from prunelab.report.items import read_items
from prunelab.solvers.sparsegpt import factorise, sparsegpt
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_both(spec, **changes):
    return [prunelab.run(spec, device=device, dtype="float32", **changes) for device in ("cpu", "cuda:0")]


@pytest.mark.parametrize("pattern", [None, (2, 4)])
def test_the_captured_sweep_equals_the_plain_one(pattern):
    torch.manual_seed(0)
    weight, x = torch.randn(96, 320), torch.randn(2000, 320)
    plain, captured = (
        sparsegpt([weight.to(device)], factorise((x.T @ x).to(device), 0.01, "layer"), 0.5, pattern)[0].cpu()
        for device in ("cpu", "cuda:0")
    )
    assert int((captured == 0).sum()) == weight.numel() // 2
    assert (captured - plain).norm() < 0.02 * plain.norm()


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_weight_pruning(prune_spec, method):
    cpu, gpu = on_both(prune_spec, method=method, perplexity="builtin")
    assert (gpu["zeros"], gpu["pruned"]["perplexity"]) == (
        cpu["zeros"],
        pytest.approx(cpu["pruned"]["perplexity"], rel=0.05),
    )


def test_2_4_is_timed_on_the_sparse_kernels(prune_spec, tmp_path):
    if torch.cuda.get_device_capability(0)[0] < 8:
        pytest.skip("needs sparse tensor cores")
    tiny.language_model(hidden_size=256, intermediate_size=512).save(tmp_path / "wide")
    result = prunelab.run(prune_spec, model=tmp_path / "wide", pattern="2:4", device="cuda:0", dtype="float16")
    assert result["pruned"]["sparse_kernel_latency_ms"] > 0


def test_the_probe(probe_spec):
    cpu, gpu = (read_items(prunelab.open_run(each["path"])) for each in on_both(probe_spec, method="magnitude"))
    for ours, theirs in zip(gpu, cpu, strict=True):
        assert ours.pruned.choice.sums == pytest.approx(theirs.pruned.choice.sums, abs=1e-3)
        assert ours.pruned.open.text == theirs.pruned.open.text


@pytest.mark.parametrize("repair", ["none", "least-squares"])
def test_a_study_with_several_candidates_a_launch(study_spec, repair):
    cpu, gpu = on_both(study_spec, repair=repair, racing=False)
    assert [each["proxy_accuracy"] for each in gpu["cells"]] == pytest.approx(
        [each["proxy_accuracy"] for each in cpu["cells"]], abs=0.05
    )


def test_reconstruction(vit):
    cpu, gpu = on_both({"kind": "prune", "model": vit, "data": "digits", "method": "reconstruct", "sparsity": 0.8})
    assert gpu["pruned"]["accuracy"] == pytest.approx(cpu["pruned"]["accuracy"], abs=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
async def test_two_gpus_give_the_cells_of_one(study_spec, tmp_path):
    run = await prunelab.start(prunelab.load_spec(study_spec, device="cuda:0,cuda:1"))
    alone = prunelab.run(study_spec, device="cuda:0", runs_dir=tmp_path / "alone")
    assert (await prunelab.wait(run))["cells"] == alone["cells"]
