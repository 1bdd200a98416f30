"""SIGKILL at seeded random moments, then resume.

The long form is `python -m tests.runs.kills 50`, or for named kinds `python -m tests.runs.kills 20 streamed ranks`.
"""

import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import prunelab
from prunelab.models.training import CHECKPOINT_STEPS
from tests import tiny
from tests.processes import events, figures, until, worker_pids

KINDS = ("finetune", "study", "prune", "channels", "probe", "answers", "streamed", "ranks")
WORK = ("loss", "search", "block", "tally")


def spec_for(kind, vit, llama):
    text = {"model": llama, "method": "sparsegpt", "sparsity": 0.5, "calibration": "builtin", "window": 64}
    images = {"model": vit, "data": "digits", "test_size": 100}
    streamed = {"kind": "prune", "model": llama, "quantise": "Q4_0", "stream": "always", "calibration": "builtin"}
    streamed |= {"window": 64, "calibration_samples": 8, "batch_size": 2}
    return {"device": "cpu"} | {
        "streamed": streamed,
        "ranks": streamed | {"device": "cpu:0,cpu:1"},
        "finetune": images | {"kind": "finetune", "train_size": 200, "batch_size": 2, "epochs": 3},
        "study": images
        | {"kind": "study", "features": "A5,Noise", "sparsity": 0.8, "seeds": 1, "iterations": 6, "baselines": []},
        "prune": text | {"kind": "prune", "batch_size": 1, "perplexity": "builtin", "calibration_samples": 24},
        "answers": {key: each for key, each in text.items() if key != "calibration"}
        | {"kind": "prune", "method": "auto", "calibration_questions": "builtin", "window": 1024}
        | {"calibration_samples": 4, "distil_epochs": 4},
        "channels": images | {"kind": "prune", "method": "reconstruct", "sparsity": 0.8},
        "probe": text | {"kind": "probe", "data": "builtin", "limit": 25, "batch_size": 5, "max_new_tokens": 3},
    }[kind]


def outcome(run):
    """Everything that a user keeps from a run."""
    out = getattr(run.spec, "out", None)
    files = [*Path(out).glob("*.safetensors")] if out else [*run.path.glob("items.jsonl")]
    files += [Path(out)] if out and Path(out).is_file() else []
    return figures(run.document()), [path.read_bytes() for path in files]


def with_out(spec, folder):
    out = folder / ("out.gguf" if "quantise" in spec else "out")
    folder.mkdir(exist_ok=True)
    return prunelab.load_spec(spec | ({"out": str(out)} if spec["kind"] in ("finetune", "prune") else {}))


def uninterrupted(spec, folder):
    if "," in spec["device"]:
        run = asyncio.run(prunelab.start(with_out(spec, folder), runs_dir=folder / "runs"))
        assert asyncio.run(prunelab.wait(run))["status"] == "done", run.document()
        return run
    return prunelab.open_run(prunelab.run(with_out(spec, folder), runs_dir=folder / "runs")["path"])


def exports(run):
    """The times at which the latest attempt began to export."""
    began = [each["time"] for each in events(run, "progress") if each["stage"] == "Exporting"]
    return [each for each in began if each > run.attempt.request["time"]]


def has_reached(run, moment):
    """Whether this attempt has done some work, and the run so many steps; or for None, whether it exports."""
    if moment is None:
        return bool(exports(run))
    work = [each["time"] for each in events(run) if each["event"] in WORK]
    return len(work) >= moment and work[-1] > run.attempt.request["time"]


def kill_and_resume(spec, clean, folder, seed, kills):
    """How many kills landed on a live run. Raises if the result differs or too much was redone."""
    rng, landed = random.Random(seed), 0
    steps = [each for each in events(clean) if each["event"] in WORK]
    run = asyncio.run(prunelab.start(with_out(spec, folder), runs_dir=folder / "runs"))
    moments = sorted(rng.sample(range(1, len(steps)), kills))
    if kills > 2 and exports(clean):
        moments[-1] = None  # in the export
    for moment in moments:
        until(lambda: run.status != "queued")
        until(lambda moment=moment: run.status != "running" or has_reached(run, moment))
        step_seconds = (steps[-1]["time"] - steps[0]["time"]) / len(steps)
        time.sleep(rng.random() * (step_seconds if moment else events(clean)[-1]["time"] - exports(clean)[0]))
        # Of several ranks, one is killed. The run must then end by itself.
        for pid in rng.sample(pids := worker_pids(run), min(1, len(pids))):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        until(lambda: run.status != "running")
        assert run.status != "failed" or "has died" in run.attempt.error, run.attempt.error
        landed += run.status in ("interrupted", "failed")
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


def main(wanted, kinds):
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        root, landed, seed = Path(name), 0, 0
        tiny.language_model(num_hidden_layers=8).save(root / "llama")
        tiny.image_model().save(root / "vit")
        specs = {kind: spec_for(kind, str(root / "vit"), str(root / "llama")) for kind in kinds}
        cleans = {kind: uninterrupted(specs[kind], root / kind) for kind in kinds}
        while landed < wanted:
            kind, seed = kinds[seed % len(kinds)], seed + 1
            kills = min(wanted - landed, 2 if kind == "channels" else 5)
            landed += kill_and_resume(specs[kind], cleans[kind], root / str(seed), seed, kills)
            print(f"{landed} kills, each resumed to the same result (last: {kind})", flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[2:]) - set(KINDS):
        sys.exit(f"There is no kind {', '.join(sorted(unknown))}. Choose from: {', '.join(KINDS)}.")
    main(int(sys.argv[1]), sys.argv[2:] or KINDS)
