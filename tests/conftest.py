import gc
import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

# Before torch is imported, here and in the workers that tests start: two test processes share the machine.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
collect_ignore = ["on_device"]  # they need a process of their own
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """Of all the test processes, so that a model is trained once."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def own_cache(common_folder):
    os.environ["PRUNELAB_CACHE"] = str(common_folder / "cache")


@pytest.fixture
def converter(monkeypatch):
    """Put llama.cpp's converter on PATH for this test alone, since the others also test what happens without it."""
    if not (folder := os.environ.get("PRUNELAB_CONVERTER")) and os.environ.get("PRUNELAB_REQUIRE_LLAMA_CPP") != "1":
        pytest.skip("set PRUNELAB_CONVERTER to the folder of llama.cpp's convert_hf_to_gguf.py")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="session")
def real_templates():
    """The chat templates of published models, by name, which llama.cpp keeps beside its converter."""
    if not (folder := os.environ.get("PRUNELAB_CONVERTER")) and os.environ.get("PRUNELAB_REQUIRE_LLAMA_CPP") != "1":
        pytest.skip("set PRUNELAB_CONVERTER to a checkout of llama.cpp")
    return {path.stem: path.read_text(encoding="utf-8") for path in Path(folder, "models/templates").glob("*.jinja")}


@pytest.fixture
def without_converter(monkeypatch):
    for module in ("layout", "converter"):
        monkeypatch.setattr(f"prunelab.exports.gguf.{module}.find_converter", lambda: None)


@pytest.fixture
def brief_search(monkeypatch):
    """With short timings and bootstraps."""
    monkeypatch.setattr("prunelab.hardware.timing.MIN_SECONDS", 0)
    monkeypatch.setattr("prunelab.jobs.shrink.ROUNDS", 2)
    monkeypatch.setattr("prunelab.stats.RESAMPLES", 100)


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("PRUNELAB_PRESETS", str(tmp_path / "presets"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "runs"
    from tests.processes import kill_workers

    kill_workers(tmp_path)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each run collects garbage, and would look through all that the libraries have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("PRUNELAB_DATA", "/nonexistent"))
    if not folder.is_dir():
        pytest.skip("set PRUNELAB_DATA to a folder with xquad/, tydiqa/, text/ and cifar10/")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub import serving

    yield from serving(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests import tiny

    tiny.language_model(num_hidden_layers=4).save(folder := tmp_path_factory.mktemp("llama"))
    return str(folder)


@pytest.fixture(scope="session")
def vit(common_folder):
    """A small ViT that has really learnt the digits."""
    import prunelab

    folder = common_folder / "vit"
    rates = {"learning_rate": 3e-3, "head_learning_rate": 3e-3}
    spec = {"kind": "finetune", "model": "digits-vit", "data": "digits", "train_size": 900, "epochs": 20} | rates
    with FileLock(common_folder / "vit.lock"):
        if not (folder / "model").exists():
            assert prunelab.run(spec, out=folder / "model", device="cpu", runs_dir=folder / "runs")["accuracy"] > 0.6
    return str(folder / "model")


@pytest.fixture
def study_spec(vit):
    sizes = {"population": 4, "iterations": 2, "proxy_size": 48, "calibration_size": 32, "test_size": 120}
    chosen = {"features": ["V1a", "A5", "Noise"], "sparsity": [0.8], "seeds": 2, "baselines": ["random"]}
    return {"kind": "study", "model": vit, "data": "digits", "device": "cpu"} | sizes | chosen


@pytest.fixture
def prune_spec(llama):
    text = {"calibration": "builtin", "calibration_samples": 4, "window": 64}
    return {"kind": "prune", "model": llama, "method": "sparsegpt", "sparsity": 0.5, "device": "cpu"} | text


@pytest.fixture
def probe_spec(prune_spec):
    return prune_spec | {"kind": "probe", "method": "wanda", "data": "builtin", "limit": 10, "max_new_tokens": 4}
