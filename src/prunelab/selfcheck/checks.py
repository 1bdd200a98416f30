"""The jobs that are checked, and how far each may differ. A new step gets an entry in CHECKS; a test sees to that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.files import Json
from prunelab.selfcheck.figures import (
    WINDOW,
    WINDOWS,
    accuracies,
    bits_per_byte,
    divergence_from_dense,
    divergences,
    eigenvalues,
    export_change,
    option_scores,
    outputs,
    perplexities,
    selections,
    work_left,
)
from prunelab.specs.catalogue import BUILT_IN, DIGITS_DATA
from prunelab.study.search import RACE_BATCH

TEXT = {"calibration": BUILT_IN, "calibration_samples": WINDOWS, "window": WINDOW, "calibration_order": "first"}
LANGUAGE = {"kind": "prune", "model": "decoder", "dtype": "float32"} | TEXT
HALF = LANGUAGE | {"sparsity": 0.5}
ON_ANSWERS: Json = {"kind": "prune", "model": "decoder", "dtype": "float32", "calibration_questions": BUILT_IN}
ON_ANSWERS |= {"calibration_samples": WINDOWS, "window": 512}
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
TEXTS = {"kind": "prune", "model": "encoder_decoder", "data": str(BUILT_IN_TEXT), "test_size": 2, "calibration_size": 6}
SHRINK = {"kind": "shrink", "dtype": "float32", "flops": 0.7, "iterations": 0, "test_size": 5, "proxy_size": 5}
FEW_QUESTIONS = {"use": "channels", "calibration_samples": 1}
USUAL_PRECISION = {"dtype": "auto"}
# A GPU judges a race less often, and so may pick another winner. Where winners are compared, both must judge alike.
SAME_RACE = {"batch_size": min(RACE_BATCH.values())}
SAME_TEXT_RACE = {"racing": True, "batch_size": 1}  # the CPU may judge after every window


@dataclass(frozen=True)
class Check:
    name: str
    spec: Json
    allowed: float
    figures: Callable[[Json, Path], Sequence[Any]] = export_change
    detached: bool = False


def steps(*names: str, **shared: Any) -> Json:
    return {"steps": [{"step": name} | (shared if name != "distil" else {"epochs": 1}) for name in names]}


# Method reconstruct is allowed more, since each device draws its own noise.
CHECKS = (
    Check("a run in the background", HALF | {"method": "magnitude"}, 0.001, detached=True),
    Check("perplexity", HALF | {"method": "magnitude", "perplexity": "held_out_text"}, 0.001, perplexities),
    Check("zeros by Wanda", HALF | {"method": "wanda"}, 0.01),
    Check("zeros by Wanda, spread by OWL", HALF | {"method": "wanda", "allocation": "owl"}, 0.01),
    Check("zeros by SparseGPT", HALF | {"method": "sparsegpt", "polish_steps": 0}, 0.03),
    Check("zeros by SparseGPT, 2:4, 16-bit", HALF | {"method": "sparsegpt", "pattern": "2:4"} | USUAL_PRECISION, 0.05),
    Check("zeros by auto", ON_ANSWERS | {"method": "auto", "sparsity": 0.5}, 0.03),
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
        | {"perplexity": "held_out_text", "perplexity_windows": 4},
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
