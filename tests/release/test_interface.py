"""Whatever a release offered stays: interface.json lists its names, commands, flags, spec keys and JSON keys."""

import json
import tomllib
from pathlib import Path

import pytest

import prunelab
from tests.release import record

RELEASED = json.loads((Path(__file__).parent / "interface.json").read_text())


def test_names_commands_and_flags():
    assert set(RELEASED["names"]) <= set(prunelab.__all__)
    now = record.flags()
    assert {name: set(flags.split()) - set(now[name]) for name, flags in RELEASED["flags"].items()} == {
        name: set() for name in RELEASED["flags"]
    }


def test_the_version_has_risen_if_the_interface_has_grown():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    now, released = (tuple(map(int, each["version"].split("."))) for each in (project, RELEASED))
    flags = {name: " ".join(each) for name, each in record.flags().items()}
    assert now > released or (now, flags, prunelab.__all__) == (released, RELEASED["flags"], RELEASED["names"])


def test_spec_keys_and_their_defaults():
    now = json.loads(json.dumps(record.spec_defaults()))
    assert {kind: {key: now[kind][key] for key in keys} for kind, keys in RELEASED["specs"].items()} == RELEASED[
        "specs"
    ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    record.make_models(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.mark.parametrize("job", RELEASED["keys"])
def test_json_keys(job, models, tmp_path):
    assert set(RELEASED["keys"][job].split()) - set(record.keys_of(record.run_job(job, models, tmp_path))) == set()
