"""`doctor --check`: every job and step on a device, against the CPU, on small models that are made on the spot.

A new step gets an entry in CHECKS; a test sees to that.
"""

import asyncio
import copy
import io
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunelab import api, engine
from prunelab.data.images import load_images
from prunelab.data.text import BUILT_IN_TEXT, token_windows
from prunelab.errors import RunError, without_tokens
from prunelab.files import Json
from prunelab.models.image import ImageModel
from prunelab.models.kinds import task_of
from prunelab.models.random_weights import random_decoder, trained_tokenizer
from prunelab.models.source import locate
from prunelab.models.towers import Towers
from prunelab.report.items import read_items
from prunelab.results.doctor import CheckResult
from prunelab.specs.catalogue import BUILT_IN, DIGITS_DATA, DIGITS_MODEL
from prunelab.specs.load import load_spec
from prunelab.study.search import RACE_BATCH
from prunelab.tasks.table import TASKS

DECODER = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "head_dim": 32,
    "vocab_size": 640,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MIXTURE = DECODER | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ENCODER_DECODER = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0}
WINDOWS, WINDOW = 16, 64
TEXT = {"calibration": BUILT_IN, "calibration_samples": WINDOWS, "window": WINDOW, "calibration_order": "first"}
LANGUAGE = {"kind": "prune", "model": "decoder", "dtype": "float32"} | TEXT
HALF = LANGUAGE | {"sparsity": 0.5}
PROBE = {"kind": "probe", "model": "decoder", "dtype": "float32", "data": BUILT_IN, "limit": 16, "max_new_tokens": 6}
PROMPTS = PROBE | {"suite": "prompts", "limit": 8}
PROBE |= {"method": "magnitude", "sparsity": 0.5}
IMAGES = {"model": "vit", "data": DIGITS_DATA, "dtype": "float32", "test_size": 200}
SEARCH = {"population": 4, "iterations": 1, "proxy_size": 64, "calibration_size": 128}
CHANNELS = IMAGES | {"kind": "prune", "sparsity": 0.8, "calibration_size": 128}
STUDY = IMAGES | SEARCH | {"kind": "study", "features": "A5", "sparsity": 0.7, "seeds": 1, "racing": False}
TEXT_STUDY = STUDY | {"data": BUILT_IN, "features": "V1b,A5,Noise", "sparsity": 0.5}
TEXT_STUDY |= {"window": 32, "test_size": 64, "calibration_size": 2}
TRAINING = {"kind": "finetune", "train_size": 128, "epochs": 1, "learning_rate": 1e-3}
VIT_TRAINING = {"train_size": 900, "epochs": 12, "learning_rate": 3e-3, "head_learning_rate": 3e-3}
TEXTS = {"kind": "prune", "model": "encoder_decoder", "data": str(BUILT_IN_TEXT), "test_size": 2, "calibration_size": 6}
SHRINK = {"kind": "shrink", "dtype": "float32", "flops": 0.7, "iterations": 0, "test_size": 5, "proxy_size": 5}
FEW_QUESTIONS = {"use": "channels", "calibration_samples": 1}
USUAL_PRECISION = {"dtype": "auto"}
# A GPU judges a race less often, and so may pick another winner. Where winners are compared, both must judge alike.
SAME_RACE = {"batch_size": min(RACE_BATCH.values())}
SAME_TEXT_RACE = {"racing": True, "batch_size": 1}  # the CPU may judge after every window


