"""What a check compares between two devices, each read from a job's result and its source model."""

from pathlib import Path
from typing import Any

import torch

from prunelab import api
from prunelab.data.images.loading import load_images
from prunelab.data.text.windows import token_windows
from prunelab.files import Json
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.image import ImageModel
from prunelab.models.kinds.towers import Towers
from prunelab.models.source import locate
from prunelab.report.jobs.items import read_items
from prunelab.specs.catalogue import BUILT_IN, DIGITS_DATA
from prunelab.tasks.table import TASKS

WINDOWS, WINDOW = 16, 64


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
