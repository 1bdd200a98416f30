"""Checkpoints that would load without an error and give wrong outputs, and the fingerprint of a model's folder."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import prunelab
from prunelab import InputError
from prunelab.files import digest_files
from prunelab.models.kinds.encoders import TextClassifier
from prunelab.models.kinds.image import load_image_model
from prunelab.models.kinds.language import load_language_model
from prunelab.models.loading import load_tokenizer
from prunelab.models.source import locate
from tests import kinds, tiny

MODEL = Path("model")
LOADERS = {
    "language": (
        lambda: tiny.language_model("gpt2").save(MODEL),
        lambda each: load_language_model(each, torch.float32),
    ),
    "classifier": (lambda: kinds.store("DistilBertForSequenceClassification", MODEL), TextClassifier.load),
    "timm": (lambda: tiny.image_model("timm-vit").save(MODEL), load_image_model),
}


def change_a_matrix(change):
    tensors = load_file(path := MODEL / "model.safetensors")
    name = max(name for name, each in tensors.items() if each.dim() == 2 and ".1." in name)
    save_file(tensors | {name: change(tensors[name].clone())}, path, {"format": "pt"})
    return name


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e5m2])
def test_a_quantised_checkpoint_is_recognised_by_its_tensors(kind, dtype):
    store, load = LOADERS[kind]
    store()
    name = change_a_matrix(lambda weight: (100 * weight).to(dtype))
    with pytest.raises(InputError, match=rf"is quantised \({name} is stored as"):
        load(locate("model"))


def test_a_method_of_quantisation_that_transformers_would_ignore_is_refused():
    store, load = LOADERS["language"]
    store()
    edit(MODEL / "config.json", quantization_config={"quant_method": "our-own"})
    with pytest.raises(InputError, match="is quantised"):
        load(locate("model"))


@pytest.mark.parametrize("kind", LOADERS)
def test_a_weight_that_is_not_finite_is_named_and_not_blamed_on_the_dtype(kind):
    store, load = LOADERS[kind]
    store()
    name = change_a_matrix(lambda weight: weight.index_fill(0, torch.tensor([6]), torch.inf))
    with pytest.raises(InputError, match=rf"are damaged: {name} .* the first in row 6") as refusal:
        load(locate("model"))
    assert "--dtype" not in str(refusal.value)


def test_a_weight_that_overflows_float16_is_blamed_on_the_dtype():
    tiny.language_model().save(MODEL)
    change_a_matrix(lambda weight: weight + 1e5)
    with pytest.raises(InputError, match="too large for float16"):
        load_language_model(locate("model"), torch.float16)


def test_a_repair_that_has_no_bias_to_change_is_refused(prune_spec):
    with pytest.raises(InputError, match="--repair mean would change nothing"):
        prunelab.run(prune_spec, structure="channels", method="magnitude", repair="mean")


def test_a_tokenizer_class_that_does_not_fit_gives_way_to_tokenizer_json():
    tiny.language_model("mistral").save(MODEL)
    edit(MODEL / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    edit(MODEL / "config.json", model_type="llama")
    expected = Tokenizer.from_file("model/tokenizer.json").encode(kinds.SENTENCES[0], add_special_tokens=False).ids
    assert load_tokenizer(locate("model"))(kinds.SENTENCES[0], add_special_tokens=False)["input_ids"] == expected


def test_a_byte_level_vocabulary_that_loses_its_spaces_is_refused():
    tiny.language_model().save(MODEL)
    edit(MODEL / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(InputError, match="does not round-trip"):
        load_tokenizer(locate("model"))


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "vocab.txt", "additional_chat_templates/tools.jinja"])
def test_the_fingerprint_follows_every_file_that_changes_the_outputs(name):
    kinds.store("BertModel", MODEL)
    before = locate("model").fingerprint
    for other in ("train.log", "notes.txt", "eval_results.json", "LICENSE"):
        (MODEL / other).write_text("1")
    assert locate("model").fingerprint == before
    (MODEL / name).parent.mkdir(exist_ok=True)
    (MODEL / name).write_text("{}")
    assert locate("model", revision=before).fingerprint != before


def test_a_run_of_the_first_release_keeps_its_fingerprint_while_the_files_stay():
    tiny.language_model().save(MODEL)
    stored = digest_files(MODEL.iterdir())
    assert locate("model", revision=stored).fingerprint == stored != locate("model").fingerprint
    change_a_matrix(torch.neg)
    assert locate("model", revision=stored).fingerprint != stored
