"""Templates: finding a model's tensors in an unquantised file, and running llama.cpp's converter for it."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import prunelab
from prunelab.errors import InputError, SpecError
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.exports.gguf import converter as converting
from prunelab.exports.gguf.layout import template_of
from prunelab.exports.gguf.writing import write_file
from prunelab.models.kinds.language import load_language_model
from prunelab.models.source import locate
from tests import tiny
from tests.exports.test_gguf import model_of
from tests.families import gguf_sweep
from tests.gguf_files import needs_llama_cpp
from tests.steps.test_quantise import divergence, quantised

TEXT = {"calibration": "builtin", "calibration_samples": 4, "window": 32, "device": "cpu"}


def tensors_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: torch.from_numpy(gguf.dequantize(each.data, each.tensor_type).copy()) for each in tensors}


def write_template(path, tensors):
    writer = gguf.GGUFWriter(path, "made-up")
    writer.add_array("made-up.sizes", [3, 4])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path).absolute()


def made_up_layout(weights, seed):
    """All that converters do: rows and columns permuted, tensors fused and split, norms offset, and one changed."""
    rows, columns = (torch.randperm(size, generator=torch.Generator().manual_seed(seed)) for size in (64, 32))
    tensors = {"token_embd.weight": weights["model.embed_tokens.weight"]}
    for block in range(2):
        own = {name.split(".")[-2]: each for name, each in weights.items() if f"layers.{block}." in name}
        made = {
            "attn_qkv": torch.cat([own["k_proj"], own["q_proj"], own["v_proj"]])[rows],
            "attn_output": own["o_proj"][:, columns],
            "ffn_even": own["up_proj"][::2],
            "ffn_odd": own["up_proj"][1::2],
            "ffn_gate": own["gate_proj"].view(2, 32, 32),
            "ffn_down": own["down_proj"].T if block else own["down_proj"],
            "attn_norm": own["input_layernorm"] + 1,
            "ffn_norm": own["post_attention_layernorm"].square(),
        }
        tensors |= {f"blk.{block}.{name}.weight": each for name, each in made.items()}
    return tensors


@pytest.mark.slow
@settings(max_examples=4)
@given(seed=st.integers(0, 99), recipe=st.sampled_from([{"type": "Q5_0"}, {"bits": 6.0, "refit": False}]))
def test_the_file_is_the_converters_layout_of_the_quantised_model(seed, recipe):
    dense, model = (tiny.language_model(seed=seed) for _ in range(2))
    model.module.load_state_dict(tiny.with_random_vectors(dense.module).state_dict())
    before = made_up_layout(dict(dense.module.named_parameters()), seed)
    model.template = write_template(f"template-{seed}.gguf", before)
    assert "without calibration: blk.*.ffn_down.weight." in template_of(model).notes()[0]
    write_file(quantised(model, recipe, is_written=True), Path("a.gguf"))
    assert 0 < divergence(model, dense) < 0.02

    weights = dict(model.module.named_parameters())
    for block in model.blocks:  # The model now holds these columns in the file's order.
        layer = model.module.get_submodule(f"{block}.self_attn.o_proj")
        weights[f"{block}.self_attn.o_proj.weight"] = layer.weight[:, layer.input_order.argsort()]
    expected, written = made_up_layout(weights, seed), tensors_in("a.gguf")
    changed = "blk.1.ffn_down.weight"
    torch.testing.assert_close(written.pop(changed), expected.pop(changed), atol=0.01, rtol=0)
    torch.testing.assert_close(written, expected, atol=0, rtol=0)
    assert not torch.equal(written["blk.0.attn_norm.weight"], before["blk.0.attn_norm.weight"])  # It took scales.
    assert gguf.GGUFReader("a.gguf").fields["made-up.sizes"].contents() == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoe"])
def test_the_own_writers_file_as_a_template_gives_the_same_tensors(family, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", str(tmp_path))
    model = model_of(family, attention_bias=False)
    model.copy(torch.bfloat16).save(tmp_path / "source")
    spec = {"kind": "prune", "model": "source", "device": "cpu"}
    prunelab.run(spec, quantise="BF16", out="template.gguf")
    prunelab.run(spec | TEXT, quantise="Q4_0", out="own.gguf")
    prunelab.run(spec | TEXT, quantise="Q4_0", out="filled.gguf", template="template.gguf")
    torch.testing.assert_close(tensors_in("filled.gguf"), tensors_in("own.gguf"), atol=0, rtol=0)


def test_a_template_that_cannot_serve_is_refused_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", str(tmp_path))
    write_file(tiny.language_model(seed=5), Path("other.gguf"))
    write_file(quantised(tiny.language_model(), {"type": "Q8_0"}), Path("quantised.gguf"))
    base = load_language_model(locate(str(llama)), torch.float32)
    base.module.model.layers[1].self_attn.v_proj.weight.mul_(1.01)
    write_file(base, Path("base.gguf"))
    Path("short.gguf").write_bytes(Path("other.gguf").read_bytes()[:-5000])
    Path("page.gguf").write_text("<html>")
    spec = {"kind": "prune", "model": llama, "device": "cpu", "out": "a.gguf"}
    for changes, words in [
        ({"template": "other.gguf"}, "Only 0% of the weights in other.gguf are this model's"),
        ({"template": "base.gguf"}, r"blk.1.attn_v.weight in base.gguf is not this model's"),
        ({"template": "quantised.gguf"}, "holds Q8_0 tensors"),
        ({"template": "short.gguf"}, "damaged or cut short"),
        ({"template": "page.gguf"}, "is not a GGUF file"),
        ({"template": "othre.gguf"}, "there is no file or folder"),
        ({"template": "other.gguf", "method": "magnitude", "sparsity": 0.5}, "Drop --template"),
        ({"template": "other.gguf", "out": "folder", "method": "magnitude", "sparsity": 0.5}, "needs a GGUF export"),
    ]:
        with pytest.raises((InputError, SpecError), match=words):
            prunelab.run(spec | changes)
    assert not Path("a.gguf").exists()


@pytest.mark.slow
@needs_llama_cpp
def test_a_template_that_llama_cpp_computes_wrongly_is_refused_before_the_work(tmp_path):
    write_file(model_of("granite", residual_multiplier=3.0, logits_scaling=0.5), tmp_path / "template.gguf")
    model = model_of("granite")
    model.template = tmp_path / "template.gguf"
    with pytest.raises(InputError, match="Even unquantised, this model gives other outputs"):
        export_for("gguf").check(model, PlannedChanges())


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.usefixtures("converter")
def test_a_pruned_model_is_converted_as_it_was_pruned(tmp_path):
    gguf_sweep.store("olmo2", tmp_path / "source")
    recipe = TEXT | {"structure": "channels", "sparsity": 0.5, "quantise": "Q4_K_M"}
    result = gguf_sweep.run(tmp_path / "source", tmp_path, **recipe)
    assert result["export"]["check"]["kl"] < 1e-4
    assert tensors_in("out.gguf")["blk.0.ffn_up.weight"].shape == (32, 32)


def stand_in_converter(folder, body):
    (folder / "build/bin").mkdir(parents=True)
    (folder / converting.SCRIPT).write_text(
        f"import json, pathlib, shutil, sys\nsource = pathlib.Path(sys.argv[1])\n{body}"
    )
    return str(folder / "build/bin")


def test_the_converter_gets_no_code_of_the_models_and_its_reason_is_passed_on(tmp_path, monkeypatch):
    tiny.language_model("gpt2").save(source := tmp_path / "source")
    (source / "own.py").write_text("raise SystemExit('ran')")
    config = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(config | {"auto_map": {"AutoProcessor": "own.Own"}}))
    body = (
        "sys.exit(f\"has {list(source.glob('*.py'))} {'auto_map' in (source / 'tokenizer_config.json').read_text()}\")"
    )
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", stand_in_converter(tmp_path / "checkout", body))
    with pytest.raises(InputError, match=r"cannot convert this model: has \[\] False\. Update"):
        prunelab.run({"kind": "prune", "model": source, "device": "cpu", "out": "a.gguf"})


@pytest.mark.slow
def test_a_vision_projector_is_carried_beside_the_file(tmp_path, monkeypatch):
    gguf_sweep.store("gemma3", tmp_path / "source")
    body = "assert '--mmproj' in sys.argv\npathlib.Path(sys.argv[3]).write_bytes(b'GGUF of the towers')"
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", stand_in_converter(tmp_path / "checkout", body))
    result = prunelab.run({"kind": "prune", "model": "source", "device": "cpu", "out": "a.gguf"})
    assert Path("a.gguf.mmproj.gguf").read_bytes() == b"GGUF of the towers"
    assert any("--mmproj" in note for note in result["notes"]) and not any("alone" in note for note in result["notes"])
