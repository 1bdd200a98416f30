"""Names that would not do what they seem to."""

from pathlib import Path

import pytest

from prunelab import InputError, load_spec
from prunelab.specs.load import specs_of, validate

PRUNE = {"kind": "prune", "model": "org/model", "sparsity": 0.5}
SHRINK = {"kind": "shrink", "model": "org/model", "size": "50%"}
FINETUNE = {"kind": "finetune", "model": "org/model", "data": "digits"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (PRUNE | {"out": "phone/net.mlpackage"}, "writes no .mlpackage file"),
        (PRUNE | {"out": "net.PT", "sparsity": "0.3,0.6"}, "writes no .pt file"),
        (PRUNE | {"out": "net.onnx", "onnx": True}, "Drop --onnx"),
        (SHRINK | {"out": "net.safetensors"}, "Give a folder, such as net"),
        (FINETUNE | {"out": "net.onnx"}, "finetune writes no .onnx file"),
    ],
)
def test_an_out_that_reads_as_a_file_never_becomes_a_folder(values, message):
    with pytest.raises(InputError, match=message):
        specs_of(values, {}, [])


@pytest.mark.parametrize("name", ["small-0.5", "Qwen2.5-0.5B", "resnet18.a1_in1k", "net.v2", "kept.pt"])
def test_a_folder_may_have_a_dot_in_its_name(name):
    Path("kept.pt").mkdir()
    spec = load_spec(SHRINK, out=name)
    assert (Path(spec.out).name, spec.format) == (name, "safetensors")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("slurm_partition", "short\r\nlong"),
        ("out", "small\n.gguf"),
        ("revision", "main\u2028"),
        ("skip", ["*mlp*", "a\x1bb"]),
        ("steps", [{"step": "zeros", "calibration": "org/a\tb"}]),
    ],
)
def test_a_control_character_in_a_name_is_refused_but_a_stored_run_with_one_opens(key, value):
    values = PRUNE | {"slurm": True, key: value}
    with pytest.raises(InputError, match=f"{key}: .* control character"):
        load_spec(values)
    assert getattr(validate(values), key) == value


def test_a_file_that_exists_is_read_whatever_its_name_unless_that_breaks_a_line():
    for name in ("bell\a.txt", "two\nlines.txt"):
        Path(name).touch()
    assert Path(load_spec(PRUNE, calibration="bell\a.txt").calibration).name == "bell\a.txt"
    with pytest.raises(InputError, match="line break"):
        load_spec(PRUNE, calibration="two\nlines.txt")


def test_a_prompt_may_have_several_lines():
    probe = PRUNE | {"kind": "probe", "method": "wanda", "data": "builtin"}
    spec = load_spec(probe, prompts={"default": {"instruction": "Read.\nAnswer."}})
    assert spec.prompts_for("en").instruction == "Read.\nAnswer."


def test_an_empty_pruned_model_is_refused_under_its_own_key():
    with pytest.raises(InputError) as refusal:
        load_spec({"kind": "probe", "model": "org/model", "data": "builtin", "pruned": [""]})
    assert str(refusal.value) == "pruned: String should have at least 1 character, not ''."
