"""`[[steps]]`, and the flat keys that are sugar for them."""

import json
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import prunelab
from prunelab import InputError
from prunelab.cli.app import app
from prunelab.report.formats import write_report
from prunelab.specs.load import to_command, to_toml, with_settings
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import STEPS
from prunelab.steps.base import Scope, Step
from prunelab_tui.form import Form
from prunelab_tui.next_steps import model_exports

CHANNELS = {"step": "channels", "method": "reconstruct", "sparsity": 0.25}
ZEROS = {"step": "zeros", "method": "wanda", "sparsity": 0.5}


def listing(spec, *steps):
    return {key: each for key, each in spec.items() if key not in ("method", "sparsity")} | {"steps": list(steps)}


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.slow
def test_two_steps_equal_two_flat_runs_one_after_the_other(prune_spec):
    result = prunelab.run(listing(prune_spec, CHANNELS, ZEROS), out="both")
    prunelab.run(prune_spec, structure="channels", method="reconstruct", sparsity=0.25, out="first")
    prunelab.run(prune_spec, model="first", method="wanda", out="second")
    torch.testing.assert_close(weights("both"), weights("second"), rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained("both").config.intermediate_size == 48
    left, dense = (
        sum(int(w.count_nonzero()) for name, w in weights(each).items() if "proj" in name)
        for each in ("both", prune_spec["model"])
    )
    assert (result["sparsity"], result["method"]) == (pytest.approx(1 - left / dense), "reconstruct+wanda")
    assert [(step["step"], step["sparsity"]) for step in result["steps"]] == [("channels", 0.25), ("zeros", 0.5)]
    assert "25.0% of the inner channels" in write_report(prunelab.open_run(result["path"]), form="md")[0].read_text()


@pytest.mark.slow
def test_a_step_may_stand_twice_with_checkpoints_of_its_own(prune_spec):
    prunelab.run(listing(prune_spec, ZEROS | {"include": "mlp"}, ZEROS | {"sparsity": 0.25, "skip": "mlp"}), out="out")
    shares = {
        ("mlp" in name, float((each == 0).float().mean())) for name, each in weights("out").items() if "proj" in name
    }
    assert shares == {(True, 0.5), (False, 0.25)}


@pytest.mark.slow
def test_a_probe_sweeps_any_setting_of_any_step(probe_spec):
    spec = listing(
        probe_spec, CHANNELS | {"repair": ["none", "least-squares"]}, {"step": "zeros", "method": "magnitude"}
    )
    results = prunelab.run(spec, sparsity=[0.25, 0.5], limit=2, recovery=False)["results"]
    assert [each["label"] for each in results] == [
        f"channels reconstruct 0.25 repair={repair} + magnitude {sparsity}"
        for sparsity in (0.25, 0.5)
        for repair in ("none", "least-squares")
    ]
    assert [round(each["measured_sparsity"], 3) for each in results] == [0.375, 0.375, 0.583, 0.583]
    assert len({json.dumps(each["blocks"]) for each in results}) == 4
    exports = model_exports(prunelab.open_run().spec)
    assert [each.label for each in exports] == [each["label"] for each in results]
    assert exports[2].spec_for("out").listed_recipes()[0].label == "channels reconstruct 0.25 + magnitude 0.5"


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        [CHANNELS],
        [CHANNELS | {"method": "taylor"}],
        [ZEROS | {"method": "auto"}],
        [ZEROS | {"method": "magnitude"}, {"step": "distil"}],
    ],
    ids=["reconstruct", "taylor", "refit", "distil"],
)
def test_any_calibration_works_with_any_step(prune_spec, steps):
    turns = [{"role": "user", "content": "Where does the rain fall?"}, {"role": "assistant", "content": "On the hill."}]
    Path("chat.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 100)
    outcomes = []
    for place, name in enumerate(["builtin", "chat.jsonl", "answers"]):
        spec = listing(prune_spec, *steps[:-1], steps[-1] | {"calibration": name}) | {
            "calibration_samples": 2,
            "window": 512,
        }
        prunelab.run(spec, calibration_questions=["builtin"] if name == "answers" else [], out=f"out{place}")
        outcomes.append(weights(f"out{place}")["model.layers.3.mlp.down_proj.weight"].numpy().tobytes())
    assert len(set(outcomes)) == 3


@pytest.mark.parametrize(
    ("steps", "others", "message"),
    [
        ([ZEROS | {"refit": False}], {}, r"steps\.1\.refit: would do nothing: it needs method auto"),
        ([CHANNELS, ZEROS | {"method": "auto", "polish_steps": 6}], {}, r"steps\.2\.polish_steps: would do nothing"),
        ([CHANNELS | {"pattern": "2:4"}], {}, "step channels has an unknown key 'pattern'"),
        ([CHANNELS | {"least_width": 0.2}], {}, "least_width: would do nothing: it needs uneven widths"),
        ([ZEROS | {"method": "magnitude", "calibration": "builtin"}], {}, "would do nothing"),
        ([ZEROS | {"step": "zeroes"}], {}, "Did you mean 'zeros'"),
        ([{"method": "wanda"}], {}, r"steps\.1\.step: missing"),
        ([ZEROS | {"sparsity": [0.3, 0.5]}], {}, "Only `probe` sweeps"),
        ([ZEROS | {"sparsity": 50}], {}, "Did you mean 0.5"),
        ([ZEROS | {"calibration": "absent.txt"}], {}, "no file or folder"),
        ([ZEROS, CHANNELS], {}, "Put channels first"),
        ([{"step": "distil"}], {}, "Put a step such as channels before it"),
        ([ZEROS], {"pattern": "2:4"}, "pattern: with .*steps.* each step has its own"),
        ([ZEROS], {"sparsity": 0.3}, "every step sets its own"),
        (["zeros"], {}, "each step is a table"),
        ([ZEROS], {"model": "digits-vit", "data": "digits"}, "Step zeros does not take an image model"),
    ],
)
def test_a_step_that_cannot_work_as_written_is_refused(prune_spec, steps, others, message):
    with pytest.raises(InputError, match=message):
        prunelab.run(listing(prune_spec, *steps) | others)


def test_steps_survive_toml_the_shell_and_the_bench(probe_spec):
    Path("text.txt").write_text("text")
    steps = [
        {"Step": "Channels", "round-to": [8, 16], "sparsity": "25%"},
        {"step": "zeros", "pattern": "2:4", "calibration": "text.txt"},
    ]
    spec = prunelab.load_spec(listing(probe_spec, *steps))
    Path("again.toml").write_text(to_toml(spec))
    (form := Form()).load_spec(spec)
    assert prunelab.load_spec("again.toml") == spec == form.spec()
    assert CliRunner().invoke(app, [*shlex.split(to_command(spec))[1:], "--dry-run"]).stdout.startswith(to_toml(spec))
    assert with_settings({"steps": [{}, {}]}, ["steps.2.sparsity=0.3"]) == {"steps": [{}, {"sparsity": "0.3"}]}


@pytest.mark.slow
def test_a_new_step_is_one_module_and_one_entry(prune_spec, probe_spec, monkeypatch):
    class ClipSpec(StepSpec):
        name = "clip"
        implementation = "clip_step:Clip"
        limit: float = 0.1

    class Clip(Step[ClipSpec]):
        def check(self, model, earlier):
            return Scope(model.tensor_names([group.consumer for group in model.groups]))

        def apply(self, model, tensors):
            for group in model.groups:
                group.consumer.weight.clamp_(-self.spec.limit, self.spec.limit)
            return self.result("The largest weights were clipped.")

    monkeypatch.setitem(STEPS, "clip", ClipSpec)
    monkeypatch.setitem(sys.modules, "clip_step", types.SimpleNamespace(Clip=Clip))
    prunelab.run(listing(prune_spec, {"step": "clip", "limit": 0.125}), out="out")
    assert weights("out")["model.layers.0.mlp.down_proj.weight"].max() == 0.125
    swept = prunelab.run(listing(probe_spec, ZEROS, {"step": "clip", "limit": [0.1, 0.2]}), limit=1, recovery=False)
    assert [each["label"] for each in swept["results"]] == ["wanda 0.5 + clip limit=0.1", "wanda 0.5 + clip limit=0.2"]
