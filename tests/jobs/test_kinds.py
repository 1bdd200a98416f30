"""Each kind of model through `prune`, with its figures worked out again from the export itself."""

import csv
import json

import jiwer
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.stats import spearmanr

import prunelab
from prunelab.jobs.fetch import fetch
from prunelab.jobs.inspection import inspect_model
from prunelab.tasks.encoder_decoders import has_no_word_spaces, transcript_errors
from tests import kinds, tiny


@pytest.fixture
def pruned(tmp_path):
    def run(name, labelled=True, **settings):
        data = kinds.data(kinds.data_kind(name), tmp_path / "data", labelled)
        spec = {"kind": "prune", "model": kinds.store(name, tmp_path / "model"), "data": data, "device": "cpu"}
        return prunelab.run(spec | {"sparsity": 0.5, "out": tmp_path / "out"} | settings)

    return run


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def calibration_file(folder):
    (path := folder / "other.txt").write_text("\n".join(text[::-1] for text in kinds.SENTENCES), encoding="utf-8")
    return path


@pytest.mark.slow
@torch.no_grad()
def test_a_text_classifier_is_scored_by_accuracy(pruned, tmp_path):
    result = pruned("DistilBertForSequenceClassification", calibration=calibration_file(tmp_path), distil_epochs=2)
    texts, labels = zip(*rows_of(tmp_path / "data/data.csv"), strict=True)
    said = [
        [
            each["label"].lower()
            for each in transformers.pipeline("text-classification", str(tmp_path / name))(list(texts))
        ]
        for name in ("model", "out")
    ]
    assert result["test_size"] == len(texts)
    assert [result[side]["accuracy"] for side in ("dense", "pruned")] == [
        np.mean(np.equal(each, labels)) for each in said
    ]
    assert result["pruned"]["agreement"] == pytest.approx(np.mean(np.equal(*said)))
    assert len(result["steps"][1]["development_loss"]) == 3


@pytest.mark.slow
@torch.no_grad()
def test_an_embedder_is_scored_by_spearmans_rho_under_its_own_pooling(pruned, tmp_path):
    steps = [
        {"step": "vocabulary", "sparsity": 0.4},
        {"step": "blocks", "sparsity": 0.3},
        {"step": "distil", "epochs": 1},
    ]
    result = pruned("BertModel", sparsity=None, steps=steps, calibration=calibration_file(tmp_path))
    module, tokenizer = (
        each.from_pretrained(tmp_path / "out") for each in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    firsts, seconds, scores = zip(*rows_of(tmp_path / "data/data.csv"), strict=True)
    vectors = [
        module(**tokenizer(list(each), padding=True, return_tensors="pt"))[0][:, 0] for each in (firsts, seconds)
    ]
    expected = spearmanr(torch.cosine_similarity(*vectors), np.array(scores, float)).statistic
    assert result["pruned"]["spearman"] == pytest.approx(expected, abs=2e-3)
    assert result["drop"]["low"] < result["dense"]["spearman"] - expected < result["drop"]["high"]
    assert (tmp_path / "out/1_Pooling/config.json").exists()


@torch.no_grad()
def test_a_backbone_takes_a_flat_folder_and_finetune_opens_its_export(pruned, tmp_path):
    steps = [{"step": name, "sparsity": 0.3} for name in ("heads", "channels", "tokens")]
    result = pruned("Dinov2Model", labelled=False, sparsity=None, steps=steps)
    assert "accuracy" not in result["pruned"]
    assert (result["pruned"]["agreement_of"], 0 < result["pruned"]["agreement"] < 1) == ("cosine", True)
    with pytest.raises(OSError, match="safetensors"):
        transformers.AutoModel.from_pretrained(tmp_path / "out")
    spec = {
        "kind": "finetune",
        "model": tmp_path / "out",
        "data": "digits",
        "train_size": 32,
        "epochs": 1,
        "test_size": 8,
    }
    with torch.enable_grad():
        prunelab.run(spec, out=tmp_path / "fitted", device="cpu")
    before, after = (json.loads((tmp_path / name / "prunelab.json").read_text()) for name in ("out", "fitted"))
    assert all(after[key] == before[key] for key in ("heads", "channels", "merging"))
    assert prunelab.load_pruned(tmp_path / "fitted")(torch.zeros(1, 3, 16, 16)).logits.shape == (1, 10)


def test_finetune_opens_a_timm_export_without_heads_and_sublayers(tmp_path):
    tiny.image_model().save(tmp_path / "vit")
    images = {"data": "digits", "test_size": 8, "device": "cpu"}
    steps = [{"step": "heads", "sparsity": 0.3}, {"step": "blocks", "unit": "sublayers", "sparsity": 0.5}]
    small = prunelab.run(
        {"kind": "prune", "steps": steps, "calibration_size": 16} | images, model=tmp_path / "vit", out="small"
    )
    prunelab.run({"kind": "finetune", "train_size": 32, "epochs": 1} | images, model=tmp_path / "small", out="fitted")
    before, after = (dict(prunelab.load_pruned(name).named_parameters()) for name in ("small", "fitted"))
    assert {name: each.shape for name, each in before.items()} == {name: each.shape for name, each in after.items()}
    assert not torch.equal(before["head.weight"], after["head.weight"])
    facts = inspect_model(prunelab.load_spec({"kind": "prune", "model": tmp_path / "small", "sparsity": 0.5}))
    assert facts.parameters == small["pruned"]["parameters"]


@pytest.mark.slow
@torch.no_grad()
def test_siglip_loses_channels_in_both_towers_and_names_classes(pruned, tmp_path):
    for seed, split in enumerate(("train", "test")):
        kinds.data("images", tmp_path / "split" / split, seed=seed)
    result = pruned("SiglipModel", data=tmp_path / "split", test_size=40)
    # The MLP of its pooling head stays whole, and has the same key in the config as those of the blocks.
    assert (result["export"]["stock"], any("unlikely to with stock" in note for note in result["notes"])) == (
        False,
        True,
    )
    module = prunelab.load_pruned(tmp_path / "out")
    towers = (module.text_model, module.vision_model)
    assert [{block.mlp.fc2.in_features for block in tower.encoder.layers} for tower in towers] == [{32}, {24}]
    files = sorted((tmp_path / "split/test").glob("*/*.png"))
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")(
        list(map(Image.open, files)), return_tensors="pt"
    )
    prompts = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        ["a photo of a cat.", "a photo of a dog."], padding="max_length", max_length=16, return_tensors="pt"
    )
    said = module(**pixels, input_ids=prompts["input_ids"]).logits_per_image.argmax(1).tolist()
    assert result["pruned"]["accuracy"] == np.mean(
        [("cat", "dog")[n] == file.parent.name for n, file in zip(said, files, strict=True)]
    )


