"""The models and data on offer, and a model's size as its files state it. Nothing here loads torch."""

import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.formats import served_endings
from prunelab.specs.choices import (
    BUILT_IN,
    DIGITS_DATA,
    DIGITS_MODEL,
    DIGITS_VIT,
    GENERAL_PROMPTS,
    QUESTION_SETS,
    TEXT_SETS,
)
from prunelab.specs.load import presets, read_runs
from prunelab.specs.sources import DATA_ENDINGS
from prunelab.specs.values import names_in

MAX_ENTRIES = 300
BLOCK = re.compile(r"^(.*?\.\d+\.(?:blocks\.\d+\.)?)")
MLP = re.compile(r"mlp|ffn|intermediate|fc[12]|\d\.output\.dense")


@dataclass(frozen=True)
class ModelSize:
    task: str  # a guess: language, image, or classifier for any other model of text
    parameters: int
    weight_bytes: int
    blocks: int
    channels: int  # of the widest MLP; 0 if none was recognised
    mlp_weights: int
    block_weights: int

    @property
    def takes_data(self) -> bool:
        """Whether a prune of it takes --data. A language model takes calibration text instead."""
        return self.task != "language"


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _folder_of(name: str) -> Path | None:
    if os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (these never raise)
        return Path(folder)
    repository = _hub_cache() / f"models--{name.replace('/', '--')}"
    with suppress(OSError, ValueError):
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    return None


def size_of(name: str) -> ModelSize | None:
    """Return a model's size, or None if it is not on this machine."""
    if name == DIGITS_MODEL:
        depth, width = DIGITS_VIT["depth"], DIGITS_VIT["embed_dim"]
        mlp_weights = 8 * depth * width**2
        block_weights = 12 * depth * width**2
        total = block_weights + 13 * depth * width
        return ModelSize("image", total, 4 * total, depth, 4 * width, mlp_weights, block_weights)
    try:
        folder = _folder_of(name)
        files = tuple((path, path.stat().st_mtime) for path in sorted(folder.glob("*.safetensors"))) if folder else ()
        return _measure(files) if files else None
    except Exception:  # A file is damaged, and the run itself will say how.
        return None


@lru_cache(maxsize=32)
def _measure(files: tuple[tuple[Path, float], ...]) -> ModelSize:
    from safetensors import safe_open

    shapes: dict[str, list[int]] = {}
    for path, _ in files:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            shapes |= {name: file.get_slice(name).get_shape() for name in names if not name.endswith(".attn.bias")}
    config = json.loads((files[0][0].parent / "config.json").read_bytes())
    inside = {name: shape for name, shape in shapes.items() if BLOCK.match(name) and len(shape) > 1}
    mlp = {name: shape for name, shape in inside.items() if MLP.search(name) and "gate_up" not in name}
    return ModelSize(
        task=_task_of(config),
        parameters=sum(map(math.prod, shapes.values())),
        weight_bytes=sum(path.stat().st_size for path, _ in files),
        blocks=len({match[1] for name in inside if (match := BLOCK.match(name))}),
        channels=max((max(shape) for shape in mlp.values()), default=0),
        mlp_weights=sum(math.prod(shape) for name, shape in inside.items() if MLP.search(name)),
        block_weights=sum(map(math.prod, inside.values())),
    )


def _task_of(config: Json) -> str:
    """Guess a model's kind with no library. The run itself goes by the model's class."""
    if not config.get("is_encoder_decoder") and not {"vocab_size", "text_config"} & set(config):
        return "image"
    encoder = r"Classification|MaskedLM|EncoderModel|(bert|clip|siglip2?|mpnet|roberta)Model"
    is_encoder = config.get("is_encoder_decoder") or re.search(encoder, str(config.get("architectures")), re.I)
    return "classifier" if is_encoder else "language"


def suggestions(key: str, kind: str) -> Callable[[str], dict[str, str]]:
    """Return a function from the typed text to a field's values, each with where it was found."""
    named = _named(key, kind)
    endings = {"pruned": served_endings(), "model": ()}.get(key, DATA_ENDINGS)
    paths = cache(partial(_paths, endings=endings))
    return lambda typed: paths(typed[: typed.rfind("/") + 1]) | named if typed else named | paths("")


def _named(key: str, kind: str) -> dict[str, str]:
    is_model = key in ("model", "pruned")
    if is_model:
        cached = sorted(path.name.removeprefix("models--") for path in _hub_cache().glob("models--*"))
        offers = {DIGITS_MODEL: "built in"} | {name.replace("--", "/"): "downloaded" for name in cached}
    elif key in ("calibration", "perplexity"):
        offers = {BUILT_IN: "model-written, small"} | dict.fromkeys(TEXT_SETS, "hub")
    elif kind == "probe" or key == "calibration_questions":
        on_hub = [f"{name}:{code}" for name, codes in QUESTION_SETS.items() for code in codes]
        offers = {GENERAL_PROMPTS: "model-written, 200 prompts of six kinds"} if key == "data" else {}
        offers |= {BUILT_IN: "model-written, small"} | dict.fromkeys(on_hub, "hub; join languages with commas")
    else:
        texts = TEXT_SETS if kind == "study" else ()
        offers = {DIGITS_DATA: "built in"} | dict.fromkeys(texts, "hub; text for a language model")
    for name, path in presets().items():
        with suppress(InputError):
            for values in read_runs(path):
                if is_model or (values.get("kind") == "probe") == (kind == "probe"):
                    for source in names_in(values.get("model" if is_model else key)):
                        offers.setdefault(source, f"preset {name}")
    return offers


def _paths(prefix: str, endings: tuple[str, ...]) -> dict[str, str]:
    offers = {}
    with suppress(OSError, RuntimeError, ValueError):
        for path in sorted(Path(prefix or ".").expanduser().iterdir())[:MAX_ENTRIES]:
            if path.name.startswith("."):
                continue
            if os.path.exists(path / "config.json"):  # noqa: PTH110 (never raises)
                offers[prefix + path.name] = "model folder"
            elif path.is_dir():
                offers[f"{prefix}{path.name}/"] = "folder"
            elif path.suffix.casefold() in endings:
                offers[prefix + path.name] = "file"
    return offers
