"""Runs that a benchmark finds again when it is started anew, and what it prints of them."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import prunelab
from prunelab.results.base import ClusteredDifference, in_points


def run(work, **spec):
    spec = prunelab.load_spec(spec)
    done = [each for each in map(prunelab.open_run, Path(work).glob("runs/[0-9]*")) if each.status == "done"]
    earlier = [each.document() for each in done if each.spec == spec]
    return earlier[0] if earlier else prunelab.run(spec, runs_dir=Path(work) / "runs")


def remembered(work, name, compute):
    if not (path := Path(work) / f"{name}.json").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def seconds_by_stage(result):
    events = [json.loads(line) for path in sorted(Path(result["path"]).glob("events/*")) for line in path.open()]
    seconds, stage = Counter(), None
    for event, later in pairwise(events):
        stage = event.get("stage", stage)
        seconds[stage] += later["time"] - event["time"]
    return seconds


def stage_seconds(result):
    """How long a run's stages took, for those of over five seconds."""
    return ", ".join(f"{name} {each:.0f} s" for name, each in seconds_by_stage(result).items() if each > 5)


def answer_figures(result):
    """A line for each of a probe's main measures."""
    for key in ("open", "f1", "choice"):
        drop = in_points(ClusteredDifference(**result["drops"][key]), "")
        yield f"{key}: {result['dense'][key]:.3f} → {result['pruned'][key]:.3f}, drop {drop}"


def step(name, sparsity=None, **settings):
    return {"step": name} | ({} if sparsity is None else {"sparsity": sparsity}) | settings
