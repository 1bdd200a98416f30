"""Every causal family of transformers, every family of timm and some of each other kind, through prune and reload.

python -m tests.families.sweep WORK [--part 1/2] [FAMILY ...]

Each recipe must end in a whole export or a clear refusal. It keeps its results in WORK, and goes on where it stopped.
"""

import argparse
import gc
import json
import re
import shutil
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import load_file

import prunelab
from tests import kinds, tiny
from tests.families import images, language

TEXT = {"calibration": "builtin", "calibration_samples": 2, "window": 32, "sparsity": 0.5}
IMAGES = {"data": "digits", "test_size": 2, "calibration_size": 4, "sparsity": 0.5}
STRUCTURES = {
    "heads": {"structure": "heads"},
    "head channels": {"structure": "heads", "unit": "channels"},
    "blocks": {"structure": "blocks", "sparsity": 0.3},
    "sublayers": {"structure": "blocks", "unit": "sublayers", "sparsity": 0.3},
}
VOCABULARY = {"structure": "vocabulary", "sparsity": 0.25}
OTHERS = {"channels": {}, **STRUCTURES, "vocabulary": VOCABULARY, "tokens": {"structure": "tokens", "sparsity": 0.2}}
RECIPES = {
    "transformers": {
        "sparsegpt": TEXT | {"method": "sparsegpt", "perplexity": "builtin", "perplexity_windows": 1},
        "reconstruct": TEXT | {"structure": "channels", "method": "reconstruct"},
        "magnitude channels": {"structure": "channels", "method": "magnitude", "sparsity": 0.5},
        **{name: TEXT | recipe for name, recipe in STRUCTURES.items()},
        "vocabulary": {"calibration": "builtin"} | VOCABULARY,
        "experts": TEXT | {"structure": "experts", "sparsity": 0.25},
    },
    "timm": {
        "reconstruct": IMAGES | {"method": "reconstruct"},
        "magnitude channels": IMAGES | {"method": "magnitude"},
        **{name: IMAGES | OTHERS[name] for name in (*STRUCTURES, "tokens")},
    },
    "other kinds": {
        name: {"sparsity": 0.5, "test_size": 4, "calibration_size": 6} | each for name, each in OTHERS.items()
    },
}
TOKEN_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
WORK = ("block", "loss")


def library_of(family):
    return "timm" if family.startswith("timm-") else "other kinds" if family in kinds.CONFIGS else "transformers"


def store(family, folder):
    if family in kinds.CONFIGS:
        kinds.store(family, folder)
        return
    (images if library_of(family) == "timm" else language).store(family.removeprefix("timm-"), folder)


def open_with_its_library(folder):
    config = json.loads((folder / "config.json").read_text())
    if "architectures" not in config:
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    module, report = getattr(transformers, config["architectures"][0]).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    return module


@torch.no_grad()
def check_whole(source, out, result):
    """By the libraries and the files alone."""
    dense, structure = open_with_its_library(source), result["structure"]
    (promise,) = [each for each in result["notes"] if each.startswith("The export will open with")]
    assert result["export"]["stock"] or "load_pruned" in promise
    pruned = open_with_its_library(out) if result["export"]["stock"] else prunelab.load_pruned(out)
    assert type(pruned) is type(dense)
    assert sum(each.numel() for each in pruned.parameters()) == result["pruned"]["parameters"]
    for path in source.iterdir():
        if (
            path.name not in ("config.json", "model.safetensors", *TOKEN_FILES * (structure == "vocabulary"))
            and path.is_file()
        ):
            assert (out / path.name).read_bytes() == path.read_bytes(), path.name
    (weights,) = out.glob("*.safetensors")
    before, after = dict(dense.named_parameters()), dict(pruned.named_parameters())
    assert set(load_file(source / "model.safetensors")) <= set(load_file(weights)) or structure in ("blocks", "experts")
    changed = {name for name in before if name not in after or not torch.equal(before[name], after[name])}
    assert changed or structure == "tokens"
    whole = [re.escape(part["name"]).replace(r"\*", r"\d+") + r"(\.|$)" for part in result.get("left_whole", [])]
    kept = sum(
        each.numel() for name, each in before.items() if name not in changed and any(re.match(w, name) for w in whole)
    )
    assert kept >= sum(part["parameters"] for part in result.get("left_whole", [])), "a part said to be whole changed"
    if result["dense"].get("agreement"):
        assert result["pruned"]["flops"] < result["dense"]["flops"] or structure == "vocabulary"
    if type(dense).__name__ in kinds.CONFIGS:  # the export has been run already, as its kind is
        return
    untouched = "vis(ion|ual)|audio" + "|embed_tokens|lm_head" * (structure != "vocabulary")
    assert not [name for name in changed if re.search(untouched, name)]
    if hasattr(pruned, "pretrained_cfg"):
        outputs = pruned(torch.randn(1, *pruned.pretrained_cfg["input_size"]))
    else:
        outputs = pruned(input_ids=tiny.tokens(1, 32) % 400, use_cache=False).logits
    assert outputs.isfinite().all()


