"""A limit on loss is never read as a hundred times what was meant, and survives being written and read again."""

import tomllib

import pytest

from prunelab.errors import InputError
from prunelab.runs.migration import upgraded_spec
from prunelab.specs.load import load_spec, to_command, to_toml, validate
from prunelab.specs.values import parse_limit

PRUNE = {"kind": "prune", "model": "digits-vit", "data": "digits"}


@pytest.mark.parametrize(
    ("typed", "limit"), [("2%", 0.02), (0.02, 0.02), ("0.2", 0.2), (0, 0), ("0.3%", 0.003), ("35 %", 0.35)]
)
def test_a_small_share_or_a_percentage_is_read(typed, limit):
    assert parse_limit(typed) == limit


@pytest.mark.parametrize("typed", [0.21, "0.75", 1, "3", "4e-1"])
def test_a_large_bare_limit_is_refused_with_the_way_to_write_it(typed):
    with pytest.raises(InputError, match=f"ambiguous. Write {float(typed):g}%"):
        load_spec(PRUNE, max_drop=typed)
    with pytest.raises(InputError, match="ambiguous"):
        load_spec(PRUNE, steps=[{"step": "channels", "method": "auto", "max_drop": typed}])


def test_a_large_limit_survives_every_way_of_writing_a_spec():
    spec = load_spec(PRUNE, max_drop="33.3%")
    assert spec.max_drop == 0.333
    assert load_spec(spec.model_dump()) == load_spec(tomllib.loads(to_toml(spec))) == spec
    assert "--max-drop 33.3%" in to_command(spec)


def test_a_stored_bare_limit_keeps_the_meaning_that_it_had():
    assert validate(upgraded_spec(PRUNE | {"max_drop": 1.0})).max_drop == 1
    stepped = validate(upgraded_spec(PRUNE | {"steps": [{"step": "channels", "method": "auto", "max_drop": "0.4"}]}))
    assert stepped.listed_recipes()[0].max_drop == 0.4
