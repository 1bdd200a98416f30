"""An export has its source's class, every tensor that no step removed, and its side files."""

import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

import prunelab
from prunelab import InputError
from prunelab.exports.safetensors import patching
from tests import tiny
from tests.families import language
from tests.processes import events

IDS = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = IDS | tiny.GROUPED
CHANNELS = {"structure": "channels", "method": "reconstruct"}
IMAGES = {"kind": "prune", "model": "model", "data": "digits", "method": "reconstruct", "sparsity": 0.5, "out": "out"}
IMAGES |= {"test_size": 20, "calibration_size": 16}


@pytest.fixture
def prune(prune_spec):
    """Run a prune with these changes to its spec. None removes a key."""

    def run(**changes):
        spec = prune_spec | {"model": "model", "out": "out", "method": "wanda"} | changes
        return prunelab.run({key: value for key, value in spec.items() if value is not None})

    return run


def store(*parts, **options):
    parts[0].save_pretrained("model", **options)
    for part in parts[1:]:
        part.save_pretrained("model")


def tensors(folder):
    return {name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()}


def changed(source="model", out="out"):
    before, after = tensors(source), tensors(out)
    assert {name: each.dtype for name, each in before.items()} == {name: each.dtype for name, each in after.items()}
    return {name for name in before if not torch.equal(before[name], after[name])}


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(
        json.dumps({key: each for key, each in (json.loads(path.read_text()) | changes).items() if each is not None})
    )