def try_recipe(source, recipe):
    """`whole`, `refused` or `failed`, and what there is to say of it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            spec = {"kind": "prune", "model": str(source), "out": str(folder / "out"), "device": "cpu"} | recipe
            result = prunelab.run(spec, runs_dir=folder / "runs")
            check_whole(source, folder / "out", result)
        except prunelab.InputError as error:
            events = [json.loads(line) for path in folder.glob("runs/*/events/*") for line in path.open()]
            is_late = any(each["event"] in WORK for each in events) or (folder / "out").exists()
            return "failed" if is_late or "Cannot load" in str(error) else "refused", str(error)
        except Exception:
            return "failed", "".join(
                path.read_text() for path in folder.glob("runs/*/worker.log")
            ) + traceback.format_exc()
    return "whole", "stock" if result["export"]["stock"] else "load_pruned"


def try_family(family, source, names=None):
    recipes = {name: each for name, each in RECIPES[library_of(family)].items() if not names or name in names}
    try:
        if not source.exists():
            store(family, source)
    except Exception as error:
        shutil.rmtree(source, ignore_errors=True)
        return dict.fromkeys(recipes, ("not built", str(error)))
    with tempfile.TemporaryDirectory() as folder:
        own = {"data": str(kinds.data(kinds.data_kind(family), Path(folder)))} if family in kinds.CONFIGS else {}
        return {name: try_recipe(source, recipe | own) for name, recipe in recipes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("families", nargs="*", help="such as llama or timm-resnet; these are tried anew")
    parser.add_argument("--part", default="1/1", help="for several processes on one WORK")
    parser.add_argument("--recipes", type=lambda text: text.split(","), help="only these, such as heads,blocks")
    args = parser.parse_args()
    part, parts = map(int, args.part.split("/"))
    everything = [*kinds.CONFIGS, *language.families(), *(f"timm-{name}" for name in images.families())]
    (results := args.work / "results").mkdir(parents=True, exist_ok=True)
    gc.freeze()  # or each run spends seconds collecting among the libraries' objects
    for family in (args.families or everything)[part - 1 :: parts]:
        path = results / f"{family}.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        names = [name for name in args.recipes or RECIPES[library_of(family)] if args.families or name not in known]
        if names:
            outcomes = try_family(family, (args.work / "models" / family).resolve(), names)
            path.write_text(json.dumps(known | outcomes))
            gc.freeze()
            print(family, *(outcome for outcome, _ in outcomes.values()), flush=True)
    counts = Counter(
        (library_of(path.stem), recipe, outcome)
        for path in results.glob("*.json")
        for recipe, (outcome, _) in json.loads(path.read_text()).items()
    )
    for key, count in sorted(counts.items()):
        print(f"{count:4}", *key, sep="  ")
    raise SystemExit(any(outcome in ("failed", "not built") for _, _, outcome in counts))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
