"""The jobs that are checked, and how far each may differ. A new step gets an entry in CHECKS; a test sees to that."""

import asyncio
import io
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prunelab import api, engine
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.errors import RunError, without_tokens
from prunelab.files import Json
from prunelab.formats import format_of_type, formats_for
from prunelab.results.machine import CheckResult
from prunelab.selfcheck import figures
from prunelab.selfcheck.models import Models
from prunelab.specs.choices import BUILT_IN, DIGITS_DATA
from prunelab.specs.load import load_spec
from prunelab.study.search import RACE_BATCH

DECODER = {"model": "decoder", "dtype": "float32"}
AUTO_DTYPE = {"dtype": "auto"}
TEXT = {"calibration": BUILT_IN, "calibration_samples": figures.WINDOWS, "calibration_order": "first"}
TEXT |= {"window": figures.WINDOW}
LANGUAGE = DECODER | TEXT | {"kind": "prune"}
HALF = LANGUAGE | {"sparsity": 0.5}
MAGNITUDE = {"method": "magnitude", "sparsity": 0.5}
MLP = HALF | {"structure": "channels"}
ON_ANSWERS = {"kind": "prune", "calibration_questions": BUILT_IN, "calibration_samples": figures.WINDOWS, "window": 512}
PERPLEXITY = {"perplexity": "held_out_text"}
ASKING = DECODER | {"kind": "probe", "data": BUILT_IN, "limit": 16, "max_new_tokens": 6}
PROBE, PROMPTS = ASKING | MAGNITUDE, ASKING | {"suite": "prompts", "limit": 8}
IMAGES = {"model": "vit", "data": DIGITS_DATA, "dtype": "float32", "test_size": 200}
VIT = IMAGES | {"kind": "prune", "calibration_size": 32}
SEARCH = {"population": 4, "iterations": 1, "proxy_size": 64, "calibration_size": 128}
CHANNELS = VIT | {"sparsity": 0.8, "calibration_size": 128}
STUDY = IMAGES | SEARCH | {"kind": "study", "features": "A5", "sparsity": 0.7, "seeds": 1, "racing": False}
REFIT = {"repair": "least-squares"}
TEXT_STUDY = STUDY | {"data": BUILT_IN, "features": "V1b,A5,Noise", "sparsity": 0.5}
TEXT_STUDY |= {"window": 32, "test_size": 64, "calibration_size": 2}
FINETUNE = IMAGES | {"kind": "finetune", "train_size": 128, "epochs": 1, "learning_rate": 1e-3}
TEXTS = {"kind": "prune", "model": "encoder_decoder", "data": str(BUILT_IN_TEXT), "test_size": 2, "calibration_size": 6}
SHRINK = {"kind": "shrink", "flops": 0.7, "iterations": 0, "test_size": 5, "proxy_size": 5}
FEW_QUESTIONS = {"data": BUILT_IN, "use": "channels", "calibration_samples": 1}
# A GPU judges a race less often, and so may pick another winner. Where winners are compared, both must judge alike.
SAME_RACE = {"batch_size": min(RACE_BATCH.values())}
SAME_TEXT_RACE = {"racing": True, "batch_size": 1}  # The CPU may judge after every window.
LANGUAGE_TYPE, IMAGE_TYPE = format_of_type(None).search_types[-1], formats_for("image")[0].types[0]
QUANTISED = LANGUAGE | {"quantise": LANGUAGE_TYPE}
STREAMED = {"stream": "always"}


@dataclass(frozen=True)
class Check:
    name: str
    spec: Json
    allowed: float  # the relative difference from the CPU's figures
    figures: Callable[[Json], Sequence[Any]] = figures.export_change
    detached: bool = False
    twin: Json | None = None  # If given, the job is compared with itself on the same device, under these settings.
    on_all_devices: bool = False  # Without a GPU, those are two CPU workers.


def steps(*names: str, **shared: Any) -> Json:
    return {"steps": [{"step": name} | (shared if name != "distil" else {"epochs": 1}) for name in names]}


