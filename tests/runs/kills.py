"""SIGKILL at seeded random moments, then resume. The long form: `python -m tests.runs.kills 50`."""

import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import prunelab
from prunelab.models.training import CHECKPOINT_STEPS
from tests import tiny
from tests.processes import events, figures, until, worker_pids

KINDS = ("finetune", "study", "prune", "channels", "probe", "answers")
WORK = ("loss", "search", "block", "tally")


def spec_for(kind, vit, llama):
    text = {"model": llama, "method": "sparsegpt", "sparsity": 0.5, "calibration": "builtin", "window": 64}
    images = {"model": vit, "data": "digits", "test_size": 100}
    return {
        "finetune": images | {"kind": "finetune", "train_size": 200, "batch_size": 2, "epochs": 3},
        "study": images
        | {"kind": "study", "features": "A5,Noise", "sparsity": 0.8, "seeds": 1, "iterations": 6, "baselines": []},
        "prune": text | {"kind": "prune", "batch_size": 1, "perplexity": "builtin", "calibration_samples": 24},
        "answers": {key: each for key, each in text.items() if key != "calibration"}
        | {"kind": "prune", "method": "auto", "calibration_questions": "builtin", "window": 1024}
        | {"calibration_samples": 4, "distil_epochs": 4},
        "channels": images | {"kind": "prune", "method": "reconstruct", "sparsity": 0.8},
        "probe": text | {"kind": "probe", "data": "builtin", "limit": 25, "batch_size": 5, "max_new_tokens": 3},
    }[kind] | {"device": "cpu"}


def outcome(run):
    """Everything that a user keeps from a run."""
    out = getattr(run.spec, "out", None)
    files = [*Path(out).glob("*.safetensors")] if out else run.path.glob("items.jsonl")
    return figures(run.document()), [path.read_bytes() for path in files]


def with_out(spec, folder):
    return prunelab.load_spec(spec | ({"out": str(folder / "out")} if spec["kind"] in ("finetune", "prune") else {}))


def uninterrupted(spec, folder):
    return prunelab.open_run(prunelab.run(with_out(spec, folder), runs_dir=folder / "runs")["path"])


def kill_and_resume(spec, clean, folder, seed, kills):
    """How many kills landed on a live run. Raises if the result differs or too much was redone."""
    rng, landed = random.Random(seed), 0
    steps = [each for each in events(clean) if each["event"] in WORK]
    run = asyncio.run(prunelab.start(with_out(spec, folder), runs_dir=folder / "runs"))
    for moment in sorted(rng.sample(range(1, len(steps)), kills)):
        until(lambda: run.status != "queued")
        until(
            lambda moment=moment: (
                run.status != "running" or sum(each["event"] in WORK for each in events(run)) >= moment
            )
        )
        time.sleep(rng.random() * (steps[-1]["time"] - steps[0]["time"]) / len(steps))
        for pid in worker_pids(run):
            os.kill(pid, signal.SIGKILL)
        until(lambda: run.status != "running")
        landed += run.status == "interrupted"
        asyncio.run(prunelab.resume(run))
    asyncio.run(prunelab.wait(run))
    assert outcome(run) == outcome(clean), run.document()
    # A tally is sent again for a batch that is read back from its checkpoint, so it does not show redone work.
    done = Counter(
        (e["event"], e.get("label"), e.get("step"), e.get("block")) for e in events(run) if e["event"] in WORK[:3]
    )
    allowed = 2 if "distil_epochs" in spec else 1  # an epoch of four conversations is two steps
    if spec["kind"] == "finetune":
        allowed = CHECKPOINT_STEPS // (steps[1]["step"] - steps[0]["step"]) + 1
    assert done.total() - len(done) <= landed * allowed
    return landed


def main(wanted):
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        root, landed, seed = Path(name), 0, 0
        tiny.language_model(num_hidden_layers=8).save(root / "llama")
        tiny.image_model().save(root / "vit")
        specs = {kind: spec_for(kind, str(root / "vit"), str(root / "llama")) for kind in KINDS}
        cleans = {kind: uninterrupted(specs[kind], root / kind) for kind in KINDS}
        while landed < wanted:
            kind, seed = KINDS[seed % len(KINDS)], seed + 1
            kills = min(wanted - landed, 2 if kind == "channels" else 5)
            landed += kill_and_resume(specs[kind], cleans[kind], root / str(seed), seed, kills)
            print(f"{landed} kills, each resumed to the same result (last: {kind})", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