class Models:
    """In a folder, each made when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def decoder(self) -> Path:
        random_decoder(DECODER, self._tokenizer, torch.bfloat16).save(self.folder / "decoder")
        return self.folder / "decoder"

    @cached_property
    def llama(self) -> Path:
        """Its keys differ in length. Those of the random `decoder` are normalised, so only rounding would rank them."""
        random_decoder(DECODER, self._tokenizer, torch.bfloat16, "llama").save(self.folder / "llama")
        return self.folder / "llama"

    @cached_property
    def mixture(self) -> Path:
        random_decoder(MIXTURE, self._tokenizer, torch.bfloat16, "qwen3_moe").save(self.folder / "mixture")
        return self.folder / "mixture"

    @cached_property
    def encoder_decoder(self) -> Path:
        from transformers import T5Config, T5ForConditionalGeneration

        torch.manual_seed(0)
        module = T5ForConditionalGeneration(T5Config(vocab_size=DECODER["vocab_size"], **ENCODER_DECODER))
        module.save_pretrained(folder := self.folder / "encoder-decoder")
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.model_max_length = 12  # which keeps its replies short too
        tokenizer.save_pretrained(folder)
        return folder

    @cached_property
    def _tokenizer(self) -> Any:
        return trained_tokenizer(BUILT_IN_TEXT.read_text(encoding="utf-8"), DECODER["vocab_size"])

    @cached_property
    def vit(self) -> Path:
        """Trained a little from its random start, since a search needs an accuracy to lose."""
        spec = {"kind": "finetune", "model": DIGITS_MODEL, "data": DIGITS_DATA, "device": "cpu"} | VIT_TRAINING
        api.run(spec, out=self.folder / "vit", runs_dir=self.folder / "runs")
        return self.folder / "vit"


@torch.no_grad()
def _logits(folder: Path) -> torch.Tensor:
    source = locate(str(folder))
    model: Any = TASKS[task_of(source)].open(source)
    model.module.float()
    if isinstance(model, Towers):
        return model.logits(model.examples)
    if isinstance(model, ImageModel):
        return model.logits(model.preprocess(load_images(DIGITS_DATA).test.images()))
    return model.logits(torch.from_numpy(token_windows(BUILT_IN, model.tokenizer, WINDOW, WINDOWS)))


def export_change(result: Json, source: Path) -> list[float]:
    """How far the export's outputs are from its source's. Its weights would not do: one rounding can change a mask."""
    return [float((_logits(Path(result["out"])) - _logits(source)).norm())]


def perplexities(result: Json, source: Path) -> list[float]:
    return [result[side]["perplexity"] for side in ("dense", "pruned")]


def bits_per_byte(result: Json, source: Path) -> list[float]:
    return [result[side]["bits_per_byte"] for side in ("dense", "pruned")]


def steps(*names: str, **shared: Any) -> Json:
    return {"steps": [{"step": name} | (shared if name != "distil" else {"epochs": 1}) for name in names]}


def selections(result: Json, source: Path) -> list[str]:
    """What the searches found. A random decoder has no accuracy to compare, but its likelihoods guide them."""
    return [each["selection_hash"] for each in result["cells"]]


def accuracies(result: Json, source: Path) -> list[float]:
    return [each["accuracy"] for kind in ("cells", "plateau", "baselines") for each in result[kind]]


def work_left(result: Json, source: Path) -> list[float]:
    """Of the chosen point. Its steps would not do: one rounding can change a close choice."""
    return [result["pruned"]["flops"] / result["dense"]["flops"]]


def eigenvalues(result: Json, source: Path) -> list[float]:
    return result["mechanism"]["eigenvalues"]


def option_scores(result: Json, source: Path) -> list[float]:
    choices = [row.pruned.choice for row in read_items(api.open_run(result["path"]))]
    return [score for each in choices if each for score in each.sums]


def divergences(result: Json, source: Path) -> list[float]:
    return [result["results"][0]["divergence"][key] for key in ("kl", "same_top")]


def divergence_from_dense(result: Json, source: Path) -> list[float]:
    return [(result["results"][0]["divergence"] if result["kind"] == "probe" else result["pruned"])["kl"]]


def outputs(result: Json, source: Path) -> list[str]:
    records = [row.pruned for row in read_items(api.open_run(result["path"]))]
    tries = [text for each in records if each.recovery for text in (*each.recovery.beams, *each.recovery.samples)]
    return [*(text for each in records for text in (each.open.text, each.prompted.text)), *tries]


@dataclass(frozen=True)
class Check:
    name: str
    spec: Json
    allowed: float
    figures: Callable[[Json, Path], Sequence[Any]] = export_change
    detached: bool = False


# Method reconstruct is allowed more, since each device draws its own noise.
CHECKS = (
    Check("a run in the background", HALF | {"method": "magnitude"}, 0.001, detached=True),
    Check("perplexity", HALF | {"method": "magnitude", "perplexity": BUILT_IN}, 0.001, perplexities),
    Check("zeros by Wanda", HALF | {"method": "wanda"}, 0.01),
    Check("zeros by Wanda, spread by OWL", HALF | {"method": "wanda", "allocation": "owl"}, 0.01),
    Check("zeros by SparseGPT", HALF | {"method": "sparsegpt", "polish_steps": 0}, 0.03),
    Check("zeros by SparseGPT, 2:4, 16-bit", HALF | {"method": "sparsegpt", "pattern": "2:4"} | USUAL_PRECISION, 0.05),
    Check("zeros by auto", HALF | {"method": "auto", "calibration_questions": BUILT_IN, "window": 512}, 0.03),
    Check(
        "distil",
        LANGUAGE | {"steps": [{"step": "zeros", "method": "magnitude", "sparsity": 0.5}, {"step": "distil"}]},
        0.02,
    ),
    Check(
        "decoder's channels by taylor",
        HALF | {"structure": "channels", "method": "taylor", "repair": "least-squares"},
        0.02,
    ),
    Check(
        "decoder's channels by reconstruct, 16-bit",
        HALF | {"structure": "channels", "method": "reconstruct"} | USUAL_PRECISION,
        0.03,
    ),
    Check(
        "decoder's vocabulary, heads and blocks",
        LANGUAGE
        | steps("vocabulary", "heads", "blocks", "distil", sparsity=0.5)
        | {"perplexity": BUILT_IN, "perplexity_windows": 4},
        0.02,
        bits_per_byte,
    ),
    Check(
        "experts, and their channels",
        LANGUAGE | {"model": "mixture"} | steps("experts", "channels", sparsity=0.25),
        0.03,
    ),
    Check("decoder in 4 bits", PROMPTS | TEXT | steps("quantise", type="Q4_0"), 0.25, divergence_from_dense),
    Check(
        "ViT in int8",
        IMAGES | {"kind": "prune", "calibration_size": 32, "quantise": "int8"},
        0.5,
        divergence_from_dense,
    ),
    Check("encoder-decoder's heads", TEXTS | {"structure": "heads", "sparsity": 0.5, "distil_epochs": 1}, 0.25),
    Check("probe's scores", PROBE, 0.001, option_scores),
    Check("probe's answers, beams and samples", PROBE, 0.05, outputs),
    Check("probe's scores, 16-bit", PROBE | USUAL_PRECISION, 0.02, option_scores),
    Check("probe's divergence", PROBE | {"suite": "prompts", "limit": 8}, 0.03, divergences),
    Check("finetune", IMAGES | TRAINING, 0.05),
    Check("finetune, 16-bit", IMAGES | TRAINING | USUAL_PRECISION, 0.1),
    Check("study", STUDY | {"mechanism": True}, 0.05, accuracies),
    Check("study's eigenvalues", STUDY | {"mechanism": True}, 0.05, eigenvalues),
    Check(
        "study with racing and repair, 16-bit",
        STUDY | {"racing": True, "repair": "least-squares"} | USUAL_PRECISION,
        0.1,
        accuracies,
    ),
    Check("study of tokens", STUDY | {"structure": "tokens"}, 0.05, accuracies),
    *(
        Check(f"study of {structure}{how}", spec | {"structure": structure, "model": model}, 0.34, selections)
        for structure, model in (("heads", "decoder"), ("cache", "llama"), ("experts", "mixture"))
        for how, spec in (("", TEXT_STUDY), (" with racing", TEXT_STUDY | SAME_TEXT_RACE))
    ),
    Check("ViT's channels by reconstruct", CHANNELS | {"method": "reconstruct"}, 0.25),
    Check(
        "ViT's heads and tokens",
        IMAGES | {"kind": "prune", "calibration_size": 32} | steps("heads", "tokens", "distil", sparsity=0.25),
        0.25,
    ),
    Check(
        "channels inside a ViT's heads",
        IMAGES | {"kind": "prune", "calibration_size": 32} | steps("heads", unit="channels", sparsity=0.25),
        0.25,
    ),
    Check("shrink of a ViT", IMAGES | SHRINK | {"use": "channels,heads", "calibration_size": 32}, 0.05, work_left),
    Check("shrink of a decoder", SHRINK | {"model": "decoder", "data": BUILT_IN} | FEW_QUESTIONS, 0.05, work_left),
    Check("ViT's channels by auto", CHANNELS | SEARCH | SAME_RACE | {"method": "auto"}, 0.25),
)


def run_check(check: Check, models: Models, device: str | None) -> CheckResult:
    """Without a `device`, it only shows that the job runs on the CPU."""
    start, difference, error = time.time(), None, None
    with redirect_stderr(printed := io.StringIO()):
        try:
            expected = _figures(check, models, "cpu")
            difference = _difference(_figures(check, models, device), expected) if device else None
        except Exception as failure:  # the later checks may still tell something
            logs = [path for path in models.folder.glob("runs/*/worker.log") if path.stat().st_mtime >= start]
            traces = [traceback.format_exc(), *(path.read_text(encoding="utf-8") for path in logs), printed.getvalue()]
            cause = str(failure).partition("\n")[0] or type(failure).__name__
            error = without_tokens(cause) + _place_in("".join(traces))
    return CheckResult(
        name=check.name,
        passed=error is None and (difference or 0) <= check.allowed,
        difference=difference,
        allowed=check.allowed,
        error=error,
        seconds=round(time.time() - start, 1),
    )


def _place_in(trace: str) -> str:
    places = re.findall(r'File ".*/prunelab/(.*?\.py)", line (\d+)', trace)
    return " (at {}:{})".format(*places[-1]) if places else ""


def _figures(check: Check, models: Models, device: str) -> Sequence[Any]:
    source, runs = getattr(models, check.spec["model"]), models.folder / "runs"
    exports = check.spec["kind"] in ("prune", "finetune") and "quantise" not in check.spec  # which would need an extra
    out = {"out": tempfile.mkdtemp(dir=models.folder)} if exports else {}
    spec = load_spec(check.spec | {"model": source, "device": device} | out)

    async def in_the_background() -> Json:
        return await engine.wait(await engine.start(spec, runs_dir=runs))

    result = asyncio.run(in_the_background()) if check.detached else api.run(spec, runs_dir=runs)
    if result["status"] != "done":
        raise RunError(result["error"] or f"The run was {result['status']}.")
    return check.figures(result, source)


def _difference(got: Sequence[Any], expected: Sequence[Any]) -> float:
    if isinstance(expected[0], str):
        return float(np.mean([a != b for a, b in zip(got, expected, strict=True)]))
    if not np.isfinite(got).all():
        raise RunError("Its figures are not finite.")
    return float(np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected))
