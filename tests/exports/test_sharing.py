"""An export or a report holds the model's own files, and nothing of the user's data or machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import prunelab
from prunelab.exports.gguf.modelfile import from_line
from prunelab.exports.side_files import copy_side_files, left_behind, without_local_paths
from prunelab.models.source import Source, locate
from prunelab.report.formats import write_report
from prunelab.report.redaction import Redaction


def write_files(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text if isinstance(text, str) else json.dumps(text))


def exported_from(folder):
    copy_side_files(Source("model", Path(folder), ""), out := Path("copied"))
    return {str(path.relative_to(out)): path.read_text() for path in out.rglob("*") if path.is_file()}


def test_only_the_models_own_files_are_taken_and_the_others_are_named():
    own = {
        "config.json": {"auto_map": {"AutoModel": "someone/repo--modeling_fox.Fox"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["fox_tokens.Slow", None]}},
        "modeling_fox.py": "from .layers import Ear\n",
        "layers.py": "from . import tail\n",
        "tail.py": "",
        "fox_tokens.py": "",
        "spiece.model": "",
        "LICENSE-MODEL.txt": "",
        "USE_POLICY.md": "",
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "../elsewhere"}],
        "1_Pooling/config.json": {},
    }
    others = ["credentials.json", "license_keys.txt", "patients.jsonl", "trainer_state.json", "upload.py", "w2v.model"]
    write_files(
        "model", own | dict.fromkeys([*others, "README.md", "2024_logs/config.json", "1_Pooling/a.csv"], "mine")
    )
    write_files(".", {"elsewhere/config.json": "mine", "model/model.safetensors": ""})
    assert set(exported_from("model")) == set(own)
    assert set(left_behind(Source("model", Path("model"), ""))) == {*others, "README.md", "2024_logs/"}


def test_a_single_file_takes_only_the_licences_along(llama):
    shutil.copytree(llama, "source")
    Path("source/LICENSE").write_text("for research only")
    Path("draft").mkdir()
    copy_side_files(locate("source"), Path("draft"), licences_only=True)
    assert [path.name for path in Path("draft").iterdir()] == ["LICENSE"]


def test_links_lead_out_of_the_folder_only_to_a_models_files():
    write_files(".", {"diary.txt": "secret", "private/config.json": "secret", "base/merges.txt": "merges"})
    write_files(".", {"base/config.json": {}, "model/config.json": {}, "model/modules.json": [{"path": "1_Pooling"}]})
    links = {"LICENSE": "diary.txt", "vocab.txt": "diary.txt", "1_Pooling": "private", "merges.txt": "base/merges.txt"}
    for name, target in links.items():
        Path("model", name).symlink_to(Path("..", target))
    assert set(exported_from("model")) == {"config.json", "modules.json", "merges.txt"}


def test_the_links_of_a_hub_snapshot_are_followed():
    (snapshot := Path("hub/models--fox--tiny/snapshots/abc")).mkdir(parents=True)
    for blob, name in enumerate(("config.json", "NOTICE", "vocab.txt")):
        write_files("hub/models--fox--tiny/blobs", {str(blob): name})
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert exported_from(snapshot) == {name: name for name in ("config.json", "NOTICE", "vocab.txt")}


def test_labels_prompts_and_hub_ids_are_not_taken_for_local_paths():
    kept = {"id2label": {"0": "/home/office/chair"}, "prompts": {"a": "/tmp/x is"}, "_name_or_path": "fox/tiny"}
    local = {"vision": {"_name_or_path": "runs/acme/best", "tower": "/home/kim/clip"}, "vocab_file": "~/v.txt"}
    assert without_local_paths(kept | local) == kept | {"vision": {"tower": "clip"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"out": "out/m"}, {"out": "out/m.gguf"}, {"out": "out/m", "quantise": "W8A16"}],
    ids=["safetensors", "gguf", "compressed-tensors"],
)
def test_no_file_of_an_export_holds_a_local_path(prune_spec, options, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", str(tmp_path))
    source, secret = shutil.copytree(prune_spec["model"], tmp_path / "source"), "/home/kim/acme/best"
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "tokenizer_file")):
        write_files(source, {name: json.loads((source / name).read_text()) | {key: secret}})
    write_files(source, {"README.md": f"---\nlicense: mit\nbase_model: {secret}\n---\n"})
    weights = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    save_file(weights, source / "model.safetensors", metadata={"format": "pt", "output_dir": secret})
    prunelab.run(prune_spec, model=source, **options)
    assert not leaks("out", "/home/kim", tmp_path)


def leaks(folder, *secrets):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [(path.name, each) for path in files for each in secrets if str(each).encode() in path.read_bytes()]


@pytest.mark.slow
def test_an_onnx_file_holds_no_path_of_the_code_or_the_model(vit, tmp_path, brief_search):
    prunelab.run({"kind": "prune", "model": vit, "data": "digits", "test_size": 8, "device": "cpu"}, out="out/m.onnx")
    assert not leaks("out", Path(vit).parent, tmp_path, sys.prefix, Path(prunelab.__file__).parent)


@pytest.mark.slow
def test_the_hashes_of_seen_prompts_stay_on_the_machine_and_still_keep_them_out_of_a_test(llama, tmp_path, monkeypatch):
    prompts = "".join(json.dumps({"prompt": f"Where is parcel {number}?"}) + "\n" for number in range(6))
    write_files(".", {"parcels.jsonl": prompts})
    spec = {"kind": "prune", "model": llama, "method": "wanda", "sparsity": 0.5, "device": "cpu", "out": "out"}
    prunelab.run(spec, calibration="answers", calibration_questions="parcels.jsonl", calibration_samples=2)
    seen = locate("out").record["calibration_passages"]
    assert len(seen) == 2
    assert not leaks("out", *seen)
    probe = {"kind": "probe", "model": llama, "pruned": "out", "data": "parcels.jsonl", "max_new_tokens": 2}
    assert prunelab.run(probe, device="cpu")["results"][0]["items"] == 4
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "another machine"))
    elsewhere = prunelab.run(probe, device="cpu")
    assert elsewhere["results"][0]["items"] == 6
    assert any("no record of the data" in note for note in elsewhere["notes"])


def test_reports_hold_no_path_and_no_fingerprint_of_the_data(prune_spec, tmp_path):
    write_files(".", {"clients/acme.txt": "The parcel left the depot on a rainy morning. " * 200})
    run = prunelab.open_run(prunelab.run(prune_spec, calibration="clients/acme.txt", out="small")["path"])
    fingerprints = [each for role, each in run.pinned.items() if role != "model"]
    assert fingerprints
    for form in ("html", "md", "csv", "json"):
        write_report(run, Path(f"shared/report.{form}"))
    assert not leaks("shared", tmp_path, "clients", Path(prune_spec["model"]).parent, *fingerprints)
    assert "--calibration acme.txt" in Path("shared/report.md").read_text()


def test_a_servers_host_is_hidden_and_the_text_of_a_reply_is_kept(llama):
    spec = prunelab.load_spec(
        {"kind": "probe", "model": llama, "data": "builtin", "pruned": "http://gpu7.example.test:8000/v1"}
    )
    texts = ["fox at gpu7.example.test:8000", spec.pruned, f"{llama}/config.json", "Look in /etc/hosts."]
    assert Redaction.of_spec(spec)(texts) == [
        "fox at server-1",
        "http://server-1/v1",
        f"{Path(llama).name}/config.json",
        "Look in /etc/hosts.",
    ]


def test_two_models_of_one_name_stay_apart_without_their_folders(tmp_path):
    for folder in ("march", "april"):
        write_files(folder, {"best/config.json": {}})
    spec = prunelab.load_spec({"kind": "probe", "model": "march/best", "pruned": "april/best", "data": "builtin"})
    assert Redaction.of_spec(spec)([spec.model, spec.pruned]) == ["best", "folder-2/best"]


@pytest.mark.slow
def test_telemetry_is_off_before_onnxruntime_can_be_imported():
    code = "import os, sys, prunelab; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    variables = {name: each for name, each in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True) == "1 False\n"


def test_a_name_with_a_quote_is_one_value_in_the_modelfile_and_one_with_a_newline_is_refused(llama):
    assert from_line('7" screen.gguf') == 'FROM """./7" screen.gguf"""'
    with pytest.raises(prunelab.InputError, match="character"):
        prunelab.run({"kind": "prune", "model": llama, "device": "cpu", "out": "a\nSYSTEM b.gguf"})
