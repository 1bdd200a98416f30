import json
from pathlib import Path

import pytest
import torch

import prunelab
from prunelab.models.encoder_decoders import EncoderDecoder
from prunelab.models.encoders import Pooling
from prunelab.models.source import locate
from prunelab.report.harm import read_harm
from prunelab.runs.folder import Run
from tests import kinds


@pytest.mark.parametrize("end", [0, 2])  # Marian ends a text with token 0
def test_a_reply_stops_at_its_end_token(end, tmp_path, monkeypatch):
    model = EncoderDecoder.load(locate(str(kinds.store("BartForConditionalGeneration", tmp_path))))
    model.module.generation_config.eos_token_id = end
    padded = torch.tensor([[1, 7, end, 9, 9], [1, 7, 8, 7, 8]])
    monkeypatch.setattr(model.module, "generate", lambda **given: {"sequences": padded})
    replies = model.replies(model.encoded(["one", "two"]))
    assert [each.tolist() for each in replies] == [[1, 7, end], [1, 7, 8, 7, 8]]


def test_several_poolings_are_joined_in_the_order_of_sentence_transformers(tmp_path):
    modes = ("cls_token", "mean_tokens", "max_tokens", "lasttoken")  # as its config lists them
    (tmp_path / "config.json").write_text(json.dumps({f"pooling_mode_{mode}": True for mode in modes}))
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "", "type": "sentence_transformers.models.Pooling"}]))
    first, most, mean, last = Pooling.read(tmp_path)(torch.tensor([[[1.0], [9.0], [2.0]]]))[0].tolist()
    assert (first, most, mean, last) == (1, 9, 4, 2)


def test_a_pruned_clip_lists_the_images_that_changed_most(tmp_path):
    model, data = kinds.store("CLIPModel", tmp_path / "model"), kinds.data("images", tmp_path / "data", labelled=False)
    result = prunelab.run({"kind": "prune", "model": model, "data": data, "device": "cpu", "sparsity": 0.5})
    examples = read_harm(Run(Path(result["path"]))).examples
    assert len(examples) == result["test_size"] > 2
    assert {each.dense for each in examples} == {"cosine 1.000"}
    cosines = [float(each.pruned.removeprefix("cosine ")) for each in examples]
    assert cosines == sorted(cosines)
