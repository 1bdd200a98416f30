from pathlib import Path

import pytest

import prunelab
from prunelab.report.formats import write_report
from prunelab.specs.studies import SELECTION_PROBLEMS
from prunelab.study.experiment import falling_range
from prunelab.study.search import Race, search_proxy
from prunelab.tasks.next_token import NextTokenTask
from tests import tiny
from tests.processes import events, figures


@pytest.mark.slow
def test_a_study_end_to_end(study_spec):
    extras = {"controls": "random-search,equal-weights", "mechanism": True, "baselines": "random,magnitude,fisher"}
    result = prunelab.run(study_spec, features="V1a,RandomSpline,A5,Noise", **extras)
    cells, plateau = {(each["feature"], each["seed"]): each for each in result["cells"]}, result["plateau"][0]
    assert {cells[name, seed]["selection_hash"] for name in ("V1a", "RandomSpline") for seed in (0, 1)} == {
        plateau["selection_hash"]
    }
    assert [cells[name, 0]["kappa"] for name in ("V1a", "A5", "Noise")] == [0, 2, None]
    assert cells["V1a", 0]["distinct_candidates"] == 1 < cells["A5", 0]["distinct_candidates"]
    assert cells["A5", 0]["curve"] == sorted(cells["A5", 0]["curve"])
    assert cells["A5", 0]["proxy_accuracy"] == cells["A5", 0]["curve"][-1]
    # A search reports the race's own figure, and equal weights are scored apart.
    unsearched = next(each for each in result["controls"] if each["optimizer"] == "equal-weights")
    assert (unsearched["feature"], unsearched["proxy_accuracy"]) == ("V1a", cells["V1a", 0]["proxy_accuracy"])
    assert (len(result["controls"]), len(result["baselines"]), len(result["mechanism"]["masks"])) == (16, 4, 3)
    assert result["verdict"]["claims"][0]["outcome"] == "supported"


@pytest.mark.slow
def test_a_cell_depends_on_its_key_alone_and_later_runs_reuse_it(study_spec, tmp_path):
    whole = prunelab.run(study_spec)
    alone = prunelab.run(study_spec, features="Noise", seed=1, seeds=1, runs_dir=tmp_path / "elsewhere")
    assert alone["cells"] == whole["cells"][-1:]
    wider = prunelab.open_run(prunelab.run(study_spec, features="V1a,A5,Noise,Bump")["run"])
    assert {each["label"].partition(",")[0] for each in events(wider, "cell_started")} == {"Bump"}


