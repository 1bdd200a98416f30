"""What a release does, through its public API alone, so that one script can record two checkouts.

PYTHONPATH=OLD/src:OLD/tui python -m tests.release.record record WORK old
python -m tests.release.record record WORK new
python -m tests.release.record compare WORK old new

Names of jobs or patterns such as 'gguf-*' may follow `record`, which then runs only those. `compare` looks at every
figure of the results and at the bytes of every exported tensor. `WORK/NAME/interface.json` lists the names that the
user docs show. The released one is kept beside this file.
"""

import hashlib
import json
import os
import shutil
import sys
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import gguf
import onnx
import safetensors
import typer

import prunelab
from prunelab.cli.app import app
from tests.release import documented
from tests.release.jobs import JOBS, JOBS_WITH_RECORDED_KEYS, make_models, run_job

VARYING = {"run", "path", "out", "latency_ms", "latency_is_noisy", "speeds", "speedup"}


def leaves(value, path=""):
    if isinstance(value, dict) and value:
        return {key: leaf for name, each in value.items() for key, leaf in leaves(each, f"{path}.{name}").items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {key: leaf for n, each in enumerate(value) for key, leaf in leaves(each, f"{path}.{n}").items()}
    return {path[1:]: value}


def keys_of(result):
    return sorted({".".join("*" if part.isdigit() else part for part in key.split(".")) for key in leaves(result)})


def flags():
    group = typer.main.get_command(app)
    return {
        name: sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        for name, command in {"": group, **group.commands}.items()
    }


def spec_defaults():
    least = {
        "finetune": {"data": "digits", "out": "/out"},
        "study": {"data": "digits"},
        "prune": {"method": "wanda", "sparsity": 0.5},
        "shrink": {"size": 0.5},
        "probe": {"data": "builtin", "method": "wanda", "sparsity": 0.5},
    }
    return {kind: prunelab.load_spec(each, kind=kind, model="org/model").model_dump() for kind, each in least.items()}


def interface(results):
    """Return the documented names of this checkout. `results` are those of its jobs, by name."""
    everything = {
        "version": version("prunelab"),
        "names": prunelab.__all__,
        "presets": [path.stem for path in sorted(documented.ROOT.glob("presets/*.toml"))],
        "flags": {name: " ".join(each) for name, each in flags().items()},
        "specs": spec_defaults(),
        "keys": {job: " ".join(keys_of(results[job])) for job in JOBS_WITH_RECORDED_KEYS if job in results},
    }
    return only_documented(everything)


def only_documented(names):
    shown = documented.words()
    return names | {
        "names": [name for name in names["names"] if documented.shows_python_name(name)],
        "presets": [name for name in names["presets"] if name in shown],
        "flags": {
            command: " ".join(flag for flag in flags.split() if flag.startswith("-") and flag in shown)
            for command, flags in names["flags"].items()
            if not command or command in shown
        },
        "specs": {
            kind: {key: default for key, default in defaults.items() if documented.shows_spec_key(key)}
            for kind, defaults in names["specs"].items()
        },
        "keys": {
            job: " ".join(documented.json_keys(JOBS[job]["kind"], paths.split()))
            for job, paths in names["keys"].items()
        },
    }


def tensor_hashes(folder):
    """Return a hash of the type, shape and bytes of each tensor in an export, read by its format's own library."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= {
            name: (each["dtype"], each["shape"], bytes(each["data"]))
            for name, each in safetensors.deserialize(file.read_bytes())
        }
    for file in folder.glob("*.gguf"):
        tensors |= {
            each.name: (each.tensor_type, each.shape, each.data.tobytes()) for each in gguf.GGUFReader(file).tensors
        }
    for file in folder.glob("*.onnx"):
        tensors |= {f"onnx.{each.name}": each.SerializeToString() for each in onnx.load(file).graph.initializer}
    return {name: hashlib.sha256(repr(each).encode()).hexdigest()[:12] for name, each in tensors.items()}


def record(work, name, *patterns):
    if not (work / "models").exists():
        make_models(work / "models")
    if name == "models":
        sys.exit("WORK/models holds the jobs' models. Give the record another name.")
    shutil.rmtree(folder := work / name, ignore_errors=True)
    os.environ["PRUNELAB_CACHE"], results = str(folder / "cache"), {}
    for job in JOBS:
        if patterns and not any(fnmatch(job, pattern) for pattern in patterns):
            continue
        results[job] = run_job(job, work / "models", folder)
        (folder / f"{job}.json").write_text(json.dumps(results[job] | {"tensors": tensor_hashes(folder / job)}))
        print(job, flush=True)
    (folder / "interface.json").write_text(json.dumps(interface(results), indent=1) + "\n")


def compare(work, first, second):
    """Print each value of the first that the second lacks or changes, for the jobs that both have recorded."""
    for job in JOBS:
        files = [work / name / f"{job}.json" for name in (first, second)]
        if not all(file.exists() for file in files):
            continue
        old, new = (leaves(json.loads(file.read_text())) for file in files)
        keys = [key for key in old if VARYING.isdisjoint(key.split("."))]
        keys += [key for key in new if key.startswith("tensors.") and key not in old]
        lines = [
            f"  {key}: {old.get(key, 'absent')!r} → {new.get(key, 'absent')!r}"
            for key in keys
            if old.get(key, "absent") != new.get(key, "absent")
        ]
        print(f"{job}: {len(lines) or 'no'} differences", *lines[:8], sep="\n")


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