# Method reconstruct is allowed more, since each device draws its own noise.
CHECKS = (
    Check("a run in the background", LANGUAGE | MAGNITUDE, 0.001, detached=True),
    Check("perplexity", LANGUAGE | MAGNITUDE | PERPLEXITY, 0.001, figures.of_both_models("perplexity")),
    Check("zeros by Wanda", HALF | {"method": "wanda"}, 0.01),
    Check("zeros by Wanda, spread by OWL", HALF | {"method": "wanda", "allocation": "owl"}, 0.01),
    Check("zeros by SparseGPT", HALF | {"method": "sparsegpt", "polish_steps": 0}, 0.03),
    Check("zeros by SparseGPT, 2:4, 16-bit", HALF | {"method": "sparsegpt", "pattern": "2:4"} | AUTO_DTYPE, 0.05),
    Check("zeros by auto", DECODER | ON_ANSWERS | {"method": "auto", "sparsity": 0.5}, 0.03),
    Check("distil", LANGUAGE | {"steps": [{"step": "zeros"} | MAGNITUDE, {"step": "distil"}]}, 0.02),
    Check("decoder's channels by taylor", MLP | REFIT | {"method": "taylor"}, 0.02),
    Check("decoder's channels by reconstruct, 16-bit", MLP | {"method": "reconstruct"} | AUTO_DTYPE, 0.03),
    Check(
        "decoder's vocabulary, heads and blocks",
        LANGUAGE
        | steps("vocabulary", "heads", "blocks", "distil", sparsity=0.5)
        | PERPLEXITY
        | {"perplexity_windows": 4},
        0.02,
        figures.of_both_models("bits_per_byte"),
    ),
    Check(
        "experts, and their channels", LANGUAGE | {"model": "moe"} | steps("experts", "channels", sparsity=0.25), 0.03
    ),
    Check("decoder in 4 bits", PROMPTS | TEXT | steps("quantise", type=LANGUAGE_TYPE), 0.25, figures.kl_from_original),
    Check("streamed decoder in 4 bits", QUANTISED | STREAMED | PERPLEXITY, 0.05, figures.of_both_models("perplexity")),
    Check("streamed MoE's zeros", HALF | STREAMED | {"model": "moe", "method": "wanda"}, 0.03),
    Check("streamed shrink", DECODER | SHRINK | FEW_QUESTIONS | STREAMED, 0.05, figures.flops_left),
    Check("one seed, one file", MLP | AUTO_DTYPE | {"distil_epochs": 1}, 0, figures.export_digest, twin={}),
    Check("streamed or not, one file", MLP | AUTO_DTYPE, 0, figures.export_digest, twin=STREAMED),
    Check("zeros on all devices", HALF | {"batch_size": 1}, 0.03, detached=True, on_all_devices=True),
    Check(f"ViT in {IMAGE_TYPE}", VIT | {"quantise": IMAGE_TYPE}, 0.5, figures.kl_from_original),
    Check("encoder-decoder's heads", TEXTS | {"structure": "heads", "sparsity": 0.5, "distil_epochs": 1}, 0.25),
    Check("probe's scores", PROBE, 0.001, figures.option_scores),
    Check("probe's answers, beams and samples", PROBE, 0.05, figures.generated_texts),
    Check("probe's scores, 16-bit", PROBE | AUTO_DTYPE, 0.02, figures.option_scores),
    Check("probe's divergence", PROMPTS | MAGNITUDE, 0.03, figures.divergences),
    Check("finetune", FINETUNE, 0.05),
    Check("finetune, 16-bit", FINETUNE | AUTO_DTYPE, 0.1),
    Check("study", STUDY | {"mechanism": True}, 0.05, figures.accuracies),
    Check("study's eigenvalues", STUDY | {"mechanism": True}, 0.05, figures.eigenvalues),
    Check(
        "study with racing and repair, 16-bit", STUDY | {"racing": True} | REFIT | AUTO_DTYPE, 0.1, figures.accuracies
    ),
    Check("study of tokens", STUDY | {"structure": "tokens"}, 0.05, figures.accuracies),
    *(
        Check(f"study of {structure}{how}", spec | {"structure": structure, "model": model}, 0.34, figures.selections)
        for structure, model in (("heads", "decoder"), ("cache", "llama"), ("experts", "moe"))
        for how, spec in (("", TEXT_STUDY), (" with racing", TEXT_STUDY | SAME_TEXT_RACE))
    ),
    Check("ViT's channels by reconstruct", CHANNELS | {"method": "reconstruct"}, 0.25),
    Check("ViT's heads and tokens", VIT | steps("heads", "tokens", "distil", sparsity=0.25), 0.25),
    Check("channels inside a ViT's heads", VIT | steps("heads", unit="channels", sparsity=0.25), 0.25),
    Check("shrink of a ViT", VIT | SHRINK | {"use": "channels,heads"}, 0.05, figures.flops_left),
    Check("shrink of a decoder", DECODER | SHRINK | FEW_QUESTIONS, 0.05, figures.flops_left),
    Check("ViT's channels by auto", CHANNELS | SEARCH | SAME_RACE | {"method": "auto"}, 0.25),
)


