"""Tiny random checkpoints of the kinds that take several tensors, and small data for each."""

import csv
import json

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

from prunelab.data.text.windows import BUILT_IN_TEXT
from tests import tiny

IDS = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = IDS | tiny.SHAPE | {"num_hidden_layers": 3, "max_position_embeddings": 64}
VISION = tiny.HF_VIT | {"hidden_size": 32, "intermediate_size": 48}
LABELS = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
STACKS = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}
STACKS |= IDS | {"d_model": 32, "decoder_start_token_id": 1}
TOWERS = {"text_config": TEXT | {"max_position_embeddings": 16}, "vision_config": VISION}
CONFIGS = {
    "BertForSequenceClassification": TEXT | LABELS,
    "DistilBertForSequenceClassification": IDS | LABELS | {"dim": 32, "hidden_dim": 64, "n_layers": 3, "n_heads": 4},
    "RobertaForSequenceClassification": TEXT | {"num_labels": 1, "max_position_embeddings": 80},
    "LlamaForSequenceClassification": TEXT | LABELS,
    "BartForSequenceClassification": STACKS | LABELS | {"max_position_embeddings": 80},
    "BertModel": TEXT,
    "BertForMaskedLM": TEXT,
    "MPNetModel": TEXT | {"max_position_embeddings": 80},
    "ModernBertModel": TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    "T5EncoderModel": IDS | {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 3, "num_heads": 4},
    "Dinov2Model": tiny.HF_VIT,
    "ViTModel": VISION,
    "CLIPVisionModelWithProjection": VISION | {"projection_dim": 8},
    "CLIPModel": TOWERS | {"projection_dim": 8},
    "SiglipModel": TOWERS,
    "T5ForConditionalGeneration": IDS
    | {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": STACKS | {"max_position_embeddings": 80},
    "WhisperForConditionalGeneration": STACKS
    | {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 16, "begin_suppress_tokens": None},
}
SENTENCES = [
    " ".join(words) for words in np.array(BUILT_IN_TEXT.read_text(encoding="utf-8").split()[:240]).reshape(-1, 4)
]


def data_kind(name):
    if "Whisper" in name:
        return "recordings"
    if name.startswith(("Dinov2", "ViT", "CLIP", "Siglip")):
        return "images"
    return "targets" if "Generation" in name else "labels" if "Classif" in name and "Roberta" not in name else "pairs"


def store(name, folder):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    module = model_class(model_class.config_class(**CONFIGS[name])).eval()
    for parameter in module.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=0.2)
    module.save_pretrained(folder)
    if data_kind(name) == "images":
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    if data_kind(name) == "recordings":
        transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    if module.main_input_name != "pixel_values":
        tokenizer = tiny.tokenizer(template=None)
        tokenizer.pad_token, tokenizer.model_max_length = tokenizer.convert_ids_to_tokens(0), 64
        tokenizer.backend_tokenizer.post_processor = _closing(tokenizer.convert_ids_to_tokens(2))
        tokenizer.save_pretrained(folder)
    if name == "BertModel":
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(
            '{"word_embedding_dimension": 32, "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
        )
        parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in parts.items()]
        (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def _closing(end):
    from tokenizers.processors import TemplateProcessing

    return TemplateProcessing(single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, 2)])


def data(kind, folder, labelled=True, seed=0):
    """Model-written, or noise."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    if kind == "images":
        for number in range(40):
            (own := folder / ("cat", "dog")[number % 2] if labelled else folder).mkdir(exist_ok=True)
            Image.fromarray(rng.integers(0, 128 + 127 * (number % 2), (16, 16, 3), dtype=np.uint8)).save(
                own / f"{number}.png"
            )
        return folder
    if kind == "recordings":
        for number in range(10):
            soundfile.write(folder / f"{number}.wav", rng.normal(0, 0.1, 4000), 8000)
            if labelled:
                (folder / f"{number}.txt").write_text(SENTENCES[number])
        return folder
    tables = {
        "labels": [["text", "label"], *([text, ("negative", "positive")[n % 2]] for n, text in enumerate(SENTENCES))],
        "pairs": [
            ["sentence1", "sentence2", "score"],
            *([a, b, rng.random()] for a, b in zip(SENTENCES[::2], SENTENCES[1::2], strict=True)),
        ],
        "targets": [["input", "target"], *([text, text.upper()] for text in SENTENCES[:24])],
    }
    with (path := folder / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(row if labelled else row[:-1] for row in tables[kind])
    return path
