"""The presets: their sizes beside llama-quantize's, several in one run, and what else a low-bit file is given."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import prunelab
from prunelab.errors import InputError
from prunelab.exports.gguf.presets import preset_bytes
from prunelab.exports.gguf.writing import write_file, writer_for
from prunelab.formats import FORMATS, scheme_of
from prunelab.probe.servers.process import find_program
from prunelab.report.runs import outline_of
from prunelab.results.prune import PruneResult
from prunelab.steps.quantise import blocks, tuning
from prunelab.structure.matrices import find_matrices
from tests.exports.test_gguf import assert_runs_alike, model_of
from tests.gguf_files import needs_llama_cpp
from tests.steps.test_quantise import divergence, quantised

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
TEXT = {"calibration": "builtin", "calibration_samples": 20, "window": 32, "device": "cpu"}


def wide_model(family="qwen3", **changes):
    model = model_of(family, **WIDE | changes)
    for weight in model.module.parameters():
        if weight.dim() > 1:
            weight.mul_(0.25)
    return model


def types_by_llama_quantize(file, preset):
    line = [find_program("llama-quantize"), "--dry-run", "--imatrix", "imatrix.gguf", file, preset]
    said = subprocess.run(line, capture_output=True, text=True, errors="replace", check=True)
    rows = (row for row in (said.stdout + said.stderr).splitlines() if row.startswith("[") and "size =" in row)
    return {row.split("]")[1].split()[0]: row.rpartition("(")[2].rstrip(")").upper() for row in rows if "->" in row}


def write_imatrix(tensors):
    writer = gguf.GGUFWriter("imatrix.gguf", "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    for key in ("chunk_count", "chunk_size"):
        writer.add_uint32(f"imatrix.{key}", 1)
    for tensor in (tensor for tensor in tensors if len(tensor.shape) > 1 and tensor.block is not None):
        experts = tensor.shape[0] if len(tensor.shape) == 3 else 1
        writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((experts, tensor.shape[-1]), np.float32))
        writer.add_tensor(f"{tensor.name}.counts", np.ones((experts, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3", {"num_hidden_layers": 17}), ("granitemoe", {"num_hidden_layers": 8, "num_key_value_heads": 4}),
     ("llama", {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 9})],
)  # fmt: skip
def test_each_preset_has_the_bytes_that_llama_quantize_gives_it(family, changes):
    write_file(model := wide_model(family, **changes), Path("dense.gguf"))
    writer, tensors = writer_for(model, None, {})
    write_imatrix(tensors)
    settings = {key: entry.value for key, entry in writer.kv_data[0].items()}
    for preset in FORMATS["gguf"].presets:
        types, expected = types_by_llama_quantize("dense.gguf", preset), 0
        for tensor, own in tensors.items():
            block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[types.get(tensor.name, own)]]
            expected += np.prod(tensor.shape) // block * size
        assert preset_bytes(preset, list(tensors), writer.arch, settings) == expected, preset


@pytest.mark.slow
@needs_llama_cpp
def test_several_types_share_one_pass_and_each_is_the_file_of_a_run_of_its_own(tmp_path, monkeypatch):
    wide_model().save(tmp_path / "source")
    passes, gather = [], blocks.BlockQuantiser.edit
    monkeypatch.setattr(blocks.BlockQuantiser, "edit", lambda editor: passes.append(gather(editor)))
    monkeypatch.setattr("prunelab.exports.gguf.GGUFExport.speeds", lambda *_: [])
    spec = TEXT | {"kind": "prune", "model": "source", "out": "all/small.gguf"}
    result = prunelab.run(spec, quantise="q4_k_m, IQ2_M,F16,Q3_K_M")
    assert len(passes) == 2  # one for each block
    names = ["Q4_K_M", "IQ2_M", "F16", "Q3_K_M"]
    files = {name: tmp_path / f"all/small-{name}.gguf" for name in names}
    assert {*tmp_path.glob("all/*.gguf")} == {*files.values()} and result["out"] == str(files["Q4_K_M"])
    by_type = {each["type"]: each for each in result["by_type"]}
    assert all(
        by_type[name]["bytes"] == files[name].stat().st_size and by_type[name]["export"]["checked"] for name in names
    )
    assert sorted(names, key=lambda name: by_type[name]["general"]["kl"]) == ["F16", "Q4_K_M", "Q3_K_M", "IQ2_M"]
    assert not any(scheme_of(name).codebook for name in by_type["Q3_K_M"]["step"]["types"].values())
    assert gguf.GGUFReader(files["IQ2_M"]).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_IQ2_M
    assert [row[0] for row in outline_of(PruneResult.model_validate(result, extra="ignore")).table.rows] == names
    assert "small-IQ2" in (tmp_path / "all/small-Q4_K_M.gguf.README.md").read_text()
    assert json.loads((tmp_path / "all/small-IQ2_M.gguf.prunelab.json").read_text())["run"] == result["run"]

    prunelab.run(spec, quantise="IQ2_M", out="alone.gguf")
    assert (tmp_path / "alone.gguf").read_bytes() == files["IQ2_M"].read_bytes()
    with pytest.raises(InputError, match=r"small-IQ2_M\.gguf already exists"):
        prunelab.run(spec, quantise="Q8_0,IQ2_M")


def test_a_folder_of_several_types_is_replaced_without_the_users_own_files(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", str(tmp_path))
    spec = {"kind": "prune", "model": llama, "out": "folder", "overwrite": True}
    prunelab.run(spec | TEXT, quantise="F16,Q8_0")
    (tmp_path / "folder/model-Q2_K.gguf").write_bytes(b"GGUF of the user")
    prunelab.run(spec, quantise="BF16")
    assert {path.name for path in tmp_path.glob("folder/model*")} == {"model.gguf", "model-Q2_K.gguf"}


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {"bits": 2.2}), ("granitemoe", {"type": "IQ3_XXS"}), ("llama", {"type": "MXFP4"})],
)
def test_llama_cpp_computes_the_low_bit_model_that_is_in_memory(family, settings, tmp_path):
    model = quantised(wide_model(family), settings | {"tune": True})
    for name, rounded in model.quantised.items():
        assert torch.equal(rounded.values(), model.module.get_parameter(name).flatten(0, -2))
    if bits := settings.get("bits"):
        sizes = [(each.nbytes, each.levels.numel()) for each in model.quantised.values()]
        assert bits - 0.05 < 8 * sum(size for size, _ in sizes) / sum(count for _, count in sizes) <= bits
    write_file(model, tmp_path / "a.gguf")
    assert_runs_alike(model, tmp_path / "a.gguf", 0.06)


def test_skipped_layers_stay_as_they_are_and_take_no_scales_from_their_neighbours():
    dense = model_of("llama")
    model = quantised(model_of("llama"), {"type": "Q8_0", "skip": ["k_proj", "lm_head"]})
    assert not [name for name in model.quantised if "k_proj" in name or "embed" in name] and model.quantised
    first, original = (each.module.model.layers[0] for each in (model, dense))
    assert torch.equal(first.self_attn.k_proj.weight, original.self_attn.k_proj.weight.half().float())
    assert torch.equal(first.input_layernorm.weight, original.input_layernorm.weight)
    with pytest.raises(InputError, match="'k_prj' matches no layer"):
        quantised(model_of("llama"), {"type": "Q8_0", "skip": ["k_prj"]})
    with pytest.raises(InputError, match="too large for IQ2_M"):
        quantised(wide_model(), {"type": "IQ2_M", "skip": ["mlp"]})


@pytest.mark.slow
def test_tuned_scales_are_kept_only_if_they_help(monkeypatch):
    """Rounding has made all rows too small here, which gains can undo."""
    store = blocks.BlockQuantiser._store

    def too_small(editor, matrix, rounded, scales=None):
        store(editor, matrix, rounded.times(torch.full([len(rounded.levels)], 0.8)), scales)

    monkeypatch.setattr(blocks.BlockQuantiser, "_store", too_small)
    monkeypatch.setattr(tuning, "PEAK_RATE", 0.02)
    monkeypatch.setattr(tuning, "TUNED_EVERY", 1)
    settings = {"type": "Q5_0", "refit": False}
    untuned, tuned = (quantised(model_of("qwen3"), settings | {"tune": each}) for each in (False, True))
    dense = model_of("qwen3")
    assert divergence(tuned, dense) < 0.95 * divergence(untuned, dense)
    monkeypatch.setattr(tuning, "PEAK_RATE", 3.0)
    assert divergence(quantised(model_of("qwen3"), settings | {"tune": True}), dense) == divergence(untuned, dense)


@pytest.mark.slow
def test_the_layer_that_makes_massive_activations_gets_no_codebook():
    def types(huge):
        model = wide_model()
        down = model.module.model.layers[0].mlp.down_proj

        def sink(layer, args):
            return args[0] + huge * torch.outer(torch.arange(args[0].shape[1]) == 0, torch.arange(256) == 5)

        down.register_forward_pre_hook(sink)
        down.weight[:, 5] = 0
        quantised(model, {"bits": 2.4, "refit": False, "tune": False})
        return {each.name: model.quantised[each.tensor_name].scheme for each in find_matrices(model.module).matrices}

    assert types(0.0)["model.layers.0.mlp.down_proj"].bits < 3.1
    assert not types(1e4)["model.layers.0.mlp.down_proj"].codebook
