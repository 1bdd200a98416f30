"""What is done otherwise for a model that is large: its estimates, its refusal, its statistics and its timing."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from typer.testing import CliRunner

import prunelab
from prunelab.calibration import memory, sensitivity
from prunelab.checkpoints import Checkpoints
from prunelab.cli.app import app
from prunelab.estimates import footprint
from prunelab.exports.base import RuntimeSetup, export_for
from prunelab.hardware import host_memory
from prunelab.hardware.determinism import DeterministicAttention, exact_kernels
from prunelab.progress import Progress
from prunelab.selfcheck.models import QWEN3_8B
from prunelab.steps.structured import statistics
from tests import tiny

QUANTISE = {"kind": "prune", "model": "org/large", "quantise": "Q4_0", "out": "small.gguf", "device": "cpu"}


@pytest.fixture
def large(hub, monkeypatch):
    """The config of an 8B model on the hub, and a machine with 24 GB."""
    folder = hub.folder("org/large", "models")
    AutoConfig.for_model("qwen3", dtype="bfloat16", eos_token_id=2, **QWEN3_8B).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"These are never downloaded.")
    for module in ("estimates.footprint", "models.streaming"):
        monkeypatch.setattr(f"prunelab.{module}.total_host_bytes", lambda: 24 * 10**9)
    monkeypatch.setattr(footprint, "free_disk", lambda path: 10**12)
    monkeypatch.setattr("prunelab.estimates.duration.MEASURED_SIDE", {"cpu": 1024})
    yield hub
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == []


def shown(*words):
    done = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_dry_run_and_inspect_say_what_a_job_takes(large):
    words = ["prune", "--model", "org/large", "--quantise", "Q4_0", "--out", "small.gguf", "--device", "cpu"]
    usual, short = (shown(*words, "--dry-run", *more)["footprint"] for more in ([], ["--calibration-samples", "8"]))
    assert (usual["streamed"], usual["device_bytes"]) == (True, None)
    assert usual["download_bytes"] == pytest.approx(16.4e9, rel=0.01)
    assert 3e9 < usual["host_bytes"] < 8e9
    # Ten sets of float32 activations wait on disk.
    assert usual["disk_bytes"] - short["disk_bytes"] == pytest.approx(10 * 120 * 2048 * 4096 * 4, rel=0.01)
    assert usual["seconds"] > 2 * short["seconds"] > 0
    inspected = shown("inspect", "org/large", "--device", "cpu")["footprints"]
    assert inspected["--quantise Q4_0"] | {"seconds": 0} == usual | {"seconds": 0}
    assert "with the model streamed from disk" in CliRunner().invoke(app, [*words, "--dry-run"]).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stream": "never"}, r"at least 3\d\.\d GiB of the host's memory, which has 22\.4 GiB\. Let it stream"),
        ({"sparsity": 0.5, "distil_epochs": 1}, "Leave out the distillation"),
    ],
)
def test_a_job_that_needs_more_memory_than_there_is_is_refused_before_the_download(large, changes, message):
    with pytest.raises(prunelab.InputError, match=message):
        prunelab.run(QUANTISE | changes)


def test_so_is_one_that_needs_more_disk_or_a_larger_card(large, monkeypatch):
    monkeypatch.setattr(footprint, "free_disk", lambda path: 10**10)
    with pytest.raises(prunelab.InputError, match=r"needs 15\.3 GiB on the disk .* another HF_HOME"):
        prunelab.run(QUANTISE)
    monkeypatch.setattr(footprint, "_card_bytes", lambda device: 2 * 10**9)
    with pytest.raises(prunelab.InputError, match="Use a larger card"):
        prunelab.run(QUANTISE)


def test_a_limit_of_the_container_or_the_job_counts_as_the_hosts_memory(monkeypatch, tmp_path):
    if not Path("/proc/self/cgroup").exists():
        pytest.skip("needs Linux")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text("123456789\n")
    assert host_memory.total_host_bytes() == 123456789
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert host_memory.total_host_bytes() == 100 << 20


def test_of_a_large_model_only_the_rankings_are_saved_and_they_are_the_same(monkeypatch, tmp_path):
    model, saved = tiny.language_model(), {}
    for name, limit in (("whole", 1 << 30), ("compact", 0)):
        monkeypatch.setattr(statistics, "MAX_MOMENT_BYTES", limit)
        statistics.LayerStatistics(Checkpoints(tmp_path / name)).complete(model, tiny.inputs(tiny.tokens(16)))
        saved[name] = load_file(tmp_path / name / "model.layers.1.mlp.down_proj.safetensors")
    assert (set(saved["compact"]), "gram" in saved["whole"]) == ({"order", "losses"}, True)
    assert torch.equal(saved["compact"]["order"], saved["whole"]["order"])


@pytest.mark.slow
def test_a_search_without_saved_moments_meets_its_budget(llama, monkeypatch, brief_search):
    monkeypatch.setattr(statistics, "MAX_MOMENT_BYTES", 0)
    text = {"calibration": "builtin", "calibration_samples": 6, "test_size": 4, "proxy_size": 4}
    result = prunelab.run({"kind": "shrink", "model": llama, "flops": 0.7, "use": "channels,heads"} | text)
    assert result["met"]


@pytest.mark.parametrize("rank", [0, 5, 64])
def test_a_sketch_keeps_the_strong_directions_and_the_diagonal(rank):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2000, rank, generator=generator) @ torch.randn(rank, 600, generator=generator)
    rows += 0.03 * torch.randn(rows.shape, generator=generator) if rank else 0
    sketch = sum(map(sensitivity._sketch_of, rows.split(500)))
    assert sketch.shape == (600, memory.SKETCH_SIZE + 1)
    gram, approximation = (rows.T @ rows).double(), sensitivity._from_sketch(sketch.double())
    assert (approximation - gram).norm() <= 0.01 * gram.norm()
    torch.testing.assert_close(approximation.diagonal(), gram.diagonal(), rtol=1e-3, atol=0)


def test_an_original_that_would_not_fit_is_not_timed(monkeypatch, tmp_path):
    from prunelab.exports import gguf

    notes, progress, model = [], Progress(), tiny.language_model()
    progress.note = notes.append
    monkeypatch.setattr(gguf, "find_program", lambda name: name)
    monkeypatch.setattr(gguf, "free_bytes", lambda device: 1000)
    assert export_for("gguf").speeds(lambda: model, model, tmp_path / "a.gguf", RuntimeSetup(progress=progress)) == []
    assert notes[0].startswith("The GGUF file was not timed. The original takes 0.0 GB in F16, and the memory of cpu")


def test_a_card_is_set_to_exact_and_deterministic_kernels_for_the_job_alone(monkeypatch):
    def settings():
        flags = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        return *flags, torch.are_deterministic_algorithms_enabled()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    before, strict = settings(), []
    with exact_kernels(torch.device("cuda")), DeterministicAttention():
        assert settings() == (False, False, True)
        query = torch.randn(1, 1, 4, 8, requires_grad=True)
        output = torch.nn.functional.scaled_dot_product_attention(query, query, query)
        output.grad_fn.register_prehook(
            lambda _: strict.append(not torch.is_deterministic_algorithms_warn_only_enabled())
        )
        output.sum().backward()
        assert (strict, torch.is_deterministic_algorithms_warn_only_enabled()) == ([True], True)
    assert settings() == before == (True, False, False)
