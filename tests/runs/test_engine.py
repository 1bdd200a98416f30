import pytest

import prunelab
from prunelab.jobs.context import RunProgress
from prunelab.runs.events import RunState
from prunelab.runs.folder import create_run, find_run, list_runs
from tests.processes import events, figures, until, worker_pids


@pytest.mark.slow
async def test_start_follow_stop_and_resume(study_spec, tmp_path):
    spec = prunelab.load_spec(study_spec, iterations=30)
    run, state = await prunelab.start(spec), RunState()
    async for event in prunelab.follow(run):
        state.apply(event)
        if event["event"] == "search" and event["label"].startswith("A5"):
            await prunelab.stop(run)
    assert (state.status, run.result) == ("stopped", None)
    assert 0 < state.finished_cells < state.planned
    await prunelab.resume(run)
    assert figures(await prunelab.wait(run)) == figures(prunelab.run(spec, runs_dir=tmp_path / "clean"))
    assert {"versions", "device", "dtype", "seed", "inputs"} <= set(run.provenance)
    assert not (run.path / "checkpoints").exists()


@pytest.mark.slow
async def test_runs_queue_for_one_worker_which_lingers_with_its_model(study_spec):
    first, second, third = [
        await prunelab.start(prunelab.load_spec(study_spec, seed=10 * n), linger=60) for n in range(3)
    ]
    (pid,) = until(lambda: worker_pids(first))
    assert (first.status, second.status) == ("running", "queued")
    await prunelab.stop(second)
    assert (await prunelab.wait(third))["status"] == "done"
    assert (second.status, events(second)) == ("stopped", [])
    later = await prunelab.start(prunelab.load_spec(study_spec, seed=99))
    assert until(lambda: worker_pids(later)) == [pid]


@pytest.mark.slow
def test_a_damaged_or_newer_run_does_not_break_the_list(prune_spec, runs):
    damaged, newer, whole = (prunelab.open_run(prunelab.run(prune_spec, method="magnitude")["run"]) for _ in range(3))
    (damaged.path / "spec.toml").write_bytes(b"\xff\x00")
    (newer.path / "spec.toml").write_text((newer.path / "spec.toml").read_text().replace("format = 1", "format = 9"))
    listed = list_runs(runs)
    assert [(each["run"], each["status"]) for each in listed] == [
        (whole.id, "done"),
        (newer.id, "failed"),
        (damaged.id, "failed"),
    ]
    assert "Upgrade prunelab" in listed[1]["error"]
    assert find_run("last", runs) == find_run(whole.id[:-1], runs) == whole
    with pytest.raises(prunelab.InputError, match="starts 3 runs"):
        find_run(whole.id[:2], runs)


def test_a_resumed_training_replaces_the_losses_of_the_steps_that_it_repeats():
    def train(steps, loss):
        for step in steps:
            state.apply({"event": "loss", "time": 0, "step": step, "loss": loss})
        return list(state.losses.items())

    state = RunState()
    train([1, 2, 3, 4, 5], 0.9)
    assert train([3], 0.5) == [(1, 0.9), (2, 0.9), (3, 0.5)]
    assert train([1, 2], 0.2) == [(1, 0.2), (2, 0.2)]  # another training


def test_quiet_work_still_warns(prune_spec, runs):
    progress = RunProgress(create_run(runs, prunelab.load_spec(prune_spec), []).attempt, "here")
    progress.quietly().warn("In doubt.")
    assert (progress.warnings, progress.notes) == (["In doubt."], ["In doubt."])


def test_time_left_follows_the_effort_of_the_cells_that_remain():
    state = RunState()
    state.apply({"event": "plan", "time": 0, "effort": {"a": 1, "b": 1, "c": 6}})
    state.apply({"event": "cell", "time": 0, "key": "a", "reused": True, "summary": {}})
    state.apply({"event": "cell", "time": 10, "key": "b", "reused": False, "summary": {}})
    state.apply({"event": "of a later release", "time": 10})
    assert (state.finished_cells, state.seconds_left) == (2, 60)


def test_time_left_falls_while_a_cell_is_in_hand():
    state, left = RunState(), []
    state.apply({"event": "plan", "time": 0, "effort": {"a": 1, "b": 2}})
    state.apply({"event": "cell", "time": 10, "key": "a", "reused": False, "summary": {}})
    for time, done in [(10, 0), (20, 6), (40, 8)]:
        state.apply({"event": "progress", "time": time, "stage": "Asking", "done": done, "total": 10})
        left.append(state.seconds_left)
    assert left == [20, 10, 7.5]