def test_a_users_own_feature_is_classed_by_the_meter(study_spec, monkeypatch, tmp_path):
    Path("my_shapes.py").write_text("import numpy as np\nwave = lambda u: np.sin(9 * u)\nshort = lambda u: u[:3]\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert prunelab.run(study_spec, features="my_shapes:wave", seeds=1)["cells"][0]["kappa"] == 1
    with pytest.raises(prunelab.InputError, match="must return finite numbers"):
        prunelab.run(study_spec, features="my_shapes:short")


@pytest.mark.slow
def test_repair_lifts_the_plateau(study_spec):
    small = study_spec | {"features": "V1b", "seeds": 1, "sparsity": 0.97, "calibration_size": 128}
    none, mean, refitted = (
        prunelab.run(small, repair=how)["plateau"][0]["accuracy"] for how in ("none", "mean", "least-squares")
    )
    assert refitted > max(none, mean)


@pytest.mark.slow
def test_per_block_weights_another_signal_and_an_automatic_grid(study_spec):
    result = prunelab.run(study_spec, features="V1b", seeds=1, weights="per-block", signal="taylor", sparsity="auto")
    cell = result["cells"][0]
    assert (len(result["sparsities"]), len(cell["weights"]), result["plateau"][0]["method"]) == (4, 8, "taylor")
    assert sum(cell["widths"]) == sum(result["plateau"][0]["widths"])
    assert len(set(cell["widths"])) > 1


def test_the_automatic_grid_lies_where_the_plateau_falls():
    assert falling_range(lambda s: max(0.1, min(0.9, 1.305 - 2 * s)), 0.9, 0.1, 99) == [0.25, 0.34, 0.42, 0.51]


@pytest.mark.slow
async def test_a_failed_cell_is_recorded_the_others_finish_and_resume_retries_it(study_spec, monkeypatch, tmp_path):
    def failing(problem, label, *args, **options):
        return 1 / 0 if label.startswith("A5") else search_proxy(problem, label, *args, **options)

    monkeypatch.setattr("prunelab.study.experiment.search_proxy", failing)
    with pytest.raises(prunelab.RunError, match=r"2 of 10 parts failed.*ZeroDivisionError"):
        prunelab.run(study_spec)
    monkeypatch.undo()
    run = prunelab.open_run(runs_dir=tmp_path / "runs")
    assert (run.status, len(events(run, "cell"))) == ("failed", 8)
    await prunelab.resume(run)
    assert figures(await prunelab.wait(run)) == figures(prunelab.run(study_spec, runs_dir=tmp_path / "clean"))


@pytest.mark.slow
def test_a_search_that_runs_out_of_memory_goes_on_with_a_smaller_batch(study_spec, monkeypatch):
    real = Race.costs

    def tight(self, selections):
        if len(self.evaluator.batches[0]) > 8:
            raise MemoryError
        return real(self, selections)

    monkeypatch.setattr(Race, "costs", tight)
    assert "a batch of 8" in prunelab.run(study_spec, seeds=1)["notes"][-1]


@pytest.fixture
def on_text(study_spec, llama):
    sizes = {"window": 32, "test_size": 128, "proxy_size": 64, "calibration_size": 2, "iterations": 1}
    return (
        {key: each for key, each in study_spec.items() if key != "baselines"}
        | {"model": llama, "data": "builtin"}
        | sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["heads", "tokens", "cache", "experts"])
def test_the_other_selection_problems_end_to_end(structure, study_spec, on_text, tmp_path):
    spec = on_text | {"structure": structure, "sparsity": 0.5}
    if structure == "tokens":
        spec |= {"model": study_spec["model"], "data": "digits", "window": None}
    if structure == "experts":
        tiny.language_model("qwen3_moe").save(tmp_path / "mixture")
        spec |= {"model": tmp_path / "mixture", "weights": "per-block"}
        with pytest.raises(prunelab.InputError, match=r"0.8 leaves under 2 of 4 experts.*Give 0.5 or less"):
            prunelab.run(spec, sparsity=0.8)
    result = prunelab.run(spec)
    verdict, scorers = result["verdict"], {each["method"]: each["selection_hash"] for each in result["baselines"]}
    assert (result["structure"], tuple(scorers)) == (structure, SELECTION_PROBLEMS[structure].scorers)
    assert (
        scorers["magnitude"] == result["plateau"][0]["selection_hash"] != scorers[SELECTION_PROBLEMS[structure].usual]
    )
    assert verdict["claims"][0]["outcome"] == ("inconclusive" if structure == "experts" else "supported")
    too_few = [] if structure == "cache" else ["A5"]
    assert [row["feature"] for row in verdict["classes"] if row["too_few_units"]] == too_few
    assert ("too small for the shape of A5" in verdict["summary"][0]) == bool(too_few)
    assert len(write_report(prunelab.open_run(result["path"]))) == 1


def test_a_short_text_is_shared_out_and_no_window_has_two_roles(on_text, monkeypatch):
    tasks, real = [], NextTokenTask.proxy
    monkeypatch.setattr(NextTokenTask, "proxy", lambda task, seed: tasks.append(task) or real(task, seed))
    result = prunelab.run(on_text, structure="heads", features="V1a", seeds=1, baselines=[], test_size=100_000)
    roles = [tasks[0].held_out, tasks[0].calibration_windows, real(tasks[0], 0)]
    rows = [tuple(row) for each in roles for row in each.tokens.tolist()]
    assert f"{len(roles[0])} are held out, 2 calibrate and 2 guide" in result["notes"][-1]
    assert (len(set(rows)), result["test_size"]) == (len(rows), 32 * len(roles[0]))
    assert roles[0].labels[:, :-1].tolist() == roles[0].tokens[:, 1:].tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "a language model, whose study takes heads or cache or experts"),
        (
            {"structure": "cache", "model": "digits-vit"},
            "an image model, whose study takes channels or heads or tokens",
        ),
        ({"structure": "heads", "model": "digits-vit"}, "window: it is for a language model's text"),
        ({"structure": "heads", "repair": "mean"}, "repair: it is for channels, not heads"),
        (
            {"structure": "cache", "baselines": "taylor"},
            "taylor does not rank cache. Choose from: random, magnitude, att",
        ),
        ({"structure": "cache", "window": 1020}, "Give --window 1008 or less"),
        ({"structure": "experts"}, "has no mixture of experts"),
    ],
)
def test_a_study_that_does_not_suit_its_model_is_refused(on_text, changes, cause):
    with pytest.raises(prunelab.InputError, match=cause):
        prunelab.run(on_text | changes)
