"""Of a flag that is given twice, neither value is dropped in silence."""

import json

import pytest
from typer.testing import CliRunner

from prunelab import InputError
from prunelab.cli.app import app

STUDY = ["study", "--model", "digits-vit", "--data", "digits", "--dry-run", "--json"]


def invoke(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*STUDY, "--features", "A5", "--features=Noise"], "--features is given more than once"),
        (["report", "last", "--out", "a.md", "--out", "b.html"], "--out is given more than once"),
        (["--runs-dir", "here", "runs", "--runs-dir", "there"], "--runs-dir is given more than once"),
        (["probe", "--recovery", "--no-recovery"], "--recovery and --no-recovery are both given"),
        ([*STUDY, "--set", "proxy-size=8", "--set", "proxy_size=9"], "--set gives proxy_size two values"),
        ([*STUDY, "--seed", "1", "--set", "seed=2"], "--seed and --set both give seed"),
    ],
)
def test_two_values_for_one_setting_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        invoke(*words)


def test_a_switch_and_a_repeatable_flag_may_come_twice():
    done = invoke(*STUDY, "--mechanism", "--mechanism", "--set", "seeds=2", "--set", "seed=5", "--name", "--seeds")
    spec = json.loads(done.stdout)["spec"]
    assert (spec["mechanism"], spec["seeds"], spec["seed"]) == (True, 2, 5)
