"""A setting that would do nothing is refused, unless it is harmless or was left over from a preset."""

from pathlib import Path
from typing import Annotated

import pytest
import tomli_w

from prunelab import InputError, load_spec
from prunelab.errors import SpecError
from prunelab.specs.load import derived_spec, read_runs, single_runs, specs_of, validate
from prunelab.specs.needs import Needs
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import STEPS
from prunelab.specs.tasks import TASK_RULES
from prunelab.specs.unused import needs_of, refuse_unused_keys

LANGUAGE = {"kind": "prune", "model": "org/model", "sparsity": 0.5}
IMAGES = LANGUAGE | {"data": "digits"}
PROBE = LANGUAGE | {"kind": "probe", "method": "wanda", "data": "builtin"}
GIVEN = {"kind": "probe", "model": "org/model", "pruned": "org/small", "data": "builtin"}
SHRINK = {"kind": "shrink", "model": "org/model", "data": "digits", "flops": "50%"}
STUDY = {"kind": "study", "model": "org/model", "data": "digits"}


def refused_keys(values, task=None):
    try:
        refuse_unused_keys(load_spec(values), TASK_RULES.get(task))
    except SpecError as error:
        return sorted(key for key, problem in error.problems.items() if "would do nothing" in problem)
    return []


@pytest.mark.parametrize(
    ("base", "task", "idle"),
    [
        (STUDY, None, {"slurm_memory": 8, "slurm_width": 4}),
        (STUDY, None, {"least_width": 0.2}),
        (STUDY | {"model": "digits-vit"}, None, {"revision": "v2"}),
        (STUDY, None, {"columns": "label=kind"}),
        (LANGUAGE, None, {"perplexity_windows": 3}),
        (PROBE, None, {"damping": 0.1, "distil_samples": 2, "refit": False}),
        (PROBE | {"recovery": False}, None, {"beams": 3}),
        (GIVEN, None, {"pattern": "2:4"}),
        (SHRINK | {"use": "heads"}, None, {"distil_epochs": 5}),
        (LANGUAGE | {"method": "auto"}, "language", {"calibration": "builtin", "polish_steps": 0}),
        (LANGUAGE, "language", {"calibration_questions": "builtin", "test_size": 50}),
        (IMAGES, "image", {"calibration_samples": 8, "population": 6}),
        (IMAGES | {"sparsity": None, "max_drop": "1%"}, "image", {"repair": "mean"}),
        (SHRINK, "image", {"calibration_samples": 8}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(base, task, idle):
    assert refused_keys(base, task) == []
    assert refused_keys(base | idle, task) == sorted(idle)


@pytest.mark.parametrize(
    "values",
    [
        LANGUAGE | {"overwrite": True},
        LANGUAGE | {"method": "magnitude", "calibration": "builtin", "window": 64, "encoding": "cp1252"},
        LANGUAGE | {"calibration": "wikitext2", "steps": [{"step": "zeros", "calibration": "builtin"}]},
        GIVEN | {"timeout": 5, "calibration_samples": 4},
    ],
)
def test_a_harmless_setting_is_accepted(values):
    assert refused_keys(values, "language") == []


def test_a_new_steps_field_declares_its_need_once(monkeypatch):
    class ClipSpec(StepSpec):
        name = "clip"
        soft: bool = False
        slope: Annotated[float, Needs("soft", step=lambda step: step.soft)] = 0.1

    def tables(**settings):
        spec = load_spec({"kind": "prune", "model": "org/model", "steps": [{"step": "clip"} | settings]})
        return spec.listed_recipes()[0].tables()

    monkeypatch.setitem(STEPS, "clip", ClipSpec)
    assert tables() == [{"step": "clip", "soft": False}]
    assert tables(soft=True) == [{"step": "clip", "soft": True, "slope": 0.1}]
    with pytest.raises(SpecError, match=r"steps\.1\.slope: would do nothing: it needs soft"):
        tables(slope=0.2)


@pytest.mark.parametrize(
    ("key", "value"), [("window", 64), ("population", 6), ("skip", "mlp"), ("unit", "groups"), ("perplexity", "c4")]
)
def test_what_the_bench_hides_is_what_a_command_refuses(key, value):
    assert key in needs_of(load_spec(IMAGES), TASK_RULES["image"])
    with pytest.raises(InputError, match=key):
        refuse_unused_keys(load_spec(IMAGES | {key: value}), TASK_RULES["image"])


def test_a_slurm_flag_is_refused_even_at_its_default():
    with pytest.raises(InputError, match="slurm_gpus: would do nothing: it needs --slurm"):
        specs_of({"kind": "study"}, STUDY | {"slurm_gpus": "1"}, [])


def test_what_a_change_leaves_over_from_a_preset_goes_but_what_the_user_gives_is_refused():
    assert load_spec("illusion-paper").polish_steps == 0
    assert load_spec("illusion-paper", method="wanda").polish_steps > 0
    assert load_spec("answers-auto", method="wanda").calibration_questions == []
    assert load_spec(STUDY | {"slurm": True, "slurm_partition": "long"}, slurm=False).slurm_partition is None
    with pytest.raises(InputError, match="polish_steps"):
        load_spec("illusion-paper", method="wanda", polish_steps=3)
    with pytest.raises(InputError, match="slurm_partition"):
        load_spec(STUDY | {"slurm_partition": "long"}, seed=2)


@pytest.mark.parametrize("name", single_runs())
def test_no_preset_holds_an_idle_key(name):
    spec = load_spec(name)
    assert derived_spec(spec.model_dump()) == spec


def test_a_key_above_several_runs_must_serve_one_of_them():
    def specs(*methods):
        Path("all.toml").write_text(tomli_w.dumps(PROBE | {"damping": 0.2, "runs": [{"method": m} for m in methods]}))
        return [load_spec(values) for values in read_runs("all.toml")]

    assert [spec.damping for spec in specs("wanda", "sparsegpt")] == [0.01, 0.2]
    with pytest.raises(InputError, match="damping"):
        specs("wanda", "magnitude")


def test_a_stored_spec_keeps_its_idle_keys_and_what_is_made_from_it_drops_them():
    stored = validate(SHRINK | {"slurm_partition": "long", "window": 64})
    assert (stored.slurm_partition, stored.window) == ("long", 64)
    assert derived_spec(stored.model_dump(), out="small").slurm_partition is None
