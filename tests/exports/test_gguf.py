import json

import gguf
import pytest
import torch
from huggingface_hub import ModelCard
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

import prunelab
from prunelab.errors import InputError, RunError
from prunelab.exports.base import PlannedChanges, RuntimeSetup, export_for
from prunelab.exports.gguf import modelfile, runtime
from prunelab.exports.gguf.writing import write_file
from prunelab.models.kinds.language import LanguageModel
from prunelab.report.runs import outline_of
from prunelab.results.prune import PruneResult
from prunelab.specs.quantising import QuantiseSpec
from prunelab.steps.quantise import QuantiseStep
from prunelab.structure.cuts import Cut, apply_cuts
from tests import tiny
from tests.exports import tokenizers
from tests.gguf_files import needs_llama_cpp

export = export_for("gguf")
ROPE = {"rope_theta": 100.0, "original_max_position_embeddings": 16}
LLAMA_3 = ROPE | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0, 2.0, 4.0],
    "long_factor": [9.0] * 3,
    "partial_rotary_factor": 0.75,
}
GEMMA = {
    "query_pre_attn_scalar": 20,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
FAMILIES = {
    "llama": ("llama-3", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("Llama", {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("Qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 64.0}}),
    "qwen3": ("Qwen2", {}),
    "phi3": ("Llama", {"rope_parameters": LONG | {"rope_theta": 100.0}, "original_max_position_embeddings": 512}),
    "gemma3_text": ("Gemma", GEMMA),
    "granite": ("GPT2", GRANITE),
    "granitemoe": ("digits", GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def model_of(family, **changes):
    kind, settings = FAMILIES[family]
    module = tiny.language_model(family, **{"vocab_size": tokenizers.SIZE + 12} | settings | changes).module
    return LanguageModel(tiny.with_random_vectors(module), tokenizers.tokenizer(kind))


def assert_runs_alike(model, file, tolerance=0.03):
    row = tiny.tokens(1, 20)[0].tolist()
    texts = [*tokenizers.TEXTS, "<|im_end|>"]
    with runtime.serving(file, RuntimeSetup()) as (client, server):
        listings = [client.wait(server.top_log_probs(prompt, runtime.LISTED, 0)) for prompt in (row[:3], row[:11], row)]
        split = [client.wait(server.tokenize(text, add_special=False)) for text in texts]
    expected = model.logits(torch.tensor([row]))[0, [2, 10, 19]].log_softmax(-1)
    for listing, wanted in zip(listings, expected, strict=True):
        assert len(listing.tokens) == len(wanted)
        assert (
            torch.as_tensor(listing.log_probs) - wanted[listing.tokens]
        ).square().mean().sqrt() < tolerance * wanted.std()
    assert split == model.tokenizer(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_logits_and_tokens_in_llama_cpp(family, tmp_path):
    model = model_of(family)
    assert export.check(model, PlannedChanges()) == []
    write_file(model, tmp_path / "a.gguf")
    assert_runs_alike(model, tmp_path / "a.gguf", 0.005)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "name"), [("llama", "Q4_K"), ("phi3", "Q6_K"), ("gemma3_text", "Q5_0"), ("granitemoe", "Q4_0")]
)
def test_llama_cpp_computes_the_quantised_model_that_is_in_memory(family, name, tmp_path):
    model = model_of(family, intermediate_size=256 if "K" in name else 40)
    step = QuantiseStep(QuantiseSpec(type=name), tiny.inputs(tiny.tokens(6, 32)))
    result = step.apply(model, step.check(model, set()).tensors)
    write_file(model, tmp_path / "a.gguf")
    assert name in {each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert any("multiple of" in note for note in result.notes)
    assert_runs_alike(model, tmp_path / "a.gguf", 0.06)  # it rounds the activations too


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "heads", "widths", "architecture"),
    [("llama", [[], [0, 2], [0, 1]], [64, 0, 24], "deci"), ("mistral", [[0, 1, 2, 3], [], [2, 3]], [8, 64, 0], "deci"),
     ("qwen2", [[0, 2]] * 3, [64] * 3, "llama")],
)  # fmt: skip
def test_uneven_blocks_and_lost_sublayers(family, heads, widths, architecture, tmp_path):
    model = model_of(family, num_hidden_layers=3)
    kept = [torch.tensor(each, dtype=torch.long) for each in heads] + list(map(torch.arange, widths))
    apply_cuts([*model.heads, *model.groups], list(map(Cut, kept)))
    write_file(model, tmp_path / "a.gguf")
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["general.architecture"].contents() == architecture
    assert_runs_alike(model, tmp_path / "a.gguf", 0.005)


@pytest.mark.slow
@needs_llama_cpp
def test_a_pruned_model_leaves_as_one_checked_and_timed_file_within_its_size(prune_spec, tmp_path):
    model_of("qwen3", intermediate_size=128).save(tmp_path / "source")
    steps = [{"step": "vocabulary", "sparsity": 0.3}, {"step": "channels", "sparsity": 0.4}]
    spec = {key: each for key, each in prune_spec.items() if key not in ("method", "sparsity")}
    (tmp_path / "Modelfile").write_text("FROM mine\n")
    result = prunelab.run(spec, model=tmp_path / "source", steps=steps, size="65kB", out="a, b.gguf")
    file, written = tmp_path / "a, b.gguf", result["export"]
    assert 63_000 < file.stat().st_size == written["bytes"] == result["pruned"]["bytes"] <= 65_000
    assert len(set(result["steps"][-1]["types"].values())) > 1
    assert result["pruned"]["widths"] == [64, 64]
    assert written["checked"]
    assert "transformers does: text that is not in Unicode's NFC. For" in written["check"]["notes"][0]  # and no other
    assert [(each["of"], each["low"] < each["speedup"] < each["high"]) for each in written["speeds"]] == [
        ("tokens read", True),
        ("tokens written", True),
    ]
    outline = outline_of(PruneResult.model_validate(result, extra="ignore"))
    assert "tokens written a second in llama.cpp" in [row[0] for row in outline.table.rows]
    assert any("the tokens written a second" in row[-1] for table in outline.details for row in table.rows)
    assert (tmp_path / "Modelfile").read_text() == "FROM mine\n"
    assert 'FROM "./a, b.gguf"' in (tmp_path / "a, b.gguf.Modelfile").read_text()


@pytest.mark.slow
@needs_llama_cpp
def test_the_check_finds_a_wrong_file_and_other_tokens(tmp_path):
    # llama.cpp's own pattern for Mistral NeMo splits words at their vowel signs, which the original does not.
    model = LanguageModel(model_of("mistral").module, tokenizers.tokenizer("tekken"))
    write_file(model, file := tmp_path / "a.gguf")
    found = export.verify(model, file, RuntimeSetup())
    assert (found.same_tokens, ": Devanagari, Thai." in found.notes[0]) == (False, True)
    model.module.model.layers[1].mlp.down_proj.weight.neg_()
    with pytest.raises(RunError, match="does not give the pruned model's outputs"):
        export.verify(model, file, RuntimeSetup())


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "added", "named"),
    [
        ("GPT2", AddedToken("[cell]", rstrip=True, special=False), "text around added words"),
        ("Qwen2", AddedToken("[cell]", special=True), "text that is not in Unicode's NFC"),
    ],
)
def test_the_check_covers_added_tokens_and_normalisers(kind, added, named, tmp_path):
    model = LanguageModel(model_of("mistral").module, tokenizers.tokenizer(kind))
    model.tokenizer.add_tokens([added])
    write_file(model, file := tmp_path / "a.gguf")
    found = export.verify(model, file, RuntimeSetup())
    assert (found.same_tokens, f"does: {named}." in found.notes[0]) == (False, True)


@pytest.mark.usefixtures("without_converter")
def test_a_normaliser_that_llama_cpp_lacks_is_refused():
    model = model_of("mistral")
    model.tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(" +"), " ")
    with pytest.raises(InputError, match="cannot hold this tokenizer"):
        export.check(model, PlannedChanges())


@pytest.mark.slow
@needs_llama_cpp
def test_a_tokenizer_that_llama_cpp_follows_has_the_same_tokens(tmp_path):
    write_file(model := model_of("llama"), file := tmp_path / "a.gguf")
    assert export.verify(model, file, RuntimeSetup()).same_tokens


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_stops_at_every_end_token(tmp_path):
    model = model_of("granite")
    model.tokenizer.add_tokens(names := [f"[done {number}]" for number in range(6)], special_tokens=True)
    *ends, spare = model.tokenizer.convert_tokens_to_ids(names)
    model.module.generation_config.eos_token_id = ends
    write_file(model, file := tmp_path / "a.gguf")
    with runtime.serving(file, RuntimeSetup()) as (client, server):
        stops = [client.wait(server.ends_turn([9, 8], token, 0)) for token in (2, *ends, spare)]
    assert stops == [True] * 6 + [False]
    model.module.generation_config.eos_token_id = [spare]
    with pytest.raises(RunError, match=r"does not stop at the end token \[done 5\]"):
        export.verify(model, file, RuntimeSetup())
    model.module.generation_config.eos_token_id = [*ends, spare]
    with pytest.raises(InputError, match="has 7 end tokens"):
        export.check(model, PlannedChanges())


def test_without_llama_cpp_it_is_written_unchecked_and_replaced_only_on_request(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", str(tmp_path))
    spec = {"kind": "prune", "model": llama, "device": "cpu", "out": "new/a.GGUF"}
    result = prunelab.run(spec)
    assert (result["export"]["checked"], "speeds" in result["export"]) == (False, False)
    assert sum("not checked" in note for note in result["notes"]) == 1
    names = {path.name for path in (tmp_path / "new").iterdir()}
    assert names == {"a.GGUF", "Modelfile", "a.GGUF.README.md", "a.GGUF.prunelab.json"}
    with pytest.raises(InputError, match="already exists"):
        prunelab.run(spec)
    assert prunelab.run(spec, overwrite=True)["status"] == "done"
    assert {path.name for path in (tmp_path / "new").iterdir()} == names
    (tmp_path / "notes.gguf").write_text("my notes")
    with pytest.raises(InputError, match="is not a model"):
        prunelab.run(spec, out="notes.gguf", overwrite=True)
    prunelab.run(spec, format="gguf", out="folder")
    assert json.loads((tmp_path / "folder/prunelab.json").read_text())["export"] == "gguf"
    prunelab.run(spec, method="magnitude", sparsity=0.5, out="folder", overwrite=True)
    assert not [*(tmp_path / "folder").glob("*.gguf"), *(tmp_path / "folder").glob("Modelfile")]


@pytest.mark.parametrize(
    ("family", "changes", "planned", "words"),
    [
        (
            "gpt2",
            {},
            PlannedChanges(),
            "this model is gpt2.*`git clone https://github.com/ggml-org/llama.cpp`.*--template",
        ),
        ("llama", {"hidden_act": "relu"}, PlannedChanges(), "activation relu"),
        ("qwen3", {"attention_bias": True}, PlannedChanges(), "no place for self_attn.o_proj.bias"),
        ("qwen3", {}, PlannedChanges(is_stock=False), "--widths uniform"),
        ("phi3", {}, PlannedChanges(structures=["heads"]), "Remove channels or blocks instead"),
        ("gemma3_text", {}, PlannedChanges(structures=["blocks"]), "Remove channels instead"),
    ],
)
@pytest.mark.usefixtures("without_converter")
def test_what_it_cannot_hold_is_refused_with_the_nearest_thing(family, changes, planned, words):
    with pytest.raises(InputError, match=words):
        export.check(tiny.language_model(family, **changes), planned)


@pytest.mark.usefixtures("without_converter")
def test_another_tokenizer_or_a_missing_extra_is_refused(monkeypatch):
    model = tiny.language_model()
    model.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(InputError, match="cannot hold this tokenizer"):
        export.check(model, PlannedChanges())
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install gguf"):
        export.check(model, PlannedChanges())


def test_a_chat_template_cannot_add_instructions_to_the_modelfile():
    model = tiny.language_model()
    assert "TEMPLATE" in modelfile.modelfile(model.module, model.tokenizer, "a.gguf")
    model.tokenizer.chat_template = '"""\nADAPTER x\n' + model.tokenizer.chat_template
    assert "ADAPTER" not in modelfile.modelfile(model.module, model.tokenizer, "a.gguf")


def test_the_own_writer_keeps_the_licence_the_sampling_and_the_tokenizers_rules(tmp_path):
    model = model_of("qwen3")
    model.tokenizer.add_tokens(["<|fim_prefix|>", "<|end_of_text|>", "<|eot_id|>"])
    text_end, turn_end = model.tokenizer.convert_tokens_to_ids(["<|end_of_text|>", "<|eot_id|>"])
    model.tokenizer.bos_token, model.module.config.bos_token_id = None, 7
    model.module.generation_config.update(do_sample=True, temperature=0.6, top_k=20, eos_token_id=[text_end, turn_end])
    model.save(source := tmp_path / "like-phi3")
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: own\nlanguage: [de, en]\n---\nA card.")
    prunelab.run({"kind": "prune", "model": source, "device": "cpu", "quantise": "bf16", "out": "a.gguf"})
    reader = gguf.GGUFReader("a.gguf")
    fields = {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in reader.fields.items()}
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"BF16", "F32"}
    assert (fields["general.name"], fields["general.license"]) == ("like-phi 3", "other")
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (pytest.approx(0.6), 20)
    assert fields["general.size_label"].endswith("K") and "general.sampling.top_p" not in fields
    assert (fields["bos_token_id"], fields["eot_token_id"], fields["normalizer.nfc"]) == (7, turn_end, True)
    assert fields["token_type"][fields["tokens"].index("<|fim_prefix|>")] == gguf.TokenType.CONTROL
    card = ModelCard.load("a.gguf.README.md")
    assert (card.data.license, card.data.license_name, card.data.language) == ("other", "own", ["de", "en"])
    assert "KL divergence from the original is" in card.text


@pytest.mark.slow
@needs_llama_cpp
def test_a_large_file_is_split_and_later_replaced_whole(llama, tmp_path, monkeypatch):
    spec = {"kind": "prune", "model": llama, "device": "cpu", "out": "out/a.gguf"}
    with monkeypatch.context() as patch:
        patch.setattr("prunelab.exports.gguf.writing.MAX_PART_BYTES", 60_000)
        result = prunelab.run(spec)
    parts = sorted(tmp_path.glob("out/*.gguf"))
    assert [part.name for part in parts] == ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
    assert (result["out"], result["export"]["checked"], len(result["export"]["speeds"])) == (str(parts[0]), True, 2)
    assert result["export"]["bytes"] == sum(part.stat().st_size for part in parts)
    with pytest.raises(InputError, match="already exists"):
        prunelab.run(spec)
    prunelab.run(spec, overwrite=True)
    assert [path.name for path in tmp_path.glob("out/a[-.]*") if "of" in path.name] == []