def vision_language_model(family):
    torch.manual_seed(0)
    if family == "gemma3":  # with a tower that is heavier than the decoder
        vision = tiny.HF_VIT | {"intermediate_size": 512}
        config = transformers.Gemma3Config(
            text_config=TEXT | {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4
        )
        return transformers.Gemma3ForConditionalGeneration(config)
    text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    return transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
@pytest.mark.parametrize("changes", [{}, CHANNELS], ids=["zeros", "channels"])
def test_a_vision_language_models_decoder_is_pruned_and_all_else_comes_through(prune, family, changes):
    store(module := vision_language_model(family), tiny.tokenizer(), transformers.ViTImageProcessor())
    result = prune(**changes)
    assert {".layers." in name and "vis" not in name for name in changed()} == {True}
    assert Path("out/preprocessor_config.json").read_bytes() == Path("model/preprocessor_config.json").read_bytes()
    loaded = type(module).from_pretrained("out")
    assert (loaded.config.text_config.intermediate_size, result["export"]["stock"]) == (32 if changes else 64, True)
    assert (type(prunelab.load_pruned("out")), loaded.num_parameters()) == (
        type(module),
        result["pruned"]["parameters"],
    )
    assert any("vis" in part["name"] for part in result["left_whole"])


def test_a_vision_language_model_is_probed(probe_spec):
    store(vision_language_model("qwen2_5_vl"), tiny.tokenizer())
    assert prunelab.run(probe_spec, model="model", limit=2, recovery=False)["results"][0]["measured_sparsity"] == 0.5


@pytest.mark.parametrize("head", ["LlamaForSequenceClassification", "LlamaModel"])
def test_a_decoder_with_another_head_or_none_keeps_its_class(prune, probe_spec, head):
    store(getattr(transformers, head)(transformers.LlamaConfig(**TEXT)), tiny.tokenizer())
    with pytest.raises(InputError, match=rf"is a (text classifier|decoder without a head) \({head}\).*--perplexity"):
        prune(perplexity="builtin")
    with pytest.raises(InputError, match="predicts no next token"):
        prunelab.run(probe_spec, model="model")
    assert (prune()["sparsity"], len(changed()), type(prunelab.load_pruned("out")).__name__) == (0.5, 14, head)


def test_files_stay_as_the_publisher_wrote_them(prune):
    """As on the hub: no prefix on the names, an old buffer, mixed dtypes, a layer that transformers ignores."""
    tiny.language_model("gpt2").save(Path("model"))
    stored = {name.removeprefix("transformer."): each.bfloat16() for name, each in tensors("model").items()}
    stored |= {"h.0.attn.bias": torch.ones(4, 4), "mtp.0.weight": torch.randn(4, 4), "ln_f.weight": torch.randn(32)}
    save_file(stored, "model/model.safetensors", metadata={"format": "pt"})
    edit_config(architectures=["GPT2Model"], n_inner=None, a_key_of_an_older_library=100_000)
    for name in (
        "LICENSE",
        "pytorch_model.bin",
        ".env",
        "onnx/model.onnx",
        "additional_chat_templates/a.jinja",
    ):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(name)
    Path("model/README.md").write_text(card := "---\nlicense: mit\n---\n")
    notes = " ".join(prune(perplexity="builtin", perplexity_windows=1)["notes"])
    assert {name.split(".")[0] for name in changed()} == {"h"}
    for name in ("config.json", "tokenizer_config.json", "LICENSE", "additional_chat_templates/a.jinja"):
        assert Path("out", name).read_bytes() == Path("model", name).read_bytes()
    assert (Path("out/README.base.md").read_text(), Path("out/.env").exists()) == (card, False)
    assert ("Not copied into the export: onnx/, pytorch_model.bin." in notes, "such as mtp.0.weight" in notes) == (
        True,
        True,
    )
    prune(out="narrow", **CHANNELS)
    assert json.loads(Path("narrow/config.json").read_text()) == json.loads(Path("model/config.json").read_text()) | {
        "n_inner": 64
    }


def test_shards_stay_shards_and_a_compact_export_can_be_pruned_again(prune):
    store(tiny.language_model().module, tiny.tokenizer(), max_shard_size="60KB")
    prune()
    index = [
        json.loads(Path(each, "model.safetensors.index.json").read_text())["weight_map"] for each in ("model", "out")
    ]
    assert (index[0], len(set(index[0].values())) > 1, len(changed())) == (index[1], True, 14)
    uneven = prune(out="uneven", widths="uneven", **CHANNELS)
    again = prune(model="uneven", out="again")
    assert (uneven["export"]["stock"], again["export"]["stock"]) == (False, False)
    layers = prunelab.load_pruned("again").model.layers
    assert [len(each.mlp.up_proj.weight) for each in layers] == uneven["pruned"]["widths"]
    assert (layers[0].mlp.up_proj.weight == 0).float().mean() == 0.5


def test_the_check_compares_with_the_source(prune, monkeypatch):
    """A reload alone cannot miss a tensor that the model never loads."""
    tiny.language_model().save(Path("model"))
    save_file(tensors("model") | {"mtp.weight": torch.ones(2)}, "model/model.safetensors")
    real = patching.write_safetensors

    def without_it(tensors, *others):
        real({name: tensor for name, tensor in tensors.items() if name != "mtp.weight"}, *others)

    monkeypatch.setattr(patching, "write_safetensors", without_it)
    with pytest.raises(prunelab.RunError, match=r"lacks the source's mtp\.weight"):
        prune()
    assert not Path("out").exists()


@pytest.mark.parametrize("place", ["beside the weights", "alone"])
def test_an_adapter_is_merged(prune, place):
    pytest.importorskip("peft")
    (model := tiny.language_model()).save(Path("model"))
    folder, stem = (
        Path("model" if place != "alone" else "adapter"),
        "base_model.model.model.layers.0.self_attn.q_proj.lora_",
    )
    a, b = torch.randn(4, 32), torch.randn(32, 4)
    folder.mkdir(exist_ok=True)
    save_file({f"{stem}A.weight": a, f"{stem}B.weight": b}, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 8,
        "target_modules": ["q_proj"],
        "base_model_name_or_path": "model",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    assert "is merged" in prune(model=str(folder), skip="q_proj")["notes"][0]
    merged = tensors("out")["model.layers.0.self_attn.q_proj.weight"]
    torch.testing.assert_close(merged, model.module.model.layers[0].self_attn.q_proj.weight + 2 * b @ a)
    assert not list(Path("out").glob("adapter*"))
    save_file({"base_model.model.other.lora_A.weight": a}, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match="does not fit LlamaForCausalLM"):
        prune(model=str(folder), out="other")


@pytest.mark.parametrize(
    ("declared", "family", "words"),
    [
        ("BertForTokenClassification", "bert", "a token classifier"),
        ("DetrForObjectDetection", "detr", "an object detector"),
        ("SegformerForSemanticSegmentation", "segformer", "an image segmentation model"),
        ("Wav2Vec2ForCTC", "wav2vec2", "a speech recognition model"),
    ],
)
def test_other_kinds_are_refused_as_what_they_are(prune, declared, family, words):
    transformers.AutoConfig.for_model(family, architectures=[declared]).save_pretrained("model")
    save_file({"weight": torch.ones(1)}, "model/model.safetensors")
    with pytest.raises(InputError, match=rf"is {words} \({declared}\)"):
        prune()


@pytest.mark.slow
def test_a_model_that_rescales_its_own_weights_is_refused_before_the_work(prune):
    language.store("rwkv", Path("model"))
    edit_config(rescale_every=1)
    with pytest.raises(InputError, match="changes its own weights"):
        prune()
    assert not events(prunelab.open_run(), "cell_started")


@pytest.mark.slow
def test_blocks_that_share_state_still_get_a_perplexity(prune):
    language.store("gemma3n_text", Path("model"))
    result = prune(structure="channels", method="magnitude", perplexity="builtin", perplexity_windows=1)
    assert (result["pruned"]["perplexity"] > 1, result["export"]["stock"]) == (True, True)


@pytest.mark.slow
def test_what_stays_whole_is_named_with_its_share(prune):
    language.store("deepseek_v3", Path("model"))
    result = prune(structure="channels", method="variance")
    stored = tensors("model")
    experts = sum(each.numel() for name, each in stored.items() if ".experts." in name)
    channels = {name: each.shape[1] for name, each in stored.items() if "down_proj" in name}
    removed = sum(width // 2 for name, width in channels.items() if ".experts." not in name)
    assert result["sparsity"] == pytest.approx(removed / sum(channels.values()))
    part = {
        "name": "model.layers.*.mlp.experts",
        "parameters": experts,
        "share": experts / result["dense"]["parameters"],
    }
    assert (part in result["left_whole"], "routed experts are left whole" in result["notes"][0]) == (True, True)


def test_auto_prunes_a_layer_that_no_hook_sees(prune):
    store(
        transformers.MambaForCausalLM(
            transformers.MambaConfig(**IDS, hidden_size=32, num_hidden_layers=1, state_size=8)
        ),
        tiny.tokenizer(),
    )
    result = prune(method="auto", calibration=None, calibration_questions="builtin", calibration_samples=1, window=512)
    assert (tensors("out")["backbone.layers.0.mixer.dt_proj.weight"] == 0).float().mean() == 0.5
    assert any("dt_proj: pruned by magnitude" in note for note in result["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_a_two_tower_familys_classifier_is_an_image_model(family):
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tiny.HF_VIT | {"intermediate_size": 48}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision, text_config=text, id2label=dict(enumerate(tiny.DIGITS))
    )
    classifier = getattr(transformers, f"{family}ForImageClassification")
    store(classifier(config), transformers.ViTImageProcessor(size={"height": 16, "width": 16}))
    prunelab.run(IMAGES, widths="uniform")
    loaded = prunelab.load_pruned("out")
    assert (type(loaded), len(loaded.vision_model.encoder.layers[0].mlp.fc1.weight)) == (classifier, 24)


@pytest.mark.slow
def test_a_mobilenet_shrinks_and_says_what_stays_whole():
    module = timm.create_model(
        "mobilenetv4_conv_small", num_classes=10, pretrained_cfg_overlay={"input_size": (3, 32, 32)}
    )
    timm.models.save_for_hf(module, "model", {"label_names": tiny.DIGITS}, safe_serialization=True)
    result = prunelab.run(IMAGES, method="magnitude")
    whole, fewer = (
        sum(each["share"] for each in result["left_whole"]),
        1 - result["pruned"]["parameters"] / result["dense"]["parameters"],
    )
    assert any(note.startswith(f"{whole:.0%} of the parameters are left whole") for note in result["notes"])
    assert f"{fewer:.1%} fewer parameters" in Path("out/README.md").read_text()
    assert fewer == pytest.approx((1 - whole) / 2, abs=0.01)
    assert fewer > 0.2


def test_the_figures_of_a_padded_half_precision_model_are_the_saved_ones():
    model = tiny.image_model("dinov2")
    store(model.module.bfloat16(), model.processor)
    result = prunelab.run(IMAGES, sparsity=0.7, widths="uniform", pad=True)
    saved = tensors("out").values()
    assert (result["pruned"]["parameters"], result["pruned"]["bytes"]) == (
        sum(map(torch.numel, saved)),
        sum(each.nbytes for each in saved),
    )
    assert (result["pruned"]["widths"], result["sparsity"], {each.dtype for each in saved}) == (
        [32] * 3,
        0.5,
        {torch.bfloat16},
    )


def test_the_card_keeps_text_as_text_and_gives_away_no_path(prune, tmp_path):
    name = "<img src=x>[a](b) ````"
    tiny.language_model().save(Path(name))
    Path("notes.txt").write_text("Rain falls on a hillside. " * 100)
    prune(
        model=name,
        method=None,
        sparsity=None,
        calibration=None,
        steps=[{"step": "zeros", "sparsity": 0.5, "calibration": "notes.txt"}],
    )
    card = Path("out/README.md").read_text()
    page = MarkdownIt().render(card)
    assert (str(tmp_path) in card + Path("out/prunelab.json").read_text(), 'calibration = "notes.txt"' in card) == (
        False,
        True,
    )
    assert ("<img" in page, "<a " in page, page.count("<pre>")) == (False, False, 1)
