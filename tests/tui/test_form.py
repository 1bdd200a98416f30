from pathlib import Path

import pytest

import prunelab
from prunelab.specs.load import without_unused_keys
from prunelab_tui.dialogs import best_matches
from prunelab_tui.form import Form
from prunelab_tui.next_steps import model_exports, next_steps
from prunelab_tui.screens.options import without_effect


def test_the_slider_prunes_no_model_that_is_only_to_be_quantised():
    form = Form()
    form.load({"kind": "prune", "model": "a/b", "quantise": "Q4_0"})
    form.switch("study")
    form.switch("prune")
    assert form.spec().sparsity is None
    form.set("method", "wanda")
    assert form.spec().sparsity == form.cursor


def test_the_model_and_data_follow_from_job_to_job_where_they_suit(vit, llama):
    Path("asked.csv").touch()
    form = Form()
    form.set("model", vit)
    seen = {}
    for kind in ("probe", "prune", "finetune", "shrink"):
        form.switch(kind)
        seen[kind] = form.get("model") == vit
    assert seen == {"probe": False, "prune": True, "finetune": True, "shrink": True}
    form.set("model", llama)
    form.set("data", "asked.csv")
    form.switch("prune")
    assert (form.spec().model, form.spec().data, form.spec().method) == (llama, None, "wanda")
    form.switch("probe")
    assert (form.spec().model, form.spec().data) == (llama, [str(Path("asked.csv").absolute())])


def test_a_setting_with_no_effect_stays_in_the_form_and_is_not_sent(llama):
    form = Form()
    form.load({"kind": "prune", "model": llama, "method": "sparsegpt", "sparsity": 0.5})
    form.set("damping", "0.2")
    form.set("slurm_time", "30")
    form.set("method", "wanda")
    assert (form.problems(), "--damping" in form.command(), "--slurm-time" in form.command()) == ({}, False, False)
    assert {"damping", "slurm_time"} <= set(without_effect(form))
    form.set("method", "sparsegpt")
    assert form.spec().damping == 0.2


def test_a_budget_is_checked_as_its_flag_is_and_the_vocabulary_is_a_choice():
    form = Form()
    form.switch("shrink")
    form.set("max_drop", "2")
    assert "ambiguous" in form.problems()["max_drop"]
    form.set("max_drop", "40%")
    form.load_spec(form.spec())
    assert form.spec().max_drop == 0.4
    assert ("vocabulary" in form.spec().steps_to_use, "+vocabulary" in form.choices("use")) == (False, True)


def test_a_sweep_of_prunes_is_saved_and_shown_whole():
    form = Form()
    form.switch("prune")
    form.pins = {0.3}
    assert "--sparsity 0.3,0.7" in form.command()
    (other := Form()).load_runs(form.fields())
    assert other.specs() == form.specs() and len(form.specs()) == 2


@pytest.mark.parametrize("changes", [{"method": "auto"}, {"calibration": "answers"}])
def test_the_export_of_a_probe_calibrates_on_the_same_questions(probe_spec, changes):
    exports = model_exports(prunelab.load_spec(probe_spec, **changes, sparsity=[0.3, 0.5]))
    specs = [each.spec_for("out") for each in exports]
    assert [(each.sparsity, each.calibration_questions) for each in specs] == [(0.3, ["builtin"]), (0.5, ["builtin"])]


def test_the_best_match_comes_first():
    names = ["modern-info", "undinosaur", "facebook/dinov2-small", "dino", "wanda"]
    assert best_matches("Dino", names) == ["dino", "facebook/dinov2-small", "undinosaur", "modern-info"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("prune_spec", {"probe"}), ("probe_spec", {"shrink"}), ("study_spec", {"shrink", "prune"})],
)
def test_every_next_step_and_export_is_a_valid_job(request, name, expected):
    run = prunelab.open_run(prunelab.run(request.getfixturevalue(name))["path"])
    steps = next_steps(run.spec, run.typed_result())
    jobs = [prunelab.load_spec(without_unused_keys(each.values)) for each in steps.values() if each.values]
    assert ({each.kind for each in jobs}, {each.model for each in jobs}) == (expected, {run.spec.model})
    assert [each.spec_for("out").kind for each in model_exports(run.spec)] == ["prune"]


def test_a_password_in_a_typed_url_is_not_remembered():
    form = Form()
    form.switch("probe")
    form.set("pruned", "http://me:hunter2@localhost:8000/v1")
    assert ("pruned" in form.problems(), "hunter2" in str(form.saved_state())) == (True, False)
