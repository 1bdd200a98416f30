"""What a release does, through its public API alone, so that one script can record two checkouts.

PYTHONPATH=OLD/src:OLD/tui python -m tests.release.record record WORK old
python -m tests.release.record record WORK new
python -m tests.release.record compare WORK old new

`WORK/NAME/interface.json` lists the names that the user docs show. The released one is kept beside this file.
"""

import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
import typer

import prunelab
from prunelab.cli.app import app
from tests.release import documented

STORED = Path(__file__).parents[1] / "stored" / "format-1"
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
LANGUAGE_MODELS = {
    "llama": ("llama", SHAPE | {"num_key_value_heads": 2, "tie_word_embeddings": True}, torch.float32),
    "half": ("qwen3", SHAPE | {"num_key_value_heads": 2, "head_dim": 16}, torch.bfloat16),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}, torch.float32),
    "moe": (
        "qwen3_moe",
        SHAPE | {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        torch.float32,
    ),
}
TEXT = {"kind": "prune", "model": "llama", "sparsity": 0.5, "calibration": "builtin", "calibration_samples": 4}
TEXT |= {"window": 64}
ANSWERS = {"kind": "prune", "model": "llama", "sparsity": 0.5, "calibration_questions": "builtin"}
ANSWERS |= {"calibration_samples": 3, "window": 1024, "method": "auto"}
MEASURED = {"perplexity": "builtin", "perplexity_windows": 2}
CHANNELS = TEXT | {"structure": "channels"}
IMAGES = {"kind": "prune", "model": "vit", "data": "digits", "test_size": 60, "calibration_size": 96, "sparsity": 0.5}
SEARCH = {"population": 4, "iterations": 2, "proxy_size": 48}
PROBE = TEXT | {"kind": "probe", "data": "builtin", "limit": 6, "max_new_tokens": 3}
STUDY = IMAGES | SEARCH | {"kind": "study", "features": "V1a,A5,Noise", "seeds": 2}
IMAGE_STEPS = [
    {"step": "heads", "sparsity": 0.5},
    {"step": "tokens", "sparsity": 0.1},
    {"step": "distil", "epochs": 1, "samples": 128},
]
SHRINK = {"kind": "shrink", "model": "vit", "data": "digits", "test_size": 60}
TEXT_STEPS = [{"step": "vocabulary", "sparsity": 0.2}, {"step": "blocks", "sparsity": 0.33}]
JOBS = {
    "finetune": {"kind": "finetune", "model": "vit", "data": "digits", "train_size": 128, "epochs": 1, "test_size": 60},
    "study": STUDY | {"mechanism": True, "controls": "random-search,equal-weights", "calibration_size": 16},
    "study-repaired": STUDY | {"repair": "least-squares", "weights": "per-block", "baselines": "variance"},
    "image-reconstruct": IMAGES | {"method": "reconstruct"},
    "image-uniform": IMAGES | {"method": "reconstruct", "widths": "uniform", "round_to": 4},
    "image-padded": IMAGES | {"method": "reconstruct", "pad": True},
    "image-taylor": IMAGES | {"method": "taylor", "repair": "mean"},
    "image-auto": IMAGES | SEARCH | {"method": "auto"},
    "image-dinov2": IMAGES | {"model": "dinov2", "method": "fisher", "repair": "least-squares"},
    "image-resnet": IMAGES | {"model": "resnet", "method": "reconstruct"},
    "magnitude": TEXT | {"method": "magnitude"},
    "wanda": TEXT | MEASURED | {"method": "wanda"},
    "wanda-owl": TEXT | {"method": "wanda", "allocation": "owl", "skip": "o_proj"},
    "wanda-answers": ANSWERS | {"method": "wanda", "calibration": "answers"},
    "sparsegpt": TEXT | MEASURED | {"method": "sparsegpt"},
    "sparsegpt-half": TEXT | MEASURED | {"model": "half", "method": "sparsegpt", "pattern": "2:4"},
    "sparsegpt-cast": TEXT | {"method": "sparsegpt", "dtype": "bfloat16"},
    "sparsegpt-gpt2": TEXT | {"model": "gpt2", "method": "sparsegpt", "polish_steps": 0},
    "sparsegpt-moe": TEXT | {"model": "moe", "method": "sparsegpt"},
    "auto": ANSWERS,
    "auto-half": ANSWERS | {"model": "half"},
    "auto-distilled": ANSWERS | {"distil_epochs": 2},
    "auto-searched": ANSWERS | {"allocation": "search", "refit": False},
    "auto-owl": ANSWERS | {"allocation": "owl", "batch_size": 3},
    "channels": CHANNELS | MEASURED | {"method": "reconstruct"},
    "channels-uneven": CHANNELS | {"model": "half", "method": "reconstruct", "widths": "uneven"},
    "channels-gradient": CHANNELS | {"model": "gpt2", "method": "gradient", "repair": "mean"},
    "image-structures": {key: each for key, each in IMAGES.items() if key != "sparsity"} | {"steps": IMAGE_STEPS},
    "language-structures": {key: each for key, each in TEXT.items() if key != "sparsity"}
    | MEASURED
    | {"steps": TEXT_STEPS, "perplexity": "bees.txt"},
    "w8a16": {key: each for key, each in TEXT.items() if key != "sparsity"} | {"quantise": "W8A16"},
    "shrink": SHRINK | {"size": 0.9, "use": "channels", "iterations": 0, "proxy_size": 16, "calibration_size": 16},
    "probe": PROBE | {"method": "wanda,sparsegpt", "sparsity": "0.3,0.6", "max_open_drop": "50%"},
    "probe-auto": PROBE | {"method": "auto", "calibration": "c4", "window": 1024, "recovery": False},
    "probe-given": {"kind": "probe", "model": "llama", "pruned": "half", "data": "builtin", "limit": 4},
    "probe-suites": PROBE | {"method": "wanda", "data": ["sums.jsonl", "prompts.txt"], "max_kl": 0.5},
}
JOBS_WITH_RECORDED_KEYS = (
    *("finetune", "study", "image-auto", "wanda", "channels", "image-structures", "language-structures", "w8a16"),
    *("shrink", "probe", "probe-suites"),
)
FILES = {
    "sums.jsonl": json.dumps({"question": "What is 6 and 6?", "answer": "Twice 6.\n#### 12"}),
    "bees.txt": " ".join(f"Hive {number} gave {3 * number} jars of honey." for number in range(40)),
    "prompts.txt": "Write about bees.\nWhy is salt white?\nName two rivers.",
}
VARYING = {"run", "path", "out", "latency_ms"}


