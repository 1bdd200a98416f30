"""Writes the samples of the current format, once: `python -m tests.stored.make`. Older ones are never rewritten."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import prunelab
from prunelab.specs.jobs import FORMAT
from prunelab.specs.load import to_toml
from tests import tiny
from tests.processes import events, until

PLACEHOLDER = "/stored"
PIXELS = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
TOKENS = torch.arange(3, 9)[None]


def outputs(folder):
    vit, llama = (prunelab.load_pruned(folder / name) for name in ("small-vit", "sparse-llama"))
    with torch.no_grad():
        return {"small-vit": vit(PIXELS), "sparse-llama": llama(TOKENS).logits[0, -1]}


async def stopped_midway(spec, runs):
    run = await prunelab.start(spec, runs_dir=runs)
    until(lambda: len(events(run, "search")) > 2)
    await prunelab.stop(run)
    assert (await prunelab.wait(run))["status"] == "stopped"


def make(root):
    tiny.image_model().save(root / "vit")
    tiny.language_model().save(root / "llama")
    images = {"model": root / "vit", "data": "digits", "test_size": 40}
    text = {"model": root / "llama", "sparsity": 0.5, "calibration": "builtin", "calibration_samples": 2, "window": 32}
    study = images | {"kind": "study", "features": "V1a,A5", "sparsity": 0.5, "seeds": 1, "baselines": []}
    study |= {"population": 4, "iterations": 2, "proxy_size": 32}
    for spec in (
        images | {"kind": "finetune", "train_size": 64, "epochs": 1, "out": root / "fitted-vit"},
        images | {"kind": "prune", "method": "reconstruct", "sparsity": 0.5, "out": root / "small-vit"},
        text | {"kind": "prune", "method": "wanda", "out": root / "sparse-llama"},
        text | {"kind": "probe", "method": "wanda", "data": "builtin", "limit": 2, "max_new_tokens": 2},
        study,
    ):
        prunelab.run(spec, device="cpu", runs_dir=root / "runs")
    longer = prunelab.load_spec(study, device="cpu", iterations=30)
    asyncio.run(stopped_midway(longer, root / "runs"))
    (root / "spec.toml").write_text(to_toml(longer, complete=False))
    save_file(outputs(root), root / "outputs.safetensors")


def without_this_machine(root):
    for name in ("cells", "inbox"):
        shutil.rmtree(root / "runs" / name)
    for path in [*root.rglob("ballast"), *root.rglob("worker.log")]:
        path.unlink()
    for path in root.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".toml", ".md") and str(root) in (text := path.read_text()):
            path.write_text(text.replace(str(root), PLACEHOLDER))


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / f"format-{FORMAT}"
    os.environ["SLURMD_NODENAME"] = "node"  # stands in for the host's name
    with tempfile.TemporaryDirectory() as name:
        os.chdir(root := Path(name).resolve())
        make(root)
        without_this_machine(root)
        shutil.copytree(root, target, symlinks=True)