def run_check(check: Check, models: Models, device: str | None) -> CheckResult:
    """Compare a job's figures on `device` with the CPU's. Without a `device`, only show that it runs on the CPU."""
    start, difference, error = time.time(), None, None
    with redirect_stderr(io.StringIO()) as printed:
        try:
            difference = _compared(check, models, device)
        except Exception as failure:  # The later checks may still tell something.
            logs = [path for path in models.folder.glob("runs/*/worker.log") if path.stat().st_mtime >= start]
            traces = [traceback.format_exc(), *(path.read_text(encoding="utf-8") for path in logs), printed.getvalue()]
            cause = str(failure).partition("\n")[0] or type(failure).__name__
            error = without_tokens(cause) + _location_in("".join(traces))
    return CheckResult(
        name=check.name,
        passed=error is None and (difference or 0) <= check.allowed,
        difference=difference,
        allowed=check.allowed,
        error=error,
        seconds=round(time.time() - start, 1),
    )


def _compared(check: Check, models: Models, device: str | None) -> float | None:
    if check.twin is not None:
        twin = replace(check, spec=check.spec | check.twin)
        return _difference(*(_figures(each, models, device or "cpu") for each in (twin, check)))
    expected = _figures(replace(check, detached=check.detached and not check.on_all_devices), models, "cpu")
    if check.on_all_devices:
        device = "all" if device else "cpu:0,cpu:1"
    return _difference(_figures(check, models, device), expected) if device else None


def _location_in(trace: str) -> str:
    frames = re.findall(r'File ".*/prunelab/(.*?\.py)", line (\d+)', trace)
    return " (at {}:{})".format(*frames[-1]) if frames else ""


def _figures(check: Check, models: Models, device: str) -> Sequence[Any]:
    source, runs = getattr(models, check.spec["model"]), models.folder / "runs"
    exports = check.spec["kind"] in ("prune", "finetune") and "quantise" not in check.spec  # That would need an extra.
    out = {"out": tempfile.mkdtemp(dir=models.folder)} if exports else {}
    text = {"perplexity": getattr(models, check.spec["perplexity"])} if "perplexity" in check.spec else {}
    spec = load_spec(check.spec | {"model": source, "device": device} | out | text)

    async def in_the_background() -> Json:
        return await engine.wait(await engine.start(spec, runs_dir=runs))

    result = asyncio.run(in_the_background()) if check.detached else api.run(spec, runs_dir=runs)
    if result["status"] != "done":
        raise RunError(result.get("error") or f"The run was {result['status']}.")
    return check.figures(result)


def _difference(got: Sequence[Any], expected: Sequence[Any]) -> float:
    if isinstance(expected[0], str):
        return float(np.mean([a != b for a, b in zip(got, expected, strict=True)]))
    if not np.isfinite(got).all():
        raise RunError("Its figures are not finite.")
    return float(np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected))
