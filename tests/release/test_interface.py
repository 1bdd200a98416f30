"""What the docs of the last release showed keeps working, and stays in the docs. interface.json lists it."""

import json
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

import prunelab
from prunelab.specs.load import presets
from tests.release import documented, jobs, record

RELEASED = json.loads((Path(__file__).parent / "interface.json").read_text())


def test_python_names_presets_commands_and_flags():
    assert set(RELEASED["names"]) <= set(prunelab.__all__)
    assert set(RELEASED["presets"]) <= set(presets())
    now = record.flags()
    assert {name: set(flags.split()) - set(now[name]) for name, flags in RELEASED["flags"].items()} == {
        name: set() for name in RELEASED["flags"]
    }


def test_the_record_holds_only_what_the_docs_show():
    assert record.only_documented(RELEASED) == RELEASED


def test_a_name_that_the_docs_do_not_show_is_not_recorded():
    more = {
        "names": [*RELEASED["names"], "execute"],
        "presets": ["plateau-demo", "plateau-draft"],
        "flags": {"prune": "--out --turbo", "polish": "--out"},
        "specs": {"prune": {"seed": 0, "turbo": False}},
        "keys": {"wanda": "dense.bytes dense.turbo frontier.*.bytes left_whole.*.turbo"},
    }
    assert record.only_documented(RELEASED | more) == RELEASED | {
        "presets": ["plateau-demo"],
        "flags": {"prune": "--out"},
        "specs": {"prune": {"seed": 0}},
        "keys": {"wanda": "dense.bytes left_whole"},
    }


def test_the_version_has_risen_if_the_interface_has_changed():
    project = tomllib.loads((documented.ROOT / "pyproject.toml").read_text())["project"]
    now, released = Version(project["version"]), Version(RELEASED["version"])
    current = record.interface({}) | {"version": RELEASED["version"], "keys": RELEASED["keys"]}
    assert now > released or (now, current) == (released, RELEASED)


def test_spec_keys_and_their_defaults():
    now = record.spec_defaults()
    assert {kind: {key: now[kind][key] for key in keys} for kind, keys in RELEASED["specs"].items()} == RELEASED[
        "specs"
    ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    jobs.make_models(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("job", RELEASED["keys"])
def test_json_keys(job, models, tmp_path):
    paths = record.keys_of(jobs.run_job(job, models, tmp_path))
    released = RELEASED["keys"][job].split()
    assert [key for key in released if not any(f"{path}.".startswith(f"{key}.") for path in paths)] == []