@pytest.mark.slow
def test_a_text_to_text_model_is_scored_by_chrf_and_fetched_and_inspected(pruned, tmp_path):
    result = pruned("BartForConditionalGeneration", test_size=4, calibration_size=4, distil_epochs=1, distil_samples=8)
    assert (result["pruned"]["agreement_of"], result["dense"]["agreement"], "chrf" in result["pruned"]) == (
        "chrF",
        1,
        True,
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.encoder_ffn_dim, config.decoder_ffn_dim) == (32, 32)
    spec = prunelab.open_run().spec
    assert [each.summary for each in fetch(spec, {}).fetched][-1] == "24 texts"
    assert (inspect_model(spec).blocks, inspect_model(spec).parameters) == (4, result["dense"]["parameters"])


def test_whisper_is_scored_by_its_word_error_rate(pruned):
    result = pruned("WhisperForConditionalGeneration", structure="heads")
    assert result["drop"]["mean"] == pytest.approx(
        result["pruned"]["word_error_rate"] - result["dense"]["word_error_rate"]
    )
    assert (result["test_size"], sum(result["pruned"]["heads"])) == (5, 12)


def test_a_script_without_spaces_is_scored_by_character(tmp_path):
    errors, lengths = transcript_errors(["明天 会下雪。", "แมวกนปลา"], ["明天会下雨", "แมวกินปลา"], by_character=True)
    assert (errors.tolist(), lengths.tolist()) == ([1, 1], [5, 9])
    texts = ("我用 Python 写代码", "we flew to 北京 in May", "내일 비가 온다")
    assert list(map(has_no_word_spaces, texts)) == [True, False, False]
    model = kinds.store("WhisperForConditionalGeneration", tmp_path / "model")
    for path in (data := kinds.data("recordings", tmp_path / "data")).glob("*.txt"):
        path.write_text("แมวกินปลา", encoding="utf-8")
    spec = {"kind": "prune", "model": model, "data": data, "device": "cpu", "method": "magnitude", "sparsity": 0.25}
    dense = prunelab.run(spec)["dense"]
    assert ("character_error_rate" in dense, "word_error_rate" in dense) == (True, False)


def test_word_errors_are_jiwers_over_the_whole_set():
    errors, words = transcript_errors(["The cat, sat!", "", "a b c d"], ["the cat sat down", "one two", "A x c"])
    assert errors.sum() / words.sum() == jiwer.wer(
        ["the cat sat down", "one two", "a x c"], ["the cat sat", "", "a b c d"]
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data": None}, "A text classifier needs --data"),
        ({"structure": "experts"}, "pruned by channels, heads, blocks or vocabulary"),
        ({"structure": "heads", "unit": "mlp"}, "unknown unit 'mlp'"),
        ({"structure": "vocabulary", "sparsity": 0.9}, "Give a sparsity of 0.56 or less"),
        ({"structure": "blocks", "sparsity": 0.1}, "Give at least 0.333"),
        ({"method": "taylor", "labelled": False}, "needs labelled classes"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(settings, words, pruned):
    with pytest.raises(prunelab.InputError, match=words):
        pruned("BertForSequenceClassification", **settings)