def make_models(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(STORED / "llama")
    ids = {"vocab_size": 600, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    for name, (family, shape, dtype) in LANGUAGE_MODELS.items():
        config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **ids, **shape)
        for part in (transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), tokenizer):
            part.save_pretrained(folder / name)
    labels = {"id2label": {n: str(n) for n in range(10)}}
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    for name, config in {
        "dinov2": transformers.Dinov2Config(initializer_range=0.3, **small, **labels),
        "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], **labels),
    }.items():
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder / name)
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder / name)
    shutil.copytree(STORED / "fitted-vit", folder / "vit")
    for name, text in FILES.items():
        (folder / name).write_text(text)


def run_job(name, models, folder):
    spec = {
        key: str(models / value) if key in ("model", "pruned") or value == "bees.txt" else value
        for key, value in JOBS[name].items()
    }
    if isinstance(spec.get("data"), list):
        spec["data"] = [str(models / each) for each in spec["data"]]
    out = {"out": folder / name} if spec["kind"] in ("prune", "finetune", "shrink") else {}
    result = prunelab.run(spec, device="cpu", runs_dir=folder / "runs", **out)
    items = Path(result["path"], "items.jsonl")
    return result | ({"items.jsonl": list(map(json.loads, items.read_text().splitlines()))} if items.exists() else {})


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


def record(work, name):
    if not (work / "models").exists():
        make_models(work / "models")
    shutil.rmtree(folder := work / name, ignore_errors=True)
    os.environ["PRUNELAB_CACHE"], results = str(folder / "cache"), {}
    for job in JOBS:
        results[job] = run_job(job, work / "models", folder)
        print(job, flush=True)
    (folder / "results.json").write_text(json.dumps(results))
    (folder / "interface.json").write_text(json.dumps(interface(results), indent=1) + "\n")


def compare(work, first, second):
    """Prints each value of the first that the second lacks or changes. New keys are no difference."""
    old, new = (json.loads((work / name / "results.json").read_text()) for name in (first, second))
    for job in old:
        ours, theirs = leaves(old[job]), leaves(new[job])
        lines = [
            f"  {key}: {value!r} → {theirs.get(key, 'absent')!r}"
            for key, value in ours.items()
            if key.rpartition(".")[2] not in VARYING and theirs.get(key, "absent") != value
        ]
        if (work / first / job).exists():
            before, after = (prunelab.load_pruned(work / name / job).state_dict() for name in (first, second))
            lines += [
                f"  tensor {key}"
                for key in before | after
                if not (key in before and key in after and before[key].dtype == after[key].dtype)
                or not torch.equal(before[key], after[key])
            ]
        print(f"{job}: {len(lines) or 'no'} differences", *lines[:8], sep="\n")


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
