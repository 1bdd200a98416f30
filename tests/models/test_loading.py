import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

import prunelab
from prunelab import InputError, RunError
from prunelab.hardware import devices, kernels
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate
from tests import tiny
from tests.processes import command


@pytest.mark.parametrize(("gpus", "mps", "expected"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu")])
def test_auto_prefers_cuda_then_mps(monkeypatch, gpus, mps, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(devices, "gpu_problem", lambda index: None)
    assert str(devices.pick_device("auto")) == expected
    with pytest.raises(InputError, match="no device cuda:5"):
        devices.pick_device("cuda:5")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a card that torch cannot use")
def test_a_card_that_torch_counts_but_cannot_use(monkeypatch, prune_spec, tmp_path):
    from prunelab.jobs.doctor import examine

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as with an old driver
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    result = prunelab.run(prune_spec, device="auto", method="magnitude")
    assert result["notes"][0].startswith("The run uses the CPU, since torch cannot use cuda:0")
    assert any("Update the driver" in warning for warning in examine(tmp_path).warnings)
    with pytest.raises(InputError, match=r"Update the driver.*--device cpu"):
        devices.pick_device("cuda:0")


def test_a_job_keeps_clear_of_cudnn_attention_and_leaves_the_setting_as_it_was(monkeypatch, prune_spec):
    attend, seen = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(*args, **kwargs):
        seen.add((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()))
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    prunelab.run(prune_spec, method="wanda")
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({(False, True)}, True)


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), torch.bfloat16), ((7, 5), torch.float32)])
def test_bfloat16_only_where_the_gpu_has_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.pick_dtype("auto", torch.device("cuda")) == expected


def test_running_out_of_memory_halves_the_batch_or_says_what_to_change():
    def work(size):
        return torch.empty(1 << 50 if size > 2 else size).numel()  # a real failure of the allocator

    notes = []
    assert (devices.retry_on_oom(work, 16, notes.append, ""), len(notes)) == (2, 3)
    with pytest.raises(RunError, match="Use less"):
        devices.retry_on_oom(lambda size: work(4), 4, notes.append, "Use less.")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_the_onednn_product_and_two_of_its_derivatives_equal_torchs(monkeypatch):
    monkeypatch.setattr(kernels, "USE_ONEDNN", True)
    torch.manual_seed(0)
    inputs = [(0.1 * torch.randn(shape)).requires_grad_() for shape in ((4, 64, 128), (256, 128), (256,))]

    def derivatives(linear):
        first = torch.autograd.grad(linear(*inputs).sin().sum(), inputs, create_graph=True)
        return first + torch.autograd.grad(sum(each.square().mean() for each in first), inputs)

    torch.testing.assert_close(
        derivatives(kernels.linear), derivatives(torch.nn.functional.linear), atol=1e-3, rtol=1e-3
    )


def test_a_backbone_without_a_head_points_to_finetune(tmp_path):
    model = tiny.image_model("dinov2")
    model.module.base_model.save_pretrained("backbone")
    model.processor.save_pretrained("backbone")
    with pytest.raises(InputError, match=r"untrained.*prunelab finetune"):
        prunelab.run({"kind": "study", "model": "backbone", "data": "digits"})


@pytest.mark.parametrize("family", ["timm-vit", "timm-resnet", "vit", "dinov2"])
def test_finetune_changes_classes_and_size_and_saves_what_opens_again(family):
    model = tiny.image_model(family)
    model.labels = None
    model.save(Path("base"))
    spec = {"kind": "finetune", "model": "base", "data": "digits", "image_size": 24, "train_size": 64, "epochs": 1}
    assert prunelab.run(spec, out="fitted", test_size=20)["status"] == "done"
    fitted = load_image_model(locate("fitted"))
    assert (fitted.labels, fitted.example.shape[-1], fitted.logits(fitted.example).shape) == (tiny.DIGITS, 24, (1, 10))


def test_pickled_weights_need_asking(tmp_path):
    model = tiny.language_model()
    model.save(tmp_path / "old")
    (tmp_path / "old/model.safetensors").unlink()
    torch.save(model.module.state_dict(), tmp_path / "old/pytorch_model.bin")
    spec = {"kind": "prune", "model": "old", "method": "magnitude", "sparsity": 0.5}
    with pytest.raises(InputError, match="--allow-pickle"):
        prunelab.run(spec)
    assert prunelab.run(spec, allow_pickle=True)["sparsity"] == 0.5


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offline", "remedy"),
    [("org/gated", "0", "Accept its terms"), ("org/absent", "0", "Check the id"), ("org/any", "1", "Go online")],
)
def test_each_failure_to_fetch_has_its_own_remedy_and_leaks_no_token(monkeypatch, tmp_path, name, offline, remedy):
    token = "hf_" + "s" * 30
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": offline,
            "HF_TOKEN": token,
        }
        for key, value in (settings | {"HF_HOME": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(key, value)
        done = command("prune", "--model", name, "--method", "wanda", "--sparsity", 0.5)
        server.shutdown()
    assert (done.returncode, remedy in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert not any(token.encode() in path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file())


def test_the_moe_layers_are_found_again_after_a_block_is_removed():
    model = tiny.language_model("qwen3_moe")
    assert len(model.moe_layers) == 2
    del model.module.model.layers[1]
    model.forget_structure()
    assert len(model.moe_layers) == 1
