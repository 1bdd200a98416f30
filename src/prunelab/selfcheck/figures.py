"""What a check compares between two devices, each read from a job's result."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from prunelab import api
from prunelab.data.images.loading import load_images
from prunelab.data.text.windows import TextRequest
from prunelab.files import Json, digest_files
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.image import ImageModel
from prunelab.models.kinds.multi_input import MultiInputModel
from prunelab.models.source import locate
from prunelab.report.jobs.items import read_items
from prunelab.specs.choices import BUILT_IN, DIGITS_DATA
from prunelab.tasks.table import TASKS

WINDOWS, WINDOW = 16, 64


@torch.no_grad()
def _logits(folder: str) -> torch.Tensor:
    source = locate(folder)
    model: Any = TASKS[task_of(source)].open(source)
    model.module.float()
    if isinstance(model, MultiInputModel):
        return model.logits(model.examples)
    if isinstance(model, ImageModel):
        return model.logits(model.preprocess(load_images(DIGITS_DATA).test.images()))
    windows = TextRequest("sample", BUILT_IN, WINDOWS).windows(model.tokenizer, WINDOW)
    return model.logits(torch.from_numpy(windows))


def export_change(result: Json) -> list[float]:
    """Return how far the export's outputs are from its source's. Weights would not do: a rounding can change a mask."""
    return [float((_logits(result["out"]) - _logits(result["model"])).norm())]


def export_digest(result: Json) -> list[str]:
    return [digest_files(Path(result["out"]).glob("*.safetensors"))]


def of_both_models(metric: str) -> Callable[[Json], list[float]]:
    return lambda result: [result["dense"][metric], result["pruned"][metric]]


def selections(result: Json) -> list[str]:
    """Return what the searches found. A random decoder has no accuracy to compare, but its likelihoods guide them."""
    return [cell["selection_hash"] for cell in result["cells"]]


def accuracies(result: Json) -> list[float]:
    return [cell["accuracy"] for kind in ("cells", "plateau", "baselines") for cell in result[kind]]


def flops_left(result: Json) -> list[float]:
    """Return the chosen candidate's share of the FLOPs. Its steps would not do: a rounding can tip a close choice."""
    return [result["pruned"]["flops"] / result["dense"]["flops"]]


def eigenvalues(result: Json) -> list[float]:
    return result["mechanism"]["eigenvalues"]


def option_scores(result: Json) -> list[float]:
    choices = [row.pruned.choice for row in read_items(api.open_run(result["path"]))]
    return [score for choice in choices if choice for score in choice.sums]


def divergences(result: Json) -> list[float]:
    return [result["results"][0]["divergence"][key] for key in ("kl", "same_top")]


def kl_from_original(result: Json) -> list[float]:
    return divergences(result)[:1] if result["kind"] == "probe" else [result["pruned"]["kl"]]


def generated_texts(result: Json) -> list[str]:
    texts = []
    for row in read_items(api.open_run(result["path"])):
        texts += [row.pruned.open.text, row.pruned.prompted.text]
        if recovery := row.pruned.recovery:
            texts += [*recovery.beams, *recovery.samples]
    return texts
