"""A new step and a new format are each one file and one table entry, and the search knows neither by name."""

import ast
from pathlib import Path

import pytest

import prunelab
from prunelab.errors import SpecError
from prunelab.formats import FORMATS
from prunelab.specs.steps import STEPS
from tests import tiny
from tests.exports import toy_format
from tests.shrink.toy_step import TruncateSpec

SOURCE = Path(prunelab.__file__).parent


def strings_in(file):
    return {node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)}


@pytest.mark.slow
@pytest.mark.usefixtures("brief_search")
def test_shrink_uses_a_toy_step_and_a_toy_format(monkeypatch):
    tiny.language_model(intermediate_size=256).save(Path("model"))
    Path("prompts.txt").write_text("Write about bees.\nWhy is salt white?\nName two rivers.")
    spec = {"kind": "shrink", "model": "model", "data": "prompts.txt", "window": 48, "device": "cpu"}
    spec |= {"size": "130kB", "use": "truncate,quantise", "export_format": "toy", "out": "small.toy"}
    with pytest.raises(SpecError, match="truncate"):
        prunelab.load_spec(spec)
    monkeypatch.setitem(STEPS, "truncate", TruncateSpec)
    monkeypatch.setitem(FORMATS, "toy", toy_format.TOY)

    result, file = prunelab.run(spec), Path("small.toy")
    truncate, quantise = result["steps"]
    assert (result["met"], truncate["step"], quantise["type"]) == (True, "truncate", "T5")
    assert result["pruned"]["bytes"] == file.stat().st_size <= 130_000
    assert toy_format.read(file)["model.layers.0.mlp.down_proj.weight"].shape == (32, truncate["width"])


def files_that_name(names, files):
    return {str(file.relative_to(SOURCE)): found for file in files if (found := strings_in(file) & names)}


def test_the_search_names_no_step():
    names = set(STEPS) - {"tokens"}  # That is also what a language model outputs.
    assert files_that_name(names, [*(SOURCE / "shrink").glob("*.py"), SOURCE / "jobs/compression.py"]) == {}


@pytest.mark.slow
def test_only_the_table_and_the_exports_name_a_format_or_a_type():
    names = {*FORMATS, *(name for entry in FORMATS.values() for name in entry.types)}
    others = set(SOURCE.rglob("*.py")) - {SOURCE / "formats.py", *(SOURCE / "exports").rglob("*.py")}
    assert files_that_name(names, others) == {
        "hardware/tensor_files.py": {"F16", "BF16"},  # safetensors' names for dtypes
        "jobs/preflight.py": {"onnx"},  # the flag --onnx
        "models/source.py": {"safetensors"},  # the files of a model that is read
        "models/packed.py": {"compressed-tensors"},  # likewise
        "probe/servers/opening.py": {"gguf"},  # likewise
    }
