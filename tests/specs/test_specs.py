import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prunelab import InputError, load_spec
from prunelab.cli.app import app
from prunelab.specs.jobs import cell_count
from prunelab.specs.load import single_runs, to_command, to_toml, with_settings

STUDY = {"kind": "study", "model": "digits-vit", "data": "digits"}
PRUNE = {"kind": "prune", "model": "org/model", "method": "wanda"}


@pytest.mark.parametrize("name", single_runs())
def test_a_preset_survives_toml_and_its_shell_command(name, hub):
    hub.go_offline()
    spec = load_spec(name)
    Path("again.toml").write_text(to_toml(spec))
    assert load_spec("again.toml") == spec
    assert CliRunner().invoke(app, [*shlex.split(to_command(spec))[1:], "--dry-run"]).stdout.startswith(to_toml(spec))


def test_prompts_survive_the_shell_command(hub):
    hub.go_offline()
    spec = load_spec("illusion-demo", prompts={"de": {"reply": 'Die Antwort\nist "', "instruction": "$(x) '1'"}})
    assert CliRunner().invoke(app, [*shlex.split(to_command(spec))[1:], "--dry-run"]).stdout.startswith(to_toml(spec))


def test_the_papers_preset_has_its_36_cells():
    assert cell_count(load_spec("plateau-paper")) == 36


def test_per_cent_and_share_are_one_sparsity():
    assert load_spec(STUDY, sparsity="70%, 0.5").sparsity == load_spec(STUDY, sparsity=[0.5, 0.7]).sparsity


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (STUDY | {"sparsity": 70}, "0.7 or 70%"),
        (STUDY | {"sparsity": "nan"}, "between 0 and 1"),
        (STUDY | {"sparsety": 0.7}, "Did you mean 'sparsity'"),
        (STUDY | {"features": "V1c,A5"}, "Did you mean 'V1"),
        (STUDY | {"finetune": {"epoch": 1}}, "Did you mean 'epochs'"),
        (STUDY | {"seeds": 5000}, "over the limit of 10,000"),
        (STUDY | {"data": "./absent"}, "no file or folder"),
        (STUDY | {"device": "gpu"}, "not a device"),
        (STUDY | {"format": 2}, "Upgrade"),
        (PRUNE | {"method": "wnada", "sparsity": 0.5}, "Did you mean 'wanda'"),
        (PRUNE | {"pattern": "2:4", "sparsity": 0.7}, "means a sparsity of 0.5"),
        (PRUNE | {"pattern": "4:2"}, "not a pattern"),
        (PRUNE, "give a sparsity"),
        ("plateau-dmeo", "Did you mean 'plateau-demo'"),
    ],
)
def test_bad_input_names_cause_and_remedy(values, message):
    with pytest.raises(InputError, match=message):
        load_spec(values)


def test_a_spec_as_people_save_it(tmp_path):
    (tmp_path / "deep" / "pictures").mkdir(parents=True)
    text = '\ufeffKind = "Study"\r\n\r\nmodel = "digits-vit"\r\ndata = "pictures"\r\n'
    text += 'Proxy-Size = 7\r\nfeatures = "v1B"\r\n'
    (tmp_path / "deep" / "mine.toml").write_bytes(text.encode())
    spec = load_spec("deep/mine.toml")
    assert (spec.proxy_size, spec.features, spec.data) == (7, ["V1b"], str(tmp_path / "deep" / "pictures"))


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 5000 + "]" * 5000, "a." * 20 + "a = 1", "#" * (2 << 20)], ids=["list", "table", "size"]
)
def test_a_spec_past_a_limit_is_refused(text):
    Path("big.toml").write_text(text)
    with pytest.raises(InputError, match="limit"):
        load_spec("big.toml")


def test_set_keeps_text_as_text_and_reaches_into_tables():
    values = with_settings({}, ["out=007", "finetune.epochs=2", "sparsity=[0.5, 0.6]"])
    assert values == {"out": "007", "finetune": {"epochs": "2"}, "sparsity": [0.5, 0.6]}


def test_the_name_of_a_format_is_not_taken_for_the_specs_version(tmp_path):
    (tmp_path / "a.toml").write_text('format = "GGUF"\nkind = "prune"\nmodel = "a/b"\nout = "out"\n')
    spec = load_spec(tmp_path / "a.toml")
    assert (spec.export_format, "--format gguf" in to_command(spec)) == ("gguf", True)
    (tmp_path / "b.toml").write_text(to_toml(spec))
    assert load_spec(tmp_path / "b.toml") == spec
