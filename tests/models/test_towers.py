import json
from pathlib import Path

import pytest
import torch
import transformers

import prunelab
from prunelab.exports.base import export_for
from prunelab.exports.safetensors.shapes import pad
from prunelab.models.depth import BlockRemover
from prunelab.models.kinds.encoder_decoders import EncoderDecoder, SpeechModel
from prunelab.models.kinds.encoders import TextClassifier
from prunelab.models.kinds.image import load_backbone
from prunelab.models.kinds.language import position_limit
from prunelab.models.source import locate
from prunelab.report.jobs.items import read_harm
from prunelab.runs.folder import Run
from prunelab.structure.cuts import Cut, apply_cuts
from tests import kinds, tiny


@pytest.mark.parametrize("end", [0, 2])  # Marian ends a text with token 0
def test_a_reply_stops_at_its_end_token(end, tmp_path, monkeypatch):
    model = EncoderDecoder.load(locate(str(kinds.store("BartForConditionalGeneration", tmp_path))))
    model.module.generation_config.eos_token_id = end
    padded = torch.tensor([[1, 7, end, 9, 9], [1, 7, 8, 7, 8]])
    monkeypatch.setattr(model.module, "generate", lambda **given: {"sequences": padded})
    replies = model.replies(model.encoded(["one", "two"]))
    assert [each.tolist() for each in replies] == [[1, 7, end], [1, 7, 8, 7, 8]]


def classifier(family, folder, **settings):
    config = transformers.AutoConfig.for_model(family, **kinds.TEXT | settings)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return TextClassifier.load(locate(str(folder)))


@pytest.mark.parametrize("family", ["bert", "camembert", "mpnet"])
def test_a_long_text_is_cut_to_the_most_positions_that_the_model_has(family, tmp_path):
    model = classifier(family, tmp_path, max_position_embeddings=40, pad_token_id=1)
    (row,) = model.encoded([" ".join(kinds.SENTENCES)])
    assert model.logits({"input_ids": row["input_ids"][None]}).isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        model.logits({"input_ids": torch.full((1, len(row["input_ids"]) + 1), 7)})


def test_the_window_of_roberta_as_a_decoder_leaves_out_its_padding_rows():
    settings = kinds.TEXT | {"max_position_embeddings": 514, "pad_token_id": 1, "is_decoder": True}
    assert position_limit(transformers.RobertaConfig(**settings)) == 512


def test_bigbird_takes_only_the_texts_that_it_reads_with_full_attention(tmp_path):
    model = classifier("big_bird", tmp_path, block_size=4, num_random_blocks=2, sep_token_id=3)
    with pytest.raises(prunelab.InputError, match="block-sparse attention for texts of more than 36 tokens"):
        model.encoded([" ".join(kinds.SENTENCES)])
    model.tokenizer.model_max_length = 36
    inputs = {"input_ids": model.encoded([" ".join(kinds.SENTENCES)])[0]["input_ids"][None]}
    fresh = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(model.logits(inputs), fresh(**inputs).logits)


def whisper(folder, alignment_heads):
    config = kinds.CONFIGS["WhisperForConditionalGeneration"] | {"decoder_layers": 3}
    module = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**config))
    module.generation_config = transformers.GenerationConfig(alignment_heads=alignment_heads)
    for part in (module, tiny.tokenizer(), transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)):
        part.save_pretrained(folder)
    return SpeechModel.load(locate(str(folder)))


def exported_alignment_heads(model, folder):
    folder.mkdir()
    model.changed |= model.block_tensor_names()
    export_for("safetensors").write(model, folder, torch.float32, {})
    return json.loads((folder / "generation_config.json").read_text())["alignment_heads"]


def test_whispers_alignment_heads_follow_cuts_of_blocks_and_heads(tmp_path):
    model = whisper(tmp_path / "model", [[1, 0], [2, 1], [2, 3]])
    BlockRemover(model).remove({model.stacks[1][1]})
    assert exported_alignment_heads(model, tmp_path / "blocks") == [[1, 1], [1, 3]]
    (cross,) = [each for each in model.heads if each.consumer is model.stacks[1][1].encoder_attn.out_proj]
    apply_cuts([cross], [Cut(torch.tensor([0, 2, 3]))])
    assert exported_alignment_heads(model, tmp_path / "heads") == [[1, 2]]
    reopened = SpeechModel.load(locate(str(tmp_path / "heads")))
    assert exported_alignment_heads(reopened, tmp_path / "again") == [[1, 2]]
    pad(model, torch.float32)
    assert exported_alignment_heads(model, tmp_path / "padded") == [[1, 3]]


def test_a_whisper_that_lost_all_alignment_heads_times_words_by_its_later_blocks(tmp_path):
    model = whisper(tmp_path / "model", [[2, 0]])
    BlockRemover(model).remove({model.stacks[1][2]})
    assert exported_alignment_heads(model, tmp_path / "out") == [[1, 0], [1, 1], [1, 2], [1, 3]]


def test_a_backbones_output_stages_follow_a_cut(tmp_path):
    config = transformers.Dinov2Config(**tiny.HF_VIT | {"num_hidden_layers": 4}, out_indices=[1, 3, 4])
    for part in (transformers.Dinov2Model(config), transformers.ViTImageProcessor(size={"height": 16, "width": 16})):
        part.save_pretrained(tmp_path)
    model = load_backbone(locate(str(tmp_path)))
    BlockRemover(model).remove({model.stacks[0][1]})
    assert model.built({}).config.out_features == ["stage1", "stage2", "stage3"]


def test_a_pruned_clip_lists_the_images_that_changed_most(tmp_path):
    model, data = kinds.store("CLIPModel", tmp_path / "model"), kinds.data("images", tmp_path / "data", labelled=False)
    result = prunelab.run({"kind": "prune", "model": model, "data": data, "device": "cpu", "sparsity": 0.5})
    examples = read_harm(Run(Path(result["path"]))).examples
    assert len(examples) == result["test_size"] > 2
    assert {each.dense for each in examples} == {"cosine 1.000"}
    cosines = [float(each.pruned.removeprefix("cosine ")) for each in examples]
    assert cosines == sorted(cosines)
