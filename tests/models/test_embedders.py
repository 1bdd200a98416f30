"""An embedder and its exports give what sentence-transformers gives for the same folder."""

import json

import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import prunelab
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.models.kinds.encoders import Embedder
from prunelab.models.source import locate
from tests import kinds

TEXTS = ["Owls", "A Heron Waits In The Reeds", " ".join(kinds.SENTENCES[:9])]
PROMPTS = {"prompts": {"search": "Find a note on: ", "other": "Note: "}, "default_prompt_name": "search"}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored(folder, modes="mean", after=(), include_prompt=True, transformer=None, **settings):
    """Save an embedder with the library itself."""
    encoder = modules.Transformer(str(kinds.store("MPNetModel", folder.with_name("encoder"))))
    parts = [encoder, modules.Pooling(32, modes, include_prompt), *after]
    SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder), create_model_card=False)
    edit(folder / "sentence_bert_config.json", **transformer or {})
    return folder


def with_every_setting(folder):
    after = [modules.Normalize(), modules.Dense(64, 24, activation_function=torch.nn.GELU(), use_residual=True)]
    transformer = {"do_lower_case": True, "max_seq_length": 30}
    return stored(folder, ("weightedmean", "cls"), after, False, transformer, truncate_dim=20, **PROMPTS)


def ours(folder):
    model = Embedder.load(locate(str(folder)))
    return torch.cat([model.logits({name: row[None] for name, row in each.items()}) for each in model.encoded(TEXTS)])


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)


@pytest.mark.parametrize(
    "make",
    [
        with_every_setting,
        lambda folder: stored(folder, modules.Pooling.POOLING_MODES, **PROMPTS),
        lambda folder: stored(folder, "max", [modules.Dropout(0.5), modules.LayerNorm(32)]),
        lambda folder: kinds.store("BertForMaskedLM", folder),
    ],
    ids=["every setting", "every pooling", "dropout and layer norm", "no modules.json"],
)
def test_embeddings_are_the_librarys(make, tmp_path):
    folder = make(tmp_path / "model")
    torch.testing.assert_close(ours(folder), theirs(folder), atol=1e-5, rtol=1e-4)


def test_an_encoder_that_still_declares_its_masked_lm_head_is_loaded_without_it(tmp_path):
    edit((folder := stored(tmp_path / "model")) / "config.json", architectures=["MPNetForMaskedLM"])
    torch.testing.assert_close(ours(folder), theirs(folder), atol=1e-5, rtol=1e-4)


def test_pairs_are_compared_by_the_models_own_similarity(tmp_path):
    model = Embedder.load(locate(str(stored(tmp_path / "model", similarity_fn_name="dot"))))
    assert model.similarities(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]])).tolist() == [11]


@pytest.mark.slow
def test_both_exports_of_a_pruned_embedder_agree_in_their_own_runtimes(tmp_path):
    model, out = with_every_setting(tmp_path / "model"), tmp_path / "out"
    spec = {"kind": "prune", "model": model, "data": kinds.data("pairs", tmp_path / "data"), "device": "cpu"}
    prunelab.run(spec, structure="blocks", method="last", sparsity=0.6, out=out, onnx=True)
    torch.testing.assert_close(ours(out), expected := theirs(out), atol=1e-5, rtol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "onnx_tokenizer")
    inputs = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="np")
    (got,) = onnxruntime.InferenceSession(out / "model.onnx").run(None, dict(inputs))
    torch.testing.assert_close(torch.from_numpy(got), expected, atol=1e-4, rtol=1e-4)


def test_a_prompt_that_no_tokenizer_file_can_hold_is_refused_for_onnx(tmp_path):
    folder = stored(tmp_path / "model", **PROMPTS)
    edit(folder / "config_sentence_transformers.json", prompts={"search": "<s>Find "})
    torch.testing.assert_close(ours(folder), theirs(folder), atol=1e-5, rtol=1e-4)
    with pytest.raises(prunelab.InputError, match="cannot hold this embedder's default prompt"):
        export_for("onnx").check(Embedder.load(locate(str(folder))), PlannedChanges())


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "is a SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "default prompt 'gone'"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_prefix_space": True}}, "sets tokenizer_args"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "sets transformer_task"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "sets module_input_name"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "sets activation_function"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_without_the_weights(file, changes, words, tmp_path):
    folder = stored(tmp_path / "model", after=[modules.Dense(32, 8)])
    edit(folder / file, **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(prunelab.InputError, match=words):
        Embedder.load(locate(str(folder), weights=False), weights=False)


def test_other_modules_and_pickled_weights_are_refused(tmp_path):
    folder = stored(tmp_path / "model", after=[modules.Dense(32, 8)])
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(prunelab.InputError, match=r"no 2_Dense/model\.safetensors"):
        ours(folder)
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([listed[0], listed[2]]))
    with pytest.raises(prunelab.InputError, match=r"lists Transformer, Dense\."):
        ours(folder)
