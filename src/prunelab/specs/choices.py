"""The names that a spec can use, each with its line of help."""

from dataclasses import dataclass
from pathlib import Path

from prunelab.formats import served_endings


@dataclass(frozen=True)
class Feature:
    kappa: int | None  # None for a control
    help: str


FEATURES = {
    "V1a": Feature(0, "Only rises, so it stays on the plateau: the logistic map's smoothed peak"),
    "V1d": Feature(0, "Smoothed range of the logistic map"),
    "RandomSpline": Feature(0, "A monotone spline through sorted random knots"),
    "V1b": Feature(1, "Smoothed variance of the logistic map"),
    "V1": Feature(1, "Smoothed peak, variance, range and mean"),
    "A5_Log6_smooth": Feature(1, "V1's four, Lyapunov exponent and entropy, smoothed"),
    "A5": Feature(2, "Raw peak, variance, range and mean"),
    "A5_Log6": Feature(2, "A5's four, Lyapunov exponent and entropy, raw"),
    "PureMag4": Feature(None, "Four non-monotone functions of the magnitude's value"),
    "NL_sin": Feature(None, "Four low-frequency sines of the rank"),
    "Weier4": Feature(None, "Four partial Weierstrass sums"),
    "Bump": Feature(None, "A Gaussian centred on the keep boundary"),
    "Noise": Feature(None, "Four random indicators: what scrambling the ranking gains"),
}

CHANNEL_SCORERS = {
    "random": "A seeded random choice",
    "magnitude": "L2 norm of the weights that produce the channel",
    "gradient": "L2 norm of the loss gradient of those weights",
    "taylor": "First-order change in loss when the channel is removed",
    "fisher": "Diagonal Fisher estimate of the Hessian in the channel's gate",
    "variance": "Variance of the channel's activation",
}

CHANNEL_METHODS = CHANNEL_SCORERS | {
    "reconstruct": "Keep the channels that explain the original output; needs no labels",
    "auto": "Try the study's feature classes, reconstruction and searched widths; keep the simplest that wins",
}

WEIGHT_METHODS = {
    "magnitude": "Zero the smallest weights of each matrix",
    "wanda": "Zero by weight times input norm, row by row",
    "sparsegpt": "Zero by second-order saliency, and update the rest",
    "auto": "Prune for what the model can say, on its own answers",
}

# By structure. The first is the default.
METHODS = {
    "weights": {"sparsegpt": WEIGHT_METHODS["sparsegpt"]} | WEIGHT_METHODS,
    "channels": {"reconstruct": CHANNEL_METHODS["reconstruct"]} | CHANNEL_METHODS,
    "heads": {
        "reconstruct": "Keep the heads that explain the original output",
        "magnitude": "L2 norm of the weights that read the head",
        "random": "A seeded random choice",
    },
    "blocks": {
        "reconstruct": "Remove those whose work the layer before can best take on",
        "last": "Remove the last ones",
    },
    "vocabulary": {"frequency": "Keep the tokens that your text uses most"},
    "experts": {
        "reconstruct": "Keep the experts that explain most of the MoE layer's output",
        "reap": "Mean of gate times output norm, over the tokens routed there",
        "random": "A seeded random choice",
    },
    "tokens": {"merge": "Merge the tokens whose keys are most alike"},
}

UNITS = {"heads": ("queries", "groups", "channels"), "blocks": ("blocks", "sublayers", "attention", "mlp")}

# Files of other runtimes, and archives. They are listed because a folder's name may hold a dot too, as in Llama-3.2.
OTHER_FILE_ENDINGS = (
    ".safetensors", ".pt", ".pth", ".pt2", ".pte", ".ptl", ".bin", ".ckpt", ".pkl", ".pickle", ".joblib", ".jit",
    ".torchscript", ".ts", ".tflite", ".lite", ".litertlm", ".task", ".pb", ".h5", ".hdf5", ".keras", ".msgpack",
    ".mlmodel", ".mlmodelc", ".mlpackage", ".coreml", ".engine", ".plan", ".trt", ".ort", ".xml", ".ggml", ".ggjt",
    ".llamafile", ".npy", ".npz", ".mnn", ".ncnn", ".rknn", ".dlc", ".hef", ".nemo", ".mar", ".pdmodel", ".caffemodel",
    ".json", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z",
)  # fmt: skip

LANGUAGES = {
    "ar": "arabic", "bn": "bengali", "de": "german", "el": "greek", "en": "english", "es": "spanish",
    "fi": "finnish", "hi": "hindi", "id": "indonesian", "ko": "korean", "ro": "romanian", "ru": "russian",
    "sw": "swahili", "te": "telugu", "th": "thai", "tr": "turkish", "vi": "vietnamese", "zh": "chinese",
}  # fmt: skip

QUESTION_SETS = {
    "xquad": ("ar", "de", "el", "en", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh"),
    "tydiqa": ("ar", "bn", "en", "fi", "id", "ko", "ru", "sw", "te"),
}

NOISE = "Noise"
DIGITS_MODEL = "digits-vit"
DIGITS_VIT = {"img_size": 8, "patch_size": 2, "embed_dim": 64, "depth": 4, "num_heads": 4}
DIGITS_DATA = "digits"
IN_MEMORY = "in-memory"  # stands for a caller's model
BUILT_IN = "builtin"
GENERAL_PROMPTS = "general"
OWN_ANSWERS = "answers"
USUAL_TEXT = "auto"  # stands for the text that suits each step
BROAD_TEXT, PRUNING_TEXT = "broad", "c4"
TEXT_SETS = (BROAD_TEXT, PRUNING_TEXT, "wikitext2")
# These are never taken for paths.
RESERVED_NAMES = (BUILT_IN, GENERAL_PROMPTS, OWN_ANSWERS, DIGITS_DATA, DIGITS_MODEL, USUAL_TEXT, *TEXT_SETS)

KAPPA_THRESHOLDS = (0.65, 0.75)
PAPER_GRID = (0.5, 0.6, 0.7, 0.8)


def predicted_kappa(sparsity: float) -> int:
    """Return the least complexity that Li and Li predict is needed to escape the plateau."""
    return sum(sparsity > threshold for threshold in KAPPA_THRESHOLDS)


def is_url(name: str) -> bool:
    return name.casefold().startswith(("http://", "https://"))


def is_served(name: str) -> bool:
    """Return whether a server answers for this model, and not this process."""
    return is_url(name) or (name.casefold().endswith(served_endings()) and not Path(name).is_dir())
