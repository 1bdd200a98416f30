from pathlib import Path

import pytest

import prunelab
from prunelab.study.experiment import falling_range
from prunelab.study.race import Race
from prunelab.study.search import ProxySearch
from tests.processes import events, figures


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
    assert (len(result["controls"]), len(result["baselines"]), len(result["mechanism"]["masks"])) == (16, 4, 3)
    assert result["verdict"]["claims"][0]["outcome"] == "supported"


def test_a_cell_depends_on_its_key_alone_and_later_runs_reuse_it(study_spec, tmp_path):
    whole = prunelab.run(study_spec)
    alone = prunelab.run(study_spec, features="Noise", seed=1, seeds=1, runs_dir=tmp_path / "elsewhere")
    assert alone["cells"] == whole["cells"][-1:]
    wider = prunelab.open_run(prunelab.run(study_spec, features="V1a,A5,Noise,Bump")["run"])
    assert {each["label"].split()[0] for each in events(wider, "cell_started")} == {"Bump"}


def test_a_users_own_feature_is_classed_by_the_meter(study_spec, monkeypatch, tmp_path):
    Path("my_shapes.py").write_text("import numpy as np\nwave = lambda u: np.sin(9 * u)\nshort = lambda u: u[:3]\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert prunelab.run(study_spec, features="my_shapes:wave", seeds=1)["cells"][0]["kappa"] == 1
    with pytest.raises(prunelab.InputError, match="must return finite numbers"):
        prunelab.run(study_spec, features="my_shapes:short")


def test_repair_lifts_the_plateau(study_spec):
    small = study_spec | {"features": "V1b", "seeds": 1, "sparsity": 0.97, "calibration_size": 128}
    none, mean, refitted = (
        prunelab.run(small, repair=how)["plateau"][0]["accuracy"] for how in ("none", "mean", "least-squares")
    )
    assert refitted > max(none, mean)


def test_per_block_weights_another_signal_and_an_automatic_grid(study_spec):
    result = prunelab.run(study_spec, features="V1b", seeds=1, weights="per-block", signal="taylor", sparsity="auto")
    cell = result["cells"][0]
    assert (len(result["sparsities"]), len(cell["weights"]), result["plateau"][0]["method"]) == (4, 8, "taylor")
    assert sum(cell["widths"]) == sum(result["plateau"][0]["widths"])
    assert len(set(cell["widths"])) > 1


def test_the_automatic_grid_lies_where_the_plateau_falls():
    assert falling_range(lambda s: max(0.1, min(0.9, 1.305 - 2 * s)), 0.9, 0.1) == [0.25, 0.34, 0.42, 0.51]


async def test_a_failed_cell_is_recorded_the_others_finish_and_resume_retries_it(study_spec, monkeypatch, tmp_path):
    real = ProxySearch.run
    monkeypatch.setattr(
        ProxySearch,
        "run",
        lambda self, label, *a, **k: 1 / 0 if label.startswith("A5") else real(self, label, *a, **k),
    )
    with pytest.raises(prunelab.RunError, match=r"2 of 10 cells failed.*ZeroDivisionError"):
        prunelab.run(study_spec)
    monkeypatch.undo()
    run = prunelab.open_run(runs_dir=tmp_path / "runs")
    assert (run.status, len(events(run, "cell"))) == ("failed", 8)
    await prunelab.resume(run)
    assert figures(await prunelab.wait(run)) == figures(prunelab.run(study_spec, runs_dir=tmp_path / "clean"))


def test_a_search_that_runs_out_of_memory_goes_on_with_a_smaller_batch(study_spec, monkeypatch):
    real = Race.costs

    def tight(self, selections):
        if len(self.evaluator.batches[0]) > 8:
            raise MemoryError
        return real(self, selections)

    monkeypatch.setattr(Race, "costs", tight)
    assert "a batch of 8" in prunelab.run(study_spec, seeds=1)["notes"][-1]
