"""Small jobs that cover every step, format and kind of model, and the tiny models that they run on."""

import json
import shutil
from pathlib import Path

import torch
import transformers

import prunelab
from tests import kinds

STORED = Path(__file__).parents[1] / "stored" / "format-1"
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
LANGUAGE_MODELS = {
    "llama": ("llama", SHAPE | {"num_key_value_heads": 2, "tie_word_embeddings": True}, torch.float32),
    "half": ("qwen3", SHAPE | {"num_key_value_heads": 2, "head_dim": 16}, torch.bfloat16),
    "wide": ("llama", SHAPE | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}, torch.float32),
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
BY_STEPS = {key: each for key, each in TEXT.items() if key != "sparsity"}
IMAGES_BY_STEPS = {key: each for key, each in IMAGES.items() if key != "sparsity"}
WIDE = BY_STEPS | {"model": "wide"}
GGUF = WIDE | {"export_format": "gguf"}
SMALL_SEARCH = {"iterations": 0, "proxy_size": 16, "calibration_size": 16}
TEXT_SHRINK = {"kind": "shrink", "model": "llama", "data": "prompts.txt", "window": 48, "iterations": 0}
OTHER_KINDS = {
    "classifier": "DistilBertForSequenceClassification",
    "embedder": "BertModel",
    "backbone": "Dinov2Model",
    "clip": "CLIPModel",
    "t5": "T5ForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}
OTHER = {name: {"kind": "prune", "model": name, "data": f"{name}-data"} for name in OTHER_KINDS}
HEADS_AND_CHANNELS = [{"step": "heads", "sparsity": 0.5}, {"step": "channels", "sparsity": 0.5}]
LISTED = [{"step": "channels", "keep": [48, 32, 40]}, {"step": "heads", "keep": [2, 4, 2]}]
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
    "image-structures": IMAGES_BY_STEPS | {"steps": IMAGE_STEPS},
    "language-structures": BY_STEPS | MEASURED | {"steps": TEXT_STEPS, "perplexity": "bees.txt"},
    "w8a16": BY_STEPS | {"quantise": "W8A16"},
    "shrink": SHRINK | {"size": 0.9, "use": "channels", "iterations": 0, "proxy_size": 16, "calibration_size": 16},
    "probe": PROBE | {"method": "wanda,sparsegpt", "sparsity": "0.3,0.6", "max_open_drop": "50%"},
    "probe-auto": PROBE | {"method": "auto", "calibration": "c4", "window": 1024, "recovery": False},
    "probe-given": {"kind": "probe", "model": "llama", "pruned": "half", "data": "builtin", "limit": 4},
    "probe-suites": PROBE | {"method": "wanda", "data": ["sums.jsonl", "prompts.txt"], "max_kl": 0.5},
    "head-channels": IMAGES_BY_STEPS | {"steps": [{"step": "heads", "sparsity": 0.5, "unit": "channels"}]},
    "heads-magnitude": BY_STEPS | {"steps": [{"step": "heads", "sparsity": 0.5, "method": "magnitude"}]},
    "heads-uneven": BY_STEPS | {"steps": [{"step": "heads", "sparsity": 0.4, "widths": "uneven"}]},
    "sublayers": BY_STEPS | {"steps": [{"step": "blocks", "sparsity": 0.33, "unit": "sublayers"}]},
    "experts": BY_STEPS | {"model": "moe", "steps": [{"step": "experts", "sparsity": 0.25}]},
    "experts-reap": BY_STEPS | {"model": "moe", "steps": [{"step": "experts", "sparsity": 0.5, "method": "reap"}]},
    "expert-channels": CHANNELS | {"model": "moe", "method": "reconstruct"},
    "listed": BY_STEPS | {"steps": [*LISTED, {"step": "blocks", "keep": [0, 2]}]},
    "listed-quick": BY_STEPS | {"steps": [each | {"quick": True} for each in LISTED]},
    "w4a16": WIDE | MEASURED | {"quantise": "W4A16"},
    "gguf-f16": GGUF | {"steps": [{"step": "channels", "sparsity": 0.5}]},
    "gguf-q4_0": GGUF | {"quantise": "Q4_0"},
    "gguf-q4_k": GGUF | {"quantise": "Q4_K"},
    "gguf-iq4_nl": GGUF | {"steps": [{"step": "quantise", "type": "IQ4_NL", "quick": True}]},
    "gguf-bits": GGUF | {"steps": [{"step": "quantise", "bits": 6}]},
    "gguf-sparse": GGUF | {"steps": [{"step": "zeros", "sparsity": 0.5}, {"step": "quantise", "type": "Q8_0"}]},
    "onnx-int8": IMAGES | {"method": "reconstruct", "quantise": "int8"},
    "onnx-classifier": OTHER["classifier"] | {"quantise": "int8"},
    **{name: spec | {"steps": HEADS_AND_CHANNELS} for name, spec in OTHER.items()},
    "max-drop": IMAGES_BY_STEPS
    | SMALL_SEARCH
    | {"method": "auto", "max_drop": "30%", "iterations": 1, "population": 4},
    "shrink-flops": SHRINK | SMALL_SEARCH | {"flops": 0.5, "iterations": 1, "population": 4, "distil_epochs": 1},
    "shrink-onnx": SHRINK | SMALL_SEARCH | {"max_drop": "30%", "format": "onnx", "use": "channels,quantise"},
    "shrink-gguf": TEXT_SHRINK | {"model": "wide", "size": 0.15, "format": "gguf", "use": "channels,quantise"},
    "shrink-moe": TEXT_SHRINK | {"model": "moe", "size": 0.8, "use": "experts,channels"},
    "shrink-answers": TEXT_SHRINK
    | {"data": "builtin", "window": None, "test_size": 5, "proxy_size": 5, "calibration_samples": 3}
    | {"size": 0.7, "use": "channels,heads,blocks,vocabulary"},
    "shrink-t5": OTHER["t5"] | {"kind": "shrink", "size": 0.92, "use": "channels", "iterations": 0},
    "study-heads": STUDY | {"structure": "heads"},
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
    for name, architecture in OTHER_KINDS.items():
        kinds.store(architecture, folder / name)
        kinds.data(kinds.data_kind(architecture), folder / f"{name}-data")
    for name, text in FILES.items():
        (folder / name).write_text(text)


def run_job(name, models, folder):
    spec = {
        key: str(models / value) if key in ("model", "pruned") or value == "bees.txt" else value
        for key, value in JOBS[name].items()
    }
    if isinstance(data := spec.get("data"), list):
        spec["data"] = [str(models / each) for each in data]
    elif data and (models / data).exists():
        spec["data"] = str(next((models / data).glob("*.csv"), models / data))
    out = {"out": folder / name} if spec["kind"] in ("prune", "finetune", "shrink") else {}
    result = prunelab.run(spec, device="cpu", runs_dir=folder / "runs", **out)
    items = Path(result["path"], "items.jsonl")
    return result | ({"items.jsonl": list(map(json.loads, items.read_text().splitlines()))} if items.exists() else {})
